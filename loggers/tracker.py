"""The base of loggers that write from a thread, have a folder and outlast failures."""

import argparse
import atexit
import contextlib
import dataclasses
import importlib.util
import math
from collections.abc import Mapping
from typing import Any

from fitlib.logger import DummyLogger
from fitlib.loggers.destination import Destination
from fitlib.loggers.writer import Writer
from fitlib.recording.conversion import as_number
from fitlib.recording.names import encodable
from fitlib.recording.parameters import plain
from fitlib.recording.records import Artifact, Hyperparameters, Media, Record, Rewind, Scalars
from fitlib.run_folder.provenance import describe
from fitlib_strategies.advice import require, unknown_choice
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location

_LOCAL_WAIT = 2.0


class Tracker(Destination):
    """The base of loggers that have a run folder, write from a thread and outlast failures.

    A subclass needs only `write_scalars`. With no `write_file`, media and artifacts are kept in the
    run's folder. These methods run in the logger's thread on rank 0, and raise if they fail:

    | Method | Its job |
    |---|---|
    | `open`, `close` | Begin or continue a run, and end it. |
    | `write_scalars`, `write_hyperparams` | Write rows of numbers, and nested plain values. |
    | `write_media`, `write_artifact` | Show media, and store files, in the tracker's own way. |
    | `write_file` | Keep a local file, for whichever of those two is not defined. |
    | `rewind` | Remove what came after a checkpoint. |
    | `flush`, `abandon` | Send the user's own writes, and let go of a run that cannot be closed. |
    | `is_down`, `is_deleted` | Say what a failure means. |

    While the tracker is down, records wait in `CLASS.unsent.jsonl` in the run's folder, and they
    are sent in order when it is back. A record that it refuses goes to `CLASS.refused.jsonl`.

    A name that a tracker or a file system cannot take gets `_` for each bad character, is cut to
    200 bytes, and ends in 8 digits of its hash, so that no two names become one.

    Args:
        save_dir: The path or fsspec URL below which the run's folder goes.
        name: The folder that holds the experiment's runs. `None` leaves that level out.
        version: The run's number, or a text that is its folder's whole name. An existing folder is
            continued. The default is the next free number.
        prefix: A text to put before each logged name, with a `-` after it.
        log_model: Which checkpoints to upload. `True` uploads those that are kept when training
            ends, and `"all"` each ranked one as it is written. Both add the final `last.ckpt`.
        run_id: The tracker's own id of a run to continue.

    Attributes:
        native: The tracker's own object, which `open` sets and `experiment` hands to the user. It
            is not pickled for other ranks.
        needs: The package that the class needs, and the extra that installs it.
        only_appends: Whether the tracker would keep two values of one step. If so, it is not sent
            the same one twice.
        in_folder: Whether the run's folder is all there is to the tracker.
        takes_text: Whether `write_scalars` takes text among the values. If not, `write_media` does.
        interval: The seconds for which scalars gather before they are sent.
        patience: The seconds after which a call of the tracker counts as hanging.
        most_rows: The most rows that one call of `write_scalars` gets.
    """

    def __init__(
        self,
        save_dir: Location = ".",
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        log_model: bool | str = False,
        run_id: str | None = None,
    ) -> None:
        if self.needs is not None and importlib.util.find_spec(self.needs[0]) is None:
            require(*self.needs)
        if log_model not in (False, True, "all"):
            raise unknown_choice("log_model", log_model, ["False", "True", "all"])
        super().__init__(save_dir, name, version, run_id)
        self.log_model = log_model
        self._prefix = f"{prefix}-" if prefix else ""
        #: All hyperparameters, and those that were logged outside the Fitter's calls.
        self._hparams: dict[str, Any] = {}
        self._given_hparams: dict[str, Any] = {}
        #: Whether the call is an evaluation, which leaves the status as training has left it.
        self._keeps_status = False
        self._notices = []
        self._writer: Writer | None = None

    @property
    def experiment(self) -> Any:
        """The tracker's own object. On other ranks, and while there is none, it is a dummy."""
        is_open = self.is_recording and self._started().is_open
        return self.native if is_open else DummyLogger().experiment

    def new_run(self) -> None:
        if self._is_trained and not self._is_named:
            self._hparams = dict(self._given_hparams)
        super().new_run()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log values at one step.

        Args:
            metrics: A number or a text for each name. A text is a cell in CSV, and is logged as
                with `log_text` elsewhere.
            step: The default is the step of `self.log`, or outside the Fitter's calls the next one.
        """
        if self._wants("", step):
            values = {
                name: encodable(value) if isinstance(value, str) else as_number(name, value)
                for name, value in metrics.items()
                if value is not None
            }
            self._add(Scalars(values), self._next_step() if step is None else step)

    def log_hyperparams(self, params: Mapping[str, Any] | argparse.Namespace) -> None:
        """Add hyperparameters to those logged so far. Credentials are left out.

        A tracker gets each value cut to 1,000 characters, and as text if it is not finite or beyond
        2^53. `hparams.yaml` has it whole.

        Args:
            params: A dict or a namespace. An object that is no plain value is logged as its `repr`.
        """
        if self.is_recording:
            given = params if isinstance(params, Mapping) else getattr(params, "__dict__", None)
            if given is None:
                raise TypeError(f"log_hyperparams takes a dict or a namespace, but got {params!r}.")
            self._hparams = self._hparams | (added := plain(dict(given)))
            if self.current_step is None:
                self._given_hparams |= added
            if self._writer is not None:
                self.record(Hyperparameters(self._hparams))
            elif self._run_id is not None or self.in_folder:  # a resume may yet name the run
                self.start()

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        self._choice.fixed |= settings["call"] == "fit"  # an evaluation leaves it open to a resume
        self._is_trained |= settings["call"] == "fit"
        self._keeps_status = settings["call"] != "fit" and bool(self._folder.status())
        if not self._keeps_status:
            self._folder.set_status("running")
        if self._sharing[0] is self:
            describe(self._folder, settings)

    def record(self, record: Record) -> None:
        writer = self._started()
        if isinstance(record, Scalars):
            self._last_step = record.step
            values = {self._prefix + encodable(str(k)): v for k, v in record.values.items()}
            record = dataclasses.replace(record, values=values)
        elif isinstance(record, Media):
            record = dataclasses.replace(record, name=self._prefix + record.name)
        elif isinstance(record, Artifact):
            record = self._staged(record)
        writer.put(record)
        if not isinstance(record, Scalars) or self._is_due(len(writer.outbox)):
            writer.deliver(wait=math.inf if self.current_step is None else 0.0)

    def start(self) -> None:
        self._started()

    def save(self) -> None:
        """Have all records sent. Training waits for none but those that go to a local file."""
        if self._writer is not None:
            briefly = _LOCAL_WAIT if self.in_folder and storage.is_local(self.log_dir) else 0.0
            self._writer.deliver(wait=math.inf if self.current_step is None else briefly)

    def finalize(self, status: str) -> None:
        has_only_hparams = self._hparams and self._writer is None and not self._has_worked
        if has_only_hparams and self.current_step is None:
            self.start()
        keeps_status, self._keeps_status = self._keeps_status, False
        self._stop(None if keeps_status else "finished" if status == "success" else status)

    def resend(self) -> None:
        """Send what an earlier process left unsent. The run keeps the status that it had."""
        self.start()
        self._stop()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["native", "_link", "_writer", "current_step"])

    def _staged(self, artifact: Artifact) -> Artifact:
        """Copy what training could change or delete before its turn: local files, checkpoints."""
        is_local = all(map(storage.is_local, artifact.sources.values()))
        if is_local or artifact.aliases is not None:
            parent = self.local_dir if is_local or storage.is_local(self.log_dir) else None
            with contextlib.suppress(Exception):  # without a copy, the original must do
                return dataclasses.replace(artifact, staged=artifact.stage(parent))
        return artifact

    def _is_due(self, waiting: int) -> bool:
        return self.current_step is None

    def _next_step(self) -> int:
        return self.step if self.current_step is not None or self._writer is None else self.step + 1

    def _started(self) -> Writer:
        if self._writer is None:
            self._writer, self._rewind = self._start(self._rewind), None
        return self._writer

    def _start(self, rewind: Rewind | None) -> Writer:
        self._find_given_run()
        self._choice.claim()
        if self._run_id is None:
            self._run_id = self._known_id(self.log_dir)
        writer = Writer(self)
        writer.start(must_open=not self._has_worked)
        self._writer = writer
        atexit.register(self._stop)
        if rewind is not None:
            writer.put(rewind)
        if self._hparams:
            writer.put(Hyperparameters(self._hparams))
        writer.deliver(wait=math.inf if self.in_folder or self.current_step is None else 0.0)
        return writer

    def _stop(self, status: str | None = None) -> None:
        """Without a `status`, the run keeps the one that it has."""
        writer, self._writer = self._writer, None
        atexit.unregister(self._stop)
        if writer is None:
            return
        kept = None
        with contextlib.suppress(Exception):  # the writer tells of a folder that has failed
            kept = "" if status else self._folder.status()
        if kept == "":
            self._folder.set_status(status or "finished")
        writer.stop("interrupted" if kept == "running" else kept or status or "finished")
