"""Find a folder's checkpoints and the best among them, and a name that no file in it has."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from fitlib_strategies.io import archive, storage


class Shelf(NamedTuple):
    """Where one callback keeps checkpoints. Folders below `depth` belong to other runs."""

    folder: str
    depth: int = 0
    extension: str = ".ckpt"

    def files(self) -> dict[str, float]:
        """Map its checkpoints to the times that the listing gives. No file is opened."""
        with storage.explained(f"Cannot look for checkpoints in {self.folder}"):
            files = storage.files_below(self.folder, self.depth)
        return {path: at for path, at in files.items() if path.endswith(self.extension)}


def checkpoints_on(shelves: Iterable[Shelf]) -> list[str]:
    """List the checkpoints of all of them, newest first."""
    times = {p: at for shelf in dict.fromkeys(shelves) for p, at in checkpoints_in(*shelf).items()}
    return sorted(times, key=times.__getitem__, reverse=True)


def checkpoints_in(folder: str, depth: int = 0, extension: str = ".ckpt") -> dict[str, float]:
    """Map the checkpoints in a folder and `depth` levels below it to their times, newest first."""
    files = Shelf(folder, depth, extension).files()
    times = {path: written_at(path) or changed for path, changed in files.items()}
    return dict(sorted(times.items(), key=lambda each: each[1], reverse=True))


def written_at(path: str) -> float | None:
    """Return the time in a file's seal, which survives copying and is finer than a second."""
    found, name = storage.filesystem(path)
    try:
        start = max(found.size(name) - archive.SEAL_SIZE, 0)
        return archive.sealed_at(found.cat_file(name, start=start))
    except OSError:
        return None


def best_named(states: Iterable[Any]) -> str | None:
    """Given callbacks' states, return the best file of the first that has ranked by a metric."""
    ranking = (each for each in states if isinstance(each, dict) and each.get("monitor"))
    return next(filter(None, (each.get("best_model_path") for each in ranking)), None)


def relocated(path: str, paths: Sequence[str]) -> str | None:
    """Find a file among some that may have been moved since: its path ends most like this one."""

    def shared(other: str) -> int:
        pairs = zip(PurePath(path).parts[::-1], PurePath(other).parts[::-1], strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    return found if shared(found := max(paths, key=shared)) else None


def real_path(path: str) -> str:
    """Give one name to a folder that links give several."""
    return os.path.realpath(path) if storage.is_local(path) else path


def superseded(path: str) -> str:
    """Name a file for the points that a resume takes out of this one."""
    return free_name(path, ".superseded-", first=1)


def free_name(
    path: str, mark: str = ".", first: int = 0, is_taken: Callable[[str], bool] = storage.exists
) -> str:
    """Return the first free one of `run.yaml`, `run.1.yaml`, `run.2.yaml` and so on.

    `mark` comes before the number. Number 0 is the path itself, so `first=1` leaves that out.
    """
    stem, extension = os.path.splitext(path)
    paths = (f"{stem}{mark}{n}{extension}" if n else path for n in itertools.count(first))
    return next(itertools.filterfalse(is_taken, paths))
