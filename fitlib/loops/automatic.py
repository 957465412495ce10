"""Automatic optimization: one optimizer, and one update per window."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from fitlib.data.feed import Batch
from fitlib.data.window import Window
from fitlib.hooks import overrides
from fitlib.loops.batches import unseen
from fitlib.loops.optimization import Optimization, ReadyClosure, check_loss
from fitlib.optimizers import parameters_of
from fitlib.run import Run

__all__ = ["AutomaticOptimization"]


class AutomaticOptimization(Optimization):
    """Backward, sync, unscale, `on_before_optimizer_step`, clip, step."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        (self._optimizer,) = run.optimizers
        self._custom_step = overrides(run.module, "optimizer_step")
        self._needs_closure = _needs_closure(self._optimizer)
        #: Each loss of this rank's that went into the gradients, with its weight.
        self._losses: list[tuple[Tensor, float]] = []
        #: The weight of all ranks' losses, once the gradients are synced.
        self._contributed: float | None = None
        self._cleared = False

    def begin_window(self, window: Window) -> None:
        super().begin_window(window)
        self._losses, self._contributed, self._cleared = [], None, False

    def train_batch(self, batch: Batch) -> dict[str, Any]:
        run = self.run
        self._clear_gradients()
        arguments = (batch.data, self.batch_idx)[: self._step_arguments]
        returned = run.strategy.run_step(run.module.training_step, *arguments)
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
            final = batch is self.window.batches[-1]
            share = self._share(batch, self.window.weight)
            # The step's own collectives must keep their order, so no sync may start among them.
            self._backward(loss, share, run.module.backward, final and not run.lockstep)
            if batch.weight:
                self._losses.append((outputs["loss"], batch.weight))
            if final:
                self._sync()
            self._after_backward()
        return outputs

    def end_window(self) -> bool:
        if self._finish_gradients():
            if self._custom_step:
                arguments = (self.run.progress.epoch, self.batch_idx, self.handles[0])
                self.run.module.optimizer_step(*arguments, self._closure())
            elif self._needs_closure:
                self._step(self._optimizer, closure=self._closure())
            else:
                self._step(self._optimizer)
        return super().end_window()

    def _clear_gradients(self) -> None:
        # Not right after the step, so that `on_train_batch_end` still sees them.
        if not self._cleared:
            self._cleared = True
            self.run.hooks.call("on_before_zero_grad", self._optimizer)
            epoch = self.run.progress.epoch
            self.run.module.optimizer_zero_grad(epoch, self.batch_idx, self._optimizer)

    def _sync(self) -> float:
        if self._contributed is None:
            self._clear_gradients()  # this rank may have had no batch
            weight = sum(weight for _, weight in self._losses)
            parameters = parameters_of(self._optimizer)
            self._contributed = self.run.strategy.sync_gradients(parameters, weight)
        return self._contributed

    def _finish_gradients(self) -> bool:
        if not (contributed := self._sync()):
            return False
        parameters = parameters_of(self._optimizer)
        self.run.strategy.precision_plugin.unscale(parameters, self.run.strategy.scale_gradients)
        self._correct_for_skips(parameters, contributed)
        return self._prepare_step(self._optimizer, [loss for loss, _ in self._losses], clip=True)

    def _closure(self) -> ReadyClosure:
        return ReadyClosure(lambda: self._mean_loss(self._losses), self._repeat_window)

    def _repeat_window(self) -> None:
        """Evaluate the whole window again, at the weights that the optimizer is trying."""
        self._losses, self._contributed, self._cleared = [], None, False
        with unseen(self.run, keep_buffers=True):
            for position, batch in enumerate(self.window.batches):
                self.position, self.batch_idx = position, self.run.progress.batches + position
                self.train_batch(batch)
            self._finish_gradients()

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
