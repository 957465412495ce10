"""What is settled before any process starts."""

import os

import pytest
import torch

from fitlib import Fitter
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter
from fitlib_strategies import DDPStrategy, SingleDeviceStrategy
from fitlib_strategies.launch import network
from fitlib_strategies.launch.cluster import Placement, first_host, launched_placement

SRUN = {"SLURM_NTASKS": 8, "SLURM_NNODES": 2, "SLURM_PROCID": 5, "SLURM_LOCALID": 1}
SRUN |= {"SLURM_NODEID": 1, "SLURM_JOB_ID": 123456, "SLURM_NODELIST": "gpu[07-08]"}
TORCHRUN = {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}


@pytest.fixture
def variables(monkeypatch):
    def set_all(values):
        for name, value in values.items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a,b", "a"), ("gpu[03-05,09],cpu1", "gpu03"), ("r[1-2]n[7,9].x,b", "r1n7.x"), ("a-1", "a-1")],
)
def test_the_first_host_of_a_slurm_list(hosts, first):
    assert first_host(hosts) == first


def test_a_task_of_srun_finds_its_place(variables):
    variables(SRUN | {"SLURM_STEP_ID": 0, "ENVIRONMENT": "BATCH"})
    fitter = Fitter(strategy="ddp", accelerator="cpu", devices=4, num_nodes=2)
    assert (fitter.global_rank, fitter.local_rank, fitter.node_rank, fitter.world_size) == (
        5,
        1,
        1,
        8,
    )
    assert (launched_placement().address, launched_placement().port) == ("gpu07", 18456)


@pytest.mark.parametrize("shell", [{"ENVIRONMENT": "BATCH"}, {"SLURM_JOB_NAME": "interactive"}])
def test_a_batch_script_or_shell_is_no_task(variables, shell):
    variables(SRUN | shell)
    assert launched_placement() is None


def place_of(**options):
    fitter = Fitter(accelerator="cpu", **options)
    return fitter.global_rank, fitter.world_size, fitter.local_rank, fitter.node_rank


@pytest.mark.parametrize("name", ["interactive", "bash"])
def test_the_tasks_of_a_step_are_ranks_whatever_their_job_is_called(variables, name):
    variables(SRUN | {"SLURM_JOB_NAME": name, "SLURM_STEP_ID": 3})
    assert place_of() == (5, 8, 1, 1)
    variables({"SLURM_STEP_NUM_TASKS": 6, "SLURM_STEP_NUM_NODES": 1, "SLURM_NODEID": 0})
    assert (launched_placement().size, launched_placement().address) == (6, "127.0.0.1")
    assert launched_placement().port != 18456  # that of step 0, which may still run
    variables({"SLURM_STEP_ID": 4294967290})  # the shell that salloc opens
    assert launched_placement() is None


@pytest.mark.parametrize(
    "names",
    [
        [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
        ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
        ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE"],
    ],
    ids=["openmpi", "mpich", "deepspeed"],
)
def test_a_launcher_inside_a_slurm_job_gives_the_place(variables, names):
    variables(SRUN | {"SLURM_STEP_ID": 0} | dict(zip(names, (4, 6, 0, 2), strict=True)))
    assert place_of() == (4, 6, 0, 2)


def test_num_nodes_says_how_ranks_are_spread_where_the_launcher_does_not(variables):
    variables({"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 1})
    assert place_of(num_nodes=2) == (3, 4, 1, 1)


def test_ranks_that_were_dealt_to_the_machines_in_turn_find_that_out(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    store = torch.distributed.HashStore()
    for rank in (0, 1, 3, 4, 5):
        store.set(f"machine/{rank}", f"127.0.0.1 {rank // 3}")
    place = network.locate(Placement(2, 6, 0, 6, 0, "127.0.0.1", 1, guessed=True), store)
    assert (place.node_rank, place.local_size) == (2, 2)
    assert "NCCL_SOCKET_IFNAME" not in os.environ


def test_a_lone_fitter_under_a_launcher_says_that_it_trains_a_copy(variables, capsys):
    variables(TORCHRUN)
    quiet_fitter(devices=1, max_steps=1).fit(Regression(), loader())
    assert "process 1 of 2 that a launcher has started" in capsys.readouterr().out


def test_auto_takes_ddp_for_several_devices_or_under_a_launcher(variables):
    assert type(Fitter(accelerator="cpu").strategy) is SingleDeviceStrategy
    assert type(Fitter(accelerator="cpu", devices=2).strategy) is DDPStrategy
    variables(TORCHRUN)
    assert Fitter(accelerator="cpu").world_size == 2
    assert Fitter(accelerator="cpu", devices=1).world_size == 1


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (TORCHRUN, {"devices": 3}, "has 2 rank.*devices=3"),
        (TORCHRUN, {"devices": 2, "num_nodes": 2}, "num_nodes=2. Make them agree"),
        (TORCHRUN | {"RANK": "one"}, {}, 'RANK="one" must be a whole number'),
        ({}, {"num_nodes": 2}, "set MASTER_ADDR, MASTER_PORT, NODE_RANK"),
        ({}, {"devices": 2, "sync_batchnorm": True}, "sync_batchnorm=True needs GPUs"),
    ],
)
def test_what_does_not_fit_is_refused(variables, given, options, message):
    variables(given)
    with pytest.raises(ValueError, match=message):
        Fitter(strategy="ddp", accelerator="cpu", **options)
