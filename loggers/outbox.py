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
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np

from fitlib.recording import records
from fitlib.recording.records import Artifact, Record, Scalars, Table
from fitlib.recording.secrets import scrub
from fitlib_strategies.io import storage

__all__ = ["Outbox", "append", "append_records"]

MOST_BYTES = 256 << 20
_BYTES_OF_A_VALUE = 2500  # far more than it takes, so that about 100,000 of them wait at most
#: The places of artifacts, by what a file says of them, which leaves out their credentials.
_logins: dict[str, str] = {}


class Outbox:
    """A queue whose older part may lie in a file, one JSON object a line.

    A record stays in it until it is dropped, so even one that is being sent can be spilled.
    """

    def __init__(self, path: str, most_rows: int) -> None:
        self.path, self._most_rows = path, most_rows
        #: The temporary file that took the last records, if the disk of `path` had no room.
        self.rescued: str | None = None
        #: The number of records that neither memory nor the file had room for.
        self.lost = 0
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
                self.lost += 1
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
            with open(self.path, "rb") as file:
                file.seek(self._start)
                self._start += sum(map(len, itertools.islice(file, count)))
            if self._start >= self._end:
                self._start = self._end = 0
                os.remove(self.path)

    def spill(self) -> None:
        """Move what is in memory to the file, unless that cannot be written."""
        with self._lock, contextlib.suppress(OSError):
            if self._memory:
                self._end = append_records(self.path, self._memory)
                self._memory, self._bytes = collections.deque(), 0

    def close(self) -> bool:
        """Leave just what was not sent in the file, and say whether there is any."""
        with self._lock, contextlib.suppress(OSError):
            self.spill()
            self._closed = True
            if self._memory:
                self._rescue()
            if self._start:
                with storage.writing(self.path) as new, open(self.path, "rb") as old:
                    old.seek(self._start)
                    shutil.copyfileobj(old, new)
        return self._end > 0

    def _rescue(self) -> None:
        try:
            path = os.path.join(tempfile.mkdtemp(prefix="fitlib-"), os.path.basename(self.path))
            append_records(path, self._memory)
            self.rescued = path
        except OSError:
            self.lost += len(self._memory)

    def _waiting(self) -> Generator[Record]:
        if self._closed:
            return
        if self._end and not os.path.exists(self.path):
            self._start = self._end = 0
        if self._start == self._end:
            yield from self._memory
            return
        with open(self.path, "rb") as file:
            file.seek(self._start)
            yield from map(_decode, file)


def append_records(path: str, added: Iterable[Record]) -> int:
    """Add lines to a file, and return its new size."""
    return append(path, (_encode(record) for record in added))


def append(path: str, pieces: Iterable[bytes]) -> int:
    """Add all pieces to a local file or none, and return its new size."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    size = os.path.getsize(path) if os.path.exists(path) else 0
    try:
        with open(path, "ab") as file:
            file.writelines(pieces)
            return file.tell()
    except BaseException:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise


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


_KINDS = {name: getattr(records, name) for name in records.__all__}


def _without_torn_line(path: str) -> int:
    if not os.path.exists(path):
        return 0
    with open(path, "r+b") as file:
        return file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
