"""Records that a tracker has not taken yet: in memory, and beyond a bound in a local file."""

import base64
import collections
import contextlib
import itertools
import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np

from fitlib.process.console import say, shorten, warn
from fitlib.recording import records
from fitlib.recording.records import Artifact, Record, Scalars, Table
from fitlib_strategies.io import storage
from fitlib_strategies.secrets import scrub

MOST_BYTES = 256 << 20
_BYTES_OF_A_VALUE = 2500  # far more than it takes, so that about 100,000 of them wait at most
_LONGEST_PAUSE = 30.0
_KINDS = {
    name: kind for name, kind in vars(records).items() if Record in getattr(kind, "__mro__", ())
}
#: The places of artifacts, by what a file says of them, which leaves out their credentials.
_logins: dict[str, str] = {}


class Outbox:
    """A queue whose older part may lie in a file, one JSON object a line.

    A record stays in it until it is dropped, so even one that is being sent can be spilled.
    `notify` takes what the user is to hear of its troubles, and the function that is to show that.
    """

    def __init__(self, title: str, path: str, most_rows: int, notify: Callable[..., None]) -> None:
        self._title, self._path, self._most_rows, self._notify = title, path, most_rows, notify
        #: Why the records cannot be sent, and when to try next.
        self.trouble: str | None = None
        self.retry_at = self._pause = 0.0
        #: The number of records that neither memory nor the file had room for.
        self._lost = 0
        self._lock = threading.RLock()
        self._memory: collections.deque[Record] = collections.deque()
        self._bytes = 0
        self._closed = False
        #: The part of the file that is still to send.
        self._start, self._end = 0, _without_torn_line(path)

    def __len__(self) -> int:
        """Count the records in memory."""
        return len(self._memory)

    def put(self, record: Record) -> None:
        with self._lock:
            if self._bytes >= MOST_BYTES:
                self.spill()
            if self._bytes >= MOST_BYTES:
                self._lost += 1
            else:
                self._memory.append(record)
                self._bytes += _size(record)

    def first(self) -> list[Record]:
        """Return the oldest record, and if it is a row of scalars, the rows that follow it."""
        with self._lock, contextlib.closing(self._waiting()) as waiting:
            batch = list(itertools.islice(waiting, 1))
            if batch and isinstance(batch[0], Scalars):
                rows = itertools.takewhile(lambda record: isinstance(record, Scalars), waiting)
                batch += itertools.islice(rows, self._most_rows - 1)
            return batch

    def drop(self, count: int) -> None:
        """Forget the oldest records."""
        with self._lock, contextlib.suppress(FileNotFoundError):
            if self._closed:
                return
            if self._start == self._end:
                self._bytes -= sum(_size(self._memory.popleft()) for _ in range(count))
                return
            with open(self._path, "rb") as file:
                file.seek(self._start)
                self._start += sum(map(len, itertools.islice(file, count)))
            if self._start >= self._end:
                self._start = self._end = 0
                os.remove(self._path)

    def spill(self) -> None:
        """Move what is in memory to the file, unless that cannot be written."""
        with self._lock, contextlib.suppress(OSError):
            if self._memory:
                self._end = append_records(self._path, self._memory)
                self._memory, self._bytes = collections.deque(), 0

    def close(self) -> None:
        """Leave just what was not sent in the file, and say where that is."""
        place = shorten(self._path)
        with self._lock, contextlib.suppress(OSError):
            self.spill()
            self._closed = True
            if self._memory:
                self._rescue()
            if self._start:
                with storage.writing(self._path) as new, open(self._path, "rb") as old:
                    old.seek(self._start)
                    shutil.copyfileobj(old, new)
        if self._end:
            left = f"{self._title} did not take all records. They are in {place}"
            self._notify(f"{left}: a resumed run sends them, as does resend().", warn)
        if self._lost:
            self._notify(f"{self._lost} records are lost: {place} is not writable.", warn)

    def fail(self, cause: Exception) -> None:
        """Warn once, and wait longer before each further try."""
        if self.trouble is None:
            self.trouble = cause_of(cause)
            advice = f"Training goes on, and its records wait in {shorten(self._path)}."
            self._notify(f"{self._title} has failed: {self.trouble} {advice}", warn)
        self._pause = min(2 * self._pause or 0.5, _LONGEST_PAUSE)
        self.retry_at = time.monotonic() + self._pause

    def recover(self) -> None:
        if self.trouble is not None:
            self.trouble, self._pause, self.retry_at = None, 0.0, 0.0
            self._notify(f"{self._title} is back, and gets what it missed.", say)

    def _rescue(self) -> None:
        """Put what the file's disk has no room for into a temporary file."""
        try:
            path = os.path.join(tempfile.mkdtemp(prefix="fitlib-"), os.path.basename(self._path))
            append_records(path, self._memory)
        except OSError:
            self._lost += len(self._memory)
            return
        advice = f"Add its lines to {shorten(self._path)}, which could not be written"
        left = f"{self._title} has left its last records in {path}"
        self._notify(f"{left}. {advice}, and call resend().", warn)

    def _waiting(self) -> Generator[Record]:
        if self._closed:
            return
        if self._end and not os.path.exists(self._path):
            self._start = self._end = 0
        if self._start == self._end:
            yield from self._memory
            return
        with open(self._path, "rb") as file:
            file.seek(self._start)
            yield from map(_decode, file)


def cause_of(error: Exception) -> str:
    return scrub(f"{type(error).__name__}: {error}")[:500].rstrip(". ") + "."


def append_records(path: str, added: Iterable[Record]) -> int:
    """Add lines to a file, and return its new size."""
    return storage.append(path, (_encode(record) for record in added))


def _size(record: Record) -> int:
    if isinstance(record, Scalars):
        return _BYTES_OF_A_VALUE * (len(record.values) + 1)
    if isinstance(record, Table):
        return sum(100 + len(str(cell)) for row in record.rows for cell in row)
    parts = vars(record).values()
    sizes = (len(part) if isinstance(part, str) else getattr(part, "nbytes", 0) for part in parts)
    return 10 * _BYTES_OF_A_VALUE + sum(sizes)


def _encode(record: Record) -> bytes:
    fields: dict[str, Any] = {"kind": type(record).__name__}
    for name, value in vars(record).items():
        if isinstance(value, np.ndarray):
            value = [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
        fields[name] = value
    if isinstance(record, Artifact):
        fields["sources"] = {name: scrub(source) for name, source in record.sources.items()}
        _logins.update(zip(fields["sources"].values(), record.sources.values(), strict=True))
    return json.dumps(fields).encode() + b"\n"


def _decode(line: bytes) -> Record:
    try:
        fields = json.loads(line)
        for name in fields.keys() & {"pixels", "samples", "frames"}:
            dtype, shape, data = fields[name]
            fields[name] = np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
        if sources := fields.get("sources"):
            fields["sources"] = {name: _logins.get(each, each) for name, each in sources.items()}
        record: Record = _KINDS[fields.pop("kind")](**fields)
    except (ValueError, TypeError, KeyError, AttributeError):  # one bad line holds up no others
        return Record()
    return record


def _without_torn_line(path: str) -> int:
    if not os.path.exists(path):
        return 0
    with open(path, "r+b") as file:
        return file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
