"""From gradients to an update, in the one order that both kinds of optimization keep."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fitlib.console import warn
from fitlib.data.feed import Batch
from fitlib.data.window import Window
from fitlib.hooks import overrides
from fitlib.loops.batches import bind_step, bind_transfer, bind_weigh, copy_buffers
from fitlib.nonfinite import any_nonfinite
from fitlib.optimizers import parameters_of
from fitlib.run import Run
from fitlib.settings import check_clipping

__all__ = ["Optimization", "OptimizerHandle", "check_loss", "unwrap"]


class OptimizerHandle:
    """Stands in for an optimizer in the user's code, so that its `step` is seen."""

    def __init__(self, optimizer: Optimizer, step: Callable[..., Any]) -> None:
        self.__dict__.update(optimizer=optimizer, _step=step)

    def step(self, closure: Callable[[], Any] | None = None, **arguments: Any) -> Any:
        return self._step(self.optimizer, closure, **arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value)

    def __repr__(self) -> str:
        return repr(self.optimizer)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance(handle, torch.optim.Adam)`
        return type(self.optimizer)


def unwrap(optimizer: Any) -> Optimizer:
    inner: Optimizer = optimizer.optimizer if type(optimizer) is OptimizerHandle else optimizer
    return inner


def check_loss(loss: Any, source: str) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"{source} {loss!r}, but the loss must be a tensor. Leave out any .item() or float()."
            if isinstance(loss, (int, float))
            else f"{source} a {type(loss).__name__}, but must give a loss tensor, "
            'a dict with "loss", or None to skip the batch.'
        )
    if loss.numel() != 1:
        raise ValueError(
            f"{source} a loss of shape {tuple(loss.shape)}, but it must be a scalar. "
            "Reduce it, as with loss.mean()."
        )
    if not loss.requires_grad:
        raise ValueError(
            f"{source} a loss that does not depend on any trainable parameter. "
            "Look for a detach(), a no_grad block or frozen weights."
        )
    return loss if loss.dim() == 0 else loss.reshape(())


class Optimization(ABC):
    """Trains on the batches of one window after another."""

    #: Whether a rank without a batch must run the step all the same.
    needs_fillers = False

    def __init__(self, run: Run) -> None:
        self.run = run
        self.weigh, self.transfer = bind_weigh(run), bind_transfer(run)
        self.handles: list[Any] = [
            OptimizerHandle(each, self._users_step) for each in run.optimizers
        ]
        self.window = Window([], [], [], last=False)
        #: The window's batch that is running, and its number in the epoch.
        self.position = self.batch_idx = 0
        self._step_arguments = bind_step(run, "training_step", ["batch", "batch_idx"])
        self._custom_clipping = overrides(run.module, "configure_gradient_clipping")
        self._stepped = self._warned = False
        self._overflow: bool | None = None
        self._restore_buffers: Callable[[], None] | None = None

    def begin_window(self, window: Window) -> None:
        self.window, self._stepped, self._overflow = window, False, None
        self.batch_idx = self.run.progress.batches
        if self.run.fitter.on_nonfinite == "skip":  # a bad batch spoils batch norm's statistics too
            self._restore_buffers = copy_buffers(self.run)

    @abstractmethod
    def train_batch(self, batch: Batch) -> dict[str, Any]:
        """Run `training_step` on the batch at `position`, and return its outputs."""

    def end_window(self) -> bool:
        """Make whatever update is still due, and say whether any optimizer has stepped."""
        if self._overflow is not None:
            self.run.strategy.precision_plugin.update_scale(self._overflow)
        self.run.strategy.end_window(self.run.module)
        return self._stepped

    def is_last_batch(self) -> bool:
        last = self.position >= len(self.window.batches) - 1
        return last and self.run.feeds["train"][0].exhausted(peek=True)

    def clip(self, optimizer: Optimizer, limit: float | None, algorithm: str | None) -> None:
        settings = self.run.fitter
        check_clipping(limit, algorithm)
        limit = settings.gradient_clip_val if limit is None else limit
        if limit:
            algorithm = algorithm or settings.gradient_clip_algorithm or "norm"
            self.run.strategy.clip_gradients(parameters_of(optimizer), limit, algorithm, None)

    @abstractmethod
    def _users_step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None, **arguments: Any
    ) -> Any:
        """Do what `step` on a handle asks for."""

    def _outputs(self, returned: Any) -> dict[str, Any]:
        if isinstance(returned, Mapping):
            return dict(returned)
        return {} if returned is None else {"loss": returned}

    def _share(self, batch: Batch, total: float) -> float:
        """Return the factor on a loss that makes the mean across ranks the weighted mean."""
        return batch.weight * self.run.strategy.group.size / total if batch.weight else 0.0

    def _backward(
        self,
        loss: Tensor,
        share: float,
        propagate: Callable[..., None],
        final: bool = False,
        only: Sequence[Tensor] | None = None,
    ) -> None:
        run = self.run
        if share:
            self._watch("loss", loss.detach())
        scaled = run.strategy.precision_plugin.scale(loss if share == 1 else loss * share)
        if not self.window.batches[self.position].filler:
            run.hooks.call("on_before_backward", scaled)
        run.strategy.backward(scaled, propagate, final, only)

    def _after_backward(self) -> None:
        if not self.window.batches[self.position].filler:
            self.run.hooks.call("on_after_backward")

    def _correct_for_skips(self, parameters: Sequence[Tensor], contributed: float) -> None:
        if not math.isclose(contributed, self.window.weight, rel_tol=1e-12):
            self.run.strategy.scale_gradients(parameters, self.window.weight / contributed)

    def _prepare_step(self, optimizer: Optimizer, losses: Sequence[Tensor], clip: bool) -> bool:
        """Check, announce and clip gradients that are synced and unscaled. False skips the step."""
        run, settings, parameters = self.run, self.run.fitter, parameters_of(optimizer)
        scaled = run.strategy.precision_plugin.loss_scale is not None
        checked = scaled or settings.on_nonfinite != "ignore"
        norm = run.strategy.gradient_norm(parameters) if checked else None
        if not self._finite_enough(norm, losses, scaled):
            return False
        if run.hooks.receivers["on_before_optimizer_step"]:
            run.hooks.call("on_before_optimizer_step", optimizer)
            norm = None  # the hook may have changed the gradients
        limit, algorithm = settings.gradient_clip_val, settings.gradient_clip_algorithm
        if clip and self._custom_clipping:
            run.module.configure_gradient_clipping(optimizer, limit, algorithm)
        elif clip and limit:
            run.strategy.clip_gradients(parameters, limit, algorithm or "norm", norm)
        return True

    def _step(self, optimizer: Optimizer, **arguments: Any) -> Any:
        self._stepped = True
        return self.run.strategy.optimizer_step(optimizer, **arguments)

    def _finite_enough(self, norm: Tensor | None, losses: Sequence[Tensor], scaled: bool) -> bool:
        run, norms = self.run, [] if norm is None else [norm]
        if run.fitter.on_nonfinite == "skip":
            bad = any_nonfinite(losses if scaled else [*losses, *norms])
            if run.strategy.group.sum([bad], "the check for non-finite values")[0]:
                self._skip()
                return False
        if scaled:
            overflow = any_nonfinite(norms)
            self._overflow = self._overflow or overflow
            if overflow:  # a smaller scale cannot mend a bad loss, so name that at once
                run.nonfinite.check(run.strategy.group)
            return not overflow
        if norm is not None:
            self._watch("gradient", norm)
        return True

    def _skip(self) -> None:
        if self._restore_buffers is not None:
            self._restore_buffers()
        if not self._warned:
            self._warned = True
            warn(
                f"The update at step {self.run.progress.global_step} was skipped, as its loss or "
                "gradient is non-finite. Later ones are skipped without a warning."
            )

    def _watch(self, kind: str, value: Tensor) -> None:
        run, progress = self.run, self.run.progress
        if run.fitter.on_nonfinite == "raise":
            run.nonfinite.add(kind, value, progress.global_step, progress.epoch, self.batch_idx)

    def _mean_loss(self, weighted: Sequence[tuple[Tensor, float]]) -> Tensor:
        """Return the loss across ranks, for an optimizer that decides on it, such as LBFGS."""
        group = self.run.strategy.group
        if group.size == 1 and len(weighted) == 1:
            return weighted[0][0]
        mine = [sum(float(loss) * w for loss, w in weighted if w), sum(w for _, w in weighted)]
        total, weight = group.sum(mine, "the loss for the optimizer's closure")
        device = self.run.strategy.root_device
        dtype = weighted[0][0].dtype if weighted else None
        return torch.tensor(total / weight if weight else 0.0, dtype=dtype, device=device)


class ReadyClosure:
    """An optimizer's closure whose first evaluation has been done already."""

    def __init__(self, result: Callable[[], Any], evaluate: Callable[[], Any]) -> None:
        self._result, self._evaluate, self._used = result, evaluate, False

    def __call__(self) -> Any:
        if self._used:
            with torch.enable_grad():
                self._evaluate()
        self._used = True
        return self._result()
