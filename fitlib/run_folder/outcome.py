"""What a `fit` has left behind: `.outcome.yaml`."""

import contextlib
from dataclasses import asdict, dataclass, field
from typing import Any

from fitlib.recording.parameters import plain
from fitlib.run_folder import files
from fitlib.run_folder.folder import RunFolder
from fitlib_strategies import CheckpointError
from fitlib_strategies.io import archive, storage

FILE = ".outcome.yaml"


@dataclass(frozen=True)
class Outcome:
    """In the file, paths inside the run's folder are relative to it, so that it can be moved."""

    #: The time in each file's seal tells it from a later run's file of the same name.
    checkpoints: dict[str, float | None] = field(default_factory=dict)
    best_checkpoint: str | None = None
    #: Each monitored metric's mode. A metric object may have told it in mid-run.
    monitors: dict[str, str] = field(default_factory=dict)
    error: str | None = None

    @classmethod
    def of(
        cls, states: list[dict[str, Any]], monitors: dict[str, str], error: BaseException | None
    ) -> "Outcome":
        """Take the files from the states of the callbacks that save."""
        paths = [p for s in states for p in (*s.get("kept", ()), s.get("last_model_path")) if p]
        times: dict[str, float | None] = dict.fromkeys(paths)
        with contextlib.suppress(Exception):  # training is done, whatever the store says now
            times = {path: files.written_at(path) for path in times}
        cause = None if error is None else f"{type(error).__name__}: {error}"[:500].rstrip(": ")
        return cls(times, files.best_named(states), monitors, cause)

    def write(self, folder: RunFolder) -> None:
        values = asdict(self) | {
            "checkpoints": {folder.relative(path): at for path, at in self.checkpoints.items()},
            "best_checkpoint": self.best_checkpoint and folder.relative(self.best_checkpoint),
            "error": plain(self.error),
        }
        with contextlib.suppress(Exception):  # a logger's writer tells of a folder that has failed
            if RunFolder.at(folder.path).id is not None:  # not a folder of the user's own logger
                folder.write_yaml(FILE, values)

    @classmethod
    def from_file(cls, values: dict[str, Any], folder: RunFolder) -> "Outcome":
        times = {folder.absolute(path): at for path, at in values.get("checkpoints", {}).items()}
        best, monitors = values.get("best_checkpoint"), dict(values.get("monitors", {}))
        return cls(times, best and folder.absolute(best), monitors, values.get("error"))

    def still_there(self) -> dict[str, float]:
        """Map the files that have been neither removed nor replaced to their times."""
        same = (p for p, time in self.checkpoints.items() if files.written_at(p) == time)
        return {path: self.checkpoints[path] or 0.0 for path in same if storage.exists(path)}


def best_according_to(checkpoint: str, kept: list[str]) -> str | None:
    """Ask a checkpoint which of these files, which may have moved, was the best in its time."""
    with contextlib.suppress(CheckpointError, OSError), storage.reading(checkpoint) as file:
        states = archive.read(file, checkpoint, weights_only=True, mapped=True).get("callbacks", {})
        best = files.best_named(states.values())
        return best and files.relocated(best, kept)
    return None
