"""What the loops work on. Each call of a Fitter gets a Run of its own."""

import math
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from fitlib.bases.modules import DataModuleBase, ModuleBase
from fitlib.callback import Callback
from fitlib.data.feed import Batch, Feed
from fitlib.data.window import Window
from fitlib.logger import Logger, Loggers
from fitlib.metrics.logged import Metrics
from fitlib.metrics.meter import Meter
from fitlib.process.signals import StopSignal
from fitlib.progress import Progress
from fitlib.state.call import Call
from fitlib.state.hooks import Hooks
from fitlib.state.nonfinite import NonFiniteWatch
from fitlib.state.optimizers import SchedulerConfig
from fitlib.state.settings import Settings
from fitlib.state.timesheet import Timesheet
from fitlib_strategies import Strategy
from fitlib_strategies.parameters import parameters_of

if TYPE_CHECKING:
    from fitlib_strategies.cuda_graphs.steps import GraphedStep


@dataclass
class State:
    #: The Fitter's method that is running or last ran: "fit", "validate", "test" or "predict".
    fn: str | None = None
    #: "train", "sanity_check", "validate", "test" or "predict", or None outside the loops.
    stage: str | None = None
    #: "initializing", "running", "finished" or "interrupted".
    status: str = "initializing"

    @property
    def finished(self) -> bool:
        return self.status == "finished"


@dataclass
class Data:
    """The call's loaders and their feeds, by "train", "val" and so on. `loops.loaders` owns it."""

    #: The loaders that were passed as arguments, and those in use.
    given: dict[str, Any] = field(default_factory=dict)
    loaders: dict[str, Any] = field(default_factory=dict)
    #: The time that this process has spent fetching training batches.
    seconds: float = 0.0
    feeds: dict[str, list[Feed]] = field(default_factory=dict)
    #: The batch that `loss_weight` is being asked about.
    being_weighed: Batch | None = None
    #: Those of the `fit` that this one goes on from, until the training feed is built.
    earlier: "Data | None" = None


class Pace(NamedTuple):
    """An epoch's length on one rank, as a call of `fit` finds it at its start."""

    batches: int
    windows: int
    #: How many more updates the run has made than it would have at this length.
    surplus: int = 0


@dataclass
class Frozen:
    """The state in which the loop has stopped. `checkpoint.stopping` owns it."""

    #: The counters and `checkpoint["fitlib"]`.
    loop: dict[str, Any]
    #: What the closing hooks may change, by its path in a checkpoint. In the end, what they have.
    parts: dict[tuple[Any, ...], Any]
    #: The parameters' shapes, which the optimizers' state has too.
    shapes: dict[str, tuple[int, ...]]
    #: Once the call has ended, a fingerprint of what it has left in the place of each part.
    left: dict[tuple[Any, ...], int] | None = None


@dataclass
class Training:
    """What a `fit` trains with. Evaluations after it keep this, so that they can still save it."""

    optimizers: list[Optimizer] = field(default_factory=list)
    schedulers: list[SchedulerConfig] = field(default_factory=list)
    nonfinite: NonFiniteWatch = field(default_factory=NonFiniteWatch)
    #: The generators and plain numbers at those points of the start and of this epoch whose hooks
    #: a resume repeats, and the number of each optimizer's groups at the last.
    random_at: dict[str, Any] = field(default_factory=dict)
    numbers_at: dict[str, Any] = field(default_factory=dict)
    groups_at_epoch: list[int] = field(default_factory=list)
    #: The optimizers' settings as the user's code has given them, and what checkpoints say of that.
    given: dict[Any, Any] = field(default_factory=dict)
    first: dict[str, Any] = field(default_factory=dict)
    frozen: Frozen | None = None
    #: By step method and loader that has run out of memory, the elements of a part that fitted.
    sizes_that_fit: dict[str, int] = field(default_factory=dict)
    #: The updates that other optimizers had made when these began.
    steps_before: int = 0
    pace: Pace | None = None
    #: Those of the checkpoint that it resumes from.
    earlier_pace: tuple[Pace, Progress] | None = None
    #: The file that was best when the `fit` ended.
    best_path: str = ""
    #: When `progress.seconds` was last brought up to date.
    clock: float = field(default_factory=lambda: time.monotonic())


@dataclass
class Requests:
    """What this rank has been asked to do between two windows, and what all have agreed on."""

    stop: bool = False
    end_epoch: bool = False
    saves: list[tuple[list[str], bool, Any, bool]] = field(default_factory=list)
    signal: StopSignal = field(default_factory=StopSignal)

    agreed_reason_to_stop: str | None = None
    agreed_signal: int | None = None
    #: By asker, the reasons to stop that may yet lapse. All ranks have the same.
    standing: dict[str, str] = field(default_factory=dict)

    @property
    def reason_to_stop(self) -> str | None:
        return self.agreed_reason_to_stop or next(iter(self.standing.values()), None)


@dataclass(eq=False)
class Run:
    #: Only to be handed to the user's code.
    fitter: Any
    settings: Settings
    strategy: Strategy
    callbacks: list[Callback]
    loggers: Loggers
    module: ModuleBase
    datamodule: DataModuleBase | None = None
    state: State = field(default_factory=State)
    progress: Progress = field(default_factory=Progress)
    metrics: Metrics = field(default_factory=Metrics)
    data: Data = field(default_factory=Data)
    training: Training = field(default_factory=Training)
    #: The same in all calls of `fit` that make up one training run.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    hooks: Hooks = field(init=False)
    requests: Requests = field(default_factory=Requests, init=False)
    times: Timesheet = field(default_factory=Timesheet, init=False)
    #: Under `max_restarts`, what the job remembers of this call.
    call: Call | None = field(default=None, init=False)
    seed: int = field(default=0, init=False)
    ckpt_path: str | None = field(default=None, init=False)
    #: Whether the loggers stay closed for now, since the run that they continue may not train.
    loggers_wait: bool = field(default=False, init=False)
    postponed: list[Callable[[], None]] = field(default_factory=list, init=False)
    #: For a second `fit`, the checkpoint in memory that it goes on from, until it has started.
    memory: dict[str, Any] | None = field(default=None, init=False)

    # Only while the call runs
    #: What trains on the batches, automatically or by the module's own calls.
    optimization: Any = field(default=None, init=False)
    window: Window = field(default_factory=lambda: Window([], [], [], last=False), init=False)
    #: What a save must wait for: "fetch", "window", "window end", "validation" or "resume".
    busy_with: str | None = field(default=None, init=False)
    #: Whether ranks may be running different code: some lack a batch, or weights are whole.
    apart: bool = field(default=False, init=False)
    #: Whether this rank has left `whole_weights` while they were.
    unaligned: bool = field(default=False, init=False)
    #: The evaluation steps as they are called, and each step's graphs, by the method's name.
    steps: dict[str, Callable[..., Any]] = field(default_factory=dict, init=False)
    graphs: dict[str, "GraphedStep"] = field(default_factory=dict, init=False)
    #: The folders that no other run may write to, and what frees each.
    held: dict[str, Callable[[], None]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.hooks = Hooks(self.fitter, self.module, self.datamodule, self.callbacks)

    @property
    def batch_idx(self) -> int:
        """The number in the epoch of the training batch that is running, or ran last."""
        batch = self.metrics.batch
        return self.progress.batches + (0 if batch is None else batch.position)

    @property
    def rounds_per_window(self) -> int:
        """The batches of a full window on the rank that has most."""
        if (total := self.settings.batches_per_update) is None:
            return self.settings.accumulate_grad_batches
        return math.ceil(total / self.strategy.data_group.size)

    @property
    def writing_loggers(self) -> list[Logger]:
        return self.loggers if self.strategy.group.rank == 0 and not self.loggers_wait else []

    @property
    def awaits_first_validation(self) -> bool:
        """Whether a monitor that is missing now may still come from validation."""
        return bool(self.data.feeds.get("val")) and self.progress.validated_at is None

    @property
    def step_name(self) -> str:
        """The module's step method for the running stage."""
        names = {"train": "training_step", "test": "test_step", "predict": "predict_step"}
        return names.get(self.state.stage or "", "validation_step")

    @property
    def lockstep(self) -> bool:
        """Whether ranks must run this stage's step equally often, on fillers if need be."""
        gathering = self.progress.gathering_steps
        return self.strategy.lockstep or (bool(gathering) and self.step_name in gathering)

    def once_logs_open(self, write: Callable[[], None]) -> None:
        """Write into the run's folder now, or if the loggers wait, once they are open."""
        self.postponed.append(write) if self.loggers_wait else write()

    def parameters(self) -> list[Tensor]:
        """List the module's parameters, and then those that only an optimizer has."""
        optimized = parameters_of(*self.training.optimizers)
        return list(dict.fromkeys([*self.module.parameters(), *optimized]))

    def write_log(self, meters: dict[str, Meter], step: int) -> None:
        """Hand values that were read to the loggers. One named "step" replaces the step."""
        values = {name: meter.result() for name, meter in meters.items() if meter.logger}
        self.metrics.for_loggers.update(values)
        epoch = {} if "step" in values else {"epoch": self.progress.epoch}  # one x axis a curve
        step = int(values.pop("step", step))
        if values:
            for logger in self.writing_loggers:
                logger.log_metrics({**epoch, **values}, step)
