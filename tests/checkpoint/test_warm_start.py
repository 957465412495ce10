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


@pytest.mark.parametrize("prefix", ["net", "net."])
def test_a_prefix_takes_one_submodule_of_the_source(prefix):
    module = Regression()
    assert fitlib.load_weights(module.net, source_of("checkpoint"), prefix=prefix).complete
    assert_same_weights(module, plain_weights(4))
    inner = Regression()
    inner.load_weights(nn.ModuleDict({"teacher": module}).state_dict(), prefix="teacher")
    assert_same_weights(inner, module)


def test_a_wrong_or_missing_prefix_is_named():
    with pytest.raises(ValueError, match='begins with "nett.". Did you mean "net"'):
        Regression().load_weights(plain_weights(0), prefix="nett")
    with pytest.raises(CheckpointError, match='pass prefix="net"'):
        fitlib.load_weights(Regression().net, plain_weights(0))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("prefix", ["", "part"])
def test_it_takes_what_load_state_dict_takes(prefix):
    class Growing(nn.Embedding):
        def _load_from_state_dict(self, state, prefix, *rest):
            state[f"{prefix}weight"] = state[f"{prefix}weight"].repeat(2, 1)
            super()._load_from_state_dict(state, prefix, *rest)

    def build():
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
        net = nn.Sequential(normed, Growing(4, 2), nn.BatchNorm1d(2))
        net.register_load_state_dict_post_hook(lambda net, keys: keys.unexpected_keys.clear())
        return net

    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 3)), nn.Embedding(2, 2))
    old.extend([nn.BatchNorm1d(2), nn.Linear(1, 1)])
    ours, torchs = build(), build()
    torchs.load_state_dict(old.state_dict())
    source = nn.ModuleDict({prefix: old}) if prefix else old
    report = fitlib.load_weights(ours, source.state_dict(), prefix=prefix)
    assert report == fitlib.WeightsReport(loaded=list(ours.state_dict()))
    assert_same_weights(ours, torchs)


def test_a_refusal_undoes_what_hooks_have_done():
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    module.register_load_state_dict_post_hook(
        lambda net, _: net[0].bias.data.add_(1).all() and None
    )
    before = weights(module)
    for state in ({"0.weight": torch.ones(2, 2)}, {"other": torch.ones(1)}):
        with pytest.raises(CheckpointError, match=f"{int('0.weight' in state)} tensor"):
            fitlib.load_weights(module, state)
        assert_same_weights(module, before)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_loads():
    saved, module = nn.Linear(2, 2), torch.jit.script(nn.Linear(2, 2))
    assert fitlib.load_weights(module, saved.state_dict()).complete
    assert_same_weights(module, saved)
