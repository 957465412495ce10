"""Hand each kind of record to a tracker's method for it, in the writer's thread."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from fitlib.loggers.ledger import Ledger
from fitlib.loggers.run_folder import write_text
from fitlib.loggers.yaml_text import to_yaml
from fitlib.recording.records import Artifact, Hyperparameters, Media, Record, Rewind, Scalars, Text
from fitlib_strategies.io import storage

if TYPE_CHECKING:
    from fitlib.loggers.tracker import Tracker

__all__ = ["Delivery"]


class Delivery:
    """Lasts from a tracker's `open` to its `close`. A failed `open` is tried again when needed."""

    def __init__(self, tracker: Tracker, open_run: Callable[[], None], ledger: Ledger | None):
        self.is_open = False
        self._tracker, self._open_run, self._ledger = tracker, open_run, ledger

    def open(self) -> None:
        if not self.is_open:
            self._open_run()
            self.is_open = True

    def close(self, status: str) -> None:
        if self.is_open:
            self.is_open = False
            self._tracker.close(status)

    def is_down(self, error: Exception) -> bool:
        return not self.is_open or self._tracker.is_down(error)

    def send(self, batch: list[Record]) -> None:
        tracker, record, ledger = self._tracker, batch[0], self._ledger
        if isinstance(record, Hyperparameters):
            write_text(storage.join(tracker.log_dir, "hparams.yaml"), to_yaml(record.values))
        self.open()
        if isinstance(record, Hyperparameters):
            tracker.write_hyperparams(record.values)
        elif isinstance(record, Artifact):
            with record.files() as files:
                tracker.write_artifact(record, files)
        elif isinstance(record, Rewind):
            if ledger is not None and record.state.get("tracker_id") == tracker.run_id:
                ledger.rewind()
            tracker.rewind(record.state, record.time)
        elif isinstance(record, (Scalars, Media)):
            self._send_points(batch if ledger is None else ledger.unsent(batch))

    def _send_points(self, batch: list[Record]) -> None:
        if batch and isinstance(batch[0], Media):
            self._tracker.write_media(batch[0])
        elif batch:
            self._tracker.write_scalars([self._numbers(cast(Scalars, row)) for row in batch])
        if self._ledger is not None:
            with contextlib.suppress(OSError):  # they are sent, and must not be sent again
                self._ledger.add(batch)

    def _numbers(self, row: Scalars) -> Scalars:
        """Write the text among a row's values as text, and return the rest."""
        texts = {name: value for name, value in row.values.items() if isinstance(value, str)}
        if not texts or self._tracker.takes_text:
            return row
        for name, text in texts.items():
            self._tracker.write_media(Text(name, text, step=row.step, time=row.time))
        values = {name: value for name, value in row.values.items() if name not in texts}
        return dataclasses.replace(row, values=values)
