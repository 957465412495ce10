"""Signals, sent to real processes and to this one."""

import contextlib
import csv
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGINT, SIGTERM, SIGUSR1

import pytest

from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import (
    MemoryLogger,
    Regression,
    assert_same_weights,
    loader,
    quiet_fitter,
)
from tests.checkpoint.runs import fit, plain_weights, step_of, steps_in
from tests.checkpoint.signalled_run import Pausing
from tests.paths import ROOT

RUN = Path("lightning_logs/version_0")


@contextlib.contextmanager
def started(*arguments):
    """Start the script in a session of its own. pytest's time limit covers the reads."""
    with subprocess.Popen(
        [sys.executable, "-m", "tests.checkpoint.signalled_run", *arguments],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise


def await_line(process, text):
    seen = []
    while text not in (line := process.stdout.readline()):
        assert line, "".join(seen)
        seen.append(line)


def assert_resumes_to_the_plain_loop():
    module = Pausing()
    fitter = quiet_fitter(max_epochs=2, enable_checkpointing=True, logger=True)
    fitter.fit(module, loader(48), loader(48), ckpt_path="last")
    assert fitter.ckpt_path is not None
    assert_same_weights(module, plain_weights(24, count=48))


@pytest.mark.parametrize(
    ("number", "status", "pause", "step", "arguments"),
    [
        (SIGTERM, 143, "step 2", 2, "--data workers"),
        (SIGUSR1, 138, "step 14", 14, "--data workers --persistent --background"),
        (SIGINT, -SIGINT, "step 2", 2, "--data workers --persistent"),
        (SIGTERM, 143, "validation", 12, "--data workers --persistent"),
        (SIGTERM, 143, "step 2", 2, "--data stream --persistent"),
    ],
)
def test_a_signal_to_the_whole_group_finishes_saves_and_exits(
    number, status, pause, step, arguments
):
    with started("--pause", pause, *arguments.split()) as process:
        await_line(process, "paused")
        os.killpg(process.pid, number)
        # The output ends only when the workers, which share it, are gone too.
        output, _ = process.communicate("\n", timeout=120)
    assert process.returncode == status, output
    assert f"Got {number.name}, and stopped at step {step}." in output
    assert "Error" not in output
    assert step_of(RUN / "checkpoints/last.ckpt") == step
    with open(RUN / "metrics.csv") as file:
        assert sum(bool(row["loss"]) for row in csv.DictReader(file)) == step
    if "stream" not in arguments:
        assert_resumes_to_the_plain_loop()


def test_a_second_ctrl_c_stops_a_run_that_is_stuck():
    with started("--data", "stuck") as process:
        await_line(process, "paused")
        os.killpg(process.pid, SIGINT)
        await_line(process, "Press Ctrl-C again")
        os.killpg(process.pid, SIGINT)
        output, _ = process.communicate(timeout=120)
    assert process.returncode == -SIGINT, output
    assert steps_in(RUN / "checkpoints") == {}


def test_a_process_that_dies_in_mid_write_leaves_a_whole_last_file():
    with started("--pause", "write") as process:
        output, _ = process.communicate(timeout=120)
    assert process.returncode == -signal.SIGXFSZ, output
    assert [path.stat().st_size for path in RUN.glob("checkpoints/.*")] == [9000]
    assert step_of(RUN / "checkpoints/last.ckpt") == 12
    assert_resumes_to_the_plain_loop()
    assert steps_in(RUN / "checkpoints") == {"epoch=1-step=24.ckpt": 24, "last.ckpt": 24}


@pytest.fixture
def earlier_handler():
    def handler(number, frame):
        raise AssertionError("fit did not take the signal")

    before = {number: signal.signal(number, handler) for number in (SIGINT, SIGTERM, SIGUSR1)}
    yield handler
    assert [signal.signal(*pair) for pair in before.items()] == [handler] * 3


def sending(*numbers, hook="on_train_batch_start", step=2):
    def send(fitter):
        for number in numbers if fitter.global_step == step else ():
            signal.raise_signal(number)

    return {hook: send}


@pytest.mark.usefixtures("earlier_handler")
class TestInThisProcess:
    """The fixture checks that the earlier handlers are back after each."""

    def test_ctrl_c_finishes_the_window_and_the_fitter_can_go_on(self):
        module, logger = Regression(), MemoryLogger()
        saver = ModelCheckpoint("out", "{epoch}")
        fitter = quiet_fitter(max_epochs=2, callbacks=[saver, sending(SIGINT)], logger=logger)
        with pytest.raises(KeyboardInterrupt):
            fitter.fit(module, loader())
        assert (steps_in("out"), logger.statuses) == ({"last.ckpt": 3}, ["interrupted"])
        fitter.fit(module, loader(), ckpt_path="last")
        assert_same_weights(module, plain_weights(8))
        assert steps_in("out") == {"epoch=1.ckpt": 8, "last.ckpt": 8}

    def test_a_window_of_several_batches_is_finished_despite_repeated_sigterm(self):
        callbacks = [ModelCheckpoint("out"), sending(SIGTERM, SIGTERM, step=0)]
        with pytest.raises(SystemExit, match="143"):
            fit(callbacks, max_epochs=1, accumulate_grad_batches=3)
        assert steps_in("out") == {"last.ckpt": 1}

    def test_a_second_ctrl_c_saves_nothing(self):
        with pytest.raises(KeyboardInterrupt):
            fit([ModelCheckpoint("out"), sending(SIGINT, SIGINT)], max_epochs=1)
        assert steps_in("out") == {}

    @pytest.mark.parametrize(("hook", "step"), [("on_fit_start", 0), ("on_fit_end", 4)])
    def test_a_signal_before_or_after_training_keeps_its_status(self, hook, step):
        with pytest.raises(SystemExit, match="138"):
            fit([sending(SIGUSR1, hook=hook, step=step)], max_epochs=1)
        assert step_of("checkpoints/last.ckpt") == step
        assert_same_weights(fit([], max_epochs=2, ckpt_path="last").model, plain_weights(8))

    def test_with_checkpointing_off_the_run_says_that_nothing_is_saved(self, capsys):
        with pytest.raises(SystemExit, match="143"):
            fit([sending(SIGTERM)], max_epochs=1, enable_checkpointing=False)
        assert "nothing is saved" in capsys.readouterr().out
        assert os.listdir() == []

    def test_off_the_main_thread_no_handler_is_installed(self, earlier_handler):
        seen = []
        look = {"on_train_end": lambda fitter: seen.append(signal.getsignal(SIGTERM))}
        with ThreadPoolExecutor(1) as pool:
            fitter = pool.submit(fit, [look], max_epochs=1).result()
        assert seen == [earlier_handler]
        assert_same_weights(fitter.model, plain_weights(4))
