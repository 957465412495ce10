"""Loading weights alone."""

import os

import pytest
import safetensors.torch
import torch
from torch import nn

import fitlib
from fitlib import CheckpointError
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter, weights
from tests.checkpoint.runs import fit, plain_weights


def source_of(kind):
    state = plain_weights(4)
    if kind == "checkpoint":
        return fit([], max_epochs=1).checkpoint_callback.last_model_path
    if kind == "safetensors":
        safetensors.torch.save_file(state, "w [1].safetensors")
        return "w [1].safetensors"
    if kind == "dict":
        return state
    torch.save(state, "w.pt", _use_new_zipfile_serialization=kind == "saved")
    return "w.pt"


@pytest.mark.parametrize("kind", ["checkpoint", "dict", "saved", "legacy", "safetensors"])
def test_every_kind_of_source_loads_into_any_module(kind):
    source, module, plain = source_of(kind), Regression(), nn.ModuleDict({"net": Regression().net})
    for report in (module.load_weights(source), fitlib.load_weights(plain, source)):
        assert report.complete
        assert report.loaded == list(module.state_dict())
    assert_same_weights(module, plain_weights(4))
    assert_same_weights(plain, plain_weights(4))


def test_training_starts_at_step_zero():
    module, fitter = Regression(), quiet_fitter(max_epochs=1)
    module.load_weights(source_of("checkpoint"))
    fitter.fit(module, loader())
    assert fitter.global_step == 4


def test_a_partial_load_is_refused_or_reported(capsys):
    module, state = Regression(), plain_weights(4) | {"old": torch.ones(1)}
    module.net[3], module.new = nn.Linear(8, 2, bias=False), nn.Parameter(torch.ones(1))
    before = weights(module)
    with pytest.raises(CheckpointError, match="strict=False"):
        module.load_weights(state)
    assert_same_weights(module, before)

    report = module.load_weights(state, strict=False)
    assert report == fitlib.WeightsReport(
        loaded=["net.0.weight", "net.0.bias"],
        missing=["new"],
        unexpected=["net.3.bias", "old"],
        mismatched={"net.3.weight": ((1, 8), (2, 8))},
    )
    assert_same_weights(module, before | {name: state[name] for name in report.loaded})
    assert "net.3.weight (1, 8) for (2, 8)" in capsys.readouterr().out


def test_a_source_with_nothing_in_common_is_always_an_error():
    with pytest.raises(CheckpointError, match="0 tensor"):
        Regression().load_weights({"model.weight": torch.ones(1)}, strict=False)


def test_tied_weights_load_from_the_one_name_that_safetensors_keeps():
    def tied():
        net = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
        net[1].weight = net[0].weight
        return net

    saved, module = tied(), tied()
    safetensors.torch.save_model(saved, "tied.safetensors")
    assert fitlib.load_weights(module, "tied.safetensors").complete
    assert_same_weights(module, saved)


def test_lazy_layers_take_their_shape_from_the_source():
    saved, module = nn.Linear(3, 2), nn.LazyLinear(2)
    fitlib.load_weights(module, saved.state_dict())
    assert_same_weights(module, saved)


def test_layers_see_the_version_that_saved_them():
    class Versioned(nn.Linear):
        _version = 7

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.seen = metadata.get("version")

    torch.save(Versioned(1, 1).state_dict(), "w.pt")
    module = Versioned(1, 1)
    fitlib.load_weights(module, "w.pt")
    assert module.seen == 7


@pytest.mark.parametrize("kind", ["saved", "safetensors"])
def test_a_truncated_source_is_named(kind):
    path = source_of(kind)
    os.truncate(path, os.path.getsize(path) - 9)
    with pytest.raises(CheckpointError, match=r"Cannot load .*/w\b"):
        Regression().load_weights(path)
