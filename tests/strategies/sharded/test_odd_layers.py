"""Layers that keep, derive or reach their weights in their own way train as in one process."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from fitlib.testing.suite.oracle import WITHIN, chunks, plain_loop
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader


class Calling(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, inputs):
        return self.call(self.inner, inputs)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, weight):
        context.save_for_backward(inputs, weight)
        return inputs @ weight

    @staticmethod
    def backward(context, gradient):
        inputs, weight = context.saved_tensors
        return gradient @ weight.T, inputs.T @ gradient


def quietly(function, layer):
    with warnings.catch_warnings(action="ignore"):  # torch has deprecated these
        return function(layer)


def as_sequences(layer, inputs):
    result = layer(torch.stack([inputs, inputs.flip(1)], 1))
    return (result[0] if isinstance(result, tuple) else result).mean(1)


def affine(weights, inputs):
    return inputs @ weights[0] + weights[1]


ATTENTION = {"dim_feedforward": 3, "dropout": 0.0, "batch_first": True}
LAYERS = {
    "lstm": lambda: Calling(nn.LSTM(4, 4, batch_first=True), as_sequences),
    "attention": lambda: Calling(nn.TransformerEncoderLayer(4, 2, **ATTENTION), as_sequences),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "weight norm by a hook": lambda: quietly(nn.utils.weight_norm, nn.Linear(4, 4)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "list": lambda: Calling(nn.ParameterList([torch.eye(4), torch.ones(4)]), affine),
    "function": lambda: Calling(nn.Linear(4, 4, False), lambda m, x: Product.apply(x, m.weight)),
    "forward": lambda: Calling(nn.Linear(4, 4), lambda layer, inputs: layer.forward(inputs)),
    "script": lambda: quietly(torch.jit.script, nn.Sequential(nn.Linear(4, 4), nn.Tanh())),
}


@pytest.mark.only("fsdp", "deepspeed_stage_3")
@pytest.mark.parametrize("name", LAYERS)
def test_it_trains_and_validates(on, name):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(LAYERS[name](), nn.Linear(4, 1))

    module = Regression()
    module.net = build()
    on.fitter(max_epochs=2).fit(module, loader(), loader())
    expected = plain_loop(chunks(list(loader()), on.ranks) * 2, build())
    assert_same_weights(module.net, expected, WITHIN)
