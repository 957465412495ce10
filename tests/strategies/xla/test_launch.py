"""A process for each device, as far as CPU devices allow."""

import os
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


@pytest.mark.exhaustive
def test_a_script_starts_a_process_for_each_device():
    Job(SCRIPT, mode="own").succeed()
    assert_matches_the_plain_loop(2)


NOTEBOOK = """
import signal, sys
sys.ps1 = ">>> "
from tests.strategies.xla.job import *

def interrupt(fitter):
    if (fitter.global_rank, fitter.global_step) == (1, 2):
        signal.raise_signal(signal.SIGTERM)

try:
    start_own_ranks(callbacks={"on_window_end": interrupt}, logger=False)
except SystemExit:
    start_own_ranks()
"""


def test_a_notebooks_ranks_save_at_a_signal_and_stay_for_its_next_calls():
    Job("-c", NOTEBOOK).succeed()
    assert torch.load("checkpoints/last.ckpt", weights_only=True)["global_step"] in (2, 3)
    assert_matches_the_plain_loop(2, writers=[0])


@pytest.fixture
def tpu(monkeypatch, own_variables):
    """Four chips that nothing has used. torch_xla reads the rest from variables, as on GKE."""
    from torch_xla._internal import tpu

    monkeypatch.setattr(tpu, "num_available_chips", lambda: 4)
    monkeypatch.setattr(runtime, "has_started", lambda: False)
    os.environ.update(PJRT_DEVICE="TPU", TPU_SKIP_MDS_QUERY="1", TPU_WORKER_ID="0")
    os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.update(TPU_HOST_BOUNDS="1,1,1", TPU_CHIPS_PER_HOST_BOUNDS="2,2,1")
    return tpu


def test_every_chip_of_a_machine_or_pod_gets_a_rank(tpu):
    assert [quiet_fitter(strategy="xla", devices=n).world_size for n in ("auto", 1)] == [4, 1]
    os.environ.update(TPU_WORKER_HOSTNAMES="a.invalid,b.invalid,c.invalid", TPU_WORKER_ID="2")
    fitter = quiet_fitter(strategy="xla")
    assert (fitter.global_rank, fitter.world_size, fitter.node_rank) == (8, 12, 2)
    assert fitter.strategy.group.place.address == "a.invalid"
    with pytest.raises(ValueError, match="3 machines would train a model of its own"):
        quiet_fitter(strategy="xla", devices=1)
    with pytest.raises(ValueError, match=r"3 machine\(s\) with 4 chip"):
        quiet_fitter(strategy="xla", devices=2)


def test_kaggles_variables_for_one_process_make_way(tpu, monkeypatch):
    from torch_xla._internal import pjrt

    monkeypatch.setattr(pjrt, "initialize_multiprocess", tpu.configure_topology)  # its first half
    os.environ.update(TPU_PROCESS_ADDRESSES="local", CLOUD_TPU_TASK_ID="0")
    runtime.join_replicas(3, 4)
    assert len(os.environ["TPU_PROCESS_ADDRESSES"].split(",")) == 4
    assert os.environ["CLOUD_TPU_TASK_ID"] == os.environ["TPU_VISIBLE_CHIPS"] == "3"


@targets("xla_zero1")
def test_ranks_compile_the_same_graphs_for_any_shares_and_for_a_filler(on):
    import torch_xla

    class Weighted(Regression):
        def loss_weight(self, batch):
            return batch[0][0, 0].item()

        def backward(self, loss):
            loss.backward()
            graphs.append(torch_xla._XLAC._get_graph_hash([p.grad for p in self.parameters()]))

    graphs = []
    batches = [(torch.full((3, 4), float(n)), torch.ones(3, 1)) for n in (4, 2, 1, 1, 3)]
    fitter = on.fitter(max_epochs=1, accumulate_grad_batches=2)
    fitter.fit(Weighted(), batches)
    assert len(graphs) == 3
    assert fitter.strategy.group.gather(graphs, "the graphs") == [graphs, graphs]
