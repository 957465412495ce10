"""Who may write to a folder: one live process, on this machine or another."""

import json
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fitlib.run_folder import lease


@pytest.fixture(params=["local", "memory"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"


def test_one_of_many_contenders_gets_it(folder):
    with ThreadPoolExecutor(4) as threads:
        (free,) = filter(None, threads.map(lease.take, [folder] * 4))
    assert lease.is_held(folder)
    free()
    assert not lease.is_held(folder)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_process_holds_nothing_even_before_it_is_reaped():
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            lease.take("out")
            os.write(writer, b"x")
            time.sleep(60)
        finally:
            os._exit(0)
    try:
        os.read(reader, 1)
        assert lease.take("out") is None
    finally:
        os.kill(child, 9)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    assert not lease.is_held("out")
    lease.take("out")()
    assert os.listdir("out") == []
    os.waitpid(child, 0)


@pytest.fixture
def elsewhere(monkeypatch):
    """Let a lease that is taken look like another machine's."""
    monkeypatch.setattr(lease, "BEAT", 0.02)

    def take():
        with monkeypatch.context() as there:
            there.setattr(lease, "_machine", lambda: "another")
            there.setattr(lease, "_ours", set())
            return lease.take("out")

    return take


def leave_behind(free):
    (path,) = Path("out").iterdir()
    while not (text := path.read_text()):
        pass
    free()
    path.write_text(text)
    return path


def test_another_machines_run_is_live_while_its_file_changes(elsewhere, monkeypatch):
    free = elsewhere()
    assert lease.take("out") is None
    path = leave_behind(free)
    os.utime(path, (time.time() + 3600,) * 2)  # its clock does not count
    monkeypatch.setattr(lease, "PATIENCE", 0.1)
    lease.take("out")()
    assert os.listdir("out") == []


def test_a_requeued_job_does_not_wait_for_its_earlier_self(elsewhere, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert json.loads(leave_behind(elsewhere()).read_text())["machine"] == "another"
    assert lease.is_held("out")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    lease.take("out")()
    assert "Waiting" not in capsys.readouterr().out
