"""Credentials reach no file and no message, and whoever needs them again is asked."""

import argparse
import dataclasses
import math
import traceback
from pathlib import Path

import fsspec
import pytest
import torch
import yaml
from fsspec.implementations.memory import MemoryFileSystem
from omegaconf import OmegaConf

from fitlib import Callback, FitDataModule
from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import (
    MemoryLogger,
    Regression,
    assert_same_weights,
    loader,
    quiet_fitter,
)
from fitlib_strategies import CheckpointError, secrets
from tests.checks import also_sharded

SECRET = "made-up-4711"


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "given", {})
    monkeypatch.setattr(secrets, "logins", {})


class Configured(Regression):
    def __init__(self, extra=None, hf_token=None):
        super().__init__()
        self.save_hyperparameters()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["header"] = f"Token {self.hparams.hf_token}"

    def on_load_checkpoint(self, checkpoint):
        self.header = checkpoint["header"]


@dataclasses.dataclass
class Database:
    host: str
    password: str


class Client:
    def __init__(self, **headers):
        self.headers = headers


def fit(module, epochs=1, ckpt_path=None, data=None, **options):
    options = {"logger": True, "enable_checkpointing": True, "max_epochs": epochs} | options
    (fitter := quiet_fitter(**options)).fit(module, data or loader(), ckpt_path=ckpt_path)
    return fitter


def last():
    return next(Path().rglob("last.ckpt"))


def leaks():
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert any(path.suffix == ".ckpt" for path in files)
    return [path.name for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "extra",
    [
        {"db": {"passwords": (SECRET,)}, "rows": 3},
        [f"postgres://me:{SECRET}@box/rows"],
        Path(f"sftp://me:{SECRET}@box/rows"),
        argparse.Namespace(api_key=SECRET.encode()),
        Database("box", SECRET),
        Client(Authorization=SECRET),
        {f"https://box/a?sig={SECRET}"},
        "exports/of-the-environment-4711/a.csv",
    ],
    ids=lambda extra: type(extra).__name__,
)
def test_a_hyperparameter_that_holds_one_is_asked_for(extra, monkeypatch):
    monkeypatch.setenv("BOX_PASSWORD", "of-the-environment-4711")
    module = fit(Configured(extra)).model
    assert not leaks()
    assert b"of-the-environment" not in last().read_bytes()
    assert module.hparams.extra is extra
    monkeypatch.delenv("BOX_PASSWORD")
    with pytest.raises(CheckpointError, match=r"there was one in extra. Pass extra=\.\.\. to"):
        Configured.load_from_checkpoint(last(), weights_only=False)
    assert_same_weights(Configured.load_from_checkpoint(last(), extra=None), module.state_dict())


def test_harmless_hyperparameters_come_back_as_they_are(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    extra = {"eot_token": "<|eot|>", "rule": "***", "at": Path("postgres/a"), "ids": {"secret": 7}}
    fit(Configured(extra))
    assert Configured.load_from_checkpoint(last()).hparams.extra == extra


def test_what_a_hook_saves_of_one_comes_back_once_it_is_given():
    fit(Configured(hf_token=SECRET))
    assert not leaks()
    assert torch.load(last())["hyper_parameters"]["hf_token"] == "***"
    secrets.given.clear()
    assert Configured.load_from_checkpoint(last(), hf_token=SECRET).header == f"Token {SECRET}"
    secrets.given.clear()
    with pytest.raises(CheckpointError, match="held the credential Configured.hf_token"):
        fit(Configured(), 2, last())
    assert fit(Configured(hf_token="made-up-new"), 2, last()).model.header == "Token made-up-new"


@also_sharded
def test_no_rank_writes_one_and_all_get_it_back(on):
    module, options = Configured(hf_token=SECRET), {"logger": True, "enable_checkpointing": True}
    fitter = on.fitter(max_epochs=9, **options)
    for fitter.max_steps in (1, 2):
        fitter.fit(module, loader())
    fitter.strategy.barrier()  # the other ranks do not wait while rank 0 closes its logs
    assert not leaks()
    module = Configured(hf_token=SECRET)
    on.fitter(max_steps=3).fit(module, loader(), ckpt_path=last())
    assert module.header == f"Token {SECRET}"


def test_state_comes_back_exactly_whatever_it_looks_like():
    class Remote(FitDataModule):
        def __init__(self):
            super().__init__()
            self.api_key, self.restored = f"{SECRET}1", None
            self.urls = self.signed, self.db = f"https://a/b?sig={SECRET}2", f"sql://me:{SECRET}3@c"

        def train_dataloader(self):
            return loader()

        def state_dict(self):
            buffer = ["password=abc", "ftp://a:b@c", "***"]
            return {"key": self.api_key, "urls": self.urls, "buffer": buffer}

        def load_state_dict(self, state):
            self.restored = state

    fit(Regression(), data=Remote())
    assert not leaks()
    secrets.given.clear()
    fit(Regression(), 2, last(), data := Remote())
    assert data.restored == data.state_dict()


@pytest.mark.parametrize(
    "holding",
    [lambda key: argparse.Namespace(key=key), lambda key: {key}, lambda key: Path("a", key)],
    ids=["namespace", "set", "path"],
)
def test_one_that_is_not_given_again_is_asked_for_whatever_holds_it(holding):
    class Holding(Configured):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["header"] = holding(self.hparams.hf_token or "")

    fit(Holding(hf_token=SECRET))
    assert not leaks()
    secrets.given.clear()
    with pytest.raises(CheckpointError, match="held the credential Holding.hf_token"):
        fit(Holding(), 2, last())


def test_a_strangers_file_cannot_put_a_credential_into_an_address(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    fit(Configured())
    secrets.logins["box"] = f"me:{SECRET}"
    header = ["https://other/***[hidden $HF_TOKEN]", "https://***[hidden login]@box.other/"]
    torch.save(torch.load(last()) | {"header": header}, "edited.ckpt")
    assert SECRET not in str(Configured.load_from_checkpoint("edited.ckpt").header)


class Share(MemoryFileSystem):
    protocol = "share"

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"].rstrip("/")


def test_a_folder_with_a_login_is_resumed_and_pruned_and_never_named(tmp_path, capsys):
    fsspec.register_implementation("share", Share, clobber=True)
    root = f"share://me:{SECRET}@box/{tmp_path.name}"
    for epochs in (1, 3):
        secrets.logins.clear()
        saver = ModelCheckpoint(f"{root}/kept", "{epoch}", "step", mode="max", save_last=True)
        fitter = fit(Regression(), epochs, "last", callbacks=saver, default_root_dir=root)
    files = {name: f.getvalue() for name, f in Share.store.items() if tmp_path.name in name}
    assert {Path(name).name for name in files if ".ckpt" in name} == {"epoch=2.ckpt", "last.ckpt"}
    assert not [name for name, data in files.items() if SECRET.encode() in data]

    secrets.logins.clear()
    saver = ModelCheckpoint(f"{root}/kept", monitor="step", mode="max")
    fitter = quiet_fitter(callbacks=saver, enable_checkpointing=True)
    fitter.test(Regression(), loader(), ckpt_path="best")
    assert fitter.ckpt_path == f"{root}/kept/epoch=2.ckpt"
    assert f"share://***@box/{tmp_path.name}/kept/epoch=2.ckpt" in capsys.readouterr().out

    for load in (Regression.load_from_checkpoint, lambda path: fit(Regression(), ckpt_path=path)):
        with pytest.raises(FileNotFoundError, match=r"share://\*\*\*@box") as caught:
            load(f"{root}/missing.ckpt")
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_logger_of_the_users_own_gets_none():
    module = Configured({"path": Path("a"), "least": math.nan}, SECRET)
    fit(module, logger=(logger := MemoryLogger()))
    assert logger.hparams["hf_token"] == "***"
    assert logger.hparams["extra"] is module.hparams.extra


def test_an_error_that_quotes_one_loses_it():
    class Refused(Callback):
        def on_train_end(self, fitter, module):
            raise PermissionError(13, f"Nobody knows {module.hparams.hf_token}")

    with pytest.raises(PermissionError, match=r"Nobody knows \*\*\*$"):
        fit(Configured(hf_token=SECRET), callbacks=Refused())
    assert not leaks()


def test_a_section_of_an_omegaconf_does_not_bring_its_parents_along():
    config = OmegaConf.create({"net": {"width": "???"}, "db": {"password": SECRET}})
    fit(Configured(config.net))
    assert not leaks()
    assert yaml.safe_load(next(Path().rglob("hparams.yaml")).read_text())["extra"] == {
        "width": "???"
    }
