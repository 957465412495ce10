"""Automatic optimization: one optimizer, and one update per window."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from fitlib.data.feed import Batch
from fitlib.data.window import Window
from fitlib.loops.batches import discarding_side_effects
from fitlib.loops.handles import ReadyClosure
from fitlib.loops.optimization import Optimization, check_loss
from fitlib.state.hooks import overrides
from fitlib.state.run import Run
from fitlib_strategies.parameters import parameters_of

__all__ = ["AutomaticOptimization"]


class AutomaticOptimization(Optimization):
    """Backward, sync, unscale, `on_before_optimizer_step`, clip, step."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        (self._optimizer,) = run.optimizers
        self._custom_step = overrides(run.module, "optimizer_step")
        self._needs_closure = _needs_closure(self._optimizer)
        #: The weight and the loss of this rank's batches that went into the gradients.
        self._weights: list[float] = []
        self._losses: list[Tensor] = []
        #: The weight of all ranks' losses, once the gradients are synced.
        self._contributed: float | None = None
        self._cleared = self._updated = False

    def begin_window(self, window: Window) -> None:
        super().begin_window(window)
        self._updated = False
        self._start_over()

    def train_batch(self, batch: Batch) -> dict[str, Any]:
        run = self.run
        self._clear_gradients()
        arguments = (batch.data, self.batch_idx)[: self._step_arguments]
        returned = run.strategy.run_step(self._training_step, *arguments)
        outputs = self._outputs(returned)
        if returned is not None and "loss" not in outputs:
            raise ValueError(
                f'training_step returned a dict with the keys {list(outputs)}, but no "loss".'
            )
        if outputs.get("loss") is None:
            if run.lockstep:
                run.strategy.skip_backward()
            return outputs
        loss = check_loss(outputs["loss"], "training_step returned")
        outputs["loss"] = loss.detach()
        if batch.weight or run.lockstep:
            final, recording = batch is self.window.batches[-1], run.host.recording
            # The step's own collectives must keep their order, so no sync may start among them.
            overlap = final and not run.lockstep and recording is None
            self._backward(loss, self._share, run.module.backward, overlap)
            if batch.weight:
                run.host.note(self._count_weight)
                run.host.deliver(self._keep_loss, outputs["loss"])
            if final and self._syncs:
                run.host.between(self._sync)
            self._after_backward()
            if final and recording is not None:  # now, to be a part of the graph
                self._update()
        return outputs

    def end_window(self) -> bool:
        if not self._updated:
            self._update()
        return super().end_window()

    def _variant(self) -> Hashable:
        return self._cleared

    def _start_over(self) -> None:
        self._weights, self._losses, self._contributed, self._cleared = [], [], None, False

    def _count_weight(self) -> None:
        self._weights.append(self.window.batches[self.position].weight)

    def _keep_loss(self, loss: Tensor) -> None:
        self._losses.append(loss)

    def _clear_gradients(self) -> None:
        # Not right after the step, so that `on_train_batch_end` still sees them.
        if not self._cleared:
            run = self.run
            run.host.note(setattr, self, "_cleared", True)
            run.hooks.call("on_before_zero_grad", self._optimizer)
            run.module.optimizer_zero_grad(run.progress.epoch, self.batch_idx, self._optimizer)

    def _sync(self) -> float:
        if self._contributed is None:
            self._clear_gradients()  # this rank may have had no batch
            self._contributed = sum(self._weights)
            if self._syncs:
                parameters = parameters_of(self._optimizer)
                self._contributed = self.run.strategy.sync_gradients(parameters, self._contributed)
        return self._contributed

    def _update(self) -> None:
        self.run.host.note(setattr, self, "_updated", True)
        self._when_ready(self._finish_gradients, self._apply_gradients)

    def _finish_gradients(self) -> bool:
        if not (contributed := self._sync()):
            return False
        parameters = parameters_of(self._optimizer)
        self.run.strategy.precision_plugin.unscale(parameters, self.run.strategy.scale_gradients)
        self._correct_for_skips(parameters, contributed)
        return self._check(parameters, self._losses)

    def _apply_gradients(self) -> None:
        self._prepare_step(self._optimizer, clip=True)
        if self._custom_step or self._needs_closure:
            self.run.host.between(self._step_with_closure)
        else:
            self._step(self._optimizer)

    def _step_with_closure(self) -> None:
        if self._custom_step:
            arguments = (self.run.progress.epoch, self.batch_idx, self.handles[0])
            self.run.module.optimizer_step(*arguments, self._closure())
        else:
            self._step(self._optimizer, closure=self._closure())

    def _closure(self) -> ReadyClosure:
        def loss() -> Tensor:
            return self._mean_loss(list(zip(self._losses, self._weights, strict=True)))

        return ReadyClosure(loss, self._repeat_window)

    def _repeat_window(self) -> None:
        """Evaluate the whole window again, at the weights that the optimizer is trying."""
        self._start_over()
        with discarding_side_effects(self.run, keep_buffers=True):
            for position, batch in enumerate(self.window.batches):
                self.position, self.batch_idx = position, self.run.progress.batches + position
                self.train_batch(batch)
            if self._finish_gradients():
                self._prepare_step(self._optimizer, clip=True)

    def _users_step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None, **arguments: Any
    ) -> Any:
        if not self._custom_step:
            raise RuntimeError(
                "The Fitter steps the optimizer. To do that yourself, set "
                "self.automatic_optimization = False in __init__."
            )
        if self._needs_closure or not isinstance(closure, ReadyClosure | None):
            arguments["closure"] = closure
        return self._step(optimizer, **arguments)


def _needs_closure(optimizer: Optimizer) -> bool:
    """Of torch's own optimizers only LBFGS uses one. Others get one if they take it."""
    if type(optimizer).__module__.startswith("torch.optim"):
        return isinstance(optimizer, LBFGS)
    return "closure" in inspect.signature(type(optimizer).step).parameters
