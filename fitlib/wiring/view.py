"""What a Fitter shows of its run."""

import dataclasses
import math
import operator
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch import Tensor
from torch.optim import Optimizer

from fitlib.callback import Callback, Checkpoint
from fitlib.callbacks import EarlyStopping, ProgressBar
from fitlib.datamodule import FitDataModule
from fitlib.logger import Logger, Loggers
from fitlib.loops.estimate import estimated_updates
from fitlib.loops.train import is_last_batch
from fitlib.module import FitModule
from fitlib.state.optimizers import SchedulerConfig
from fitlib.state.run import Run, State
from fitlib.state.settings import Settings
from fitlib_strategies import Precision, Strategy

if TYPE_CHECKING:
    from fitlib_strategies.cuda_graphs.steps import GraphCounts

C = TypeVar("C")


class RunView:
    """The Fitter's settings as attributes, and its parts and state as read-only properties."""

    _run: Run
    default_root_dir: str
    num_nodes: int

    if TYPE_CHECKING:  # the settings, which are added below

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    @property
    def should_stop(self) -> bool:
        """Set it on any rank to stop all of them after this window."""
        return self._run.requests.stop or bool(self._run.requests.standing)

    @should_stop.setter
    def should_stop(self, stop: bool) -> None:
        self._run.requests.stop = stop
        if not stop:
            self._run.requests.standing.clear()

    def _stop_while(self, asker: object, reason: str | None) -> None:
        """Ask to stop, alike on every rank. None withdraws a request that is still waiting."""
        if reason is None:
            self._run.requests.standing.pop(str(id(asker)), None)
        else:
            self._run.requests.standing[str(id(asker))] = reason

    @property
    def dry_run(self) -> bool:
        """Whether this is a trial that should leave no files, as under `fast_dev_run`."""
        return self._run.settings.dry_run

    # Progress

    @property
    def current_epoch(self) -> int:
        """The number of epochs that are done, and so the running one's number from 0."""
        return self._run.progress.epoch

    @property
    def global_step(self) -> int:
        """The number of windows in which any optimizer has stepped."""
        return self._run.progress.global_step

    @property
    def batches_done(self) -> int:
        """The number of this epoch's batches whose window has ended."""
        return self._run.progress.batches

    @property
    def _rounds_per_window(self) -> int:
        return self._run.rounds_per_window

    @property
    def estimated_stepping_batches(self) -> int | float:
        """The number of updates that the limits allow, or infinity. It may build the loader."""
        if self._run.state.fn is None:
            raise RuntimeError("estimated_stepping_batches is known from configure_optimizers on.")
        return estimated_updates(self._run)

    @property
    def is_last_batch(self) -> bool:
        """Whether this rank has no batch left in the epoch. A stream is read ahead to tell."""
        return is_last_batch(self._run)

    @property
    def state(self) -> State:
        """Where the call stands, in plain strings.

        `fn` is the Fitter's method and `stage` the loop that runs. `status` is `"initializing"`,
        `"running"`, `"finished"` or `"interrupted"`.
        """
        return self._run.state

    @property
    def training(self) -> bool:
        """Whether the training loop is running."""
        return self.state.stage == "train"

    @property
    def sanity_checking(self) -> bool:
        """Whether the trial validation before training is running."""
        return self.state.stage == "sanity_check"

    @property
    def validating(self) -> bool:
        """Whether a validation is running, other than the sanity check."""
        return self.state.stage == "validate"

    @property
    def evaluating(self) -> bool:
        """Whether a validation or a test is running."""
        return self.validating or self.testing

    @property
    def testing(self) -> bool:
        """Whether the loop of `test` is running."""
        return self.state.stage == "test"

    @property
    def predicting(self) -> bool:
        """Whether the loop of `predict` is running."""
        return self.state.stage == "predict"

    @property
    def interrupted(self) -> bool:
        """Whether an error or a signal has ended the call."""
        return self.state.status == "interrupted"

    @property
    def received_signal(self) -> int | None:
        """The signal at which all ranks have stopped, between two windows."""
        return self._run.requests.agreed_signal

    @property
    def ckpt_path(self) -> str | None:
        """The checkpoint that this call started from."""
        return self._run.ckpt_path

    @property
    def cuda_graph_counts(self) -> dict[str, "GraphCounts"]:
        """How often each step method of the latest call was replayed, and why not."""
        return {name: graphs.counts for name, graphs in self._run.graphs.items()}

    # Metrics

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """The latest value of everything logged. Step values are on the device, and unreduced."""
        return self._run.metrics.for_callbacks

    @property
    def logged_metrics(self) -> dict[str, float]:
        """The latest values that the loggers got."""
        return self._run.metrics.for_loggers

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """The values logged with `prog_bar=True`, as of the last log point."""
        return self._run.metrics.for_bar

    def reduced_metrics(self) -> dict[str, float]:
        """Read `callback_metrics`, reduced across ranks, to decide on. Every rank must call it."""
        return self._run.metrics.agreed()

    def _higher_is_better(self, name: str) -> bool | None:
        """What the metric object logged under this name says, if any. Every rank must call it."""
        return self._run.metrics.higher_is_better(name)

    @property
    def awaits_first_validation(self) -> bool:
        """Whether a monitor that is missing now may still come from validation."""
        return self._run.awaits_first_validation

    # Data

    @property
    def data_seconds(self) -> float:
        """The time that this rank has waited for training batches, since the Fitter was built."""
        return self._run.data.seconds

    @property
    def datamodule(self) -> FitDataModule | None:
        """The last call's data module, if it had one."""
        return cast("FitDataModule | None", self._run.datamodule)

    @property
    def train_dataloader(self) -> Any:
        """The training loader in use, as it was given."""
        return self._run.data.loaders.get("train")

    @property
    def val_dataloaders(self) -> Any:
        """The validation loaders in use, as they were given."""
        return self._run.data.loaders.get("val")

    @property
    def test_dataloaders(self) -> Any:
        """The test loaders in use, as they were given."""
        return self._run.data.loaders.get("test")

    @property
    def predict_dataloaders(self) -> Any:
        """The loaders of `predict`, as they were given."""
        return self._run.data.loaders.get("predict")

    @property
    def num_training_batches(self) -> int | float:
        """An epoch's batches on one rank, or infinity if that is not known."""
        return next(iter(self._lengths("train")), math.inf)

    @property
    def num_val_batches(self) -> list[int | float]:
        """Each validation loader's batches on one rank, or infinity if that is not known."""
        return self._lengths("val")

    @property
    def num_test_batches(self) -> list[int | float]:
        """Each test loader's batches on one rank, or infinity if that is not known."""
        return self._lengths("test")

    @property
    def num_predict_batches(self) -> list[int | float]:
        """Each prediction loader's batches on one rank, or infinity if that is not known."""
        return self._lengths("predict")

    def _lengths(self, kind: str) -> list[int | float]:
        lengths = [feed.rounds() for feed in self._run.data.feeds.get(kind, ())]
        return [math.inf if length is None else length for length in lengths]

    # Parts

    @property
    def model(self) -> FitModule | None:
        """The last call's module. It is always your own object, and never a wrapper."""
        return cast("FitModule", self._run.module) if self.state.fn else None

    @property
    def lightning_module(self) -> FitModule | None:
        """Another name for `model`."""
        return self.model

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers that `configure_optimizers` gave."""
        return self._run.training.optimizers

    @property
    def lr_scheduler_configs(self) -> list[SchedulerConfig]:
        """The schedulers that `configure_optimizers` gave, each with its settings."""
        return self._run.training.schedulers

    @property
    def strategy(self) -> Strategy:
        """The strategy, with its `root_device` and its `group` of ranks."""
        return self._run.strategy

    @property
    def precision_plugin(self) -> Precision:
        """The object that converts the module, and scales the loss under fp16."""
        return self.strategy.precision_plugin

    @property
    def precision(self) -> str:
        """The precision's full name, such as `"bf16-mixed"`."""
        return self.precision_plugin.precision

    @property
    def callbacks(self) -> list[Callback]:
        """All callbacks, the default ones included, in the order in which they run."""
        return self._run.callbacks

    @property
    def checkpoint_callbacks(self) -> list[Checkpoint]:
        """The callbacks that save checkpoints."""
        return self._callbacks_of(Checkpoint)

    @property
    def checkpoint_callback(self) -> Checkpoint | None:
        """The first callback that saves checkpoints, if there is one."""
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        """The first `EarlyStopping`, if there is one."""
        return next(iter(self._callbacks_of(EarlyStopping)), None)

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        """The progress bar, if there is one."""
        return next(iter(self._callbacks_of(ProgressBar)), None)

    def _callbacks_of(self, kind: type[C]) -> list[C]:
        return [callback for callback in self.callbacks if isinstance(callback, kind)]

    @property
    def loggers(self) -> Loggers:
        """All loggers, as a list whose `log_image` and like calls reach each of them."""
        return self._run.loggers

    @property
    def logger(self) -> Logger | None:
        """The first logger, if there is one."""
        return next(iter(self.loggers), None)

    @property
    def log_dir(self) -> str:
        """The first logger's folder for this run, or else `default_root_dir`."""
        return (self.logger and self.logger.log_dir) or self.default_root_dir

    # Ranks

    @property
    def global_rank(self) -> int:
        """This process's number among all ranks, from 0."""
        return self.strategy.group.rank

    @property
    def local_rank(self) -> int:
        """This process's number among the ranks of its machine."""
        return self.strategy.group.local_rank

    @property
    def node_rank(self) -> int:
        """The number of this process's machine."""
        return self.strategy.group.node_rank

    @property
    def world_size(self) -> int:
        """The number of ranks on all machines."""
        return self.strategy.group.size

    @property
    def num_devices(self) -> int:
        """The number of ranks on each machine."""
        return self.world_size // self.num_nodes

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0, the one that prints and writes files."""
        return self.global_rank == 0


def _setting(name: str) -> property:
    def change(view: RunView, value: Any) -> None:
        setattr(view._run.settings, name, value)

    return property(operator.attrgetter(f"_run.settings.{name}"), change)


for _field in dataclasses.fields(Settings):
    setattr(RunView, _field.name, _setting(_field.name))
