"""From gradients to new weights, in the one order that all optimization keeps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fitlib.loops.accumulation import Accumulation
from fitlib.loops.side_effects import copy_buffers
from fitlib.process.console import warn
from fitlib.state.hooks import overrides
from fitlib.state.nonfinite import any_nonfinite
from fitlib.state.run import Run
from fitlib_strategies import Strategy, gradients
from fitlib_strategies.parameters import parameters_of


class Clipping(NamedTuple):
    limit: float | None
    algorithm: str | None


class Updates:
    """Makes the updates of one window after another.

    With `scaled`, gradients arrive with the loss scale in them.
    """

    def __init__(self, run: Run, scaled: bool) -> None:
        self._run, self._scaled = run, scaled
        self.step_optimizer: Callable[..., Any] = run.strategy.optimizer_step
        self._custom_clipping = overrides(run.module, "configure_gradient_clipping")
        plain = type(run.strategy).gradient_norm is Strategy.gradient_norm
        #: Whether a flag may stand in for a norm of which only its being finite matters.
        self.quick_check = plain and run.strategy.root_device.type == "cpu"
        self._warned = self.stepping = False

        # Of the running window
        self.stepped = self._skipped = False
        self._overflow: bool | None = None
        self._restore_buffers: Callable[[], None] | None = None

    def update(
        self,
        accumulation: Accumulation,
        clipping: Clipping | None,
        step: Callable[[Optimizer], Any],
    ) -> Any:
        """Sync, unscale, check and apply. No optimizer steps unless all of them can."""
        ready, norm = self.prepare(accumulation, clipping)
        return self.apply(accumulation.optimizers, clipping, norm, step) if ready else None

    def prepare(
        self, accumulation: Accumulation, clipping: Clipping | None
    ) -> tuple[bool, Tensor | None]:
        """Make the gradients true. Say whether they may be applied, and give their norm."""
        strategy, parameters = self._run.strategy, accumulation.sync()
        if (correction := accumulation.correction) is None:
            return False, None
        if self._scaled:
            strategy.precision_plugin.unscale(parameters, strategy.scale_gradients)
        if not isinstance(correction, float) or correction != 1:
            strategy.scale_gradients(parameters, correction)

        has_scale = strategy.precision_plugin.loss_scale is not None
        on_nonfinite = None if has_scale else self._run.settings.on_nonfinite
        if on_nonfinite == "ignore":
            return True, None
        if on_nonfinite == "raise" and self.quick_check and not (clipping and clipping.limit):
            flag = self._run.training.nonfinite.next_flag()
            self.watch("gradient", gradients.flag_nonfinite(parameters, flag))
            return True, None
        norm = strategy.gradient_norm(parameters)
        return self._is_finite_enough(norm, accumulation, has_scale), norm

    def apply(
        self,
        optimizers: Sequence[Optimizer],
        clipping: Clipping | None,
        norm: Tensor | None,
        step: Callable[[Optimizer], Any],
    ) -> Any:
        """Clip and step. Return what the last optimizer has returned."""
        self.clip(optimizers, clipping, norm)
        for optimizer in optimizers:
            result = step(optimizer)
        return result

    def clip(
        self, optimizers: Sequence[Optimizer], clipping: Clipping | None, norm: Tensor | None
    ) -> None:
        """Show the gradients to the hook, and then clip them as one vector."""
        run = self._run
        if run.hooks.receivers["on_before_optimizer_step"]:
            norm = None  # the hook may change the gradients
            for optimizer in optimizers:
                run.hooks.call("on_before_optimizer_step", optimizer)
        if clipping is not None and self._custom_clipping:
            for optimizer in optimizers:
                run.module.configure_gradient_clipping(optimizer, *clipping)
        elif clipping is not None and clipping.limit:
            parameters, algorithm = parameters_of(*optimizers), clipping.algorithm or "norm"
            run.strategy.clip_gradients(parameters, clipping.limit, algorithm, norm)

    def step(self, optimizer: Optimizer, **arguments: Any) -> Any:
        self.stepped = self.stepping = True
        try:
            return self.step_optimizer(optimizer, **arguments)
        finally:
            self.stepping = False

    def begin_window(self) -> None:
        self.stepped, self._skipped, self._overflow = False, False, None
        if self._run.settings.on_nonfinite == "skip":  # a bad batch spoils batch norm too
            self._restore_buffers = copy_buffers(self._run)

    def end_window(self) -> bool:
        """Say whether any optimizer has stepped."""
        run = self._run
        if self._skipped and self._restore_buffers is not None:
            self._restore_buffers()  # only now, as a later backward pass may have needed them
        if self._overflow is not None:
            run.strategy.precision_plugin.update_scale(self._overflow)
        run.strategy.end_window(run.module)
        return self.stepped

    def watch(self, kind: str, value: Tensor | None) -> None:
        """Have a loss or a gradient's norm checked at the next log point."""
        run, progress = self._run, self._run.progress
        if run.settings.on_nonfinite == "raise" and value is not None:
            place = (progress.global_step, progress.epoch, run.batch_idx)
            run.training.nonfinite.add(kind, value, *place)

    def _is_finite_enough(
        self, norm: Tensor | None, accumulation: Accumulation, has_scale: bool
    ) -> bool:
        run, norms = self._run, [] if norm is None else [norm]
        if run.settings.on_nonfinite == "skip":
            losses = [loss for loss, _ in accumulation.losses]
            bad = any_nonfinite(losses if has_scale else losses + norms)
            if run.strategy.group.sum([bad], "the check for non-finite values")[0]:
                self._skip()
                return False
        if has_scale:
            overflow = any_nonfinite(norms)
            self._overflow = self._overflow or overflow
            if overflow:  # a smaller scale cannot mend a bad loss, so name that at once
                run.training.nonfinite.check(run.strategy.group)
                return False
        self.watch("gradient", norm)
        return True

    def _skip(self) -> None:
        self._skipped = True
        if not self._warned:
            self._warned = True
            warn(
                f"The update at step {self._run.progress.global_step} was skipped, as its loss or "
                "gradient is non-finite. Later ones are skipped without a warning."
            )


def mean_loss(run: Run, losses: Sequence[tuple[Tensor, float | Tensor]]) -> Tensor:
    """Return the loss across ranks, for an optimizer that decides on it, such as LBFGS."""
    group = run.strategy.data_group
    if group.size == 1 and len(losses) == 1:
        return losses[0][0]
    pairs = [(float(loss), float(weight)) for loss, weight in losses if weight]
    mine = [sum(loss * weight for loss, weight in pairs), sum(weight for _, weight in pairs)]
    total, weight = group.sum(mine, "the loss for the optimizer's closure")
    dtype, device = losses[0][0].dtype if losses else None, run.strategy.root_device
    return torch.tensor(total / weight if weight else 0.0, dtype=dtype, device=device)
