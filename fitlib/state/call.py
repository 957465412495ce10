"""What a job remembers of one call of the Fitter, for the script that is restarted."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fitlib.run_folder.files import Shelf, checkpoints_in


@dataclass
class Call:
    """`checkpoint.restarts` owns it. Each machine keeps a copy, as any may have the next rank 0."""

    #: The method, the module's class and the lines that led to the call.
    site: tuple[str, ...]
    #: The hyperparameters without text, which a restart must repeat on as many ranks.
    numbers: dict[str, str]
    ranks: int
    #: A checksum of the variables that the script's loops have set for this round.
    round: int
    #: What else may tell rounds apart, but may also be the time of day.
    hints: set[int]
    #: Of those, the variables that are small integers.
    counters: set[tuple[str, int]]
    #: Where this process keeps it, if it does.
    folder: Path | None
    key: int = field(default_factory=time.time_ns)

    #: Each logger's folder and state as the call began. None until it has.
    loggers: list[tuple[str | None, dict[str, Any]]] | None = None
    #: The checkpoint that it began with.
    source: str | None = None
    #: Where it saves, each with the time of the newest checkpoint that was there before.
    shelves: dict[Shelf, float] = field(default_factory=dict)
    #: A checkpoint of a `fit` that has ended, and whether a request has ended it.
    end: str | None = None
    stopped: bool = False
    loggers_at_end: Any = None
    finished: bool = False

    def checkpoints(self) -> list[str]:
        """List those that this call has written, newest first."""
        times = {
            path: at
            for shelf, before in self.shelves.items()
            for path, at in checkpoints_in(*shelf).items()
            if at > before
        }
        return [self.end] if self.end else sorted(times, key=times.__getitem__, reverse=True)
