"""The folder of one run: `root/version_N`, where N is the next free number unless it is given."""

import contextlib
import os
import re
import uuid

from fitlib.state.settings import check_count
from fitlib_strategies.io import storage

__all__ = ["RunFolder", "read_text", "write_text"]

_ID_FILE = ".run_id"


class RunFolder:
    """A Fitter's loggers share one if they have the same root."""

    def __init__(self, root: str, version: int | str | None) -> None:
        if version is not None and not isinstance(version, str):
            check_count("version", version, 0)
        self.root = storage.absolute(root)
        self._version = version
        #: Whether `version` is more than a guess at the next free one.
        self._settled = version is not None
        #: Whether it is for good: given, or trained in. Until then a resume may choose another.
        self.fixed = version is not None
        #: Tells the run's own folder from a stranger's of the same number, once it is claimed.
        self.id: str | None = None

    @property
    def version(self) -> int | str:
        if self._version is None:
            self._version = max(self._numbers(), default=-1) + 1
        return self._version

    @property
    def path(self) -> str:
        return self.path_of(self.version)

    def path_of(self, version: int | str) -> str:
        name = version if isinstance(version, str) else f"version_{version}"
        return storage.join(self.root, name)

    def versions(self) -> list[int | str]:
        """List the runs that this one could continue, newest first."""
        found: list[int | str] = [] if self.fixed else [*sorted(self._numbers(), reverse=True)]
        return found or [self.version]

    def holds(self, version: int | str, run_id: str | None) -> bool:
        """Whether that run's folder is here, and may be used."""
        folder = self.path if self.fixed else self.path_of(version)
        return bool(run_id) and read_text(storage.join(folder, _ID_FILE)) == run_id

    def move_to(self, version: int | str) -> None:
        self._version, self._settled, self.fixed, self.id = version, True, True, None

    def relocate(self, path: storage.Location) -> None:
        self.root, name = storage.parent(path), os.path.basename(storage.absolute(path))
        numbered = re.fullmatch(r"version_(0|[1-9][0-9]*)", name)
        self.move_to(int(numbered[1]) if numbered else name)

    def claim(self) -> None:
        """Create it. On a local disk, runs that start together cannot get the same one."""
        try:
            while not self._settled:
                # The folder alone is no sign of another run: the user may have put files there.
                marks = (storage.join(self.path, name) for name in (_ID_FILE, "metrics.csv"))
                self._settled = not any(map(storage.exists, marks)) and self._reserve()
                if not self._settled:
                    self._version = None
            self.id = read_text(storage.join(self.path, _ID_FILE))
            if not self.id:
                self.id = uuid.uuid4().hex
                write_text(storage.join(self.path, _ID_FILE), self.id)
        except OSError as error:
            raise OSError(
                f"Cannot write logs to {self.root}: {error.strerror or error}. "
                "Choose a writable folder, as with Fitter(default_root_dir=...)."
            ) from error
        storage.check_writable(self.path, "logs")

    def status(self) -> str:
        return (read_text(storage.join(self.path, "status.txt")) or "").strip()

    def set_status(self, status: str) -> None:
        with contextlib.suppress(Exception):  # the writer tells of a folder that has failed
            write_text(storage.join(self.path, "status.txt"), f"{status}\n")

    def _numbers(self) -> list[int]:
        found = (re.fullmatch(r"version_(\d+)", name) for name in storage.children(self.root))
        return [int(each[1]) for each in found if each]

    def _reserve(self) -> bool:
        if storage.is_local(self.path):
            os.makedirs(self.path, exist_ok=True)
            with contextlib.suppress(FileExistsError), open(storage.join(self.path, _ID_FILE), "x"):
                return True
            return False
        return True


def read_text(path: str) -> str | None:
    if not storage.exists(path):
        return None
    with storage.reading(path) as file:
        return file.read().decode()


def write_text(path: str, text: str) -> None:
    with storage.writing(path) as file:
        file.write(text.encode())
