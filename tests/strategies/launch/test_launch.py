"""However the ranks are started, one script gives the plain loop's result."""

import contextlib
import ipaddress
import os
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch

from fitlib.testing.pool import free_port
from tests.paths import ROOT
from tests.strategies.launch.jobs import (
    SCRIPT,
    TORCHRUN,
    Job,
    assert_matches_the_plain_loop,
    result,
)


def prepared_by():
    return sorted(set(Path("prepared").read_text().split()))


def test_a_script_starts_its_own_ranks_and_makes_several_calls():
    job = Job().succeed()
    assert_matches_the_plain_loop(2)
    assert Path("pid-0").read_text() == str(job.process.pid)
    assert Path("prepared").read_text() == "0\n" * 3  # once for each call
    assert job.output.count("Training stopped") == 1
    assert torch.equal(result(0)["split"], result(1)["split"])


def test_a_module_run_with_dash_m_and_a_later_failure_of_another_rank():
    assert Job("-m", "tests.strategies.launch.job", fails_last=1).finish() == 7
    assert_matches_the_plain_loop(2)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_ranks_that_last_for_one_call(start):
    Job(start=start).succeed()
    assert_matches_the_plain_loop(2, writers=[0])
    assert not Path("result-1.pt").exists()


def test_two_machines_under_torchrun():
    options = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    options += [f"--master-port={free_port()}"]
    fitter, loopback = {"devices": 2, "num_nodes": 2}, {"GLOO_SOCKET_IFNAME": "lo"}
    jobs = [
        Job(*TORCHRUN, *options, f"--node-rank={node}", SCRIPT, fitter=fitter, variables=loopback)
        for node in range(2)
    ]
    assert [job.finish(240) for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert_matches_the_plain_loop(4)
    assert prepared_by() == ["0", "2"]


def test_two_machines_that_each_start_their_own_ranks():
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    fitter = {"devices": 1, "num_nodes": 2}
    jobs = [Job(fitter=fitter, variables=shared | {"NODE_RANK": node}) for node in range(2)]
    assert [job.finish() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert_matches_the_plain_loop(2)
    assert prepared_by() == ["0", "1"]


def test_accelerate_launch():
    # This flag is accelerate's only way to start local ranks without MPI, on CPUs too.
    options = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"]
    options += [f"--main_process_port={free_port()}"]
    variables = {"HF_HUB_OFFLINE": 1, "HF_HOME": os.getcwd()}
    Job(
        "-m", "accelerate.commands.launch", *options, SCRIPT, fitter={}, variables=variables
    ).succeed()
    assert_matches_the_plain_loop(2)


def test_the_variables_of_srun():
    shared = {"SLURM_NTASKS": 2, "SLURM_NNODES": 1, "SLURM_NODEID": 0, "SLURM_STEP_ID": 0}
    shared |= {"SLURM_JOB_ID": 42, "SLURM_NODELIST": "localhost", "MASTER_PORT": free_port()}
    jobs = [
        Job(variables=shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in range(2)
    ]
    assert [job.finish() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert_matches_the_plain_loop(2)


def listening_addresses(pids):
    sockets = set()
    for descriptor in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(descriptor))
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in sockets:
                raw = bytes.fromhex(row[1].split(":")[0])
                yield ipaddress.ip_address(
                    b"".join(raw[i : i + 4][::-1] for i in range(0, len(raw), 4))
                )


def test_a_run_on_one_machine_listens_on_loopback_only():
    job = Job(fault=[1, 2, "sleep"])
    try:
        job.wait_for("happened")
        addresses = list(listening_addresses(job.members()))
    finally:
        job.kill()
    assert len(addresses) >= 3  # the store, and gloo on each rank
    assert all(address.is_loopback for address in addresses), addresses


def test_a_real_notebook():
    cells = [
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\nfrom fitlib.testing.suite.toys import *",
        "class Here(Regression): pass\nmodule = Here()",
        "try: quiet_fitter(strategy='ddp', accelerator='cpu', devices=2, max_epochs=1)"
        ".fit(module, loader())\nexcept RuntimeError as error: print(error)",
        "fitter = quiet_fitter(strategy='ddp_notebook', devices=2, accelerator='cpu',"
        " max_epochs=2)",
        "fitter.fit(module, loader(37, 3))\nfitter.save_checkpoint('here.ckpt')",
        "print(len(fitter.predict(module, loader(11, 2))))",
        "from fitlib.testing.suite.oracle import *\nwindows = chunks(list(loader(37, 3)), 2) * 2",
        "assert_same_weights(module.net, plain_loop(windows), WITHIN)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=120).execute()
    assert 'Use strategy="ddp_notebook"' in notebook.cells[2].outputs[0].text
    assert notebook.cells[5].outputs[0].text == "6\n"
    assert torch.load("here.ckpt", weights_only=True)["global_step"] == 14
