"""A process for each device, as far as CPU devices allow."""

from pathlib import Path

import pytest
import torch

from fitlib.testing.suite.toys import Regression, loader, quiet_fitter
from fitlib_strategies.xla import runtime
from tests.strategies.launch.jobs import TORCHRUN, Job, assert_matches_the_plain_loop
from tests.strategies.xla.probes import targets

pytestmark = pytest.mark.xla

SCRIPT = Path(__file__).with_name("job.py")


def test_torchrun_refuses_to_train_on_devices_that_are_not_connected():
    local = ["--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    job = Job(*TORCHRUN, *local, "--local-addr", "127.0.0.1", SCRIPT)
    assert job.finish() != 0
    assert "2 processes, but their XLA devices are not connected" in job.output
    assert not Path("lightning_logs").exists()


@targets("xla_zero1")
def test_a_sum_that_comes_back_unchanged_is_refused_too(on):
    """This runs torch_xla's real all-reduce, which reaches no other process here."""
    real, runtime.replica_count = runtime.replica_count, lambda: 2
    on.fitter()  # starts the runtime
    try:
        with on.raises(RuntimeError, "a sum of ones across them gives 1"):
            quiet_fitter(strategy="xla", max_epochs=1).fit(Regression(), loader())
    finally:
        runtime.replica_count = real


def test_torch_xlas_all_reduce_compiles_and_runs_for_one_replica(monkeypatch):
    monkeypatch.setenv("XLA_ALWAYS_ALLREDUCE", "1")
    device = quiet_fitter(strategy="xla").strategy.root_device
    tensors = [torch.arange(3.0).to(device), torch.ones(2, 2).to(device)]
    runtime.all_reduce(tensors)
    assert [tensor.tolist() for tensor in tensors] == [[0, 1, 2], [[1, 1], [1, 1]]]


def test_a_machine_without_a_tpu_does_not_look_for_a_topology(monkeypatch):
    quiet_fitter(strategy="xla")
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    with pytest.raises(RuntimeError, match="no TPU chips"):
        runtime.join_replicas(0, 2)


def test_torch_xla_launch_trains_on_one_device():
    Job(SCRIPT).succeed()
    assert_matches_the_plain_loop(1)


def test_torch_xla_launch_is_refused_where_it_runs_threads():
    job = Job(SCRIPT, variables={"CPU_NUM_DEVICES": 2})
    assert job.finish() != 0
    assert "a thread for each device here, and threads share" in job.output


def test_ranks_that_know_only_their_ordinals_find_each_other_through_the_devices():
    shared = {"PJRT_LOCAL_PROCESS_COUNT": 2, "GLOO_SOCKET_IFNAME": "lo"}
    jobs = [
        Job(SCRIPT, mode="stand-in", variables=shared | {"PJRT_LOCAL_PROCESS_RANK": rank})
        for rank in range(2)
    ]
    try:
        assert [job.finish() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    finally:
        jobs[1].kill()
    assert_matches_the_plain_loop(2)
    assert ["Training stopped" in job.output for job in jobs] == [False, True]


@targets("xla_zero1")
def test_settings_that_contradict_the_launch_are_refused(on):
    with pytest.raises(ValueError, match="has 2 ranks, 2 on each machine.*devices=3"):
        on.fitter(devices=3)
    with pytest.raises(ValueError, match="without a launcher"):
        quiet_fitter(strategy="xla_spmd")
