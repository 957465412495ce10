"""TensorBoard's event files, on any file system.

tensorboardX's own writer has a thread that dies in silence, a flush that does not drain it, and no
fsspec. So its `SummaryWriter` is given these files in the place of that writer, through the private
`_get_file_writer` (tried with 2.6.5).
"""

import os
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from tensorboardX import FileWriter, SummaryWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from fitlib.run_folder.files import superseded
from fitlib_strategies.io import storage

_NAME = "events.out.tfevents."
_SINGLE = f"{_NAME}0."
_LARGEST_UPLOAD = 1 << 20


class EventFiles:
    """Appends to a local file. Elsewhere it uploads the file anew, and so keeps files small."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._path: str | None = None
        self._uploaded = b""
        self._waiting: list[Any] = []

    def write(self, events: Iterable[Any]) -> None:
        """Write all of them or none."""
        with self._lock:
            if not (events := [*self._waiting, *events]):
                return
            if self._path is None:  # TensorBoard reads the files in the order of their names
                name = f"{_NAME}{time.time():.6f}.{os.getpid()}"
                self._path, self._uploaded = storage.join(self._folder, name), b""
            data = b"".join(map(_framed, events))
            if storage.is_local(self._path):
                is_new = not os.path.exists(self._path)
                storage.append(self._path, [_header() + data if is_new else data])
            else:
                whole = (self._uploaded or _header()) + data
                storage.write(self._path, whole)
                self._uploaded = whole
                if len(whole) > _LARGEST_UPLOAD:
                    self._path = None
            self._waiting = []

    def replace(self, name: str, summary: Any) -> None:
        """Keep a summary in a file of its own, for a page that heeds only a tag's first event."""
        event = Event(wall_time=time.time(), summary=summary)
        storage.write(storage.join(self._folder, _SINGLE + name), _header() + _framed(event))

    def begin(self) -> None:
        """Mark the start of a fresh run, as TensorBoard heeds only the marks after the first."""
        if not self._paths():
            self.write([_start_mark(0)])

    def cut(self, since: float, until: float) -> None:
        """Move the events of that time to files that TensorBoard does not read."""
        with self._lock:
            self.flush()
            highest = -1
            for path in self._paths():
                kept, moved = bytearray(), bytearray()
                for frame, event in _read(path):
                    if since < event.wall_time < until and not event.file_version:
                        moved += frame
                    else:
                        kept += frame
                        highest = max(highest, event.step if event.HasField("summary") else -1)
                if moved:
                    aside = superseded(storage.join(self._folder, "events"))
                    storage.write(aside, _header() + moved)
                    storage.write(path, kept)
            self._path = None
            self.write([_start_mark(highest + 1)])  # for a TensorBoard that has read them already

    # What tensorboardX calls, from the user's thread

    def add_event(self, event: Any) -> None:
        with self._lock:
            self._waiting.append(event)
            if storage.is_local(self._folder):
                self.flush()

    def flush(self) -> None:
        self.write([])

    close = flush

    def get_logdir(self) -> str:
        return self._folder

    def _paths(self) -> list[str]:
        names = (name for name in storage.children(self._folder) if name.startswith(_NAME))
        return [storage.join(self._folder, name) for name in names if _SINGLE not in name]


class NativeWriter(SummaryWriter):  # type: ignore[misc]
    def __init__(self, files: EventFiles) -> None:
        self.files = files
        super().__init__(files.get_logdir())

    def _get_file_writer(self) -> Any:
        if self.file_writer is None:  # type: ignore[has-type]
            self.file_writer = object.__new__(FileWriter)
            vars(self.file_writer).update(event_writer=self.files, _default_metadata={})
            self.all_writers = {self.logdir: self.file_writer}
        return self.file_writer


def _header() -> bytes:
    return _framed(Event(wall_time=time.time(), file_version="brain.Event:2"))


def _start_mark(step: int) -> Any:
    return Event(wall_time=time.time(), step=step, session_log=SessionLog(status=SessionLog.START))


def _framed(event: Any) -> bytes:
    data = event.SerializeToString()
    parts = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)


def _read(path: str) -> Iterator[tuple[bytes, Any]]:
    """Give each event with its bytes, up to one that a killed process has torn."""
    with storage.reading(path) as file:
        while len(head := file.read(12)) == 12:
            size, check = struct.unpack("<QI", head)
            if check != masked_crc32c(head[:8]) or len(body := file.read(size + 4)) < size + 4:
                return
            yield head + body, Event.FromString(body[:-4])
