"""The base of loggers that write from a thread, have a folder and outlast failures."""

import argparse
import atexit
import contextlib
import dataclasses
import importlib.util
import math
import os
import tempfile
import threading
import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from fitlib.logger import DummyLogger, Logger
from fitlib.loggers.writer import Writer
from fitlib.process.arguments import check_count
from fitlib.recording.conversion import as_number
from fitlib.recording.names import encodable, file_name
from fitlib.recording.parameters import plain
from fitlib.recording.records import Artifact, Hyperparameters, Media, Record, Rewind, Scalars
from fitlib.run_folder.choice import FolderChoice
from fitlib.run_folder.folder import RunFolder
from fitlib.run_folder.provenance import describe
from fitlib_strategies.advice import require, unknown_choice
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location

__all__ = ["Tracker"]

_STATUS = {"success": "finished", "failed": "failed", "interrupted": "interrupted"}
_LOCAL_WAIT = 2.0
_HPARAMS_FILE = threading.Lock()


class Tracker(Logger):
    """A subclass needs `write_scalars`, and mostly has `write_hyperparams` and `write_file` too.

    `open`, `close` and the `write_*` methods run in one thread, on rank 0. They simply raise if
    they fail. Whatever they hold on to belongs in `native`, which is not pickled for other ranks.
    """

    #: The package that it needs, and the extra that installs it.
    needs: ClassVar[tuple[str, str] | None] = None
    #: Whether the tracker keeps two values of one step. If so, it is not sent the same one twice.
    only_appends = False
    #: Whether the run's folder is all there is to the tracker.
    in_folder = False
    #: Whether `write_scalars` takes text among the values. If not, `write_media` gets it.
    takes_text = False
    #: The seconds for which scalars gather, and after which a call of the tracker is hanging.
    interval = 2.0
    patience = 60.0
    #: The most rows that one call of `write_scalars` gets.
    most_rows = 1000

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
        if version is not None and not isinstance(version, str):
            check_count("version", version, 0)
        self.log_model = log_model
        self.native: Any = None
        #: What the tracker's thread has to tell the user.
        self.notices: list[str] = []
        self._save_dir, self._name = storage.absolute(save_dir), name or ""
        self._prefix = f"{prefix}-" if prefix else ""
        self._choice = FolderChoice(storage.join(self._save_dir, self._subfolder()), version)
        self._run_id = self._given_id = run_id
        #: Whether these settings have reached the tracker before, here or before a resume.
        self._has_worked = False
        #: Whether the user has said which run this is, and whether a `fit` has trained it.
        self._is_named, self._is_trained = version is not None or run_id is not None, False
        #: The logger whose folder this one shares.
        self._host: Tracker | None = None
        #: What `load_state_dict` has left for the run's start.
        self._rewind: Rewind | None = None
        #: All hyperparameters, and those that were logged outside the Fitter's calls.
        self._hparams: dict[str, Any] = {}
        self._given_hparams: dict[str, Any] = {}
        #: Those of all loggers that share this one's folder.
        self._folder_hparams: dict[str, Any] = {}
        #: What the run ends as, and whether an evaluation leaves that as training has left it.
        self._status, self._keeps_status = "finished", False
        self._writer: Writer | None = None

    # What a subclass defines

    def open(self, run_id: str | None) -> str | None:
        """Continue that run if it is given and still there, or begin one. Return the id."""
        return None

    @abstractmethod
    def write_scalars(self, rows: list[Scalars]) -> None:
        """Write rows, each with `values`, `step` and `time`. Write all of them or none."""

    def write_hyperparams(self, params: dict[str, Any]) -> None:
        """Write nested plain values. They are in `hparams.yaml` already."""

    def write_file(self, path: str, name: str) -> None:
        """Keep a copy of a local file under a name that may have slashes."""
        storage.copy(path, storage.join(self.log_dir, name))

    def write_media(self, media: Media) -> None:
        """Write an `Image`, `Video`, `Audio`, `Text`, `Table` or `Histogram` as a file."""
        with tempfile.TemporaryDirectory(prefix="fitlib-") as folder:
            with open(path := os.path.join(folder, os.path.basename(media.path)), "wb") as file:
                file.write(media.encode())
            self.write_file(path, media.path)

    def write_artifact(self, artifact: Artifact, files: dict[str, str]) -> None:
        """Write local files, which are given by their names."""
        for name, path in files.items():
            self.write_file(path, f"artifacts/{name}")

    def rewind(self, state: dict[str, Any], until: float) -> None:
        """Remove what came between this result of `state_dict` and that time, if that can be."""

    def close(self, status: str) -> None:
        """End the run as "finished", "failed" or "interrupted". It may be opened again."""

    def flush(self) -> None:
        """Send what the user has given to `experiment`, if nothing else will. Called often."""

    def abandon(self) -> None:
        """Let go of a run that could not be closed, so that nothing waits for it at exit.

        This alone runs in the training thread, and must neither wait nor fail.
        """

    def is_deleted(self) -> bool:
        """Whether the open run is gone. Asked after a failure; if so, `open` is called again."""
        return False

    def is_down(self, error: Exception) -> bool:
        """Whether a failed write is worth another try later, or was the record's fault."""
        return not isinstance(error, (ValueError, TypeError, LookupError, FileNotFoundError))

    @property
    def place(self) -> str:
        """Where runs go. A checkpoint's run is continued only in the place where it began."""
        return self._name

    # Which run this is

    @property
    def name(self) -> str:
        return self._name

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @property
    def root_dir(self) -> str:
        """The folder that holds this experiment's runs."""
        return self._choice.root

    @property
    def version(self) -> int | str:
        return self._choice.version

    @property
    def log_dir(self) -> str:
        return self._folder.path

    @property
    def local_root(self) -> str:
        """For a tracker's own store: `save_dir`, or if that is a URL, the working directory."""
        return self._save_dir if storage.is_local(self._save_dir) else os.getcwd()

    @property
    def local_dir(self) -> str:
        """`log_dir`, or if that is a URL, a folder for this run in the working directory."""
        if storage.is_local(self.log_dir):
            return self.log_dir
        return os.path.abspath(os.path.join("lightning_logs", f"local_{self._folder.id}"))

    @property
    def run_id(self) -> str | None:
        """The tracker's own name for the run, once that has begun."""
        return self._run_id

    @property
    def experiment(self) -> Any:
        """The tracker's own object. On other ranks, and while there is none, it is a dummy."""
        is_open = self.is_recording and self._started().is_open
        return self.native if is_open else DummyLogger().experiment

    @property
    def folder_is_fixed(self) -> bool:
        self._find_given_run()
        return self._choice.fixed

    def run_folders(self) -> list[str]:
        self._find_given_run()
        versions = self._choice.versions() if self._given_id is None else [self._choice.version]
        return list(map(self._choice.path_of, versions))

    def share_folder(self, other: "Tracker") -> None:
        """Use the other's folder, if it is this one too, or this would be the next beside it."""
        mine, theirs = self._choice, other._choice
        is_same = mine.version == theirs.version if mine.fixed else mine.is_guess
        if mine.root == theirs.root and mine.fixed == theirs.fixed and is_same:
            self._choice, self._host = theirs, other

    def continue_in(self, folder: Location) -> None:
        """Make this the run's folder, whatever it is called now and wherever it has been moved."""
        self._choice.relocate(folder)
        self._is_named = True

    def new_run(self) -> None:
        """Leave a run that has been trained, unless the user has named it."""
        if self._is_named or not self._is_trained:
            return
        self._stop()
        host, self._host = self._host, None
        self._choice = FolderChoice(self._choice.root, None)
        if host is not None:
            self.share_folder(host)
        self._run_id, self._has_worked, self._is_trained, self._last_step = None, False, False, 0
        self._hparams, self._folder_hparams = dict(self._given_hparams), {}

    def state_dict(self) -> dict[str, Any]:
        if self._rewind is not None:
            return dict(self._rewind.state)
        state = {"version": self._choice.version, "run_id": self._folder.id, "time": time.time()}
        return state | {"tracker_id": self._run_id, "place": self.place}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Choose the run, and write nothing: it goes back to that state only once it starts."""
        choice, theirs = self._choice, state_dict.get("tracker_id")
        if not self.is_recording:
            choice.move_to(state_dict["version"])
            self._run_id = theirs
            return
        if self._given_id not in (None, theirs):
            return
        in_folder = choice.holds(state_dict["version"], state_dict["run_id"])
        in_tracker = theirs is not None and state_dict["place"] == self.place
        if not (in_folder or in_tracker):
            return
        if self._writer is not None:  # it was used before the Fitter could say which run this is
            self._stop()
        if in_folder and not choice.fixed:
            choice.move_to(state_dict["version"])
        self._run_id, self._has_worked = (theirs, True) if in_tracker else (self._given_id, False)
        self._rewind = Rewind(dict(state_dict))

    # Logging

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self._wants("", step):
            values = {
                name: encodable(value) if isinstance(value, str) else as_number(name, value)
                for name, value in metrics.items()
                if value is not None
            }
            self._add(Scalars(values), self._next_step() if step is None else step)

    def log_hyperparams(self, params: Mapping[str, Any] | argparse.Namespace) -> None:
        if self.is_recording:
            self._hparams = self._hparams | (added := plain(dict(_as_mapping(params))))
            if self.current_step is None:
                self._given_hparams |= added
            if self._writer is not None:
                self.record(Hyperparameters(self._hparams))
            elif self._run_id is not None or self.in_folder:  # a resume may yet name the run
                self.start()

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        self._choice.fixed = True
        self._is_trained |= settings["call"] == "fit"
        self._keeps_status = settings["call"] != "fit" and bool(self._folder.status())
        if not self._keeps_status:
            self._folder.set_status("running")
        if self._host is None:
            describe(RunFolder(self.log_dir), settings)

    def write_hparams_file(self, params: dict[str, Any]) -> None:
        """Add to `hparams.yaml`. A full disk holds up no tracker that has a store of its own."""
        host = self._host or self
        with _HPARAMS_FILE, contextlib.suppress(*(() if self.in_folder else (OSError,))):
            host._folder_hparams |= params
            self._folder.write_yaml("hparams.yaml", host._folder_hparams)

    def record(self, record: Record) -> None:
        writer = self._started()
        if isinstance(record, Scalars):
            self._last_step = record.step
            values = {self._prefix + encodable(str(k)): v for k, v in record.values.items()}
            record = dataclasses.replace(record, values=values)
        elif isinstance(record, Media):
            record = dataclasses.replace(record, name=self._prefix + record.name)
        elif isinstance(record, Artifact) and all(map(storage.is_local, record.sources.values())):
            with contextlib.suppress(OSError):  # with no room for a copy, the original must do
                record = dataclasses.replace(record, staged=record.stage(self.local_dir))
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
        if (
            self._writer is None
            and self._hparams
            and self.current_step is None
            and not self._has_worked
        ):
            self.start()
        if self._writer is not None:
            self._status = _STATUS.get(status, status)
            self._stop()

    def stop_following(self) -> None:
        super().stop_following()
        self._rewind = None  # the resume was refused, or had nothing to train

    def resend(self) -> None:
        """Send what an earlier process left unsent. The run keeps the status that it had."""
        self.start()
        self._stop()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"native": None, "_writer": None, "current_step": None}

    @property
    def _folder(self) -> RunFolder:
        return self._choice.folder

    def _subfolder(self) -> str:
        return self._name and file_name(encodable(self._name))

    def _is_due(self, waiting: int) -> bool:
        return self.current_step is None

    def _next_step(self) -> int:
        return self.step if self.current_step is not None or self._writer is None else self.step + 1

    def _find_given_run(self) -> None:
        choice = self._choice
        for version in choice.versions() if self._given_id and not choice.fixed else ():
            if self._known_id(choice.path_of(version)) == self._given_id:
                choice.move_to(version)
                return

    def _known_id(self, folder: str) -> str | None:
        return RunFolder(folder).tracker_id(type(self).__name__, self.place)

    def _started(self) -> Writer:
        if self._writer is None:
            self._writer, self._rewind = self._start(self._rewind), None
        return self._writer

    def _start(self, rewind: Rewind | None) -> Writer:
        self._find_given_run()
        self._choice.claim()
        if self._run_id is None and self._choice.fixed:
            self._run_id = self._known_id(self.log_dir)
        status = self._folder.status()
        writer = Writer(self, self._open_run)
        writer.start(must_open=not self._has_worked)
        self._writer, self._status = writer, status if status in _STATUS.values() else "finished"
        atexit.register(self._stop)
        if rewind is not None:
            writer.put(rewind)
        if self._hparams:
            writer.put(Hyperparameters(self._hparams))
        writer.deliver(wait=math.inf if self.in_folder or self.current_step is None else 0.0)
        return writer

    def _open_run(self) -> None:
        self._run_id, self._has_worked = self.open(self._run_id), True
        if self._run_id is not None:
            with contextlib.suppress(OSError):  # checkpoints have it too
                self._folder.set_tracker_id(type(self).__name__, self.place, self._run_id)

    def _must_find(self, run_id: str | None) -> bool:
        """Whether the user has named this run, so that its absence is a mistake to report."""
        return run_id == self._given_id and not self._has_worked

    def _stop(self) -> None:
        writer, self._writer = self._writer, None
        keeps_status, self._keeps_status = self._keeps_status, False
        atexit.unregister(self._stop)
        if writer is not None:
            if not keeps_status:
                self._folder.set_status(self._status)
            elif (kept := self._folder.status()) in _STATUS.values():
                self._status = kept
            writer.stop(self._status)


def _as_mapping(params: Any) -> Mapping[str, Any]:
    if isinstance(params, Mapping):
        return params
    if not hasattr(params, "__dict__"):
        raise TypeError(f"log_hyperparams takes a dict or a namespace, but got {params!r}.")
    return dict(vars(params))
