"""Everything that the loops work on. A Fitter has one Run, and exposes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from fitlib.callback import Callback
from fitlib.data.feed import Batch, Feed
from fitlib.datamodule import FitDataModule
from fitlib.logger import Logger, Loggers
from fitlib.metrics.logged import Metrics
from fitlib.metrics.meter import Meter
from fitlib.module import FitModule
from fitlib.process.signals import StopSignal
from fitlib.progress import Progress
from fitlib.state.hooks import Hooks
from fitlib.state.nonfinite import NonFiniteWatch
from fitlib.state.optimizers import SchedulerConfig
from fitlib_strategies import Strategy
from fitlib_strategies.cuda_graphs.host import Host
from fitlib_strategies.cuda_graphs.recorder import Recorder
from fitlib_strategies.parameters import parameters_of

if TYPE_CHECKING:
    from fitlib.fitter import Fitter
    from fitlib.loops.optimization import Optimization
    from fitlib_strategies.cuda_graphs.steps import GraphCounts, GraphedStep

__all__ = ["Run", "State"]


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


@dataclass(eq=False)
class Run:
    #: Hooks get it as an argument. The loops read only its `Settings` and `should_stop`.
    fitter: Fitter
    strategy: Strategy
    callbacks: list[Callback]
    loggers: Loggers
    state: State = field(default_factory=State)
    progress: Progress = field(default_factory=Progress)
    metrics: Metrics = field(default_factory=Metrics)

    # Set when a call begins
    module: FitModule = field(init=False)
    hooks: Hooks = field(init=False)
    datamodule: FitDataModule | None = None
    #: The loaders that were passed as arguments, and those in use, by "train", "val" and so on.
    given: dict[str, Any] = field(default_factory=dict)
    loaders: dict[str, Any] = field(default_factory=dict)
    feeds: dict[str, list[Feed]] = field(default_factory=dict)
    seed: int = 0
    ckpt_path: str | None = None

    # Training
    optimizers: list[Optimizer] = field(default_factory=list)
    schedulers: list[SchedulerConfig] = field(default_factory=list)
    optimization: Optimization | None = None
    nonfinite: NonFiniteWatch = field(default_factory=NonFiniteWatch)
    being_weighed: Batch | None = None
    #: When `progress.seconds` was last brought up to date.
    clock: float = 0.0
    #: The time that this process has spent fetching training batches.
    data_seconds: float = 0.0

    # The step methods of this call, by name
    steps: dict[str, Callable[..., Any]] = field(default_factory=dict)
    graphs: dict[str, GraphedStep] = field(default_factory=dict)
    graph_counts: dict[str, GraphCounts] = field(default_factory=dict)
    recorder: Recorder | None = None
    #: Whatever the loops do inside a step goes through this, so that a replay repeats it.
    host: Host = field(default_factory=Host)

    # Wishes of this rank, and what all ranks have agreed on
    signal: StopSignal = field(default_factory=StopSignal)
    wants_epoch_end: bool = False
    #: Why training should stop.
    stopping: str | None = None
    received_signal: int | None = None

    # Checkpoints
    #: The generators before `setup` and before this epoch, so that a resume can repeat both.
    random_at: dict[str, Any] = field(default_factory=dict)
    #: "window", "window end" or "validation" while one is under way and a save has to wait.
    busy_with: str | None = None
    waiting_saves: list[tuple[list[str], bool, Any]] = field(default_factory=list)
    #: The parts of a checkpoint that were fixed when the loop stopped.
    frozen: dict[str, Any] | None = None

    @property
    def writing_loggers(self) -> list[Logger]:
        return self.loggers if self.strategy.group.rank == 0 else []

    @property
    def awaits_first_validation(self) -> bool:
        """Whether a monitor that is missing now may still come from validation."""
        return bool(self.feeds.get("val")) and self.progress.validated_at is None

    @property
    def step_name(self) -> str:
        """The module's step method for the running stage."""
        names = {"train": "training_step", "test": "test_step", "predict": "predict_step"}
        return names.get(self.state.stage or "", "validation_step")

    @property
    def lockstep(self) -> bool:
        """Whether ranks must run this stage's step equally often, on fillers if need be."""
        return self.strategy.lockstep or self.step_name in self.progress.gathering_steps

    def parameters(self) -> list[Tensor]:
        """List the module's parameters, and then those that only an optimizer has."""
        return list(dict.fromkeys([*self.module.parameters(), *parameters_of(*self.optimizers)]))

    def release_steps(self) -> None:
        """Let go of compiled code and graphs, and of the device's memory that they hold."""
        for graphs in self.graphs.values():
            graphs.release()
        self.steps, self.graphs, self.recorder, self.host = {}, {}, None, Host()

    def write_log(self, meters: dict[str, Meter], step: int) -> None:
        """Hand values that were read to the loggers. One named "step" replaces the step."""
        values = {name: meter.result() for name, meter in meters.items() if meter.logger}
        self.metrics.for_loggers.update(values)
        epoch = {} if "step" in values else {"epoch": self.progress.epoch}  # one x axis a curve
        step = int(values.pop("step", step))
        if values:
            for logger in self.writing_loggers:
                logger.log_metrics({**epoch, **values}, step)
