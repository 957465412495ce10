"""Workers keep loading through a window, on any platform, and leave nothing behind."""

import multiprocessing
import os
import signal
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from fitlib.callbacks import GradientAccumulationScheduler
from fitlib.testing.suite.toys import quiet_fitter
from tests.data.test_sources import Recorder, seen


class Loads(Dataset):
    def __init__(self):
        self.done = torch.zeros(24).share_memory_()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.done[index] += 1
        return index


class StreamOfLoads(IterableDataset):
    def __init__(self):
        self.inner = Loads()
        self.done = self.inner.done

    def __iter__(self):
        return map(self.inner.__getitem__, range(24))


@pytest.mark.parametrize(
    ("kind", "source"),
    [(DataLoader, Loads), (DataLoader, StreamOfLoads), (StatefulDataLoader, Loads)],
)
def test_the_next_window_is_loaded_while_the_steps_run(kind, source):
    dataset, loaded = source(), []

    def wait(fitter):
        if fitter.current_epoch == 1 and not loaded:
            deadline = time.monotonic() + 20
            while dataset.done[15] < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
            loaded.append(dataset.done[15] == 2)

    callbacks = [GradientAccumulationScheduler({1: 8}), {"on_train_batch_start": wait}]
    loader = kind(dataset, num_workers=1, persistent_workers=True)
    quiet_fitter(max_epochs=2, callbacks=callbacks).fit(Recorder(), loader)
    assert loaded == [True]
    assert loader.prefetch_factor == 2


def test_workers_need_no_signal_masks(monkeypatch):
    for name in ("pthread_sigmask", "SIG_BLOCK", "SIG_UNBLOCK", "SIG_SETMASK"):
        monkeypatch.delattr(signal, name)
    assert seen(DataLoader(range(3), 2, num_workers=1), max_epochs=1) == [[0, 1], [2]]


def test_a_fork_server_keeps_no_mask_and_its_workers_outlast_a_signal():
    def signal_the_workers(fitter):
        for worker in set(multiprocessing.active_children()) - others:
            with open(f"/proc/{worker.pid}/stat") as status:
                server = int(status.read().rpartition(")")[2].split()[1])
            assert server != os.getpid()
            signalled.append(worker)
            for process in (server, worker.pid):
                os.kill(process, signal.SIGTERM)

    others, signalled = set(multiprocessing.active_children()), []
    context = multiprocessing.get_context("forkserver")
    loader = DataLoader(range(8), num_workers=1, multiprocessing_context=context)
    assert (
        len(seen(loader, max_epochs=1, callbacks={"on_train_batch_start": signal_the_workers})) == 8
    )
    assert signalled
    with context.Pool(1) as pool:
        assert pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, [])) == set()
