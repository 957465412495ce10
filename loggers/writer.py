"""The thread that carries records to a tracker, and bears its delays and failures."""

import contextlib
import dataclasses
import math
import os
import queue
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, Protocol, cast

from fitlib.loggers.outbox import Outbox, append_records
from fitlib.loggers.sent_points import SentPoints
from fitlib.process.console import say, shorten, warn
from fitlib.recording.records import Artifact, Hyperparameters, Media, Record, Rewind, Scalars, Text
from fitlib.recording.secrets import scrub
from fitlib.run_folder.folder import RunFolder

__all__ = ["Writer"]

_LONGEST_PAUSE = 30.0
_SLOWEST_UPLOAD = 1e6  # bytes a second


class Destination(Protocol):
    """What a writer uses of a `Tracker`, which says what each member means."""

    only_appends: bool
    takes_text: bool
    interval: float
    patience: float
    most_rows: int
    notices: list[str]

    @property
    def run_id(self) -> str | None: ...
    @property
    def local_dir(self) -> str: ...
    def write_scalars(self, rows: list[Scalars]) -> None: ...
    def write_hyperparams(self, params: dict[str, Any]) -> None: ...
    def write_hparams_file(self, params: dict[str, Any]) -> None: ...
    def write_media(self, media: Media) -> None: ...
    def write_artifact(self, artifact: Artifact, files: dict[str, str]) -> None: ...
    def rewind(self, state: dict[str, Any], until: float) -> None: ...
    def close(self, status: str) -> None: ...
    def is_down(self, error: Exception) -> bool: ...


class Writer:
    """All of a tracker's code runs in this one thread, where it cannot take signals.

    An error means either that the tracker is down, and then records wait in order, or
    that it refuses a record, which is then set aside.
    """

    def __init__(self, tracker: Destination, open_run: Callable[[], None]) -> None:
        self._tracker, self._open_run, self._title = tracker, open_run, type(tracker).__name__
        local = RunFolder(tracker.local_dir)
        self.outbox = Outbox(local.file(f"{self._title}.unsent.jsonl"), tracker.most_rows)
        self._refused = local.file(f"{self._title}.refused.jsonl")
        self._sent = SentPoints(local.file(f".{self._title}.sent"))
        #: Whether the tracker has opened its run. If that has failed, it is tried when needed.
        self.is_open = False
        #: Why the tracker is thought to be down, and when to try it next.
        self.trouble: str | None = None
        self._retry_at = self._pause = 0.0
        #: When the call of the tracker that is under way will count as hanging.
        self._deadline = math.inf
        self._is_woken = self._is_stopped = self._has_refused = False
        self._news: list[tuple[Callable[[str], None], str]] = []
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._owner = threading.current_thread()

    # In the training thread

    def start(self, must_open: bool) -> None:
        """Open the run. Unless it must, a tracker that fails to is only taken to be down."""
        threading.Thread(target=self._run, name="fitlib-logger", daemon=True).start()
        try:
            self._call(self._open, 5 * self._tracker.patience)  # it may ask for a login
        except BaseException as error:
            if must_open or not isinstance(error, Exception):
                self._end_thread()
                raise
            self._fail(error)

    def put(self, record: Record) -> None:
        self.outbox.put(record)
        if self._hangs():
            self.outbox.spill()
        self._tell()

    def deliver(self, wait: float = 0.0) -> None:
        """Have what is waiting sent now. Wait that long for it, unless the tracker is down."""
        if wait and self.trouble is None:
            self._wait(self._submit(self._deliver), wait)
        elif not self._is_woken:
            self._is_woken = True
            self._jobs.put(self._deliver)
        self._tell()

    def stop(self, status: str) -> None:
        """Send all that the tracker will take, keep the rest in the file, and close the run."""
        self._jobs.put(lambda: setattr(self, "_retry_at", 0.0))
        try:
            if self._wait(self._submit(self._deliver), math.inf):
                # It may have uploads of its own to finish.
                self._call(lambda: self._close(status), 10 * self._tracker.patience)
        except Exception as error:
            if self.trouble is None:
                self._news.append((warn, f"{self._title} could not end its run: {_cause(error)}"))
        finally:
            self._end_thread()
            if self.outbox.close():
                left = f"{self._title} did not take all records. They are in {self._place()}"
                self._news.append((warn, f"{left}: a resumed run sends them, as does resend()."))
        if rescued := self.outbox.rescued:
            advice = f"Add its lines to {self._place()}, which could not be written, and resend()."
            self._news.append(
                (warn, f"The last records of {self._title} are in {rescued}. {advice}")
            )
        if lost := self.outbox.lost:
            self._news.append((warn, f"{lost} records are lost: {self._place()} is not writable."))
        self._tell()

    def _call(self, work: Callable[[], Any], patience: float) -> None:
        """Run `work` in the thread, and raise what it raises."""

        def watched() -> None:
            with self._watched(patience):
                work()

        if not self._wait(future := self._submit(watched), math.inf):
            raise TimeoutError(f"{self._title} gives no answer.")
        future.result()

    def _end_thread(self) -> None:
        self._is_stopped = True
        self._jobs.put(lambda: None)

    def _submit(self, work: Callable[[], None]) -> futures.Future[None]:
        future: futures.Future[None] = futures.Future()

        def job() -> None:
            try:
                work()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

        self._jobs.put(job)
        return future

    def _wait(self, future: futures.Future[None], most: float) -> bool:
        end = time.monotonic() + most
        while not (future.done() or self._hangs()) and time.monotonic() < end:
            futures.wait([future], 0.1)
        return future.done()

    def _hangs(self) -> bool:
        if hangs := time.monotonic() > self._deadline:
            self._fail("it gives no answer")
        return hangs

    def _tell(self) -> None:
        """Warn from the training thread, where a warning has the user's line and their filters."""
        if threading.current_thread() is not self._owner:
            return
        while self._tracker.notices:
            say(self._tracker.notices.pop(0))
        while self._news:
            tell, message = self._news.pop(0)
            tell(message)

    def _place(self) -> str:
        return shorten(self.outbox.path)

    # In either thread

    def _fail(self, cause: Exception | str) -> None:
        """Take the tracker to be down."""
        if self.trouble is None:
            self.trouble = _cause(cause)
            advice = f"Training goes on, and its records wait in {self._place()}."
            self._news.append((warn, f"{self._title} has failed: {self.trouble} {advice}"))

    # In the writer's thread

    def _run(self) -> None:
        while not self._is_stopped:
            try:
                job = self._jobs.get(timeout=self._tracker.interval)
            except queue.Empty:
                job = self._deliver
            job()

    def _deliver(self) -> None:
        self._is_woken = False
        try:
            while time.monotonic() >= self._retry_at and (batch := self.outbox.first()):
                self._send_or_set_aside(batch)
                self.outbox.drop(len(batch))
                if self.trouble is not None:
                    self.trouble, self._pause = None, 0.0
                    self._news.append((say, f"{self._title} is back, and gets what it missed."))
        except Exception as error:
            self._fail(error)
            self._pause = min(2 * self._pause or 0.5, _LONGEST_PAUSE)
            self._retry_at = time.monotonic() + self._pause
        if self.trouble is not None:
            self.outbox.spill()

    def _send_or_set_aside(self, batch: list[Record]) -> None:
        staged = batch[0].staged if isinstance(batch[0], Artifact) else None
        for _ in range(2):  # it may have been down, and have come back before it was asked
            with self._watched(self._tracker.patience + _upload_seconds(batch[0])):
                try:
                    self._send(batch)
                except Exception as error:
                    if not self.is_open or self._tracker.is_down(error):
                        raise
                    cause = _cause(error)
                    continue
            if staged is not None and not self._is_stopped:
                shutil.rmtree(staged, ignore_errors=True)
            return
        if halves := _halves(batch):
            for half in halves:
                self._send_or_set_aside(half)
            return
        append_records(self._refused, batch)
        if not self._has_refused:
            self._has_refused = True
            advice = f"It and any others that are refused go to {shorten(self._refused)}."
            self._news.append((warn, f"{self._title} has refused a record: {cause} {advice}"))

    def _send(self, batch: list[Record]) -> None:
        """Hand a batch to the tracker's method for its kind of record."""
        tracker, record = self._tracker, batch[0]
        if isinstance(record, Hyperparameters):  # the folder gets them even if the tracker is down
            tracker.write_hparams_file(record.values)
        self._open()
        if isinstance(record, Hyperparameters):
            tracker.write_hyperparams(record.values)
        elif isinstance(record, Artifact):
            with record.files() as files:
                tracker.write_artifact(record, files)
        elif isinstance(record, Rewind):
            if tracker.only_appends and record.state.get("tracker_id") == tracker.run_id:
                self._sent.rewind()
            tracker.rewind(record.state, record.time)
        elif isinstance(record, (Scalars, Media)) and (batch := self._sent.unsent(batch)):
            if isinstance(record, Media):
                tracker.write_media(record)
            else:
                tracker.write_scalars([self._without_text(cast(Scalars, row)) for row in batch])
            if tracker.only_appends:
                with contextlib.suppress(OSError):  # they are sent, and must not be sent again
                    self._sent.add(batch)

    def _without_text(self, row: Scalars) -> Scalars:
        """Write the text among a row's values as text, and return the rest."""
        texts = {name: value for name, value in row.values.items() if isinstance(value, str)}
        if not texts or self._tracker.takes_text:
            return row
        for name, text in texts.items():
            self._tracker.write_media(Text(name, text, step=row.step, time=row.time))
        values = {name: value for name, value in row.values.items() if name not in texts}
        return dataclasses.replace(row, values=values)

    def _open(self) -> None:
        if not self.is_open:
            self._open_run()
            self.is_open = True

    def _close(self, status: str) -> None:
        if self.is_open:
            self.is_open = False
            self._tracker.close(status)

    @contextlib.contextmanager
    def _watched(self, patience: float) -> Iterator[None]:
        self._deadline = time.monotonic() + patience
        try:
            yield
        finally:
            self._deadline = math.inf


def _halves(batch: list[Record]) -> list[list[Record]]:
    """Split rows, and then a row's values, so that a bad one takes no others with it."""
    if len(batch) > 1:
        return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
    if isinstance(row := batch[0], Scalars) and len(items := list(row.values.items())) > 1:
        parts = items[: len(items) // 2], items[len(items) // 2 :]
        return [[dataclasses.replace(row, values=dict(part))] for part in parts]
    return []


def _upload_seconds(record: Record) -> float:
    if not isinstance(record, Artifact):
        return 0.0
    if record.staged is None:  # it lies elsewhere, and has a size that is not known
        return 3600.0
    paths = (os.path.join(top, n) for top, _, names in os.walk(record.staged) for n in names)
    return sum(map(os.path.getsize, paths)) / _SLOWEST_UPLOAD


def _cause(error: Exception | str) -> str:
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    return scrub(text)[:500].rstrip(". ") + "."
