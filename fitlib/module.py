"""FitModule: a `torch.nn.Module` that says how it is trained."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from fitlib.bases.modules import ModuleBase
from fitlib.bases.programs import write_onnx
from fitlib.bases.scripting import Scriptable
from fitlib.bases.view import FitterView
from fitlib.checkpoint import warm_start, weights
from fitlib.logger import Logger, Loggers
from fitlib.loops import gathering
from fitlib.loops.manual import ManualOptimization
from fitlib.loops.update import Clipping
from fitlib.process.arguments import check_clipping
from fitlib.process.console import warn
from fitlib.state.run import Run
from fitlib_strategies.io.storage import Location
from fitlib_strategies.parameters import parameters_of
from fitlib_strategies.ranks import process_rank

__all__ = ["FitModule"]


class FitModule(ModuleBase, Scriptable):
    """Override `training_step` and `configure_optimizers`, and pass the module to a `Fitter`."""

    _run: Run | None = None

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
        by `batch_size`, which defaults to the batch's number of samples. A training step's value
        is that of the whole update, with the batches weighted as their losses are. Values are
        always reduced across ranks, which is what `sync_dist=True` asks for.
        """
        run = self._run
        if run is None or run.state.fn is None or run.state.status != "running":
            warn("self.log records nothing here, because no Fitter is running this module.")
        elif not (rank_zero_only and run.strategy.group.rank > 0):
            options = (prog_bar, logger is not False, on_step, on_epoch, reduce_fx)
            run.metrics.log(name, value, *options, batch_size, add_dataloader_idx)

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

    # Manual optimization

    def minimize(
        self,
        loss: Tensor,
        optimizer: Optimizer | Sequence[Optimizer],
        retain_graph: bool = False,
        *,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Add the loss's gradient to this optimizer's parameters only, and step once per window.

        Several optimizers make one update together. It honours the Fitter's accumulation and
        precision, and its clipping unless that is given here, and clears the gradients.
        """
        manual = self._manual("minimize")
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        clipping = self._clipping(gradient_clip_val, gradient_clip_algorithm)
        manual.minimize(loss, optimizers, retain_graph, clipping)

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run a backward pass. It leaves the gradients synced across ranks and unscaled."""
        self._manual("manual_backward").backward(loss, *args, **kwargs)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """Return the optimizer, or a list of several."""
        run = self._attached()
        found = (
            run.optimization.handles
            if use_pl_optimizer and run.optimization
            else run.training.optimizers
        )
        return found[0] if len(found) == 1 else list(found)

    def lr_schedulers(self) -> Any:
        """Return the scheduler, a list of several, or None."""
        found = [config.scheduler for config in self._attached().training.schedulers]
        return found[0] if len(found) == 1 else found or None

    def clip_gradients(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip the optimizer's gradients now. What is left out comes from the Fitter."""
        run = self._attached()
        if run.optimization is None:
            raise RuntimeError("clip_gradients works only during Fitter.fit.")
        limit, algorithm = self._clipping(gradient_clip_val, gradient_clip_algorithm)
        if limit:
            run.strategy.clip_gradients(parameters_of(optimizer), limit, algorithm or "norm", None)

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

        Tensors whose shapes differ come as a list by rank. One process gets its own back. In a
        step, a rank that has run out of data adds no row.
        """
        return gathering.all_gather(self._attached(), data, sync_grads)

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
        self,
        source: Location | Mapping[str, Any],
        strict: bool = True,
        weights_only: bool = True,
        *,
        prefix: str = "",
    ) -> warm_start.WeightsReport:
        """Start from other weights. See `fitlib.load_weights`."""
        return warm_start.load_weights(self, source, strict, weights_only, prefix=prefix)

    def to_onnx(self, file_path: Any = None, input_sample: Any = None, **kwargs: Any) -> Any:
        """Export `forward` in eval mode, and check that ONNX Runtime gives the module's outputs.

        `input_sample` defaults to `example_input_array`. `kwargs` go to `torch.onnx.export`.
        """
        with self.whole_weights():
            return write_onnx(self, file_path, input_sample, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """Switch all layers. After `eval()`, `fit` gives each the mode that it had before."""
        if mode:
            self._in_eval_before = None
        elif self.training:
            layers = self.named_modules()
            self._in_eval_before = frozenset(name for name, each in layers if not each.training)
        return super().train(mode)

    def freeze(self) -> None:
        """Turn gradients off and switch to eval mode."""
        self.requires_grad_(False).eval()
        self._in_eval_before = None  # this is meant to last

    def unfreeze(self) -> None:
        """Turn gradients on and switch to train mode."""
        self.requires_grad_(True).train()

    # Where the run stands

    @property
    def fitter(self) -> FitterView:
        fitter: FitterView = self._attached().fitter
        return fitter

    @property
    def trainer(self) -> FitterView:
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

    def whole_weights(self) -> contextlib.AbstractContextManager[None]:
        """Make sharded weights whole inside a `with` block, which every rank must enter.

        There, one rank alone can read, save or run the module. Elsewhere it changes nothing.
        """
        return self._run.strategy.whole_weights(self) if self._run else contextlib.nullcontext()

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

    def _clipping(self, limit: float | None, algorithm: str | None) -> Clipping:
        check_clipping(limit, algorithm)
        settings = self._attached().settings
        limit = settings.gradient_clip_val if limit is None else limit
        return Clipping(limit, algorithm or settings.gradient_clip_algorithm)

    def _manual(self, method: str) -> ManualOptimization:
        run = self._attached()
        if run.module.automatic_optimization:
            raise RuntimeError(
                f"{method} is for manual optimization. "
                "Set self.automatic_optimization = False in __init__."
            )
        if not isinstance(run.optimization, ManualOptimization):
            raise RuntimeError(f"{method} works only during Fitter.fit.")
        return run.optimization
