"""The commands give what the same Python gives, and a run goes on from its folder."""

import csv
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml

from fitlib import seed_everything
from fitlib.cli import FitCLI
from fitlib.testing.suite.toys import assert_same_weights, quiet_fitter
from tests.cli.parts import Data, Net

RUN = Path("lightning_logs/version_0")
TERMINATE = "--fitter.callbacks+=tests.cli.parts.Terminate --fitter.callbacks.step 3"


def last(folder=RUN):
    return torch.load(Path(folder, "checkpoints/last.ckpt"), weights_only=True)


def saved(path=RUN / "config.yaml"):
    return yaml.safe_load(Path(path).read_text("utf-8"))


def losses(folder):
    with open(Path(folder, "metrics.csv")) as file:
        return [(row["step"], row["loss"], row["val_loss"]) for row in csv.DictReader(file)]


def in_python(lr=0.01, **options):
    seed_everything(3)
    module = Net(lr, 0.2)
    quiet_fitter(**{"max_epochs": 2} | options).fit(module, datamodule=Data())
    return module


def test_fit_with_overrides_matches_python_and_the_saved_config_repeats_it(fitlib, config):
    fitlib("fit --config config.yaml --model.lr 5e-2 --trainer.accumulate_grad_batches=2")
    assert_same_weights(last()["state_dict"], in_python(0.05, accumulate_grad_batches=2))
    values = saved()
    assert values["model"]["init_args"] == {"lr": 0.05, "dropout": 0.2, "note": None}
    assert values["fitter"]["callbacks"][1]["init_args"]["min_delta"] == 0
    fitlib(f"fit {RUN}/config.yaml")
    assert_same_weights(last("lightning_logs/version_1")["state_dict"], last()["state_dict"])


def test_json_files_layers_and_sections(fitlib, config):
    Path("réglages").mkdir()
    base = {"config": "../config.yaml", "fit": {"trainer": {"max_epochs": 1}}, "test": {"x": 1}}
    Path("réglages/base.json").write_bytes(json.dumps(base).encode("utf-8-sig"))
    Path("model.yaml").write_bytes(b"init_args:\r\n  lr: 2e-2\r\n")
    fitlib("-c réglages/base.json fit --model model.yaml")
    assert_same_weights(last()["state_dict"], in_python(0.02, max_epochs=1))


@pytest.mark.parametrize(
    "text", ["1e-3", "007", "no", "# 1", "a: b", "{epoch}", "{a:02d}", "None", "a\nb: c", "[a]"]
)
def test_text_stays_text_from_a_file_and_from_an_override(fitlib, config, text):
    Path("note.json").write_text(json.dumps({"model": {"init_args": {"note": text}}}))
    for words in (["-c", "note.json"], [f"--model.note={text}"]):
        cli = FitCLI(args=["config.yaml", *words], run=False)
        assert cli.model.note == text
    assert yaml.safe_load(cli.parser.dump(cli.config))["model"]["init_args"]["note"] == text


def test_an_override_may_be_null_or_hold_one(config):
    words = ["--model.note=x", "--model.note=null", "--fitter.callbacks.stopping_threshold=null"]
    assert FitCLI(args=["config.yaml", *words], run=False).model.note is None
    words = ["--model=Assembled", "--model.width=2", "--model.activation=Tanh"]
    model = FitCLI(args=[*words, '--model.extras={"a": [null, 1e-5]}'], run=False).model
    assert model.extras == {"a": [None, 1e-5]}
    inner = ["--model.activation=tests.cli.parts.Net", "--model.activation.note=null"]
    model = FitCLI(args=[*words, *inner], run=False).model
    assert model.net[1].note is None


def test_an_override_reaches_an_inner_object_as_it_was_written():
    words = ["--model=Assembled", "--model.width=2", "--model.activation=Assembled"]
    inner = ["width=2", "activation=Tanh", "api_key=[a]", 'extras={"a": null}', "extras.b=[1]"]
    cli = FitCLI(args=[*words, *(f"--model.activation.{each}" for each in inner)], run=False)
    assert (cli.model.net[1].api_key, cli.model.net[1].extras) == ("[a]", {"a": None, "b": [1]})


def test_a_stopped_run_ends_like_the_unbroken_one_from_its_moved_folder_alone(
    fitlib, config, monkeypatch
):
    fitlib.exits(f"fit config.yaml {TERMINATE}", 128 + signal.SIGTERM)
    fitlib("fit config.yaml")
    unbroken = Path("lightning_logs/version_1").absolute()
    Path("elsewhere").mkdir()
    shutil.move(RUN, "elsewhere/première [1]")
    config.unlink()
    monkeypatch.chdir("elsewhere")

    assert "step 3" in fitlib("fit 'première [1]'")
    assert_same_weights(last("première [1]")["state_dict"], last(unbroken)["state_dict"])
    assert losses("première [1]") == losses(unbroken)
    assert [path.name for path in Path().iterdir()] == ["première [1]"]
    assert len(list(Path("première [1]").glob("config*"))) == 1


def test_an_older_run_goes_on_from_another_directory_and_keeps_its_overrides(
    fitlib, config, monkeypatch, tmp_path
):
    Path("données").mkdir()
    Path("données/samples.txt").touch()
    fitlib("fit config.yaml --data.folder données --fitter.max_epochs 1")
    fitlib("fit config.yaml --model.lr 0.05")
    monkeypatch.chdir("données")
    assert "Working in" in fitlib(f"fit ../{RUN} --fitter.max_epochs 2")
    assert Path.cwd().name == "données"
    monkeypatch.chdir(tmp_path)
    assert_same_weights(last()["state_dict"], in_python())
    assert saved()["fitter"]["max_epochs"] == 2
    assert saved(RUN / "config.1.yaml")["fitter"]["max_epochs"] == 1


def test_runs_that_share_a_checkpoint_folder_each_get_their_own(fitlib, config):
    config.write_text(config.read_text().replace("save_last: true", "dirpath: kept"))
    fitlib("fit config.yaml --fitter.max_epochs 1")
    fitlib("fit config.yaml --model.lr 0.05")
    assert "kept/epoch=0-step=4.ckpt" in fitlib(f"validate {RUN}")
    assert "kept/epoch=0-step=4.ckpt" in fitlib(f"fit {RUN} --fitter.max_epochs 2")


def test_with_no_logger_the_users_own_config_is_left_alone(fitlib, config):
    text = config.read_text()
    fitlib("fit config.yaml --fitter.logger false --fitter.max_epochs 1")
    fitlib("fit . --fitter.max_epochs 2")
    fitlib("test .")
    assert config.read_text() == text
    assert saved("config.fit.yaml")["fitter"]["max_epochs"] == 2
    assert_same_weights(last(".")["state_dict"], in_python())


def test_a_run_in_an_object_store(fitlib, config, tmp_path):
    root = f"memory://{tmp_path.name}"
    fitlib(f"fit config.yaml --fitter.default_root_dir {root} --fitter.max_epochs 1")
    fitlib(f"fit {root}/{RUN} --fitter.max_epochs 2")
    assert json.loads(fitlib(f"inspect {root}/{RUN} --json"))["global_step"] == 8


def test_evaluation_takes_the_best_checkpoint_and_leaves_the_run_as_it_is(fitlib, config):
    fitlib("fit config.yaml --fitter.max_epochs 4 --model.lr 0.5")
    [best] = RUN.glob("checkpoints/epoch*")
    assert "epoch=3" not in best.name
    before = {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()}
    module, (inputs, targets) = (
        Net.load_from_checkpoint(best),
        Data().val_dataloader().dataset.tensors,
    )
    expected = module.eval()(inputs).detach()
    loss = (expected - targets).square().mean().item()

    assert FitCLI(args=["validate", RUN]).result == [{"val_loss": pytest.approx(loss)}]
    assert FitCLI(args=["test", RUN]).result == [{"test_loss": pytest.approx(loss)}]
    fitlib(f"predict {RUN}")
    fitlib(f"predict config.yaml --ckpt_path {best} --predictions_path out/p.pt")
    for path in ("lightning_logs/version_3/predictions.pt", "out/p.pt"):
        torch.testing.assert_close(torch.cat(torch.load(path)), expected)
    assert before == {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()}


def test_a_checkpoints_hyperparameters_stand_in_for_defaults(fitlib, config):
    fitlib("fit config.yaml")
    checkpoint = last()
    checkpoint["hyper_parameters"]["note"] = "some.Class"
    torch.save(checkpoint, "edited.ckpt")
    words = "test --model tests.cli.parts.Net --data tests.cli.parts.Data --ckpt_path edited.ckpt"
    model = FitCLI(args=[*words.split(), "--model.lr=0.7"]).model
    assert (model.hparams.lr, model.hparams.dropout, model.note) == (0.7, 0.2, "some.Class")


def test_nested_objects_come_back_and_credentials_are_asked_for_again(fitlib, config):
    Path("model.yaml").write_text(
        "class_path: tests.cli.parts.Assembled\n"
        "init_args:\n"
        "  width: 3\n"
        "  activation: {class_path: torch.nn.LeakyReLU, init_args: {negative_slope: 0.3}}\n"
        "  optimizer: {class_path: torch.optim.Adam, init_args: {lr: 1e-4}}\n"
        "  api_key: hunter2\n"
    )
    data = "--data tests.cli.parts.Data --fitter.limit_val_batches 0"
    fitlib(f"fit --model model.yaml {data} --fitter.max_epochs 1")
    assert "hunter2" not in (RUN / "config.yaml").read_text()
    assert "model.init_args.api_key: A credential was left out" in fitlib.exits(f"fit {RUN}", 2)
    cli = FitCLI(args=["fit", RUN, "--model.api_key=hunter2", "--fitter.max_epochs=2"])
    assert (cli.model.net[1].negative_slope, cli.model.api_key) == (0.3, "hunter2")
    [optimizer] = cli.fitter.optimizers
    assert (type(optimizer), optimizer.defaults["lr"]) == (torch.optim.Adam, 1e-4)
    assert cli.fitter.global_step == 8


def test_a_folder_that_cannot_be_continued_says_why(fitlib, config):
    fitlib("fit config.yaml --fitter.max_epochs 1")
    assert f"Name one run, such as {RUN}." in fitlib.exits("fit lightning_logs", 2)
    shutil.rmtree(RUN / "checkpoints")
    assert "This run has no checkpoint" in fitlib.exits(f"fit {RUN}", 2)


def test_print_config_help_and_a_trial_run_write_nothing(fitlib, config):
    printed = yaml.safe_load(fitlib.exits("fit config.yaml --model.lr 1e-5 --print_config", 0))
    assert printed["model"]["init_args"]["lr"] == 1e-5
    assert "--fitter.strategy" in fitlib.exits("fit --help", 0)
    assert "--model.dropout" in fitlib.exits("fit --model.help tests.cli.parts.Net", 0)
    assert "doctor" in fitlib.exits("", 0)
    fitlib("fit config.yaml --fitter.fast_dev_run true")
    assert list(Path().iterdir()) == [config]
