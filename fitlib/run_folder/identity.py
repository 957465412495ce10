"""What makes two runs the same experiment: the module's class, the hyperparameters and the job."""

import enum
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fitlib.recording.parameters import leaves, plain

#: What the names of a data module's hyperparameters begin with.
DATA = "datamodule."

#: The number of a job array's task under SLURM, PBS, LSF, Grid Engine and AWS Batch.
_TASK = (
    "SLURM_ARRAY_TASK_ID",
    "PBS_ARRAY_INDEX",
    "LSB_JOBINDEX",
    "SGE_TASK_ID",
    "AWS_BATCH_JOB_ARRAY_INDEX",
)
_LONGEST, _MOST_KEYS = 80, 64


@dataclass(frozen=True)
class Job:
    """The scheduler's job that a process belongs to. Outside of one, the texts are empty."""

    id: str = ""
    task: str = ""
    restarts: int = 0

    @classmethod
    def here(cls) -> "Job":
        task = next((os.environ[name] for name in _TASK if name in os.environ), "")
        restarts = os.environ.get("SLURM_RESTART_COUNT", "")
        number = int(restarts) if restarts.isdecimal() else 0
        return cls(os.environ.get("SLURM_JOB_ID", ""), task, number)

    def is_requeue_of(self, other: "Job") -> bool:
        return bool(self.id) and self.id == other.id and self.restarts > other.restarts


class Distance(enum.IntEnum):
    """How far a run is from the one that is wanted."""

    SAME = 0
    #: Its weights are still what an evaluation asks for.
    OTHER_USE = 1
    OTHER_SETTINGS = 2
    STRANGER = 3


class Difference(NamedTuple):
    distance: Distance
    #: Goes on from "it has".
    words: str


@dataclass(frozen=True)
class Identity:
    """Of a run that did not record all of this, `classes` may be empty and `job` None."""

    #: The module's class, and then those of its bases that are the user's.
    classes: list[str] = field(default_factory=list)
    #: From `comparable`. None stands for a value that is not known, and for all that it holds.
    hparams: Mapping[str, str | None] = field(default_factory=dict)
    job: Job | None = None

    @classmethod
    def read(cls, saved: Mapping[str, Any]) -> "Identity":
        """Undo `dataclasses.asdict`."""
        return cls(saved["classes"], saved["hparams"], Job(**saved["job"]))

    def differences(self, other: "Identity") -> list[Difference]:
        """List what the other run has otherwise, the gravest first."""
        found = [*self._of_class(other), *self._of_task(other), *self._of_hparams(other)]
        return sorted(found, key=lambda each: each.distance, reverse=True)

    def _of_class(self, other: "Identity") -> Iterator[Difference]:
        if other.classes and (theirs := other.classes[0]) != (ours := self.classes[0]):
            akin = theirs in self.classes or ours in other.classes
            distance = Distance.OTHER_USE if akin else Distance.STRANGER
            yield Difference(distance, f"the module class {theirs} (not {ours})")

    def _of_task(self, other: "Identity") -> Iterator[Difference]:
        if self.job and other.job and (theirs := other.job.task) != (ours := self.job.task):
            distance = Distance.STRANGER if ours and theirs else Distance.OTHER_USE
            yield Difference(distance, f"the array task {theirs or 'none'} (not {ours or 'none'})")

    def _of_hparams(self, other: "Identity") -> Iterator[Difference]:
        # Without a record of its start, a run also shows what its hooks have added since.
        names = {**self.hparams, **(other.hparams if other.job else {})}
        unknown = tuple(name for name, text in other.hparams.items() if text is None)
        within = tuple(f"{name.removesuffix('.')}." if name else "" for name in unknown)
        for name in (each for each in names if not f"{each}.".startswith(within)):
            ours, theirs = self.hparams.get(name, "unset"), other.hparams.get(name, "unset")
            if theirs != ours:
                distance = Distance.OTHER_USE if name.startswith(DATA) else Distance.OTHER_SETTINGS
                yield Difference(distance, f"{name}={theirs} (not {ours})")


def comparable(hparams: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Give each value a short text that has no credentials, and is the same in every process."""
    return {name: _text(value) for name, value in leaves(plain(hparams), ".", prefix, _MOST_KEYS)}


def _text(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, ensure_ascii=False)
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", text)  # an object's address
    if len(text) <= _LONGEST:
        return text
    return f"{text[:_LONGEST]}... ({hashlib.sha256(text.encode()).hexdigest()[:12]})"
