"""FitModule: a `torch.nn.Module` that says how it is trained."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from fitlib.bases.hooks import DataHooks, ModuleHooks
from fitlib.bases.scripting import Scriptable
from fitlib.checkpoint import weights
from fitlib.data.feed import count_samples
from fitlib.hparams import HasHyperparameters
from fitlib.logger import Logger, Loggers
from fitlib.process.console import warn
from fitlib.state.optimizers import clear_gradients
from fitlib_strategies.io.storage import Location
from fitlib_strategies.ranks import process_rank

if TYPE_CHECKING:
    from fitlib.fitter import Fitter
    from fitlib.loops.manual import ManualOptimization
    from fitlib.state.run import Run

__all__ = ["FitModule"]


class FitModule(ModuleHooks, DataHooks, HasHyperparameters, Scriptable):
    """Override `training_step` and `configure_optimizers`, and pass the module to a `Fitter`."""

    #: Set it to False to call `minimize`, or backward and step, in `training_step` yourself.
    automatic_optimization = True
    #: A batch for `forward`, from which `ModelSummary` takes each layer's sizes.
    example_input_array: Any = None
    #: Whether a checkpoint must hold exactly this module's weights.
    strict_loading = True

    _run: Run | None = None

    # What to compute

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Take `(batch)` or `(batch, batch_idx)`, and return the batch's mean loss.

        It may also return a dict that has the loss under `"loss"`, or None to skip the batch.
        """
        raise NotImplementedError(f"{type(self).__name__} has no training_step.")

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Take `(batch, batch_idx, dataloader_idx)` or the first of those, and log metrics."""
        raise NotImplementedError(f"{type(self).__name__} has no validation_step.")

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """As `validation_step`, for `Fitter.test`."""
        raise NotImplementedError(f"{type(self).__name__} has no test_step.")

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Return one batch's predictions. By default that is `self(batch)`."""
        return self(args[0])

    def configure_optimizers(self) -> Any:
        """Return the optimizers, with or without schedulers. docs/optimization.md has the forms."""
        raise NotImplementedError(f"{type(self).__name__} has no configure_optimizers.")

    def loss_weight(self, batch: Any) -> float | Tensor:
        """Return how many things this batch's mean loss is a mean of, such as its real tokens.

        The batch is still on the host. The default is its number of samples.
        """
        weighed = None if self._run is None else self._run.being_weighed
        return weighed.samples() if weighed and weighed.data is batch else count_samples(batch)

    # Logging

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        *,
        sync_dist: bool = False,
        add_dataloader_idx: bool = True,
        batch_size: float | Tensor | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Record a number, a tensor with one element or a torchmetrics object, without reading it.

        Training logs per step by default, and evaluation per epoch. An epoch's mean is weighted
        by `batch_size`, which defaults to the batch's number of samples. Values are always reduced
        across ranks, which is what `sync_dist=True` asks for.
        """
        run = self._run
        if run is None or run.state.fn is None or run.state.status != "running":
            warn("self.log records nothing here, because no Fitter is running this module.")
        elif not (rank_zero_only and run.strategy.group.rank > 0):
            metrics, shown = run.metrics, (prog_bar, logger is not False)
            later = metrics.postponed is not None or run.host.recording is not None
            if later and isinstance(value, Tensor):
                value = value.detach().clone()  # the step may go on to change it
            options = (shown, on_step, on_epoch, reduce_fx, batch_size, add_dataloader_idx, later)
            if metrics.postponed is not None:
                metrics.postponed.append((name, value, *options))
            else:
                run.host.deliver(metrics.log, name, value, *options)

    def log_dict(self, dictionary: Mapping[str, Any], *args: Any, **options: Any) -> None:
        """Call `log` with the same options for each item of a dict or a `MetricCollection`."""
        if not hasattr(dictionary, "items"):
            raise TypeError(f"log_dict takes a dict of names and values, not {dictionary!r}.")
        for name, value in dictionary.items():
            self.log(name, value, *args, **options)

    def print(self, *values: object, sep: str = " ", end: str = "\n", **options: Any) -> None:
        """Print on rank 0 only, above the progress bar."""
        if self.global_rank == 0:
            with tqdm.external_write_mode():
                print(*values, sep=sep, end=end, **options)

    # The parts of an automatic update

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass of a loss that is weighted and scaled already."""
        torch.autograd.backward(loss, *args, **kwargs)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip before a step, given the Fitter's settings."""
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizer_step(
        self,
        epoch: int,
        batch_idx: int,
        optimizer: Optimizer,
        optimizer_closure: Callable[[], Any] | None = None,
    ) -> None:
        """Step. The window's gradients are ready, and the closure returns its loss."""
        optimizer.step(closure=optimizer_closure)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Clear the gradients before a window."""
        clear_gradients(optimizer)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """Step a scheduler. `metric` is the monitored value, or None."""
        if metric is None:
            scheduler.step()
        else:
            scheduler.step(metric)

    # Manual optimization

    def minimize(self, loss: Tensor, optimizer: Optimizer, retain_graph: bool = False) -> None:
        """Add the loss's gradient to this optimizer's parameters only, and step once per window.

        It honours the Fitter's accumulation, clipping and precision, and clears the gradients.
        """
        self._manual("minimize").minimize(loss, optimizer, retain_graph)

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run a backward pass. It leaves the gradients synced across ranks and unscaled."""
        self._manual("manual_backward").backward(loss, *args, **kwargs)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """Return the optimizer, or a list of several. Their `step` is one that the Fitter sees."""
        run = self._attached()
        found = (
            run.optimization.handles if use_pl_optimizer and run.optimization else run.optimizers
        )
        return found[0] if len(found) == 1 else list(found)

    def lr_schedulers(self) -> Any:
        """Return the scheduler, a list of several, or None."""
        found = [config.scheduler for config in self._attached().schedulers]
        return found[0] if len(found) == 1 else found or None

    def clip_gradients(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip the optimizer's gradients now. What is left out comes from the Fitter."""
        optimization = self._attached().optimization
        if optimization is None:
            raise RuntimeError("clip_gradients works only during Fitter.fit.")
        optimization.clip(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def toggle_optimizer(self, optimizer: Optimizer) -> None:
        """Freeze the parameters that only the other optimizers own."""
        self._manual("toggle_optimizer").toggle(optimizer)

    def untoggle_optimizer(self, optimizer: Optimizer) -> None:
        """Undo `toggle_optimizer`."""
        self._manual("untoggle_optimizer").untoggle()

    @contextlib.contextmanager
    def toggled_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        """Toggle the optimizer for one block."""
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    # Other ranks

    def all_gather(self, data: Any, *, sync_grads: bool = False) -> Any:
        """Stack every rank's value of each tensor or number in `data`. Every rank must call it.

        Tensors whose shapes differ come as a list by rank. One process gets its own back.
        """
        run = self._attached()
        if run.metrics.batch is not None and run.strategy.group.size > 1 and not run.lockstep:
            run.progress.gathering_steps.append(run.step_name)
        device = run.strategy.root_device

        def gather(value: Any) -> Any:
            if isinstance(value, (int, float)):
                value = torch.tensor(value)
            if isinstance(value, Tensor):
                return run.strategy.group.gather_tensor(value.to(device), sync_grads)
            if isinstance(value, Mapping):
                return {key: gather(item) for key, item in value.items()}
            if isinstance(value, (list, tuple)):
                return [gather(item) for item in value]
            raise TypeError(f"all_gather takes tensors, numbers, lists and dicts, not {value!r}.")

        return gather(data)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Return rank `src`'s object. Every rank must call it."""
        return self._attached().strategy.broadcast(obj, src)

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks."""
        self._attached().strategy.barrier(name)

    # Weights

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Location,
        map_location: Any = None,
        *,
        strict: bool | None = None,
        weights_only: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Build the module from the saved hyperparameters and `kwargs`, and load its weights.

        It comes back on the CPU, or on the device `map_location`.
        """
        module = weights.build_module(cls, checkpoint_path, strict, weights_only, kwargs)
        return module if map_location is None else module.to(weights.device_for(map_location))

    def load_weights(
        self, source: Location | Mapping[str, Any], strict: bool = True, weights_only: bool = True
    ) -> weights.WeightsReport:
        """Start from other weights. See `fitlib.load_weights`."""
        return weights.load_weights(self, source, strict, weights_only)

    def freeze(self) -> None:
        """Turn gradients off and switch to eval mode."""
        self.requires_grad_(False).eval()

    def unfreeze(self) -> None:
        """Turn gradients on and switch to train mode."""
        self.requires_grad_(True).train()

    # Where the run stands

    @property
    def fitter(self) -> Fitter:
        return self._attached().fitter

    @property
    def trainer(self) -> Fitter:
        """Another name for `fitter`."""
        return self.fitter

    @property
    def current_epoch(self) -> int:
        return self._run.progress.epoch if self._run else 0

    @property
    def global_step(self) -> int:
        return self._run.progress.global_step if self._run else 0

    @property
    def global_rank(self) -> int:
        return self._run.strategy.group.rank if self._run else process_rank()

    @property
    def local_rank(self) -> int:
        return self._run.strategy.group.local_rank if self._run else 0

    @property
    def loggers(self) -> Loggers:
        return self._run.loggers if self._run else Loggers()

    @property
    def logger(self) -> Logger | None:
        return next(iter(self.loggers), None)

    @property
    def device(self) -> torch.device:
        if self._run and self._run.state.stage and self._run.strategy.reads_shards:
            return self._run.strategy.root_device  # the shards may be offloaded
        for tensor in itertools.chain(self.parameters(), self.buffers()):
            return tensor.device
        return self._run.strategy.root_device if self._run else torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        tensors = itertools.chain(self.parameters(), self.buffers())
        return next((t.dtype for t in tensors if t.is_floating_point()), torch.get_default_dtype())

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def __dir__(self) -> list[str]:
        """`torch.jit.trace` reads every attribute, and must meet none that raises."""
        hidden = () if self._run else ("fitter", "trainer")
        return [name for name in nn.Module.__dir__(self) if name not in hidden]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_run"}

    def _attached(self) -> Run:
        if self._run is None:
            raise RuntimeError(f"{type(self).__name__} has not been given to a Fitter yet.")
        return self._run

    def _manual(self, method: str) -> ManualOptimization:
        run = self._attached()
        if run.module.automatic_optimization:
            raise RuntimeError(
                f"{method} is for manual optimization. "
                "Set self.automatic_optimization = False in __init__."
            )
        if run.optimization is None:
            raise RuntimeError(f"{method} works only during Fitter.fit.")
        return cast("ManualOptimization", run.optimization)
