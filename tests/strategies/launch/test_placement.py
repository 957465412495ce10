"""What is settled before any process starts."""

import pytest

from fitlib import Fitter
from fitlib_strategies import DDPStrategy, SingleDeviceStrategy
from fitlib_strategies.launch.cluster import first_host, launched_placement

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
