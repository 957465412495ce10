"""The ranks that a machine's first process starts, and their bond to it."""

import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

import torch

from fitlib_strategies.advice import require
from fitlib_strategies.launch.cluster import Placement

__all__ = ["Children", "exit_now", "is_interactive"]

_PARENT, _SEED = "FITLIB_PARENT_PID", "FITLIB_PARENT_SEED"
_START_FOLDER = os.getcwd()  # the script may change it before it calls `fit`
_RUN_PICKLED = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from fitlib_strategies.launch import children; children.run_pickled()"
)


class _Forked:
    """A forked child, with the methods of a `Popen`."""

    def __init__(self, pid: int) -> None:
        self.pid, self._lock = pid, threading.Lock()
        self._status: int | None = None

    def poll(self) -> int | None:
        with self._lock:
            if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                self._status = os.waitstatus_to_exitcode(ended[1])
            return self._status

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


class Children:
    """The other ranks on this machine, if this process has started them."""

    def __init__(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes] | _Forked] = {}

    def __len__(self) -> int:
        return len(self._processes)

    def rerun_script(self, first: Placement) -> None:
        """Start each as this process was started, so that nothing has to be pickled."""
        if is_interactive():
            raise RuntimeError(
                'strategy="ddp" runs the script again for each rank, but this is an interactive '
                'session. Use strategy="ddp_notebook".'
            )
        for place in _others(first):
            self._processes[place.rank] = subprocess.Popen(
                [sys.executable, *sys.orig_argv[1:]],
                cwd=_START_FOLDER,
                env=os.environ | _variables(place),
                stdin=subprocess.DEVNULL,
            )

    def fork(self, first: Placement, work: Callable[[], object]) -> None:
        """Run `work` in copies of this process."""
        _flush()
        for place in _others(first):
            variables = _variables(place)
            if (pid := os.fork()) == 0:
                os.environ.update(variables)
                _follow_parent()
                _run_and_exit(work)
            self._processes[place.rank] = _Forked(pid)

    def spawn(self, first: Placement, work: Callable[[], object]) -> None:
        """Run `work` in fresh interpreters, where a device that is in use here can start anew."""
        pickled = pickle.dumps(sys.path) + require("cloudpickle", "notebook").dumps(work)
        started = [
            subprocess.Popen(
                [sys.executable, "-c", _RUN_PICKLED],
                env=os.environ | _variables(place),
                stdin=subprocess.PIPE,
            )
            for place in _others(first)
        ]
        self._processes = dict(enumerate(started, first.rank + 1))
        for process in started:
            assert process.stdin is not None
            with process.stdin:
                process.stdin.write(pickled)

    def ended(self) -> dict[int, int]:
        """Map each rank that has ended to its exit status."""
        statuses = {rank: process.poll() for rank, process in self._processes.items()}
        return {rank: status for rank, status in statuses.items() if status is not None}

    def failure(self, or_success: bool = False) -> str | None:
        """Say how a rank has died, if one has."""
        for rank, status in sorted(self.ended().items(), key=lambda item: item[1]):
            if status < 0:
                return f"Rank {rank} was killed by {signal.Signals(-status).name}."
            if status or or_success:
                return f"Rank {rank} has exited with status {status}."
        return None

    def finish(self, patience: float | None) -> int:
        """Wait for all, kill those that take longer, and return a failed one's exit status."""
        deadline = None if patience is None else time.monotonic() + patience
        try:
            while len(self.ended()) < len(self._processes):
                if deadline is not None and time.monotonic() >= deadline:
                    break
                time.sleep(0.02)
            failed = [status for status in self.ended().values() if status]
        finally:
            for process in self._processes.values():
                process.kill()
        while len(self.ended()) < len(self._processes):
            time.sleep(0.02)
        return next((128 - status if status < 0 else status for status in failed), 0)


def is_interactive() -> bool:
    """Whether this is a prompt or a notebook, so that there is no script to run again."""
    ipython = sys.modules.get("IPython")
    in_ipython = ipython is not None and ipython.get_ipython() is not None
    return in_ipython or hasattr(sys, "ps1") or sys.argv[0] in ("", "-")


def exit_now(status: int) -> NoReturn:
    """End this process and its loader workers, whatever its main thread is waiting for."""
    try:
        _flush()
        for worker in multiprocessing.active_children():
            worker.kill()
    finally:
        os._exit(status)


def run_pickled() -> NoReturn:
    _run_and_exit(pickle.load(sys.stdin.buffer))


def _run_and_exit(work: Callable[[], object]) -> NoReturn:
    inherited, status = set(multiprocessing.active_children()), 1
    try:
        work()
        status = 0
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:  # the caller's own code is for the first process alone
        for worker in set(multiprocessing.active_children()) - inherited:
            worker.kill()
        _flush()
        os._exit(status)


def _others(first: Placement) -> list[Placement]:
    return [
        dataclasses.replace(first, rank=first.rank + local, local_rank=local)
        for local in range(1, first.local_size)
    ]


def _variables(place: Placement) -> dict[str, str]:
    return place.as_variables() | {_PARENT: str(os.getpid()), _SEED: str(torch.initial_seed())}


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # its reader may be gone
            stream.flush()


def _follow_parent() -> None:
    """In a rank that fitlib has started, leave no orphan if the first process is killed."""
    parent = int(os.environ.pop(_PARENT))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="fitlib-parent", daemon=True).start()


def _hide_interrupts() -> None:
    """The first process shows its KeyboardInterrupt, and those of others would be mixed into it."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not issubclass(kind, KeyboardInterrupt):
            show(kind, error, trace)

    sys.excepthook = hook


if _PARENT in os.environ:
    _follow_parent()
    _hide_interrupts()
    # A script that sets no seed then draws the same `random_split` here as in the first process.
    torch.manual_seed(int(os.environ.pop(_SEED)))
