"""`FitCLI` in a user's script, and scripts and configs that were written for LightningCLI."""

import sys
from pathlib import Path

import cloudpickle
import pytest
import torch
import yaml
from jsonargparse import lazy_instance

from fitlib import Fitter, seed_everything
from fitlib.callbacks import EarlyStopping, LearningRateMonitor
from fitlib.cli import FitCLI, LightningCLI, SaveConfigCallback, instantiate_class
from fitlib.loggers import CSVLogger, TensorBoardLogger
from fitlib.testing.suite.toys import MemoryLogger, assert_same_weights, quiet_fitter
from tests.cli.parts import Data, Net

pytestmark = pytest.mark.usefixtures("fitlib")

QUIET = {"accelerator": "cpu", "max_epochs": 1, "enable_progress_bar": False}
SAVED = Path("lightning_logs/version_0/config.yaml")


@pytest.mark.parametrize(("base", "key"), [(FitCLI, "fitter"), (LightningCLI, "trainer")])
def test_hooks_links_and_added_arguments(base, key, monkeypatch):
    calls = []

    class CLI(base):
        def add_arguments_to_parser(self, parser):
            parser.add_argument("--shout", action="store_true")
            parser.add_lightning_class_args(EarlyStopping, "stopping")
            parser.set_defaults({"stopping.monitor": "val_loss", f"{key}.max_epochs": 2})
            parser.link_arguments(f"{key}.max_epochs", "data.batch_size")
            parser.link_arguments("data.count", "model.note", str, apply_on="instantiate")

        def before_instantiate_classes(self):
            self.config.fit.model.lr = 0.02

        def before_fit(self):
            calls.append(self.trainer.global_step)

        def after_fit(self):
            calls.append(self.trainer.global_step)

    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--shout", "--stopping.patience", "7"])
    cli = CLI(Net, Data, trainer_defaults=QUIET)
    assert calls == [0, 16]
    assert (cli.config["subcommand"], cli.config["fit"]["shout"]) == ("fit", True)
    assert (cli.model.note, cli.model.hparams.lr) == ("16", 0.02)
    assert cli.fitter.early_stopping_callback.patience == 7
    assert yaml.safe_load(SAVED.read_text())["model"]["lr"] == 0.02
    assert CLI(Net, Data, args=["fit", SAVED.parent, "--trainer.max_epochs=4"]).fitter.ckpt_path


def test_the_command_points_to_the_script_whose_run_it_cannot_continue(fitlib, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "fit"])
    FitCLI(Net, Data, trainer_defaults=QUIET)
    monkeypatch.setattr(sys, "argv", ["fitlib"])
    assert "started by train.py" in fitlib.exits(f"fit {SAVED.parent}", 2)


def test_without_a_command_the_objects_are_built_and_the_config_is_saved_on_use():
    def make(lr: float = 0.5) -> Net:
        return Net(lr / 2)

    class Short(Fitter):
        def __init__(self, steps: int = 1, **kwargs):
            super().__init__(max_steps=steps, **kwargs)

    values = {"model": {"lr": 0.1}, "trainer": {"steps": 3, "accelerator": "cpu"}}
    cli = FitCLI(make, Data, trainer_class=Short, args=values, run=False)
    assert cli.model.hparams.lr == 0.05
    assert not list(Path().iterdir())
    cli.fitter.fit(cli.model, datamodule=cli.datamodule)
    assert cli.fitter.global_step == yaml.safe_load(SAVED.read_text())["fitter"]["steps"] == 3


def test_defaults_may_be_objects():
    logger, monitor = MemoryLogger(), LearningRateMonitor()
    defaults = QUIET | {"logger": logger, "callbacks": monitor}
    stopping = ["--fitter.callbacks=EarlyStopping", "--fitter.callbacks.monitor=val_loss"]
    fitter = FitCLI(Net, Data, trainer_defaults=defaults, args=["fit", *stopping]).fitter
    assert logger.column("val_loss")
    assert monitor in fitter.callbacks
    assert fitter.early_stopping_callback is not None
    words = ["--fitter.logger=false"]
    assert FitCLI(Net, trainer_defaults=defaults, args=words, run=False).fitter.logger is None
    defaults, words = {"logger": lazy_instance(CSVLogger, save_dir="a")}, ["--fitter.logger.name=b"]
    cli = FitCLI(Net, trainer_defaults=defaults, args=words, run=False)
    assert cli.fitter.log_dir.endswith("a/b/version_0")


def test_default_files_variables_and_a_commands_own_options(monkeypatch):
    Path("default.yaml").write_bytes("model:\r\n  lr: 3e-3\r\n".encode("utf-8-sig"))
    monkeypatch.setenv("FITLIB_DATA__COUNT", "8")
    options = {"default_env": True, "fit": {"default_config_files": ["default.y*"]}}
    cli = FitCLI(Net, Data, trainer_defaults=QUIET, parser_kwargs=options, args=["fit"])
    assert (cli.model.hparams.lr, cli.datamodule.count) == (0.003, 8)
    with pytest.raises(ValueError, match="command line: model.lr"):
        FitCLI(Net, parser_kwargs={"exit_on_error": False}, args=["fit", "--model.lr=x"])


def test_a_callback_of_the_users_own_gets_the_config():
    sent = []

    class Sending(SaveConfigCallback):
        def save_config(self, fitter, module, stage):
            sent.append(yaml.safe_load(self.parser.dump(self.config)))

    options = {"save_to_log_dir": False}
    FitCLI(Net, Data, Sending, options, trainer_defaults=QUIET, args=["fit", "--model.lr=0.3"])
    assert [each["model"]["lr"] for each in sent] == [0.3]
    assert not SAVED.exists()


@pytest.mark.filterwarnings("ignore:The config's optimizer")
def test_the_configs_optimizer_and_scheduler_match_python_and_can_reach_a_spawned_rank():
    class ByHand(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.2, betas=(0.8, 0.9))
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

    words = (
        "--optimizer AdamW --optimizer.lr 0.2 --optimizer.betas [0.8,0.9] --fitter.max_epochs 4 "
        "--lr_scheduler ReduceLROnPlateau --lr_scheduler.monitor val_loss "
        "--lr_scheduler.mode max --lr_scheduler.patience 0"
    )
    cli = FitCLI(Net, Data, trainer_defaults=QUIET, args=words.split(), run=False)
    fitter, model = cloudpickle.loads(cloudpickle.dumps((cli.fitter, cli.model)))
    fitter.fit(model, datamodule=Data())
    seed_everything(0)
    quiet_fitter(max_epochs=4).fit(expected := ByHand(), datamodule=Data())
    assert_same_weights(model, expected)
    assert fitter.optimizers[0].param_groups[0]["lr"] < 0.2
    assert SAVED.exists()


def test_an_optimizer_may_be_linked_to_an_argument():
    class Linked(Net):
        def __init__(self, optimizer_init: dict):
            super().__init__()
            self.optimizer = instantiate_class(self.parameters(), optimizer_init)

    class CLI(FitCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_optimizer_args(torch.optim.Adam, link_to="model.optimizer_init")

    optimizer = CLI(Linked, args=["--optimizer.lr=0.25"], run=False).model.optimizer
    assert (type(optimizer), optimizer.defaults["lr"]) == (torch.optim.Adam, 0.25)


def test_a_config_that_lightningcli_has_resolved_runs(fitlib, capsys, monkeypatch):
    from lightning.pytorch import LightningModule
    from lightning.pytorch.cli import LightningCLI as Real

    class Theirs(LightningModule):
        def __init__(self, lr: float = 0.1):
            super().__init__()

    line = (
        "fit --model.lr 1e-2 --trainer.max_epochs 2 --trainer.accelerator cpu "
        "--trainer.callbacks+=lightning.pytorch.callbacks.ModelCheckpoint "
        "--trainer.callbacks+=lightning.pytorch.callbacks.EarlyStopping "
        "--trainer.callbacks.monitor val_loss "
        "--trainer.callbacks+=lightning.pytorch.callbacks.LearningRateMonitor "
        "--trainer.logger lightning.pytorch.loggers.TensorBoardLogger --trainer.logger.save_dir tb "
        "--seed_everything 3"
    )
    words = line.split()
    monkeypatch.setattr(sys, "argv", ["train.py", *words, "--print_config"])
    with pytest.raises(SystemExit):
        Real(Theirs)
    Path("theirs.yaml").write_text(capsys.readouterr().out)
    assert "barebones" in Path("theirs.yaml").read_text()

    cli = LightningCLI(Net, Data, args=["fit", "--config", "theirs.yaml"])
    assert type(cli.trainer.logger) is TensorBoardLogger
    assert type(cli.trainer.early_stopping_callback) is EarlyStopping
    assert_same_weights(cli.model, FitCLI(Net, Data, args=words).model)
    assert cli.trainer.global_step == 8
