"""What every logger promises, read back through its tracker. The six share each run."""

import io
import math
import multiprocessing.process
import os
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from fitlib.callbacks import ModelCheckpoint
from fitlib.loggers.registry import logger_for
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter
from tests.loggers import job, readers
from tests.paths import ROOT

pytestmark = pytest.mark.xdist_group("trackers")  # one process imports them

STATUSES = {
    "mlflow": {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"},
    "tensorboard": {"finished": 1, "failed": 2, "interrupted": 2},
    "wandb": {"finished": 0, "failed": 1, "interrupted": 255},
}


@pytest.fixture(autouse=True)
def _own_database(tmp_path, blank_mlflow_db):
    shutil.copy(blank_mlflow_db, tmp_path)


def status_in(name, status):
    return STATUSES.get(name, {}).get(status, status)


def run_job(root, mode):
    command = [sys.executable, "-m", "tests.loggers.job", root, mode]
    variables = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    options = {"capture_output": True, "text": True, "timeout": 280}
    done = subprocess.run(command, cwd=ROOT, env=variables, **options)
    assert done.returncode == (-signal.SIGKILL if mode == "killed" else 0), done.stderr
    assert "Logger has" not in done.stderr


@pytest.fixture(scope="module", params=["plain", "resumed", "ddp"])
def run(request, tmp_path_factory, blank_mlflow_db):
    root = tmp_path_factory.mktemp(request.param)
    if request.param != "plain":
        shutil.copy(blank_mlflow_db, root)
    if request.param == "plain":
        job.fit(root)
    elif request.param == "ddp":
        run_job(root, "ddp")
    else:  # killed after step 6, and taken up by new loggers from step 3
        run_job(root, "killed")
        assert readers.csv(root).status == "running"
        assert len(readers.csv(root).scalars["curve"]) == 6
        job.fit(root, readers.run_folder(root) / "checkpoints" / "step=3.ckpt")
    return request.param, root


@pytest.mark.parametrize("name", job.NAMES)
def test_every_kind_is_read_back_from_one_run(run, name):
    kind, root = run
    seen, ends = getattr(readers, name)(root), (3, 7)

    mean_rank = 0.5 if kind == "ddp" else 0
    assert seen.scalars["curve"] == [(step, step + mean_rank) for step in range(8)]
    assert [step for step, _ in seen.scalars["val_loss"]] == [*ends]

    assert sorted(step for step, _ in seen.images["show/image"]) == [*ends]
    for step, image in seen.images["show/image"]:
        expected = np.arange(60).reshape(3, 4, 5).transpose(1, 2, 0) + step
        np.testing.assert_array_equal(image, expected)
    [(step, plot)] = seen.images["plot"]
    assert (step, plot.shape[:2], plot[0, 0, :3].tolist()) == (7, (20, 30), [255, 0, 0])
    assert seen.audio["sound"] == [(step, (8000, [0, 32767, -32767, step])) for step in ends]
    assert seen.text["note"] == [(step, f"<b>größe</b> {step}") for step in ends]
    assert seen.tables["guesses"] == [
        (step, [["text", "score"], ["<b>*a*</b>", str(step)], ["b|c", "0.5"]]) for step in ends
    ]
    films = [(step, [(ms, f[0, 0, 0]) for ms, f in film]) for step, film in seen.videos["film"]]
    assert films == [(step, [(250, step + time) for time in range(3)]) for step in ends]
    assert seen.histograms["spread"] == [(3, [2, 1, 1]), (7, [3, 0, 1])]

    assert seen.artifacts.pop("notes/deep/a=[1].txt") == b"kept"
    steps = {n: torch.load(io.BytesIO(data))["global_step"] for n, data in seen.artifacts.items()}
    assert sorted(steps.values()) in ([3, 6], [3, 6, 8])  # a run that was resumed keeps a last one
    assert steps["checkpoints/step=3.ckpt"] == 3
    assert seen.status == status_in(name, "finished")

    assert float(seen.hparams["lr"]) == 0.1
    assert (int(seen.hparams["model/depth"]), seen.hparams["model/act"]) == (3, "ReLU()")
    assert (str(seen.hparams["seed"]), str(seen.hparams["limit"])) == (str(2**70), "inf")
    assert seen.hparams["huge"].startswith("y" * 900)
    assert seen.hparams["api_key"] == "***"
    assert "a/b" in seen.hparams.values()

    # Odd names stay apart, and neither they nor NaN take other values with them.
    odd = {key: points for key, points in seen.scalars.items() if [s for s, _ in points] == [1]}
    assert math.isnan(odd.pop("bad")[0][1])
    assert odd.pop("worse")[0][1] < -1e308
    assert sorted(value for [(_, value)] in odd.values()) == sorted(job.ODD.values())


def test_the_folder_is_shared_and_holds_nothing_unsent(run):
    kind, root = run
    names = {path.name for path in readers.run_folder(root).iterdir()}
    assert not [name for name in names if name.endswith(".jsonl") or name.startswith(".staged")]
    assert {"run.yaml", "rank_0.log"} <= names
    assert ("run.1.yaml" in names, "rank_1.log" in names) == (kind == "resumed", kind == "ddp")


@pytest.mark.parametrize("status", ["failed", "interrupted"])
def test_the_queue_is_drained_and_the_status_kept_when_training_ends_badly(status, tmp_path):
    def end(fitter):
        if fitter.global_step == 2 and status == "failed":
            raise ZeroDivisionError
        if fitter.global_step == 2:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(ZeroDivisionError if status == "failed" else SystemExit):
        job.fit(tmp_path, callbacks=[{"on_window_end": end}])
    for name in job.NAMES:
        seen = getattr(readers, name)(tmp_path)
        assert seen.scalars["curve"] == [(0, 0), (1, 1)], name
        assert seen.status == status_in(name, status), name


def test_no_tracker_patches_torch_takes_signals_or_draws_random_numbers(tmp_path):
    def watched():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        patchable = [torch.save, torch.load, os.fork, sys.exit, sys.excepthook, sys.stdout]
        return [*patchable, multiprocessing.process.BaseProcess.run, *map(kind_of, handlers)]

    def kind_of(handler):
        return getattr(handler, "__func__", handler)

    def fit(logger):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        module, inside = job.Everything(dropout=0.5), []
        look = {"on_train_end": lambda fitter: inside.extend(watched())}
        quiet_fitter(logger=logger, max_epochs=2, callbacks=look).fit(module, loader())
        return module, inside, (random.random(), np.random.rand(), torch.rand(()))

    plain, with_trackers = fit(False), fit(job.NAMES)
    assert_same_weights(with_trackers[0], plain[0])
    assert with_trackers[1:] == plain[1:]


@pytest.mark.parametrize("name", job.NAMES)
def test_a_warm_start_begins_a_run_and_a_test_goes_on_in_it(name, caplog):
    def fit(module):
        fitter = quiet_fitter(logger=name, max_epochs=1, callbacks=ModelCheckpoint())
        fitter.fit(module, loader())
        return fitter

    first, module = fit(Regression()), Regression()
    module.load_weights(first.checkpoint_callback.best_model_path)
    second = fit(module)
    assert second.log_dir.endswith("version_1")
    run_id = second.logger.run_id
    assert run_id != first.logger.run_id or name in ("csv", "tensorboard")
    second.test(module, loader(), verbose=False)
    assert "Force-releasing" not in caplog.text  # Aim's lock, which the first call has released
    assert second.logger.run_id == run_id
    assert second.logger.version == (run_id if name in ("mlflow", "wandb") else 1)


@pytest.mark.parametrize(
    ("name", "kind", "use"),
    [
        ("tensorboard", "SummaryWriter", lambda it, _: it.add_scalar("own", 2.0, 1)),
        ("mlflow", "MlflowClient", lambda it, run_id: it.log_metric(run_id, "own", 2.0, step=1)),
        ("aim", "Run", lambda it, _: it.track(2.0, "own", step=1)),
        ("wandb", "Run", lambda it, _: it.log({"own": 2.0, "trainer/global_step": 1})),
        ("clearml", "Task", lambda it, _: it.get_logger().report_scalar("own", "own", 2.0, 1)),
    ],
)
def test_experiment_is_the_native_object_of_the_same_run(name, kind, use, tmp_path):
    def hook(fitter):
        assert kind in [each.__name__ for each in type(fitter.logger.experiment).__mro__]
        use(fitter.logger.experiment, fitter.logger.run_id)

    fitter = quiet_fitter(logger=name, max_epochs=1, callbacks={"on_train_end": hook})
    fitter.fit(Regression(), loader(), loader())
    scalars = getattr(readers, name)(tmp_path).scalars
    assert (scalars["own"], len(scalars["val_loss"])) == ([(1, 2.0)], 1)


@pytest.mark.parametrize("name", job.NAMES)
def test_other_ranks_write_nothing(name, monkeypatch, tmp_path):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("NODE_RANK", "1")
    logger = logger_for(name, ".")
    logger.log_hyperparams({"a": 1})
    logger.log_metrics({"a": 1})
    logger.log_image("a", torch.ones(2, 2))
    logger.experiment.any.call(1)
    logger.finalize("success")
    assert os.listdir(tmp_path) == ["mlflow.db"]
