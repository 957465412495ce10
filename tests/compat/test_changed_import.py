"""What code written for Lightning relies on, once it imports fitlib in its place."""

import contextlib
import importlib
import io
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities import CombinedLoader
from omegaconf import DictConfig, OmegaConf
from torch.utils.data import DataLoader

import fitlib
import fitlib.cli
from fitlib.compat import spellings
from fitlib.tuner import Tuner
from tests.compat.kits import UNADVISED, on_both, trainer

pytestmark = UNADVISED
BATCHES = [torch.ones(2, 1)] * 3


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Base(fitlib.FitModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.net(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Named(Base):
    def __init__(self, size=1, extra=None):
        super().__init__()
        self.save_hyperparameters()


class Configured(Base):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)


def saved(module):
    (fitter := trainer(fitlib, max_epochs=1)).fit(module, BATCHES)
    fitter.save_checkpoint("saved.ckpt")
    return torch.load("saved.ckpt", weights_only=True)["hyper_parameters"]


@pytest.mark.parametrize("path", " ".join(spellings._FILES.values()).split())
def test_each_added_file_is_one_of_lightnings_and_has_a_class_or_function_of_it(path):
    ours, theirs = (importlib.import_module(f"{p}.{path}") for p in ("fitlib", "lightning.pytorch"))
    homes = {name: getattr(value, "__module__", "") for name, value in vars(theirs).items()}
    named = [name for name, home in homes.items() if str(home).startswith("lightning.")]
    assert any(callable(_get(ours, name)) for name in named)


def _get(module, name):
    with contextlib.suppress(ImportError, AttributeError):
        return getattr(module, name)


def test_hooks_and_the_tuner_take_lightnings_keywords_and_a_bar_has_its_attributes():
    seen = []

    class Bar(fitlib.callbacks.TQDMProgressBar):
        def on_train_epoch_start(self, trainer, pl_module):
            super().on_train_epoch_start(trainer=trainer, pl_module=pl_module)
            self.get_metrics(trainer=trainer, pl_module=pl_module)
            seen.append((self.trainer, self.total_train_batches))

    fitter = trainer(fitlib, max_epochs=1, callbacks=[Bar()], enable_progress_bar=True)
    fitter.fit(Base(), BATCHES)
    assert seen == [(Tuner(trainer=fitter).fitter, 3)]


def test_an_override_that_only_lightning_would_call_is_refused_unless_it_is_a_helper():
    class Dead(fitlib.callbacks.ModelCheckpoint):
        def _remove_checkpoint(self, trainer, filepath):
            super()._remove_checkpoint(trainer, filepath)

    class Alive(Dead):
        def on_exception(self, trainer, module, exception):
            self._remove_checkpoint(trainer, "")

    with pytest.raises(TypeError, match="Dead._remove_checkpoint overrides"):
        trainer(fitlib, max_epochs=1, callbacks=[Dead()]).fit(Base(), BATCHES)
    trainer(fitlib, max_epochs=1, callbacks=[Alive()]).fit(module := Base(), BATCHES)
    assert module.global_step == 3


def test_both_values_of_a_shared_name_are_logged_and_the_table_points_to_tensorboard():
    data = fitlib.FitDataModule.from_datasets(torch.ones(2, 1))
    data.save_hyperparameters({"size": 7, "extra": None})
    data.trainer = fitter = trainer(fitlib, max_epochs=1, logger=True)
    assert data.fitter is fitter
    fitter.fit(Named(), data)
    logged = yaml.safe_load(Path(fitter.log_dir, "hparams.yaml").read_text())
    assert logged == {"size": 1, "extra": None, "datamodule.size": 7}
    with pytest.raises(AttributeError, match='logger="tensorboard"'):
        fitter.logger.experiment.add_figure  # noqa: B018


def test_hyperparameters_are_plain_in_the_file_and_come_back_as_they_were():
    module = Named(np.int64(3), [fitlib.utilities.AttributeDict(rate=np.float32(0.5))])
    assert saved(module) == {"size": 3, "extra": [{"rate": 0.5}]}
    loaded = Named.load_from_checkpoint("saved.ckpt").hparams
    assert (type(loaded.size), type(loaded.extra[0].rate)) == (np.int64, np.float32)
    module.hparams.extra.append(1)
    assert len(module.hparams_initial.extra) == 1


def test_an_omegaconf_config_comes_back_as_one_and_its_text_calls_no_resolver():
    model = {"width": "${width}", "head": {"sizes": [1, 2], "text": r"\${oc.env:HOME}"}}
    config = OmegaConf.create({"width": 4, "model": model}).model
    expected = {"width": 4, "head": {"sizes": [1, 2], "text": "${oc.env:HOME}"}}
    assert saved(Configured(config)) == expected
    loaded = Configured.load_from_checkpoint("saved.ckpt").hparams
    assert OmegaConf.to_container(loaded, resolve=True) == expected
    assert saved(Named(extra=config))["extra"] == expected
    assert isinstance(Named.load_from_checkpoint("saved.ckpt").hparams.extra, DictConfig)


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size", "sequential"])
@pytest.mark.parametrize("kind", [CombinedLoader, fitlib.utilities.CombinedLoader])
def test_a_combined_loader_gives_the_batches_that_it_gives_under_lightning(kind, mode):
    def script(L):
        seen = []

        class Seeing(L.LightningModule):
            def training_step(self, batch, batch_idx, dataloader_idx=0):
                seen.append((repr(batch), batch_idx, dataloader_idx))

            def validation_step(self, batch, batch_idx, dataloader_idx=0):
                self.training_step(batch, batch_idx, dataloader_idx)

            def configure_optimizers(self):
                return torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)

        loaders = {"a": DataLoader(range(4), 2), "b": [DataLoader(range(9), 2)]}
        combined = (CombinedLoader if L is lightning else kind)(loaders, mode)
        trainer(L).validate(Seeing(), combined, verbose=False)
        if mode != "sequential":
            trainer(L, max_epochs=2).fit(Seeing(), combined)
        return seen, repr(list(combined))

    ours, expected = on_both(script)
    assert ours == expected


@pytest.mark.parametrize(
    ("option", "names"),
    [
        ("strategy", ["strategies.DDPStrategy"]),
        ("strategy", ["strategies.SingleDeviceStrategy"]),
        ("strategy", ["strategies.FSDPStrategy"]),
        pytest.param("strategy", ["strategies.DeepSpeedStrategy"], marks=pytest.mark.heavy),
        ("profiler", ["profilers.SimpleProfiler"]),
        ("callbacks+", ["callbacks.TQDMProgressBar", "callbacks.DeviceStatsMonitor"]),
        ("callbacks+", ["callbacks.RichProgressBar", "callbacks.ModelCheckpoint"]),
    ],
)
def test_a_config_that_lightning_has_saved_works_as_it_is(option, names, monkeypatch):
    monkeypatch.setattr("sys.argv", ["script"])
    chosen = [f'--trainer.{option}={{"class_path": "lightning.pytorch.{n}"}}' for n in names]
    with contextlib.redirect_stdout(io.StringIO()) as text, pytest.raises(SystemExit):
        LightningCLI(lightning.LightningModule, args=[*chosen, "--print_config"], run=False)
    Path("saved.yaml").write_text(
        text.getvalue().partition("# lightning.pytorch")[2].partition("\n")[2]
    )
    fitter = fitlib.cli.LightningCLI(Base, args=["--config", "saved.yaml"], run=False).trainer
    built = {type(each).__name__ for each in (fitter.strategy, fitter.profiler, *fitter.callbacks)}
    assert built >= {name.partition(".")[2] for name in names}
