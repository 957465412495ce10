"""Which run a logger writes: its folder, and its id in the tracker."""

import contextlib
import os
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from fitlib.logger import Logger
from fitlib.process.arguments import check_count
from fitlib.recording.names import encodable, file_name
from fitlib.recording.records import Rewind
from fitlib.run_folder.choice import FolderChoice
from fitlib.run_folder.folder import RunFolder
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location


class RunIdentity(Logger):
    """The part of a `Tracker` that chooses its run, and writes no record."""

    _is_muted = False

    def __init__(
        self, save_dir: Location, name: str | None, version: int | str | None, run_id: str | None
    ) -> None:
        if version is not None and not isinstance(version, str):
            check_count("version", version, 0)
        self._save_dir, self._name = storage.absolute(save_dir), name or ""
        self._choice = FolderChoice(storage.join(self._save_dir, self._subfolder()), version)
        self._run_id = self._given_id = run_id
        #: Whether these settings have reached the tracker before, here or before a resume.
        self._has_worked = False
        #: Whether the user has said which run this is, and whether a `fit` has trained it.
        self._is_named, self._is_trained = version is not None or run_id is not None, False
        #: The loggers that share the folder. The first one describes the run in it.
        self._sharing: list[RunIdentity] = [self]
        #: What `load_state_dict` has left for the run's start.
        self._rewind: Rewind | None = None

    @property
    def is_recording(self) -> bool:
        return super().is_recording and not self._is_muted

    @property
    def place(self) -> str:
        """Where runs go. A checkpoint's run is continued only in the place where it began."""
        return self._name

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
    def folder_is_fixed(self) -> bool:
        self._find_given_run()
        return self._choice.fixed

    def run_folders(self) -> list[str]:
        self._find_given_run()
        versions = self._choice.versions() if self._given_id is None else [self._choice.version]
        return list(map(self._choice.path_of, versions))

    def share_folder(self, other: "RunIdentity") -> None:
        """Use the folder of `other`, if it is this one too, or this would be the next beside it."""
        mine, theirs = self._choice, other._choice
        is_same = mine.version == theirs.version if mine.fixed else mine.is_guess
        if mine.root == theirs.root and mine.fixed == theirs.fixed and is_same:
            self._choice, self._sharing = theirs, other._sharing
            self._sharing.append(self)

    def continue_in(self, folder: Location) -> None:
        """Make `folder` the run's, whatever it is called now and wherever it has been moved."""
        self._choice.relocate(folder)
        self._is_named = True

    def new_run(self) -> None:
        """Leave a run that has been trained, unless the user has named it."""
        if self._is_named or not self._is_trained:
            return
        self._stop()
        first, self._sharing = self._sharing[0], [self]
        self._choice = FolderChoice(self._choice.root, None)
        if first is not self:
            self.share_folder(first)
        self._run_id, self._has_worked, self._is_trained, self._last_step = None, False, False, 0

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
        with self._moving():
            if in_folder and not choice.fixed:
                choice.move_to(state_dict["version"])
        self._run_id, self._has_worked = (theirs, True) if in_tracker else (self._given_id, False)
        self._rewind = Rewind(dict(state_dict))

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        """The loggers may have been used before the Fitter could say which run this is."""
        spare = None if self._choice.fixed or not self.is_recording else self._folder
        for logger in self._sharing if self.is_recording else ():
            logger._stop()
        yield
        if spare is not None and spare.id is not None and spare.path != self.log_dir:
            with contextlib.suppress(OSError):  # then it stays, with all that it has
                spare.dissolve_into(self._folder)

    def _hand_over(self) -> dict[str, tuple[int | str, str | None]]:
        """Close the run, and return the guess of its folder for the script that starts again."""
        self._stop()
        return {} if self._choice.fixed else {self.root_dir: (self.version, self._folder.id)}

    def _rejoin(self, folder: str, trained: bool, muted: bool) -> None:
        """Take the folder that this call had before a restart. `muted` holds for that call."""
        choice, was_fixed = self._choice, self._choice.fixed
        with self._moving():
            choice.relocate(folder)
        if self.is_recording:
            choice.claim()
            choice.fixed = was_fixed or trained  # an evaluation leaves it open to a resume
        self._is_trained, self._is_muted = self._is_trained or trained, muted

    def stop_following(self) -> None:
        super().stop_following()
        self._rewind = None  # the resume was refused, or had nothing to train
        self._is_muted = False

    @property
    def _folder(self) -> RunFolder:
        return self._choice.folder

    def _subfolder(self) -> str:
        return self._name and file_name(encodable(self._name))

    def _find_given_run(self) -> None:
        choice = self._choice
        for version in choice.versions() if self._given_id and not choice.fixed else ():
            if self._known_id(choice.path_of(version)) == self._given_id:
                choice.move_to(version)
                return

    def _known_id(self, folder: str) -> str | None:
        return RunFolder(folder).tracker_id(type(self).__name__, self.place)

    def _must_find(self, run_id: str | None) -> bool:
        """Whether the user has named this run, so that its absence is a mistake to report."""
        return run_id == self._given_id and not self._has_worked

    @abstractmethod
    def _stop(self) -> None:
        """Close the run, if one is open."""
