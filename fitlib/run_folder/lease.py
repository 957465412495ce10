"""A file that says a live run writes to this folder. It works on any storage, and needs no clock.

The file names its process, which settles the question on that machine. Its text also changes every
few seconds, so that another machine can watch it.
"""

import contextlib
import functools
import itertools
import json
import os
import random
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from fitlib.process.console import say, shorten
from fitlib.run_folder.identity import Job
from fitlib_strategies.io import storage

_PREFIX = ".live-"
#: The seconds between two changes of the text, and those without one after which a run is dead.
BEAT, PATIENCE = 5.0, 20.0
_TRIES = 3

#: The names of the files that this process holds.
_ours: set[str] = set()


def take(folder: str, purpose: str = "checkpoints") -> Callable[[], None] | None:
    """Hold the folder, and return what frees it. Return None if a live run holds it.

    Each contender first writes its file and then looks for others, so no two can both succeed.
    """
    folder = storage.absolute(folder)
    for _ in range(_TRIES):
        with contextlib.suppress(OSError):  # the steps below meet it again, and say more
            if _has_live_holder(folder):
                return None
        with contextlib.ExitStack() as undo:
            failure = f"Cannot write {purpose} to {folder}"
            with storage.explained(failure, " Choose a folder that is writable."):
                mine = _hold(folder, undo)
            with storage.explained(f"Cannot look for {purpose} in {folder}"):
                if _files(folder).keys() <= {mine}:
                    return undo.pop_all().close
        time.sleep(random.SystemRandom().random() / 4)  # both may have stepped back
    return None


def is_held(folder: str) -> bool:
    """Answer at once and change nothing. For another machine's run, go by the file's age."""
    for path, changed in _files(folder).items():
        alive = _is_alive(path, _read(path))
        if alive or (alive is None and not 0 < changed < time.time() - 3 * PATIENCE):
            return True
    return False


def is_lost(folder: str) -> bool:
    """Whether another run has taken this one for dead, as while it was suspended, and moved in."""
    with contextlib.suppress(OSError):  # whoever writes there next is to say so
        names = set(map(os.path.basename, _files(folder)))
        return bool(names) and names.isdisjoint(_ours)
    return False


def _hold(folder: str, undo: contextlib.ExitStack) -> str:
    path, ended = storage.join(folder, _PREFIX + uuid.uuid4().hex), threading.Event()
    process = {"machine": _machine(), "pid": os.getpid(), "started": _start_of(os.getpid())}
    holder = {**process, "folder": _place(folder), "job": vars(Job.here())}

    def write(beat: int) -> None:
        text = json.dumps(holder | {"beat": beat}).encode()
        if storage.is_local(path):  # in place: NFS would go on showing a file that was replaced
            Path(path).write_bytes(text)
        else:
            storage.write(path, text)

    def keep_beating() -> None:
        for beat in itertools.takewhile(lambda _: not ended.wait(BEAT), itertools.count(1)):
            with contextlib.suppress(Exception):  # a folder that is gone or full may come back
                if storage.exists(path) or not is_lost(folder):
                    write(beat)

    def free() -> None:
        _ours.discard(os.path.basename(path))
        with contextlib.suppress(Exception):  # a file that stays is found dead later
            storage.remove(path)

    _ours.add(os.path.basename(path))
    undo.callback(free)
    if storage.is_local(folder):
        os.makedirs(folder, exist_ok=True)
    write(0)
    (thread := threading.Thread(target=keep_beating, name="fitlib-lease", daemon=True)).start()
    undo.callback(thread.join, PATIENCE)
    undo.callback(ended.set)
    return path


def _has_live_holder(folder: str) -> bool:
    """Also remove the files of dead ones."""
    for path in _files(folder):
        alive = _is_alive(path, text := _read(path))
        if alive is None:
            say(
                f"Waiting up to {PATIENCE:.0f} s to see whether a run is live in {shorten(folder)}."
            )
            alive = _changes(path, text)
        if alive:
            return True
        storage.remove(path)
    return False


def _changes(path: str, text: bytes | None) -> bool:
    deadline = time.monotonic() + PATIENCE
    while (now := _read(path)) == text and time.monotonic() < deadline:
        time.sleep(BEAT / 10)
    return now not in (text, None)


def _is_alive(path: str, text: bytes | None) -> bool | None:
    """Return None if only watching the file can tell."""
    if text is None:
        return False
    try:
        holder = json.loads(text)
        if Job.here().is_requeue_of(Job(**holder["job"])):
            return False
        if _machine() is None or holder["machine"] != _machine():
            return os.path.basename(path) in _ours or None
        if holder["folder"] != _place(storage.parent(path)):  # the file was copied with its folder
            return False
        if holder["pid"] == os.getpid():
            return os.path.basename(path) in _ours
        return bool(holder["started"] == _start_of(int(holder["pid"])))
    except (ValueError, LookupError, TypeError):  # it is being written
        return None


def _files(folder: str) -> dict[str, float]:
    files = storage.files_below(folder).items()
    return {path: at for path, at in files if os.path.basename(path).startswith(_PREFIX)}


def _read(path: str) -> bytes | None:
    found, name = storage.filesystem(path)
    try:
        return bytes(found.cat_file(name))
    except FileNotFoundError:
        return None


def _place(folder: str) -> str:
    return os.path.realpath(folder) if storage.is_local(folder) else ""


@functools.cache
def _machine() -> str | None:
    """Name the processes that share their ids with this one. Only Linux tells."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return None


def _start_of(pid: int) -> str | None:
    """Return when a live process began, which tells it from a later one with its id."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state in b"ZX" else fields[18].decode()
