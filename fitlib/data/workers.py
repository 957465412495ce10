"""What fitlib does inside a DataLoader's worker processes."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from fitlib.process.signals import STOP_SIGNALS, is_listening

__all__ = ["WorkerStart", "rebuild"]


class WorkerStart:
    """A `worker_init_fn` that runs the user's, in a worker that outlasts signals.

    Schedulers and terminals signal the whole process group. A worker that died of that would
    end the window or the validation that the run is about to finish and save.
    """

    def __init__(self, loader: "DataLoader[Any]", shielded: bool) -> None:
        self._users: Callable[[int], None] | None = loader.worker_init_fn
        self._dataset = loader.dataset
        # Shared with the workers: at exit, Python ends those still alive with SIGTERM.
        self._shield = torch.tensor(shielded or is_listening(), device="cpu").share_memory_()
        self._signalled = False

    def __call__(self, worker_id: int) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        _mask_signals(signal.SIG_UNBLOCK)
        info = get_worker_info()
        if info is not None and isinstance(info.dataset, Wrapper):
            # Users reach their data set through this frozen record (tried with torch 2.13).
            object.__setattr__(info, "dataset", self._dataset)
        if self._users is not None:
            self._users(worker_id)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._shield:
            # After a second Ctrl-C, the loader would wait five seconds for each busy worker.
            leave, self._signalled = self._signalled and number == signal.SIGINT, True
        else:
            leave = number == signal.SIGTERM
        if leave:
            os._exit(0)

    @contextlib.contextmanager
    def starting(self, loader: "DataLoader[Any]") -> Iterator[None]:
        """Surround `iter(loader)`. New workers hold signals back until they can ignore them."""
        before, loader.worker_init_fn = loader.worker_init_fn, self
        _mask_signals(signal.SIG_BLOCK)
        try:
            yield
        finally:
            _mask_signals(signal.SIG_UNBLOCK)
            loader.worker_init_fn = before

    def lift_shield(self) -> None:
        self._shield.fill_(False)


def _mask_signals(how: int) -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(how, STOP_SIGNALS)


class Wrapper:
    """Marks a data set of fitlib's that stands in for the user's."""


def has_workers(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader.num_workers > 0


def stop_workers(loader: Any, iterator: Any) -> None:
    """Stop an iterator's workers, and any that its loader keeps.

    Left to the garbage collector, each may be waited for five seconds, at any later time.
    Tried with torch 2.13 and torchdata 0.11.
    """
    for each in (iterator, loader._iterator):
        if hasattr(each, "_shutdown_workers"):
            each._shutdown_workers()
    if loader.persistent_workers:
        loader._iterator = None


def rebuild(loader: "DataLoader[Any]", dataset: Any, **batching: Any) -> "DataLoader[Any]":
    """Build a loader with the same workers for another data set. Batches come in order."""
    return DataLoader(
        dataset,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        generator=torch.Generator(),  # or starting it would draw from the model's stream
        **batching,
    )
