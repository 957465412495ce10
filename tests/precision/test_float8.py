"""float8 in emulation, against a plain loop on torchao's own conversion."""

import pytest
import torch
from torch import nn

from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter, samples
from fitlib_strategies import Float8Precision
from tests.checks import also_sharded, seeded

pytestmark = pytest.mark.heavy
BATCH = samples(16).tensors


class Wide(Regression):
    def __init__(self):
        super().__init__()
        sizes = [(4, 16), (16, 32), (32, 16), (16, 16)]
        self.net = seeded(lambda: nn.Sequential(*(nn.Linear(*each) for each in sizes)))
        self.net.bfloat16().float()  # sharded strategies gather in bf16, which must lose nothing
        self.kinds = None

    def forward(self, inputs):
        self.kinds = ["Float8" in type(layer).__name__ for layer in self.net]
        return self.net(inputs)[:, :1]


def by_hand(converted):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    module, config = Wide(), Float8LinearConfig(emulate=True)
    convert_to_float8_training(
        module.net, config=config, module_filter_fn=lambda _, n: n in converted
    )
    optimizer = module.configure_optimizers()
    with torch.autocast("cpu", torch.bfloat16):
        loss = module.loss(BATCH)
    loss.backward()
    optimizer.step()
    return module


def distance(one, other):
    return max(
        (a - b).abs().max() for a, b in zip(one.parameters(), other.parameters(), strict=True)
    )


@also_sharded
def test_inner_layers_train_in_float8_and_are_plain_again_afterwards(on):
    module = Wide()  # all ranks get one batch, and so have the same scales
    on.fitter(max_steps=1, precision="float8", use_distributed_sampler=False).fit(module, [BATCH])
    assert module.kinds == [False, True, True, False]
    assert all(type(layer) is nn.Linear and not hasattr(layer, "config") for layer in module.net)
    expected = by_hand("12")
    assert distance(module, expected) < 0.3 * distance(by_hand(""), expected)


def test_the_layers_can_be_chosen():
    module, plugin = Wide(), Float8Precision(layers=lambda name, _: name == "net.3")
    quiet_fitter(max_steps=1, plugins=plugin).fit(module, [BATCH])
    assert_same_weights(module, by_hand("3"), within=1e-6)


def test_a_module_with_nothing_to_convert_is_refused():
    with pytest.raises(ValueError, match="multiples of 16"):
        quiet_fitter(max_steps=1, precision="float8").fit(Regression(), loader())
