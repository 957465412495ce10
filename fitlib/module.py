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
from fitlib.loops import gathering, uneven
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
    """A `torch.nn.Module` that says how it is trained. Subclass it, and pass it to a `Fitter`.

    ```python
    class Line(FitModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            x, y = batch
            return (self.net(x) - y).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    ```

    Training needs `training_step` and `configure_optimizers`. Every other hook is optional, and is
    called only if you override it. docs/reference/hooks.md gives their order. Hooks get their
    arguments by position:

    | Argument | What it is |
    |---|---|
    | `batch`, `batch_idx` | A batch from the loader, and its number on this rank. |
    | `dataloader_idx` | Which of several loaders the batch is from. |
    | `optimizer`, `scheduler` | One of those from `configure_optimizers`. |
    | `checkpoint` | The checkpoint as a dict, which the hook may change. |

    Attributes:
        automatic_optimization: Set it to `False` to make the updates in `training_step` yourself,
            with `minimize`.
        example_input_array: A tensor, or a tuple or dict of `forward`'s arguments. Exports trace
            with it, and `ModelSummary` shows the layers' sizes for it.
        strict_loading: Whether a checkpoint must hold exactly this module's weights.
    """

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
        """Record a value for the loggers and callbacks, without waiting for the device.

        Args:
            name: The value's name. A value named `step` takes the place of the loggers' step.
            value: A number, a tensor with one element, or a torchmetrics object.
            prog_bar: Show it in the progress bar.
            logger: `False` keeps it from the loggers.
            on_step: Log the step's value, which in training covers the whole update. This is the
                default in a training batch.
            on_epoch: Log the epoch's value. This is the default everywhere else. With both on, the
                names end in `_step` and `_epoch`.
            reduce_fx: How batches and ranks are combined: `"mean"`, `"sum"`, `"min"` or `"max"`.
            sync_dist: Values are always reduced across ranks, so both settings give what `True`
                asks for.
            add_dataloader_idx: With several loaders, end the name in `/dataloader_idx_N`. With
                `False`, the name is pooled over the loaders that log it.
            batch_size: The value's weight in a mean, such as the tokens for a mean per token. The
                default is the batch's samples, in an epoch's end hook the rank's samples, and in a
                training step's own value the loss's weight.
            rank_zero_only: Drop what other ranks log.
        """
        run = self._run
        if run is None or run.state.fn is None or run.state.status != "running":
            warn("self.log records nothing here, because no Fitter is running this module.")
        elif not (rank_zero_only and run.strategy.group.rank > 0):
            options = (prog_bar, logger is not False, on_step, on_epoch, reduce_fx)
            run.metrics.log(name, value, *options, batch_size, add_dataloader_idx)

    def log_dict(self, dictionary: Mapping[str, Any], *args: Any, **options: Any) -> None:
        """Call `log` with these options for each item of a `dictionary` or `MetricCollection`."""
        if not hasattr(dictionary, "items"):
            raise TypeError(f"log_dict takes a dict of names and values, not {dictionary!r}.")
        for name, value in dictionary.items():
            self.log(name, value, *args, **options)

    def print(self, *values: object, sep: str = " ", end: str = "\n", **options: Any) -> None:
        """Print on rank 0 only, above the progress bar. `sep` and `end` are those of `print`."""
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
        """Make an update from a loss, in manual optimization.

        It runs backward into this optimizer's parameters only, so nothing needs to be detached or
        frozen. In the window's last batch it then syncs, clips, steps and clears. An optimizer
        whose gradients are still pending steps when the window ends. The Fitter's accumulation and
        precision apply.

        Args:
            loss: The batch's mean loss.
            optimizer: One of `self.optimizers()`, or several that make one update together.
            retain_graph: Keep the loss's graph for another backward pass.
            gradient_clip_val: A limit in the place of the Fitter's. `0` turns clipping off.
            gradient_clip_algorithm: `"norm"` or `"value"`, in the place of the Fitter's.
        """
        manual = self._manual("minimize")
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        clipping = self._clipping(gradient_clip_val, gradient_clip_algorithm)
        manual.minimize(loss, optimizers, retain_graph, clipping)

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass of `loss`, weighted by this rank's share of the data.

        It leaves the gradients synced across ranks and unscaled, so
        `torch.nn.utils.clip_grad_norm_` is right under fp16 too. Other arguments go to `backward`.
        """
        self._manual("manual_backward").backward(loss, *args, **kwargs)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """Return the optimizer, or a list of several.

        Args:
            use_pl_optimizer: `False` gives the bare optimizers, without fitlib's handles around
                them. Their steps count all the same.
        """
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
        """Clip an optimizer's gradients now.

        Args:
            optimizer: Whose gradients to clip.
            gradient_clip_val: The limit. The default is the Fitter's.
            gradient_clip_algorithm: `"norm"` or `"value"`. The default is the Fitter's.
        """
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
        """Collect a value from all ranks. Every rank must call it.

        Args:
            data: A tensor or a number, or any nesting of those.
            sync_grads: Let gradients flow back to each rank's tensor.

        Returns:
            Each tensor stacked by rank, or a list by rank if the shapes differ. One process gets
            its own tensor back. In a step, a rank that has run out of data adds no row.
        """
        return gathering.all_gather(self._attached(), data, sync_grads)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Return the `obj` of rank `src`. Every rank must call it."""
        return self._attached().strategy.broadcast(obj, src)

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks. If they part ways, the error shows the `name`."""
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
        """Build the module from a checkpoint's hyperparameters, and load its weights.

        A `"64-true"` run comes back in float64. Otherwise the constructor's dtypes stay.
        Lightning's files load too.

        Numbers, text, containers, tensors, numpy values, paths, times, namespaces and members of
        imported enums come back by themselves. Any other object needs `weights_only=False`, or the
        argument again. A credential or a lambda always needs the argument again.

        Args:
            checkpoint_path: A file, or a run's folder for its best checkpoint, as a path or a URL.
            map_location: The device for the module. The default is the CPU.
            strict: `False` allows missing and extra weights, and lists them.
            weights_only: With `False`, the checkpoint may run code as it is loaded.
            **kwargs: Arguments for `__init__`, which override the saved ones.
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
        """Start from other weights, as `fitlib.load_weights` does for any module.

        Args:
            source: A checkpoint, a run's folder, a state dict, or a file of one.
            strict: `False` loads the tensors whose name and shape match, and prints the rest.
            weights_only: With `False`, the file may run code as it is loaded.
            prefix: The submodule of the source to take.
        """
        return warm_start.load_weights(self, source, strict, weights_only, prefix=prefix)

    def to_onnx(self, file_path: Any = None, input_sample: Any = None, **kwargs: Any) -> Any:
        """Export `forward` in eval mode, and check that ONNX Runtime gives the module's outputs.

        It needs the `onnx` extra. While the weights are sharded, every rank must call it.

        Args:
            file_path: A path, a URL or an open file. Without one, nothing is written.
            input_sample: The inputs to trace with. The default is `example_input_array`.
            **kwargs: Options for `torch.onnx.export`.

        Returns:
            torch's `ONNXProgram`.
        """
        with self._run.strategy.whole_weights(self) if self._run else contextlib.nullcontext():
            return write_onnx(self, file_path, input_sample, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """Put all layers in train `mode`, or with `False` in eval mode.

        After `eval()`, `fit` gives each layer back the mode that it had before. A single layer that
        you put in eval mode stays so, as does a module after `freeze()`.
        """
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
        """The Fitter that runs this module, or last did."""
        fitter: FitterView = self._attached().fitter
        return fitter

    @property
    def trainer(self) -> FitterView:
        """Another name for `fitter`."""
        return self.fitter

    @property
    def current_epoch(self) -> int:
        """The running epoch's number, from 0."""
        return self._run.progress.epoch if self._run else 0

    @property
    def global_step(self) -> int:
        """The number of windows in which any optimizer has stepped."""
        return self._run.progress.global_step if self._run else 0

    @property
    def global_rank(self) -> int:
        """This process's number among all ranks, from 0."""
        return self._run.strategy.group.rank if self._run else process_rank()

    @property
    def local_rank(self) -> int:
        """This process's number among the ranks of its machine."""
        return self._run.strategy.group.local_rank if self._run else 0

    @property
    def loggers(self) -> Loggers:
        """All loggers, as a list whose `log_image` and like calls reach each of them."""
        return self._run.loggers if self._run else Loggers()

    @property
    def logger(self) -> Logger | None:
        """The first logger, if there is one."""
        return next(iter(self.loggers), None)

    def whole_weights(self) -> contextlib.AbstractContextManager[None]:
        """Make sharded weights whole inside a `with` block, which every rank must enter.

        There, one rank alone can read, save, run or change the module. Afterwards all ranks have
        rank 0's weights and saved buffers, under any strategy.
        """
        return uneven.whole_weights(self._run, self) if self._run else contextlib.nullcontext()

    @property
    def device(self) -> torch.device:
        """The device on which the module computes."""
        if self._run and self._run.state.stage and self._run.strategy.reads_shards:
            return self._run.strategy.root_device  # the shards may be offloaded
        for tensor in itertools.chain(self.parameters(), self.buffers()):
            return tensor.device
        return self._run.strategy.root_device if self._run else torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        """The type of the module's first floating-point tensor."""
        tensors = itertools.chain(self.parameters(), self.buffers())
        return next((t.dtype for t in tensors if t.is_floating_point()), torch.get_default_dtype())

    @property
    def on_gpu(self) -> bool:
        """Whether `device` is a CUDA device."""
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
