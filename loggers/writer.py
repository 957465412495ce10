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
from typing import Any, cast

from fitlib.loggers.destination import Destination, UploadError
from fitlib.loggers.outbox import Outbox, append_records, cause_of
from fitlib.loggers.sent_points import SentPoints
from fitlib.process.console import shorten, warn
from fitlib.recording.records import Artifact, Hyperparameters, Media, Record, Rewind, Scalars, Text
from fitlib_strategies.io import storage

_SLOWEST_UPLOAD = 1e6  # bytes a second


class Writer:
    """All of a tracker's code runs in this one thread, where it cannot take signals.

    An error means either that the tracker is down, and then records wait in order, or
    that it refuses a record, which is then set aside.
    """

    def __init__(self, tracker: Destination) -> None:
        title, notify = type(tracker).__name__, tracker._notify
        self._tracker, self._title = tracker, title
        stem = os.path.join(tracker.local_dir, title)
        self.outbox = Outbox(title, f"{stem}.unsent.jsonl", tracker.most_rows, notify)
        #: Files wait apart while only the tracker's store of files is down.
        self._files = Outbox(f"The file store of {title}", f"{stem}.unsent-files.jsonl", 1, notify)
        self._refused = f"{stem}.refused.jsonl"
        self._sent = SentPoints(os.path.join(tracker.local_dir, f".{title}.sent"))
        #: Whether the tracker has opened its run. If that has failed, it is tried when needed.
        self.is_open = False
        #: Whether the run has to be looked for, after a failure, and what a new one would need.
        self._is_in_doubt = False
        self._hparams: dict[str, Any] | None = None
        #: When the call of the tracker that is under way will count as hanging.
        self._deadline = math.inf
        self._is_woken = self._is_stopped = self._has_refused = False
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
                self._tracker.abandon()
                raise
            self.outbox.fail(error)

    def put(self, record: Record) -> None:
        self.outbox.put(record)
        if self._hangs():
            self.outbox.spill()
        self._tell()

    def deliver(self, wait: float = 0.0) -> None:
        """Have what is waiting sent now. Wait that long for it, unless the tracker is down."""
        if wait and self.outbox.trouble is None:
            with contextlib.suppress(TimeoutError):
                self._call(self._deliver, most=wait)
        elif not self._is_woken:
            self._is_woken = True
            self._jobs.put(self._deliver)
        self._tell()

    def stop(self, status: str) -> None:
        """Send all that the tracker will take, keep the rest in the file, and close the run."""
        is_closed = False
        try:
            self._call(lambda: self._deliver(is_last=True))
            # One that is up may have uploads of its own to finish.
            patience = self._tracker.patience * (1 if self.outbox.trouble else 10)
            self._call(lambda: self._close(status), patience)
            is_closed = True
        except Exception as error:
            if self.outbox.trouble is None:
                self._warn(f"could not end its run: {cause_of(error)}")
        finally:
            self._end_thread()
            if not is_closed:
                self._tracker.abandon()
            self.outbox.close()
            self._files.close()
        self._tell()

    def _call(
        self, work: Callable[[], None], patience: float = math.inf, most: float = math.inf
    ) -> None:
        """Run `work` in the thread, and raise what it raises.

        Raise `TimeoutError` if it hangs, or if it and all before it take `most` seconds.
        """
        future, end = futures.Future[None](), time.monotonic() + most

        def job() -> None:
            try:
                with self._watched(patience):
                    work()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

        self._jobs.put(job)
        while not futures.wait([future], 0.1).done:
            if self._hangs() or time.monotonic() > end:
                raise TimeoutError(f"{self._title} gives no answer.")
        future.result()

    def _end_thread(self) -> None:
        self._is_stopped = True
        self._jobs.put(lambda: None)

    def _hangs(self) -> bool:
        if (hangs := time.monotonic() > self._deadline) and self.outbox.trouble is None:
            self.outbox.fail(TimeoutError("it gives no answer"))
        return hangs

    def _tell(self) -> None:
        """Warn from the training thread, where a warning has the user's line and their filters."""
        while self._tracker._notices and threading.current_thread() is self._owner:
            message, show = self._tracker._notices.pop(0)
            show(message)

    def _warn(self, message: str) -> None:
        self._tracker._notify(f"{self._title} {message}", warn)

    # In the writer's thread

    def _run(self) -> None:
        while not self._is_stopped:
            try:
                job = self._jobs.get(timeout=self._tracker.interval)
            except queue.Empty:
                job = self._deliver
            job()

    def _deliver(self, is_last: bool = False) -> None:
        self._is_woken = False
        self._is_in_doubt |= is_last and self._tracker._hides_failures
        for outbox in (self.outbox, self._files):
            is_due = is_last or time.monotonic() >= outbox.retry_at
            if is_due and (outbox is self.outbox or self.outbox.trouble is None):
                self._empty(outbox)
            if outbox.trouble is not None:
                outbox.spill()

    def _empty(self, outbox: Outbox) -> None:
        send = self._pass_on if outbox is self.outbox else self._send_or_set_aside
        try:
            while batch := outbox.first():
                send(batch)
                outbox.drop(len(batch))
                outbox.recover()
            if outbox is self.outbox and self.is_open and not self._is_stopped:
                with self._watched(self._tracker.patience):
                    self._open()
                    self._tracker.flush()
                outbox.recover()
        except Exception as error:
            self._is_in_doubt = True
            outbox.fail(error)

    def _pass_on(self, batch: list[Record]) -> None:
        """Send a batch, or move it among the files that wait, where none overtakes another."""
        if not (isinstance(batch[0], Artifact) and self._files.first()):
            try:
                self._send_or_set_aside(batch)
                return
            except UploadError as error:
                self._files.fail(error)
        for record in batch:
            self._files.put(record)

    def _send_or_set_aside(self, batch: list[Record]) -> None:
        tracker = self._tracker
        staged = batch[0].staged if isinstance(batch[0], Artifact) else None
        for _ in range(2):  # it may have been down, and have come back before it was asked
            with self._watched(tracker.patience + _upload_seconds(batch[0])):
                try:
                    self._send(batch)
                except Exception as error:
                    if not self.is_open:
                        raise
                    if tracker.is_deleted():
                        self.is_open = False
                    elif isinstance(error, UploadError) or tracker.is_down(error):
                        raise
                    cause = error
                    continue
            if staged is not None and not self._is_stopped:
                shutil.rmtree(staged, ignore_errors=True)
            return
        if not self.is_open:
            raise cause
        if halves := _halves(batch):
            for half in halves:
                self._send_or_set_aside(half)
            return
        append_records(self._refused, batch)
        if not self._has_refused:
            self._has_refused = True
            advice = f"It and any others that are refused go to {shorten(self._refused)}."
            self._warn(f"has refused a record: {cause_of(cause)} {advice}")

    def _send(self, batch: list[Record]) -> None:
        """Hand a batch to the tracker's method for its kind of record."""
        tracker, record = self._tracker, batch[0]
        if isinstance(record, Hyperparameters):  # the folder gets them even if the tracker is down
            # A full disk holds up no tracker that has a store of its own.
            with contextlib.suppress(*(() if tracker.in_folder else (OSError,))):
                tracker._folder.add_hparams(record.values)
        self._open()
        if isinstance(record, Hyperparameters):
            tracker.write_hyperparams(record.values)
            self._hparams = record.values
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
        """Open the run, or another in its place if it has been deleted."""
        tracker = self._tracker
        if self.is_open and self._is_in_doubt and tracker.is_deleted():
            self.is_open = False
        self._is_in_doubt = False
        if self.is_open:
            return
        asked = tracker.run_id
        tracker._open_run()
        self.is_open = True
        if asked not in (None, tracker.run_id):
            self._warn(f'found no run "{asked}" to continue, and has begun "{tracker.run_id}".')
            self._sent.forget()
            if self._hparams is not None:
                tracker.write_hyperparams(self._hparams)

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
    return sum(map(os.path.getsize, storage.files_below(record.staged, 100))) / _SLOWEST_UPLOAD
