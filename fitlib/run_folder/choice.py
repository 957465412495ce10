"""Which folder a run gets: `root/version_N`, where N is the next free number unless it is given."""

import json
import os
import re

from fitlib.run_folder.folder import RunFolder
from fitlib_strategies.io import storage

#: By root, the version and the id that a logger had when `max_restarts` ran its script again. The
#: script may have written there, or named the folder to others, and must get the same one.
GUESSES = "FITLIB_FOLDER_GUESSES"
_guessed = json.loads(os.environ.pop(GUESSES, "{}"))


class FolderChoice:
    """A guess at first, which claiming or a resume settles. A Fitter's loggers may share one."""

    def __init__(self, root: str, version: int | str | None) -> None:
        self.root = storage.absolute(root)
        self._version = version
        self._id: str | None = None
        #: Whether it is for good: given, or trained in. Until then a resume may choose another.
        self.fixed = version is not None
        if not self.fixed and self.root in _guessed:
            guess, run_id = _guessed.pop(self.root)
            if run_id is None or self.holds(guess, run_id):  # a resume may have given it up
                self._version, self._id = guess, run_id

    @property
    def version(self) -> int | str:
        if self._version is None:
            self._version = max(self._numbers(), default=-1) + 1
        return self._version

    @property
    def folder(self) -> RunFolder:
        """It has an id once it is claimed."""
        return RunFolder(self.path_of(self.version), self._id)

    @property
    def is_guess(self) -> bool:
        return not self.fixed and self._id is None

    def path_of(self, version: int | str) -> str:
        name = version if isinstance(version, str) else f"version_{version}"
        return storage.join(self.root, name)

    def versions(self) -> list[int | str]:
        """List the runs that this one could continue, newest first."""
        found: list[int | str] = [] if self.fixed else [*sorted(self._numbers(), reverse=True)]
        return found or [self.version]

    def holds(self, version: int | str, run_id: str | None) -> bool:
        """Whether that run's folder is here, and may be used."""
        path = self.path_of(self.version if self.fixed else version)
        return run_id is not None and RunFolder.at(path).id == run_id

    def move_to(self, version: int | str) -> None:
        self._version, self.fixed, self._id = version, True, None

    def relocate(self, path: storage.Location) -> None:
        self.root, name = storage.parent(path), os.path.basename(storage.absolute(path))
        numbered = re.fullmatch(r"version_(0|[1-9][0-9]*)", name)
        self.move_to(int(numbered[1]) if numbered else name)

    def claim(self) -> None:
        """Create the folder. A guess moves on past the runs that have started since."""
        try:
            while self.is_guess and not self.folder.reserve():
                self._version = None
            self._id = self.folder.claim().id
        except OSError as error:
            raise OSError(
                f"Cannot write logs to {self.root}: {error.strerror or error}. "
                "Choose a writable folder, as with Fitter(default_root_dir=...)."
            ) from error
        storage.check_writable(self.folder.path, "logs")

    def _numbers(self) -> list[int]:
        found = (re.fullmatch(r"version_(\d+)", name) for name in storage.children(self.root))
        return [int(each[1]) for each in found if each]
