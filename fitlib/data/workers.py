"""Start and stop a DataLoader's worker processes.

This file holds fitlib's use of DataLoader's private attributes, tried with torch 2.13 and
torchdata 0.11, and of the fork server's, tried with Python 3.11.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from fitlib.data.stand_ins import StandIn
from fitlib.process.seeds import seal
from fitlib.process.signals import STOP_SIGNALS, is_listening


class _WorkerStart:
    """A `worker_init_fn` that runs others, in a worker that outlasts signals.

    Schedulers and terminals signal the whole process group. A worker that died of that would
    end the window or the validation that the run is about to finish and save.
    """

    def __init__(self, functions: list[Callable[[int], None] | None], shielded: bool) -> None:
        self._functions = functions
        # Shared with the workers: at exit, Python ends those still alive with SIGTERM.
        self.shield = torch.tensor(shielded or is_listening(), device="cpu").share_memory_()
        self._signalled = False

    def __call__(self, worker_id: int) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        info: Any = get_worker_info()
        seal(info.seed)
        if isinstance(info.dataset, StandIn):
            # Users reach their data set through this frozen record.
            object.__setattr__(info, "dataset", info.dataset.dataset)
        for function in filter(None, self._functions):
            function(worker_id)

    def _on_signal(self, number: int, frame: object) -> None:
        if self.shield:
            # After a second Ctrl-C, the loader would wait five seconds for each busy worker.
            leave, self._signalled = self._signalled and number == signal.SIGINT, True
        else:
            leave = number == signal.SIGTERM
        if leave:
            os._exit(0)


def _end_with_parent() -> None:
    """A worker holds its rank's sockets open, and so would hide the rank's death for 5 s."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


class Workers:
    """The workers that one loader starts for fitlib. Each first runs the user's, then `also`."""

    def __init__(
        self, loader: "DataLoader[Any]", shielded: bool, also: Callable[[int], None] | None = None
    ) -> None:
        self.loader = loader
        self._start = _WorkerStart([loader.worker_init_fn, also], shielded)

    @contextlib.contextmanager
    def starting(self, in_a_row: int) -> Iterator[None]:
        """Surround the start of a pass, of which `in_a_row` batches are taken at a time.

        The workers get room to load that many while the steps run.
        """
        loader = self.loader
        before = loader.worker_init_fn, loader.prefetch_factor
        more = math.ceil((in_a_row - 1) / max(loader.num_workers, 1))  # with none, it only pins
        depth = (loader.prefetch_factor or 2) + more
        loader.worker_init_fn, loader.prefetch_factor = self._start, depth
        for persistent in self._ours(loader._iterator):
            persistent._prefetch_factor = depth
        try:
            yield
        finally:
            loader.worker_init_fn, loader.prefetch_factor = before

    def start(self, in_a_row: int) -> Iterator[Any]:
        with self.starting(in_a_row), signals_held_back(self.loader):
            return iter(self.loader)

    def stop(self, iterator: Any) -> None:
        """Stop an iterator's workers and persistent ones, if they were started here.

        Left to the garbage collector, each may be waited for five seconds, at any later time.
        """
        for each in self._ours(iterator) + self._ours(self.loader._iterator):
            each._shutdown_workers()
            for worker in each._workers:  # one that is stuck in C code runs no signal handler
                worker.kill()
        if self.loader.persistent_workers and self._ours(self.loader._iterator):
            self.loader._iterator = None

    def close(self, iterator: Any) -> None:
        self._start.shield.fill_(False)
        self.stop(iterator)

    def _ours(self, iterator: Any) -> list[Any]:
        inner = getattr(iterator, "iterator", iterator)  # graph loaders wrap torch's
        return [inner] if getattr(inner, "_worker_init_fn", None) is self._start else []


@contextlib.contextmanager
def signals_held_back(loader: Any) -> Iterator[None]:
    """Surround `iter(loader)`, so that new workers get no signal until they can ignore it."""
    if not (has_workers(loader) and hasattr(signal, "pthread_sigmask")):  # Windows has no masks
        yield
        return
    from multiprocessing import forkserver, resource_tracker

    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    with contextlib.ExitStack() as undo:
        if method != "fork":
            resource_tracker.ensure_running()  # its start would lift the mask
        if method == "forkserver":
            # A server hands its mask on to every process that it ever starts, and a signal ends
            # one without a mask, with its workers. So loader workers have a server of their own.
            shared, own = forkserver.connect_to_new_process, _fork_server(os.getpid())
            own.set_forkserver_preload(vars(forkserver)["_forkserver"]._preload_modules)
            undo.callback(setattr, forkserver, "connect_to_new_process", shared)
            forkserver.connect_to_new_process = own.connect_to_new_process
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


@functools.cache
def _fork_server(process: int) -> Any:
    from multiprocessing import forkserver

    return forkserver.ForkServer()


def has_workers(loader: object) -> bool:
    return isinstance(loader, DataLoader) and getattr(loader, "num_workers", 0) > 0


def will_start(loader: "DataLoader[Any]") -> bool:
    """Whether it has persistent workers that are not running yet."""
    return loader.persistent_workers and loader._iterator is None


def loader_for(stand_in: StandIn, like: "DataLoader[Any]", **changes: Any) -> "DataLoader[Any]":
    """Build a loader with workers like the user's, which gives a stand-in's items as they are."""
    return rebuild(like, stand_in, batch_size=None, collate_fn=_unchanged, **changes)


def _unchanged(batch: Any) -> Any:
    return batch


def rebuild(loader: "DataLoader[Any]", dataset: Any, **changes: Any) -> "DataLoader[Any]":
    """Build a loader with the same workers for another data set. Batches come in order."""
    names = (
        "num_workers",
        "pin_memory",
        "timeout",
        "worker_init_fn",
        "multiprocessing_context",
        "prefetch_factor",
        "persistent_workers",
    )
    # Without a generator, starting it would draw from the model's stream.
    options = {name: getattr(loader, name) for name in names} | changes
    return DataLoader(dataset, generator=torch.Generator(), **options)
