"""Launchers and networks that CI lacks. They need Debian's openmpi-bin and iproute2, and root."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fitlib.testing.pool import free_port
from tests.strategies.launch.jobs import SCRIPT, Job, assert_matches_the_plain_loop, result

pytestmark = pytest.mark.heavy


def test_mpirun_needs_no_variables_on_one_machine():
    mpirun = ["mpirun", "-n", 2, "--oversubscribe", *["--allow-run-as-root"] * (os.geteuid() == 0)]
    mpirun += ["--mca", "oob_tcp_if_include", "lo"]
    Job(launcher=mpirun, fitter={}).succeed()
    assert_matches_the_plain_loop(2)


@pytest.fixture
def machines():
    """Two network namespaces with a cable between them. Gives the prefix that runs in each."""
    names = [f"fitlib{os.getpid()}{letter}" for letter in "ab"]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"-n {names[0]} link add wire0 type veth peer name wire1 netns {names[1]}")
        for number, name in enumerate(names):
            ip(f"-n {name} address add 10.77.0.{number + 1}/24 dev wire{number}")
            ip(f"-n {name} link set wire{number} up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def assert_one_run_on_two_machines(jobs, ranks):
    try:
        assert [job.finish(280) for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    finally:
        jobs[1].kill()
    assert_matches_the_plain_loop(ranks)
    found = [(result(rank)["machine"], result(rank)["nccl"]) for rank in range(ranks)]
    assert found == [(rank * 2 // ranks, None) for rank in range(ranks)]


def test_two_machines_find_their_interfaces_though_the_first_knows_itself_by_loopback(machines):
    jobs = [
        Job(
            launcher=machine,
            fitter={"devices": 2, "num_nodes": 2},
            variables={"MASTER_ADDR": address, "MASTER_PORT": 29500, "NODE_RANK": node},
        )
        for node, (machine, address) in enumerate(
            zip(machines, ["127.0.1.1", "10.77.0.1"], strict=True)
        )
    ]
    assert_one_run_on_two_machines(jobs, 4)


def test_two_machines_that_are_told_only_their_ranks(machines):
    shared = {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": 29500, "WORLD_SIZE": 2, "LOCAL_RANK": 0}
    jobs = [
        Job(launcher=machine, fitter={}, variables=shared | {"RANK": rank})
        for rank, machine in enumerate(machines)
    ]
    assert_one_run_on_two_machines(jobs, 2)


def test_deepspeeds_launcher_on_two_machines(machines):
    from deepspeed.launcher.runner import encode_world_info

    launch = ["-m", "deepspeed.launcher.launch", "--master_addr=10.77.0.1"]
    launch += [
        f"--master_port={free_port()}",
        f"--world_info={encode_world_info({'a': [0], 'b': [0]})}",
    ]
    settings = {"fitter": {}, "variables": {"DS_ACCELERATOR": "cpu"}}
    jobs = [
        Job(*launch, f"--node_rank={node}", SCRIPT, launcher=machine, **settings)
        for node, machine in enumerate(machines)
    ]
    assert_one_run_on_two_machines(jobs, 2)


def test_ranks_start_through_a_program_that_runs_python_as_its_child():
    """That is what `sys.executable` is in a virtual environment on Windows."""
    Path("python").write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    Path("python").chmod(0o755)
    Path("script.py").write_text(
        "import os, runpy, sys; sys.executable = os.path.abspath('python')\n"
        f"runpy.run_path({SCRIPT!r}, run_name='__main__')"
    )
    Job("script.py").succeed()
    assert_matches_the_plain_loop(2)
    shutil.rmtree("saved")
    killed = Job("script.py", fault=[1, 3, "sleep, and kill the other"])
    assert killed.finish() == -signal.SIGKILL  # and it leaves no orphan


def test_a_stuck_first_process_of_forked_ranks_is_ended():
    job = Job(fault=[0, 3, "sleep"], timeout=4, start="fork")
    assert job.finish() == 1
    assert "in misbehave" in job.output.partition("Rank 0 ends here")[2]
