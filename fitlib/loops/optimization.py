"""From gradients to an update, in the one order that both kinds of optimization keep."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fitlib.data.feed import Batch
from fitlib.data.window import Window
from fitlib.loops.batches import bind_step, bind_transfer, bind_weigh, copy_buffers
from fitlib.loops.compiled import compiled_step
from fitlib.loops.graphed import graphed_step, schedulers_between_graphs
from fitlib.loops.handles import OptimizerHandle
from fitlib.process.console import warn
from fitlib.state.hooks import overrides
from fitlib.state.nonfinite import any_nonfinite
from fitlib.state.run import Run
from fitlib.state.settings import check_clipping
from fitlib_strategies import Strategy, gradients
from fitlib_strategies.cuda_graphs.optimizers import CapturableSteps
from fitlib_strategies.nested import map_tensors
from fitlib_strategies.parameters import parameters_of
from fitlib_strategies.sharded.graph import weightless

__all__ = ["Optimization", "check_loss"]

T = TypeVar("T")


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
    """Trains on the batches of one window after another.

    Under `cuda_graph`, a replay runs none of this code, except for what went through `run.host`.
    """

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
        self._stepped = self._skipped = self._warned = False
        self._overflow: bool | None = None
        self._restore_buffers: Callable[[], None] | None = None
        #: The norm of the gradients that were last checked, unless they may have changed since.
        self._norm: Tensor | None = None

        self._training_step = compiled_step(run, "training_step")
        self.graphs = graphed_step(run, "training_step", self)
        self.capturable_steps: CapturableSteps | None = None
        if self.graphs is not None:
            self.capturable_steps = CapturableSteps(run.host, run.strategy.root_device)
        self._syncs = type(run.strategy).sync_gradients is not Strategy.sync_gradients
        plain = type(run.strategy).gradient_norm is Strategy.gradient_norm
        self._plain_cpu = plain and run.strategy.root_device.type == "cpu"
        self._fixed_norms: dict[torch.dtype, Tensor] = {}

    def begin_window(self, window: Window) -> None:
        self.window, self._stepped, self._overflow = window, False, None
        self.batch_idx, self._skipped = self.run.progress.batches, False
        if self.run.fitter.on_nonfinite == "skip":  # a bad batch spoils batch norm's statistics too
            self._restore_buffers = copy_buffers(self.run)

    @abstractmethod
    def train_batch(self, batch: Batch) -> dict[str, Any]:
        """Run `training_step` on the batch at `position`, and return its outputs."""

    def replay_batch(self, batch: Batch) -> dict[str, Any]:
        """Do as `train_batch` does, through a graph if there is one for it."""
        assert self.graphs is not None
        final = batch is self.window.batches[-1]
        variant = (final, self._is_alone(), bool(batch.weight), self.run.lockstep, self._variant())
        outputs: dict[str, Any] = self.graphs(self._train_on, batch.data, variant)
        return outputs

    def undo(self) -> Callable[[], None]:
        """Return the function that takes back the bookkeeping of a step that has not run."""
        saved = {k: copy.copy(v) if type(v) in (list, dict) else v for k, v in vars(self).items()}
        return functools.partial(vars(self).update, saved)

    def end_window(self) -> bool:
        """Make whatever update is still due, and say whether any optimizer has stepped."""
        if self._skipped and self._restore_buffers is not None:
            self._restore_buffers()  # only now, as a later backward pass may have needed them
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

    @abstractmethod
    def _variant(self) -> Hashable:
        """Return the state on which the course of `train_batch` depends."""

    def _train_on(self, data: Any) -> dict[str, Any]:
        batch = self.window.batches[self.position]
        given, batch.data = batch.data, data
        try:
            with schedulers_between_graphs(self.run):
                outputs = self.train_batch(batch)
        finally:
            batch.data = given
        # An autograd graph that a hook keeps would tie later steps to this one's stream.
        return dict(map_tensors(outputs, lambda t: t.detach() if t.requires_grad else t))

    def _is_alone(self) -> bool:
        """Whether the update comes from one batch, so that there is nothing to weigh or sync."""
        return not self._syncs and len(self.window.round_weights) == 1

    def _when_ready(self, ready: Callable[[], bool], update: Callable[[], T]) -> T | None:
        """Update if `ready` allows it. Where that takes the host, it runs between two graphs."""
        run = self.run
        if run.host.recording is None:
            return update() if ready() else None
        scaled = run.strategy.precision_plugin.loss_scale is not None
        if self._is_alone() and not scaled and run.fitter.on_nonfinite != "skip":
            return update() if ready() else None

        def test() -> bool:
            passed = ready()
            if (norm := self._norm) is not None:  # the graph that clips reads it at one address
                self._norm = self._fixed_norms.setdefault(norm.dtype, norm).copy_(norm)
            return passed

        return run.host.provided(test, update)

    def _with_other_ranks(self, call: Callable[..., Any], *args: Any) -> None:
        self.run.host.between(call, *args) if self._syncs else call(*args)

    def _outputs(self, returned: Any) -> dict[str, Any]:
        if isinstance(returned, Mapping):
            return dict(returned)
        return {} if returned is None else {"loss": returned}

    def _share(self, total: float | None = None) -> float:
        """Return the factor on a loss that makes the mean across ranks the weighted mean."""
        if not (weight := self.window.batches[self.position].weight):
            return 0.0
        return weight * self.run.strategy.group.size / (total or self.window.weight)

    def _backward(
        self,
        loss: Tensor,
        share: Callable[[], float],
        propagate: Callable[..., None],
        final: bool = False,
        only: Sequence[Tensor] | None = None,
    ) -> None:
        run, precision = self.run, self.run.strategy.precision_plugin
        if factor := share():
            run.host.deliver(self._watch, "loss", loss.detach())
        if run.host.recording is None:
            scaled = precision.scale(loss if factor == 1 else loss * factor)
        else:
            dtype, scaled = torch.promote_types(loss.dtype, torch.float32), loss
            if not self._is_alone():
                scaled = (loss * run.host.number(share, share, dtype, loss.device)).to(loss.dtype)
            scaled = self._with_loss_scale(precision.scale, scaled).to(loss.dtype)
        if not self.window.batches[self.position].filler:
            run.hooks.call("on_before_backward", scaled)
        if factor:
            run.strategy.backward(scaled, propagate, final, only)
        else:
            with weightless(scaled):
                run.strategy.backward(scaled, propagate, final, only)

    def _with_loss_scale(self, call: Callable[..., T], *args: Any) -> T:
        """Call the precision plugin. A graph gets its loss scale from the device."""
        run, precision = self.run, self.run.strategy.precision_plugin
        if run.host.recording is None or (scale := precision.loss_scale) is None:
            return call(*args)
        read = functools.partial(getattr, precision, "loss_scale")
        on_device: Any = run.host.number("scale", read, torch.float32, run.strategy.root_device)
        precision.loss_scale = on_device
        try:
            return call(*args)
        finally:
            precision.loss_scale = scale

    def _after_backward(self) -> None:
        if not self.window.batches[self.position].filler:
            self.run.hooks.call("on_after_backward")

    def _correct_for_skips(self, parameters: Sequence[Tensor], contributed: float) -> None:
        if not math.isclose(contributed, self.window.weight, rel_tol=1e-12):
            self.run.strategy.scale_gradients(parameters, self.window.weight / contributed)

    def _check(self, parameters: Sequence[Tensor], losses: Sequence[Tensor]) -> bool:
        """Check gradients that are synced and unscaled. False skips the step."""
        run = self.run
        scaled = run.strategy.precision_plugin.loss_scale is not None
        checked = scaled or run.fitter.on_nonfinite != "ignore"
        if self._plain_cpu and checked and not run.fitter.gradient_clip_val:
            self._norm = gradients.quick_norm(parameters)  # only its being finite matters
        else:
            self._norm = run.strategy.gradient_norm(parameters) if checked else None
        return self._finite_enough(self._norm, losses, scaled)

    def _prepare_step(self, optimizer: Optimizer, clip: bool) -> None:
        """Announce and clip gradients that have passed the check."""
        run, settings, norm = self.run, self.run.fitter, self._norm
        if run.hooks.receivers["on_before_optimizer_step"]:
            run.hooks.call("on_before_optimizer_step", optimizer)
            norm = None  # the hook may have changed the gradients
        limit, algorithm = settings.gradient_clip_val, settings.gradient_clip_algorithm
        if clip and self._custom_clipping:
            run.module.configure_gradient_clipping(optimizer, limit, algorithm)
        elif clip and limit:
            run.strategy.clip_gradients(parameters_of(optimizer), limit, algorithm or "norm", norm)

    def _step(self, optimizer: Optimizer, **arguments: Any) -> Any:
        run = self.run
        run.host.note(setattr, self, "_stepped", True)
        if self.capturable_steps is None or arguments.get("closure") is not None:
            return run.strategy.optimizer_step(optimizer, **arguments)
        call = functools.partial(run.strategy.optimizer_step, optimizer, **arguments)
        return self.capturable_steps.step(optimizer, call)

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
            run.host.deliver(self._watch, "gradient", norm)
        return True

    def _skip(self) -> None:
        self._skipped = True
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
