"""What a run's folder says of the run, and which run a logger continues."""

import importlib.metadata
import logging
import os
import pickle
import shutil
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pandas
import pytest
import torch
import yaml

from fitlib import Fitter
from fitlib.callbacks import ModelCheckpoint
from fitlib.loggers import (
    AimLogger,
    ClearMLLogger,
    CSVLogger,
    MLFlowLogger,
    TensorBoardLogger,
    WandbLogger,
    available_loggers,
    register_logger,
    registry,
)
from fitlib.recording.secrets import scrub_command
from fitlib.testing.suite.toys import MemoryLogger, Regression, loader, quiet_fitter
from fitlib_strategies import AsyncCheckpointIO, TorchCheckpointIO
from fitlib_strategies.io import storage
from tests.loggers import readers
from tests.loggers.job import Everything
from tests.strategies.io.test_storage import s3_server  # noqa: F401

trackers = pytest.mark.xdist_group("trackers")


def fit(logger, ckpt_path=None, module=None, epochs=2):
    saver = ModelCheckpoint(filename="{step}", every_n_train_steps=3, save_top_k=-1, save_last=True)
    fitter = quiet_fitter(max_epochs=epochs, log_every_n_steps=1, logger=logger, callbacks=saver)
    fitter.fit(module or Regression(), loader(), loader(), ckpt_path=ckpt_path)
    return fitter


def test_the_folder_explains_the_run_and_holds_no_secret(monkeypatch):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    Path("train.py").touch()
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "."]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    Path("train.py").write_text("changed")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "train.py", raising=False)
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "a b", "--hf-token", "swordfish"])
    monkeypatch.setenv("SERVICE_API_KEY", "swordfish-of-the-environment")
    monkeypatch.setenv("INNOCENT", "swordfish-too")

    class Leaky(Regression):
        def on_train_end(self):
            values = {"url": "s3://me:swordfish@bucket", "k": "swordfish-of-the-environment"}
            self.loggers.log_hyperparams({**values, "pad_token": "<pad>", "max_tokens": 5})
            logging.getLogger("fitlib.mine").info("Mine, with password=swordfish")
            raise RuntimeError({"apiKey": "sword" + "fish"})

    fitter = quiet_fitter(max_epochs=1, max_time="00:01:00:00", logger=True)
    with pytest.raises(RuntimeError):
        fitter.fit(Leaky(), loader())

    files = readers.files_in(fitter.log_dir)
    assert not [name for name, data in files.items() if b"swordfish" in data]
    run, head = yaml.safe_load(files["run.yaml"]), subprocess.getoutput("git rev-parse HEAD")
    assert run["command"] == "python train.py 'a b' --hf-token '***'"
    assert (run["git"]["commit"], run["git"]["uncommitted_changes"]) == (head, True)
    assert (run["fitter"]["max_epochs"], run["fitter"]["max_time"]) == (1, "1:00:00")
    assert run["packages"]["torch"] == importlib.metadata.version("torch")
    hparams = yaml.safe_load(files["hparams.yaml"])
    assert (hparams["pad_token"], hparams["max_tokens"], hparams["lr"]) == ("<pad>", 5, 0.1)
    for words in ("as rank 0 of 1", "Mine, with", "in on_train_end", "at step 4: failed"):
        assert words in files["rank_0.log"].decode()
    assert files["status.txt"] == b"failed\n"


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("--api-key=a,b --wandb_key abc", "--api-key=*** --wandb_key ***"),
        ("db.password=abc --use-auth-token --lr 1", "db.password=*** --use-auth-token --lr 1"),
        ("--data=http://h/a?x=1&sig=abc&y=2", "--data=http://h/a?x=1&sig=***&y=2"),
        ("--tokenizer gpt2 --eos-token </s> --key 3", "--tokenizer gpt2 --eos-token </s> --key 3"),
    ],
)
def test_secrets_on_the_command_line(given, kept):
    assert scrub_command(given.split()) == kept.split()


def test_hyperparameters_that_hold_themselves_are_written():
    values = {"a": [], "meta": torch.empty(1, device="meta"), "odd": "\ud800"}
    values["a"].append(values["a"])
    (logger := CSVLogger(".")).log_hyperparams(values)
    assert yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())["a"] == ["..."]


@pytest.mark.parametrize("protocol", ["memory", "s3"])
def test_csv_and_tensorboard_write_and_resume_at_a_url(protocol, request, tmp_path):
    root = f"{protocol}://{uuid.uuid4().hex}"
    if protocol == "s3":
        request.getfixturevalue("s3_server").client.create_bucket(Bucket=root[5:])

    class Remote(Everything):
        def on_train_end(self):
            self.logger.experiment.add_scalar("own", 1.0, 7)

    for ckpt_path in (None, f"{root}/lightning_logs/version_0/checkpoints/step=3.ckpt"):
        fit([TensorBoardLogger(root), CSVLogger(root, log_model=True)], ckpt_path, Remote())
    assert not list(tmp_path.iterdir())
    for path in storage.files_below(root, depth=9):
        storage.copy(path, path.replace(root, "."))
    for seen in (readers.csv(tmp_path), readers.tensorboard(tmp_path)):
        assert seen.scalars["curve"] == [(step, step) for step in range(8)]
        assert [step for step, _ in seen.images["show/image"]] == [3, 7]
        assert "checkpoints/last.ckpt" in seen.artifacts
    assert seen.scalars["own"] == [(7, 1.0)]
    assert (readers.run_folder(tmp_path) / "rank_0.log").read_text().count("Starting fit") == 2


def test_tensorboard_keeps_values_that_count_other_steps(tmp_path):
    class PerBatch(Regression):
        def validation_step(self, batch, batch_idx):
            self.log_dict(
                {"batch": 1, "step": 100 + self.global_step + batch_idx},
                on_step=True,
                on_epoch=False,
            )

    folder = fit("tensorboard", module=PerBatch(), epochs=3).log_dir
    [events] = Path(folder).glob("*tfevents.[1-9]*")
    events.write_bytes(events.read_bytes()[:-5])  # as a kill would leave it
    [ckpt] = (p for p in Path(folder).glob("checkpoints/*") if torch.load(p)["global_step"] == 6)
    fit("tensorboard", ckpt, PerBatch())
    scalars = readers.tensorboard(tmp_path).scalars
    assert [step for step, _ in scalars["loss"]] == [*range(8)]
    assert [step for step, _ in scalars["batch"]] == [*range(104, 112)]
    assert len(list(Path(folder).glob("events.superseded-*"))) == 1


def test_a_state_that_is_loaded_changes_nothing_until_the_logger_starts():
    fitter = fit(True, epochs=1)
    state, before = fitter.logger.state_dict() | {"rows": 1}, readers.files_in(".")
    (logger := CSVLogger(".")).load_state_dict(state)
    assert (logger.log_dir, logger.state_dict()) == (fitter.log_dir, state)
    logger.finalize("failed")
    assert readers.files_in(".") == before
    logger.start()
    assert len(pandas.read_csv(f"{logger.log_dir}/metrics.csv")) == 1


@pytest.mark.parametrize(("version", "folders"), [(None, [0, 1]), (5, [5, 5])])
def test_loggers_leave_a_trained_run_for_a_new_one_unless_it_is_named(version, folders):
    loggers, found = [CSVLogger(".", version=version), TensorBoardLogger(".", version=version)], []
    quiet_fitter(logger=loggers).logger.log_hyperparams({"study": "a"})
    for _ in folders:
        for logger in loggers:
            logger.new_run()
        fit(loggers, epochs=1)
        found.append([logger.version for logger in loggers])
    assert found == [[number] * 2 for number in folders]
    assert "study: a" in Path(loggers[0].log_dir, "hparams.yaml").read_text()


def test_hyperparameters_logged_before_fit_do_not_hide_the_last_checkpoint():
    fit(True, epochs=1)
    (logger := CSVLogger(".")).log_hyperparams({"early": 1})
    fitter = fit(logger, "last")
    assert fitter.log_dir.endswith("version_0")
    assert "early: 1" in Path(fitter.log_dir, "hparams.yaml").read_text()
    table = pandas.read_csv(f"{fitter.log_dir}/metrics.csv")
    assert table.dropna(subset="loss").step.tolist() == [*range(8)]


@pytest.mark.parametrize("root", [".", "memory://{}"])
@pytest.mark.parametrize("epochs", [1, 2])
def test_what_is_logged_ahead_of_a_resume_leaves_no_spare_run(root, epochs, tmp_path):
    def script(note, epochs):
        loggers = [CSVLogger(root), TensorBoardLogger(root)]
        fitter = quiet_fitter(max_epochs=epochs, logger=loggers, enable_checkpointing=True)
        fitter.loggers.log_hyperparams({"early": 1})
        fitter.loggers.log_metrics({"size": len(note)}, 0)
        fitter.loggers.log_text(note, "text")
        fitter.fit(Regression(), loader(), loader(), ckpt_path="last")

    root = root.format(uuid.uuid4().hex)
    script("first", 1)
    script("second", epochs)
    assert storage.children(f"{root}/lightning_logs") == ["version_0"]
    for path in storage.files_below(root, depth=9) if root != "." else ():
        storage.copy(path, path.replace(root, "."))
    in_csv, in_events = readers.csv(tmp_path), readers.tensorboard(tmp_path)
    for seen in (in_csv, in_events):
        assert (seen.scalars["size"], len(seen.scalars["val_loss"])) == ([(0, 5)], epochs)
    assert (set(in_csv.text), in_csv.status) == ({"first", "second"}, "finished")
    folder = readers.run_folder(tmp_path)
    assert pandas.read_csv(folder / "metrics.superseded-1.csv")["size"].tolist() == [6]
    assert b"second" in (folder / "events.superseded-1").read_bytes()
    assert "early: 1" in (folder / "hparams.yaml").read_text()


def test_a_resume_leaves_the_users_files_and_an_evaluations_folder():
    fit(True, epochs=1)
    (logger := CSVLogger(".")).log_hyperparams({"early": 1})
    (own := Path(logger.log_dir, "notes.txt")).touch()
    fit(logger, "last")
    assert list(own.parent.iterdir()) == [own]

    quiet_fitter(logger=(logger := CSVLogger("."))).validate(Regression(), loader(), verbose=False)
    before = readers.files_in(folder := logger.log_dir)
    assert fit(logger, "last", epochs=3).log_dir.endswith("version_0")
    assert readers.files_in(folder) == before


def test_a_resume_keeps_the_hyperparameters_that_only_the_first_start_logged(tmp_path):
    for logger in fit(["csv", "tensorboard"], epochs=1).loggers:
        logger.log_hyperparams({"found": 3})
        logger.finalize("success")
    ckpt = "lightning_logs/version_0/checkpoints/last.ckpt"
    fit(["csv", "tensorboard"], ckpt, Regression(lr=0.5))
    for seen in (readers.csv(tmp_path), readers.tensorboard(tmp_path)):
        assert (seen.hparams["found"], seen.hparams["lr"]) == (3, 0.5)


def test_shared_loggers_describe_their_run_in_any_order():
    quiet_fitter(logger=(loggers := [CSVLogger("."), TensorBoardLogger(".")]))
    assert Path(fit(loggers[::-1], epochs=1).log_dir, "run.yaml").exists()


@trackers
def test_which_mlflow_run_is_continued(tmp_path, blank_mlflow_db):
    shutil.copy(blank_mlflow_db, tmp_path)
    first = fit(MLFlowLogger(), epochs=1)
    run_id, ckpt = first.logger.run_id, first.checkpoint_callback.last_model_path
    assert fit(MLFlowLogger("other"), ckpt).logger.run_id != run_id
    assert fit(MLFlowLogger(), epochs=1).logger.run_id != run_id

    # Its id finds its folder, though a newer one is there. A changed parameter costs no other.
    (logger := MLFlowLogger(run_id=run_id)).log_hyperparams({"new": 1})
    assert fit(logger, "last", Regression(lr=0.5)).log_dir == first.log_dir
    data = logger.experiment.get_run(run_id).data
    assert (data.params["lr"], data.tags["changed.lr"], data.params["new"]) == ("0.1", "0.5", "1")
    assert len(logger.experiment.get_metric_history(run_id, "loss")) == 8
    assert pickle.loads(pickle.dumps(logger)).run_id == run_id
    logger.finalize("success")

    logger.native.delete_run(run_id)
    with pytest.warns(UserWarning, match=f'found no run "{run_id}"'):
        assert fit(MLFlowLogger(), ckpt, epochs=3).logger.run_id != run_id


@trackers
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MLFlowLogger(tracking_uri="nowhere://x"), "nowhere://x"),
        (lambda: AimLogger(run_hash="abc"), "Cannot find Run abc"),
        (lambda: AimLogger("s3://bucket"), "local folder or an aim://"),
        (lambda: ClearMLLogger(task_id="abc"), 'no task with task_id="abc"'),
        (lambda: WandbLogger(entiti="me"), "entiti"),
        (lambda: TensorBoardLogger(os.devnull), "Cannot write logs"),
    ],
)
def test_bad_settings_fail_before_step_one(build, message):
    module = Regression()
    with pytest.raises(Exception, match=message):
        fit(build(), module=module)
    assert module.global_step == 0


def test_a_missing_tracker_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "aim", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install ".\[aim\]"'):
        Fitter(logger="aim")


def test_loggers_register_by_name_and_by_entry_point(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))
    register_logger("mine", MemoryLogger)
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\n")
    (info / "entry_points.txt").write_text("[fitlib.loggers]\ntheirs = fitlib.loggers:CSVLogger\n")
    monkeypatch.syspath_prepend(tmp_path)
    mine, theirs = Fitter(logger=["mine", "theirs"], default_root_dir="out").loggers
    assert (type(mine), theirs.save_dir) == (MemoryLogger, str(tmp_path / "out"))
    assert {"mine", "theirs", "csv"} <= set(available_loggers())
    with pytest.raises(ValueError, match="is taken"):
        register_logger("csv", MemoryLogger)


@pytest.mark.parametrize("io", [TorchCheckpointIO, AsyncCheckpointIO])
@pytest.mark.parametrize(("log_model", "expected"), [(True, [12, 12]), ("all", [4, 8, 12, 12])])
def test_checkpoints_are_uploaded_whole_though_they_were_displaced(io, log_model, expected):
    ended = threading.Event()

    class Late(CSVLogger):
        in_folder = False

        def write_file(self, path, name):
            ended.wait(120)
            super().write_file(path, name)

    callbacks = [ModelCheckpoint(save_last=True), {"on_fit_end": lambda fitter: ended.set()}]
    logger = Late(".", log_model=log_model)
    quiet_fitter(max_epochs=3, logger=logger, callbacks=callbacks, plugins=io()).fit(
        Regression(), loader()
    )
    paths = Path(logger.log_dir).glob("artifacts/checkpoints/*")
    assert sorted(torch.load(path)["global_step"] for path in paths) == expected
