"""A run's folder: who gets it, whose it is, and which of its files is the newest."""

import argparse
import os
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fitlib.callbacks import ModelCheckpoint
from fitlib.run_folder.choice import FolderChoice
from fitlib.run_folder.files import checkpoints_in, free_name
from fitlib.run_folder.folder import RunFolder
from fitlib.run_folder.identity import comparable
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"


def test_a_folder_keeps_the_id_of_the_run_that_claimed_it(root):
    assert RunFolder.at(root).id is None
    assert RunFolder(root).reserve()
    claimed = RunFolder(root).claim()
    assert len(claimed.id) == 32
    assert RunFolder.at(root) == RunFolder(root).claim() == claimed
    assert not RunFolder(root).reserve()


def test_runs_that_guessed_the_same_folder_get_one_each(root, monkeypatch):
    write = RunFolder.write
    monkeypatch.setattr(RunFolder, "write", lambda *args: (time.sleep(0.01), write(*args)))
    choices = [FolderChoice(root, None) for _ in range(8)]
    assert {choice.version for choice in choices} == {0}
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(FolderChoice.claim, choices))
    assert len({choice.version for choice in choices}) == 8
    assert all(RunFolder.at(choice.folder.path) == choice.folder for choice in choices)


def test_a_set_compares_alike_in_any_order_and_inside_any_config():
    found = [comparable({"config": argparse.Namespace(ids=ids)}) for ids in ({0, 8}, {8} | {0})]
    assert found == [{"config.ids": "[0, 8]"}] * 2


def test_a_free_name_has_the_first_free_number(root):
    folder, names = RunFolder(root), []
    for _ in range(3):
        names.append(folder.free_name("run.yaml"))
        folder.write(names[-1], "")
    assert names == ["run.yaml", "run.1.yaml", "run.2.yaml"]
    assert free_name(folder.file("events"), "-v", first=1) == folder.file("events-v1")


def test_checkpoints_are_ordered_by_their_seals_and_know_their_run():
    def train():
        saver = ModelCheckpoint(filename="{step}", save_top_k=-1)
        fitter = quiet_fitter(max_epochs=3, logger=True, callbacks=saver)
        fitter.fit(Regression(), loader())
        return RunFolder.at(fitter.log_dir)

    run, other = train(), train()
    paths = [os.path.join(run.checkpoint_folder, f"step={step}.ckpt") for step in (12, 8, 4)]
    for seconds, path in enumerate(paths):  # as copying in the wrong order would leave them
        os.utime(path, (seconds, seconds))
    Path(run.checkpoint_folder, "notes.txt").touch()
    assert list(run.checkpoints()) == paths
    assert list(checkpoints_in(run.path, depth=1)) == paths
    assert checkpoints_in(run.path) == {}

    moved = RunFolder.at(shutil.move(run.path, "moved"))
    checkpoint = torch.load(next(iter(moved.checkpoints())))
    assert (moved.is_source_of(checkpoint), other.is_source_of(checkpoint)) == (True, False)
