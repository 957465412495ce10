"""Outages, deleted runs, sweeps and agents, with each tracker's real client and a server."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from fitlib.callbacks import ModelCheckpoint
from fitlib.loggers import AimLogger, ClearMLLogger, MLFlowLogger, WandbLogger
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter
from tests.loggers import readers, servers
from tests.loggers.servers import until
from tests.paths import ROOT

pytestmark = pytest.mark.xdist_group("trackers")

CURVE = [(step, step) for step in range(8)]
QUIET = dict.fromkeys(["x_disable_stats", "x_disable_meta", "x_disable_machine_info"], True)
QUIET["console"] = "off"


def on(*names, heavy=()):
    """Run a test against these servers, and in the heavy tests against those too."""
    slow = [pytest.param(name, marks=pytest.mark.heavy) for name in heavy]
    return pytest.mark.parametrize("server", [*names, *slow], indirect=True)


@pytest.fixture
def server(request, tmp_path, monkeypatch):
    kind = getattr(servers, request.param)
    (folder := tmp_path / "served").mkdir()
    if kind is servers.MLflow:
        shutil.copy(request.getfixturevalue("blank_mlflow_db"), folder)
    server = kind(folder) if issubclass(kind, servers.Process) else kind()
    for name, value in (server.variables() | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    if kind is servers.ClearML:  # it has read its mode once, and keeps one session
        from clearml.backend_api import Session
        from clearml.backend_interface.base import InterfaceBase

        monkeypatch.setattr(InterfaceBase, "_default_session", None)
        for owner in (InterfaceBase, Session):
            monkeypatch.setattr(owner, "_offline_mode", False)
        for name in ("api_version", "max_api_version", "server_version"):
            monkeypatch.setattr(Session, name, getattr(Session, name))
    forget_wandb()
    server.start()
    yield server
    forget_wandb()
    server.stop()


def forget_wandb():
    if "wandb" in sys.modules:  # it has read its variables once
        sys.modules["wandb"].teardown()
        sys.modules["wandb.sdk.lib.module"].unset_globals()  # a deleted run is never finished


def logger_for(kind, uri, **options):
    if kind == "Wandb":
        settings = {
            "x_file_stream_transmit_interval": 0.1,
            "x_file_stream_retry_wait_max_seconds": 1,
        }
        logger = WandbLogger(settings=settings | {"init_timeout": 5}, **options)
    elif kind == "ClearML":
        logger = ClearMLLogger(**options)
    else:
        logger = (
            AimLogger(uri, **options)
            if kind == "Aim"
            else MLFlowLogger(tracking_uri=uri, **options)
        )
    logger.interval = 0.05
    return logger


def logger_to(server, **options):
    return logger_for(type(server).__name__, server.uri, **options)


class Counting(Regression):
    def training_step(self, batch, batch_idx):
        self.log("curve", self.global_step)
        return super().training_step(batch, batch_idx)


def fit(logger, at=None, epochs=2, ckpt_path=None):
    """`at` maps steps to what is done once all before them has been tried."""

    def hook(fitter):
        if action := (at or {}).get(fitter.global_step):
            until(lambda: not len(logger._writer.outbox))
            action()

    callbacks = [ModelCheckpoint(save_last=True), {"on_window_end": hook}]
    fitter = quiet_fitter(
        max_epochs=epochs, log_every_n_steps=1, logger=logger, callbacks=callbacks
    )
    fitter.fit(Counting(), loader(), ckpt_path=ckpt_path)
    assert fitter.global_step == 4 * epochs
    return logger.run_id


def leftovers():
    return [path.name for path in Path("lightning_logs").glob("*/*Logger.[ur]*")]


def assert_whole(server, run_id, curve=CURVE):
    assert server.points(run_id, "curve") == curve
    assert float(server.hparams(run_id)["lr"]) == 0.1
    assert server.is_finished(run_id)
    assert not leftovers()


@on("ClearML", "Wandb", "Aim", heavy=["MLflow"])
def test_an_outage_in_mid_run_loses_no_point(server):
    with pytest.warns(UserWarning, match="Logger has failed: .*ConnectionError"):
        run_id = fit(logger_to(server), {2: server.stop, 5: server.start})
    assert_whole(server, run_id)


@on("ClearML", heavy=["Wandb", "Aim", "MLflow"])
def test_a_deleted_run_is_replaced_on_resume(server):
    server.delete(first := fit(logger_to(server), epochs=1))
    with pytest.warns(UserWarning, match=f'found no run "{first}"'):
        second = fit(logger_to(server), ckpt_path="last")
    assert_whole(server, second, CURVE[4:])


@on("ClearML", heavy=["Wandb", "Aim", "MLflow"])
def test_a_run_that_is_deleted_in_mid_run_is_replaced(server, monkeypatch):
    monkeypatch.setattr("fitlib.loggers.wandb_logger._ASK_EVERY", 0)
    logger = logger_to(server)
    with pytest.warns(UserWarning, match="found no run|has failed"):
        run_id = fit(logger, {3: lambda: server.delete(logger.run_id)})
    assert_whole(server, run_id, CURVE[3:])


@on("Wandb")
def test_what_went_to_a_deleted_wandb_run_before_the_next_look_goes_to_the_new_one(server):
    logger = logger_to(server)
    with pytest.warns(UserWarning, match="found no run"):
        run_id = fit(logger, {3: lambda: server.delete(logger.run_id)})
    assert_whole(server, run_id)


@on("ClearML", heavy=["Wandb", "Aim", "MLflow"])
def test_a_run_is_resumed_while_its_server_is_down(server):
    first = fit(logger_to(server), epochs=1)
    server.stop()
    with pytest.warns(UserWarning, match="Logger has failed"):
        assert fit(logger_to(server), {6: server.start}, ckpt_path="last") == first
    assert_whole(server, first)


def in_a_process(server, *arguments, **variables):
    command = [
        sys.executable,
        "-m",
        "tests.loggers.test_servers",
        type(server).__name__,
        server.uri,
    ]
    inherited = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    inherited["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *arguments], env=inherited | variables, **pipes)


def job(kind, uri, how):
    """Pause at step 3, while the test takes the server away."""
    if how == "Task.init":
        from clearml import Task

        off = {"auto_resource_monitoring": False, "auto_connect_streams": False}
        Task.init(auto_connect_frameworks={"detect_repository": False}, **off)
    importlib.import_module(kind.lower())  # which is not to count against the patience
    (logger := logger_for(kind, uri)).patience = 5.0
    with warnings.catch_warnings(action="ignore"):
        fit(logger, {3: lambda: input(f"paused {logger.run_id}\n")})


def run_with_outage(server, outage, how="plain", **variables):
    with in_a_process(server, how, **variables) as process:
        try:
            run_id = next(line for line in process.stdout if line.startswith("paused")).split()[1]
            outage()
            process.communicate("\n", timeout=100)
        finally:
            process.kill()
    assert process.returncode == 0
    return run_id


def resend(server, run_id):
    argument = {"ClearML": "task_id", "Wandb": "id", "Aim": "run_hash", "MLflow": "run_id"}
    logger_to(server, **{argument[type(server).__name__]: run_id}).resend()


@on("ClearML", heavy=["Wandb", "Aim", "MLflow"])
def test_the_process_ends_without_its_server_and_the_rest_is_sent_later(server):
    run_id = run_with_outage(server, server.stop)
    server.start()
    resend(server, run_id)
    assert_whole(server, run_id)


@on(heavy=["ClearML", "Wandb", "Aim", "MLflow"])
def test_the_process_ends_while_its_server_hangs(server):
    is_real = isinstance(server, servers.Process)
    freeze = (
        (lambda: server.signal(signal.SIGSTOP))
        if is_real
        else lambda: server.failing.update({"/": None})
    )
    run_id = run_with_outage(server, freeze)
    server.signal(signal.SIGCONT) if is_real else server.failing.clear()
    resend(server, run_id)
    assert_whole(server, run_id)


@on(heavy=["ClearML"])
@pytest.mark.parametrize("how", ["Task.init", "plain"])
@pytest.mark.parametrize("is_down", [False, True])
def test_under_an_agent_a_requeued_task_gets_the_steps_as_they_are(server, how, is_down):
    task_id = server.create(status="in_progress", last_iteration=100)
    outage = server.stop if is_down else lambda: None
    assert run_with_outage(server, outage, how, CLEARML_TASK_ID=task_id) == task_id
    assert list(server.tasks) == [task_id]
    assert server.points(task_id, "curve") == (CURVE[:3] if is_down else CURVE)
    assert server.tasks[task_id]["status"] == "in_progress"  # the agent ends it
    assert leftovers() == ["ClearMLLogger.unsent.jsonl"] * is_down


@on("ClearML")
def test_the_agents_task_is_taken_without_task_init_and_its_offset_is_not(server, monkeypatch):
    import clearml

    task_id = server.create(status="in_progress")
    (task := clearml.Task.get_task(task_id)).set_initial_iteration(100)
    assert fit(ClearMLLogger(task=task), epochs=1) == task_id
    monkeypatch.setattr(clearml.config, "_running_remotely_task_id", task_id)
    assert fit(ClearMLLogger(), ckpt_path="last") == task_id
    assert (list(server.tasks), server.points(task_id, "curve")) == ([task_id], CURVE)


@on("ClearML")
@pytest.mark.parametrize("call", ["events.add_batch", "tasks.edit"])
def test_what_clearmls_server_answers_with_an_error_is_sent_again(server, call):
    def fail():
        server.failing[call] = 500
        logger.log_hyperparams({"late": 1})

    logger = logger_to(server)
    with pytest.warns(UserWarning, match="has failed: ConnectionError.*500"):
        run_id = fit(logger, {2: fail, 5: server.failing.clear})
    assert_whole(server, run_id)
    assert server.hparams(run_id)["late"] == "1"


@on("ClearML")
def test_media_and_artifacts_reach_clearmls_servers(server):
    (logger := logger_to(server)).log_text("note", "kept", step=3)
    logger.log_table("words", {"a": ["<b>"]})
    Path("weights.bin").write_bytes(b"123")
    logger.log_artifact("weights.bin")
    logger.finalize("interrupted")
    task = server.tasks[logger.run_id]
    note, table = task["events"]
    [artifact] = task["execution"]["artifacts"]
    files = {name.rpartition("/")[2]: data for name, data in server.files.items()}
    assert files[note["url"].rpartition("/")[2]] == b"kept"
    assert files[artifact["uri"].rpartition("/")[2]] == b"123"
    assert json.loads(table["plot_str"])["data"][0]["cells"]["values"] == [["&lt;b&gt;"]]
    assert (note["iter"], task["status"]) == (3, "stopped")


def test_files_wait_for_their_store_in_order_while_scalars_go_on(tmp_path, blank_mlflow_db):
    shutil.copy(blank_mlflow_db, tmp_path)
    store, logger = tmp_path / "store", MLFlowLogger(artifact_location=f"file://{tmp_path}/store")
    logger.start()
    store.touch()  # as if its disk were not mounted

    def log():
        for step in range(2):
            Path("weights.bin").write_text(str(step))
            logger.log_artifact("weights.bin")
            logger.log_image("image", torch.ones(2, 2), step)
            logger.log_metrics({"loss": 1}, step)
        logger.finalize("success")

    with pytest.warns(UserWarning, match="file store of MLFlowLogger"):
        log()
    assert len(logger.native.get_metric_history(logger.run_id, "loss")) == 2
    store.unlink()
    MLFlowLogger(run_id=logger.run_id).resend()
    seen = readers.mlflow(tmp_path)
    assert (seen.artifacts, len(seen.images["image"])) == ({"weights.bin": b"1"}, 2)
    assert (seen.status, leftovers()) == ("FINISHED", [])


@on(heavy=["Aim"])
def test_the_users_own_writes_to_aim_outlast_an_outage(server):
    def stop():
        server.stop()
        logger.experiment.track(2.0, "own", step=1)

    logger = logger_to(server)
    with pytest.warns(UserWarning, match="AimLogger has failed"):
        run_id = fit(logger, {2: stop, 5: server.start})
    assert server.points(run_id, "own") == [(1, 2.0)]


@on(heavy=["Wandb"])
@pytest.mark.parametrize("epochs_before", [0, 1])
def test_wandb_gets_the_log_whose_end_it_has_missed(server, epochs_before, capsys):
    """Its file stream alone fails, so its own process has taken all points."""

    def fail():
        until(lambda: len(server.points(logger.run_id, "curve")) > 4 * epochs_before)
        server.failing["file_stream"] = 503

    if epochs_before:
        fit(logger_to(server), epochs=1)
    (logger := logger_to(server)).patience = 3.0
    with pytest.warns(UserWarning, match="could not end its run"):
        run_id = fit(logger, {4 * epochs_before + 3: fail}, epochs_before + 1, "last")
    assert "W&B lacks the end of wandb/run-" in capsys.readouterr().out
    server.failing.clear()
    assert fit(logger_to(server), epochs=3, ckpt_path="last") == run_id
    assert_whole(server, run_id, [(step, step) for step in range(12)])


@on(heavy=["Wandb"])
def test_the_program_may_go_on_logging_to_a_deleted_wandb_run(server, monkeypatch):
    import wandb

    monkeypatch.setattr("fitlib.loggers.wandb_logger._ASK_EVERY", 0)
    logger = logger_to(server)
    actions = {3: lambda: server.delete(logger.run_id), 6: lambda: wandb.log({"own": 1})}
    with pytest.warns(UserWarning, match="found no run"):
        assert_whole(server, fit(logger, actions), CURVE[3:])


@on(heavy=["Wandb"])
def test_the_programs_own_wandb_run_is_replaced_too(server, monkeypatch):
    import wandb

    monkeypatch.setattr("fitlib.loggers.wandb_logger._ASK_EVERY", 0)
    with wandb.init(project="mine", settings=QUIET | {"finish_timeout": 2}) as run:
        with pytest.warns(UserWarning, match="found no run"):
            run_id = fit(logger_to(server), {3: lambda: server.delete(run.id)})
        assert_whole(server, run_id, CURVE[3:])
    assert server.runs[run_id]["project"] == "mine"


@on(heavy=["Wandb"])
def test_what_wandbs_process_held_at_a_kill_is_sent_later(server):
    import psutil

    server.failing["file_stream"] = 503
    with in_a_process(server, "plain") as process:
        try:
            run_id = next(line for line in process.stdout if line.startswith("paused")).split()[1]
            [log] = Path("wandb").glob("run-*/*.wandb")
            until(lambda: log.read_bytes().count(b"curve") >= 3)
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        finally:
            process.kill()
    server.failing.clear()
    resend(server, run_id)
    assert server.points(run_id, "curve") == CURVE[:3]


@on(heavy=["Wandb"])
@pytest.mark.parametrize("begins", ["the program", "the logger"])
def test_wandbs_agent_runs_a_sweep(server, begins, monkeypatch):
    import wandb

    monkeypatch.setattr("wandb.agents.pyagent.Agent.HEARTBEAT_SLEEP_SECONDS", 0.2)
    for name in ("WANDB_ENTITY", "WANDB_PROJECT"):  # which the agent sets and leaves
        monkeypatch.setenv(name, "e")

    def trial():
        logger = logger_to(server, project="other")
        run = wandb.init(settings=QUIET) if begins == "the program" else logger.experiment
        fitter = quiet_fitter(max_epochs=1, log_every_n_steps=1, logger=logger)
        fitter.fit(Counting(lr=run.config.lr), loader())
        fitter.validate(dataloaders=loader(), verbose=False)

    server.trials = [("trial1", {"lr": 0.01}), ("trial2", {"lr": 0.02})]
    wandb.agent("e/demo/sweep", trial, count=2)
    assert list(server.runs) == ["trial1", "trial2"]
    for run_id, lr in zip(server.runs, (0.01, 0.02), strict=True):
        assert (server.points(run_id, "curve"), server.hparams(run_id)["lr"]) == (CURVE[:4], lr)
        assert len(server.points(run_id, "val_loss")) == 1
        assert (server.runs[run_id]["sweep"], server.is_finished(run_id)) == ("sweep", True)


def test_which_wandb_run_a_logger_takes():
    import wandb

    def taken(**options):
        (logger := WandbLogger(**options)).log_metrics({"loss": 0.5})
        return logger

    with wandb.init(project="mine", settings=QUIET) as run:
        loggers = [taken(), taken(project="mine"), taken(project="other")]
        for logger in loggers:
            logger.finalize("success")
        assert [logger.run_id == run.id for logger in loggers] == [True, True, False]
        assert (wandb.run, run.summary["loss"]) == (run, 0.5)
    first, second = taken(), taken()
    first.finalize("success"), second.finalize("success")
    assert first.run_id != second.run_id


def test_wandb_gets_the_command_line_without_credentials(monkeypatch):
    import wandb

    to_proto, sent = wandb.Settings.to_proto, []
    monkeypatch.setattr(
        wandb.Settings, "to_proto", lambda it: sent.append(to_proto(it)) or sent[-1]
    )
    monkeypatch.setattr(sys, "argv", given := ["train.py", "--model.hf_token", "swordfish"])
    (logger := WandbLogger()).start()
    logger.finalize("success")
    assert "--model.hf_token" in str(sent)
    assert "swordfish" not in str(sent)
    assert sys.argv is given


if __name__ == "__main__":
    job(*sys.argv[1:])
