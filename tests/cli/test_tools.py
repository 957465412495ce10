"""`inspect`, `export` and `doctor`."""

import json
import os
import stat
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, network, quiet_fitter
from tests.cli.parts import Scaled
from tests.deployment.test_programs import run_onnx


@pytest.fixture
def trained():
    module, saver = Regression(0.05), ModelCheckpoint("kept", monitor="val_loss", save_last=True)
    quiet_fitter(max_epochs=2, callbacks=saver).fit(module, loader(), loader())
    return module


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_inspect_shows_what_the_run_saved(fitlib, trained):
    facts = json.loads(fitlib("inspect kept/last.ckpt --json"))
    assert (facts["global_step"], facts["has_training_state"]) == (8, True)
    assert facts["bytes"] == Path("kept/last.ckpt").stat().st_size
    assert facts["hyper_parameters"] == {"lr": 0.05, "dropout": 0.0}
    assert facts["optimizers"] == [[{"lr": 0.05, "weight_decay": 0}]]
    assert {k: v["shape"] for k, v in facts["tensors"].items()} == {
        k: list(v.shape) for k, v in trained.state_dict().items()
    }
    text = fitlib("inspect kept --tensors")
    for part in ("checksum of every byte", "49 float32 values", "val_loss", "net.3.bias"):
        assert part in text
    assert "NaN" not in text


@pytest.mark.parametrize("command", ["inspect {}", "export {} out.safetensors"])
def test_damage_is_found_and_nothing_is_written(fitlib, trained, command):
    data = bytearray(Path("kept/last.ckpt").read_bytes())
    Path("cut.ckpt").write_bytes(data[:-100])
    data[len(data) // 2] ^= 1
    Path("flipped.ckpt").write_bytes(data)
    Path("notes.safetensors").write_text("not weights")
    torch.save({"a": 1}, "other.pt")
    for name, cause in (
        ("flipped.ckpt", "checksum is wrong"),
        ("cut.ckpt", "truncated"),
        ("lost.ckpt", "no checkpoint at"),
        ("notes.safetensors", "Cannot load"),
        ("other.pt", "no tensors"),
    ):
        error = fitlib.exits(command.format(name), 1)
        assert name in error
        assert cause in error
    assert not Path("out.safetensors").exists()


def test_inspect_points_out_nans_and_hides_credentials_and_control_characters(fitlib):
    state = {"good": torch.ones(1), "bad\x1b[2J": torch.tensor([torch.nan])}
    torch.save({"state_dict": state, "hyper_parameters": {"api_key": "hunter2"}}, "odd.ckpt")
    text = fitlib("inspect odd.ckpt")
    assert r"NaN or infinity in  bad\x1b[2J" in text
    assert "hunter2" not in text


def test_a_file_runs_code_only_when_asked(fitlib):
    torch.save({"state_dict": network().state_dict(), "extra": Trap()}, "trap.ckpt")
    assert "could run any code" in fitlib.exits("inspect trap.ckpt", 1)
    assert not Path("sprung").exists()
    fitlib("export trap.ckpt out.safetensors --weights_only false")
    assert Path("sprung").exists()


def test_export_gives_the_weights_to_safetensors_own_reader(fitlib, trained):
    fitlib("export kept/last.ckpt poids/modèle.safetensors")
    assert_same_weights(load_file("poids/modèle.safetensors"), trained)
    with safe_open("poids/modèle.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "epoch": "1", "global_step": "8"}
    Path("ordinary").touch()
    modes = {
        stat.S_IMODE(os.stat(name).st_mode) for name in ("ordinary", "poids/modèle.safetensors")
    }
    assert len(modes) == 1

    assert "exists" in fitlib.exits("export kept/last.ckpt poids/modèle.safetensors", 1)
    fitlib("export kept poids/modèle.safetensors --overwrite --prefix net --dtype bfloat16")
    assert_same_weights(load_file("poids/modèle.safetensors"), trained.net.bfloat16())
    assert 'Did you mean "net"?' in fitlib.exits("export kept a.safetensors --prefix nett", 1)
    assert ".safetensors" in fitlib.exits("export kept kept/last.ckpt --overwrite", 1)


@pytest.mark.parametrize("kind", ["pt2", pytest.param("onnx", marks=pytest.mark.heavy)])
def test_export_writes_a_run_as_a_program(fitlib, config, kind):
    config.write_text(config.read_text().replace("parts.Net", "parts.Deployable"))
    fitlib("fit config.yaml")
    last, inputs = "lightning_logs/version_0/checkpoints/last.ckpt", torch.rand(5, 4)
    expected = Regression.load_from_checkpoint(last).eval()(inputs)
    Path("alone.ckpt").write_bytes(Path(last).read_bytes())
    assert "--module project.Net" in fitlib.exits(f"export alone.ckpt net.{kind}", 2)
    assert "no example_input_array" in fitlib.exits(
        f"export alone.ckpt net.{kind} --module tests.cli.parts.Net", 1
    )
    by_name = ["tests.cli.parts.Deployable", "config.yaml"]
    for source in (
        "lightning_logs/version_0",
        last,
        *(f"alone.ckpt --module {n}" for n in by_name),
    ):
        fitlib(f"export {source} net.{kind}")
        if kind == "pt2":
            torch.testing.assert_close(torch.export.load("net.pt2").module()(inputs), expected)
        else:
            torch.testing.assert_close(run_onnx("net.onnx", inputs), [expected])
        os.remove(f"net.{kind}")


def test_a_program_has_the_checkpoints_hyperparameters_where_its_config_has_none(fitlib):
    (fitter := quiet_fitter()).test(module := Scaled(3.0), loader(), verbose=False)
    fitter.save_checkpoint("a.ckpt")
    Path("model.yaml").write_text("model: tests.cli.parts.Scaled")
    fitlib("export a.ckpt net.pt2 --module model.yaml")
    inputs = torch.rand(2, 4)
    torch.testing.assert_close(torch.export.load("net.pt2").module()(inputs), module(inputs))


def test_export_keeps_every_name_of_tied_weights_and_views(fitlib):
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3))
    net[1].weight = net[0].weight
    state = dict(net.state_dict()) | {
        "turned": net[0].weight.detach().T,
        "row": net[0].weight.detach()[1],
    }
    torch.save(state | {"sparse": torch.eye(2).to_sparse(), "_extra_state": "text"}, "plain.pt")
    assert "no tensors: _extra_state" in fitlib("export plain.pt out.safetensors")
    assert_same_weights(load_file("out.safetensors"), state | {"sparse": torch.eye(2)})


def test_export_refuses_a_type_that_would_overflow(fitlib):
    torch.save({"scale": torch.tensor([1e6])}, "large.pt")
    error = fitlib.exits("export large.pt out.safetensors --dtype float16", 1)
    assert "scale has values too large" in error


def test_a_checkpoint_of_lightning(fitlib):
    import lightning

    class Theirs(lightning.LightningModule):
        def __init__(self, width=8):
            super().__init__()
            self.save_hyperparameters()
            self.net = network()

    trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    trainer.strategy.connect(module := Theirs())
    trainer.save_checkpoint("theirs.ckpt")
    text = fitlib("inspect theirs.ckpt")
    assert f"Lightning {lightning.__version__}" in text
    assert "width=8" in text
    fitlib("export theirs.ckpt out.safetensors")
    assert_same_weights(load_file("out.safetensors"), module)


def test_the_tools_need_no_jsonargparse_and_the_rest_says_how_to_get_it(
    fitlib, trained, monkeypatch
):
    monkeypatch.setitem(sys.modules, "jsonargparse", None)
    assert "global_step 8" in fitlib("inspect kept")
    assert 'pip install ".[cli]"' in fitlib.exits("fit config.yaml", 1)
