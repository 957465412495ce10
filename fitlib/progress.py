"""The one record of how far training has come. Restoring it is what resumes the loop."""

from dataclasses import dataclass, field
from typing import NamedTuple

__all__ = ["Progress", "Task"]


class Task(NamedTuple):
    """Work of the loop's own, a hook to call on everyone, or a hook to call on one receiver."""

    name: str
    receiver: str = ""


@dataclass
class Progress:
    epoch: int = 0
    #: Windows in which any optimizer stepped.
    global_step: int = 0
    #: All windows. Loggers get this as their step.
    windows: int = 0
    #: Batches of this epoch, and of all epochs, on the rank that has had most.
    batches: int = 0
    total_batches: int = 0
    #: Whether this epoch has begun, and whether its data has ended.
    in_epoch: bool = False
    data_ended: bool = False
    #: What is still to do before the next window. A checkpoint can be taken between any two tasks.
    agenda: list[Task] = field(default_factory=list)
    #: `total_batches` at the last validation.
    validated_at: int | None = None
    #: During a validation, the layers that were in eval mode before it.
    in_eval: list[str] = field(default_factory=list)
    #: The epoch in which the loaders were last asked for.
    loaded_in_epoch: int = 0
    #: The last epoch that made an update.
    updated_in_epoch: int = 0
    #: Batches by evaluation stage: the step for values that are logged per batch there.
    evaluated: dict[str, int] = field(default_factory=dict)
    #: The step methods that have called `all_gather`, which every rank must therefore run.
    gathering_steps: list[str] = field(default_factory=list)
    #: Time spent in `fit`, across restarts.
    seconds: float = 0.0
    #: By plateau scheduler, the window whose score it has last seen.
    scores_seen: dict[int, int | None] = field(default_factory=dict)
    #: By optimizer, about how many labels a sample has. It keeps gradients in fp16's range while
    #: a window's labels are being counted.
    labels_per_sample: dict[int, float] = field(default_factory=dict)
