"""When one rank goes wrong, all end, with the cause, and the run can go on exactly."""

import os
import signal
from pathlib import Path

import pytest
import torch

from fitlib.testing.pool import free_port
from fitlib.testing.suite.toys import assert_same_weights
from tests.strategies.launch.jobs import SCRIPT, TORCHRUN, Job, result

pytestmark = pytest.mark.xdist_group("faults")

#: Far below the job's own timeout, so that an end by timeout cannot pass.
PROMPTLY = 40


def fail(**settings):
    job = Job(**settings)
    job.wait_for("happened")
    return job.finish(PROMPTLY), job.output


@pytest.mark.parametrize(("rank", "start"), [(0, "popen"), (1, "popen"), (1, "fork")])
def test_an_error_ends_all_with_its_traceback(rank, start):
    status, output = fail(fault=[rank, 3, "raise"], start=start)
    assert status == 1
    assert f"Rank {rank} has failed" in output
    assert "in misbehave" in output
    assert "the user's mistake" in output


def test_a_killed_rank_ends_the_first_process():
    status, output = fail(fault=[1, 3, "SIGKILL"], noisy=True)
    assert status == 1
    assert "Rank 1 was killed by SIGKILL" in output


def test_a_killed_first_process_leaves_no_orphan_even_if_that_is_busy():
    status, _ = fail(fault=[1, 3, "sleep, and kill the other"], noisy=True)
    assert status == -signal.SIGKILL


def test_a_first_process_that_is_busy_is_ended_too():
    status, output = fail(fault=[0, 3, "sleep, and kill the other"])
    assert status == 1
    assert "Rank 1 was killed by SIGKILL" in output


def test_a_stuck_collective_times_out_and_says_where_both_ranks_are():
    job = Job("-m", "tests.strategies.launch.job", fault=[1, 3, "sleep"], timeout=4)
    assert job.finish() == 1
    assert "Rank 0 was waiting for a window's end. Not all ranks came within 4 s" in job.output
    assert "in misbehave" in job.output.partition("Rank 1 ends here")[2]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    Job(noisy=True, folder=folder).succeed()
    return result(folder=folder)["weights"]


def test_a_signal_to_any_rank_stops_and_saves_all_at_one_step(unbroken):
    cases = [(1, 3, "SIGTERM", 143), (1, 5, "Ctrl-C", -signal.SIGINT), (0, 9, "SIGUSR1", 138)]
    for rank, step, name, expected in cases:
        status, output = fail(fault=[rank, step, name], noisy=True)
        assert status == expected, output
        for words in ("Traceback", "Press Ctrl-C again"):
            assert output.count(words) == (name == "Ctrl-C"), output
        assert torch.load("saved/last.ckpt", weights_only=True)["global_step"] == step
        os.remove("happened")
    Job(noisy=True).succeed()
    assert_same_weights(result()["weights"], unbroken)


def test_torchrun_restarts_a_job_whose_rank_is_killed_to_the_same_weights(unbroken):
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    options += [f"--master-port={free_port()}"]
    job = Job(*TORCHRUN, *options, SCRIPT, fault=[1, 9, "SIGKILL"], noisy=True, every=2).succeed()
    assert Path("happened").exists()
    assert "(epoch 1, step 8)" in job.output
    assert_same_weights(result()["weights"], unbroken)
