"""Automatic optimization: `training_step` returns a loss, and each window makes one update."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from fitlib.data.feed import Batch
from fitlib.loops import step
from fitlib.loops.accumulation import Accumulation
from fitlib.loops.batches import bind_step, bind_transfer, changes_batches
from fitlib.loops.handles import OptimizerHandle, ReadyClosure
from fitlib.loops.side_effects import as_repeat
from fitlib.loops.update import Clipping, Updates, mean_loss
from fitlib.state.hooks import overrides
from fitlib.state.run import Run
from fitlib_strategies.parameters import parameters_of


class AutomaticOptimization:
    """The device's work is `forward_backward` and `updates.apply`."""

    #: Whether a rank without a batch must run the step all the same.
    needs_fillers = False

    def __init__(self, run: Run, training_step: Callable[..., Any]) -> None:
        self._run, self._optimizers = run, run.training.optimizers
        self.forward_backward: Callable[..., step.StepResult]
        self.forward_backward = functools.partial(step.forward_backward, run, training_step)
        self.updates = Updates(run, scaled=True)
        self.handles = [OptimizerHandle(each, self._users_step) for each in self._optimizers]

        self._arguments = bind_step(run, "training_step", ["batch", "batch_idx"])
        self._counts_labels = not overrides(run.module, "loss_weight")
        self._custom_step = overrides(run.module, "optimizer_step")
        self._take_closures = set(filter(_takes_closure, self._optimizers))
        self.uses_closures = self._custom_step or bool(self._take_closures)
        self._accumulation: Accumulation | None = None
        #: The window's batches, each with the way to get it onto the device again for a closure.
        self._batches: list[tuple[Batch, Callable[[], Any]]] = []
        self._transfer = bind_transfer(run)
        searches = any(isinstance(each, LBFGS) for each in self._optimizers)
        self._keeps_on_device = searches or changes_batches(run)

    def begin_window(self) -> None:
        self.updates.begin_window()

    def train_batch(self, batch: Batch, data: Any) -> dict[str, Any]:
        """Add one batch to the gradients, and return the step's outputs."""
        run, accumulation = self._run, self._accumulation or self._start_accumulating()
        if final := batch is run.window.batches[-1]:
            accumulation.held.put_back()
        run.metrics.hold()
        arguments = (data, run.batch_idx)[: self._arguments]
        outputs, loss, labels = self.forward_backward(arguments, accumulation.share(batch), final)
        run.metrics.commit(batch.weight if labels is None else labels.counted)
        if loss is not None:
            if batch.weight:
                self.updates.watch("loss", accumulation.add(batch, loss, labels))
            if final:  # before the hook, since the gradients may be on their way already
                accumulation.sync()
            step.after_backward(run)
        if not final:
            accumulation.held.take_halves(parameters_of(*self._optimizers))
        if self.uses_closures:
            self._keep(batch, data)
        return outputs

    def end_window(self) -> bool:
        """Make the update, and say whether any optimizer has stepped."""
        accumulation = self._accumulation or self._start_accumulating()  # a rank may be idle
        step = self._step_with_closure if self.uses_closures else self.updates.step
        self.updates.update(accumulation, self._clipping(), step)
        self._accumulation, self._batches = None, []
        return self.updates.end_window()

    def _start_accumulating(self) -> Accumulation:
        # Gradients are cleared only now, so that `on_train_batch_end` still sees them.
        run = self._run
        for optimizer in self._optimizers:
            run.hooks.call("on_before_zero_grad", optimizer)
            run.module.optimizer_zero_grad(run.progress.epoch, run.batch_idx, optimizer)
        self._accumulation = Accumulation(run, self._optimizers, self._counts_labels)
        return self._accumulation

    def _clipping(self) -> Clipping:
        settings = self._run.settings
        return Clipping(settings.gradient_clip_val, settings.gradient_clip_algorithm)

    # Optimizers that take a closure, and overrides of `optimizer_step`

    def _keep(self, batch: Batch, data: Any) -> None:
        if self._keeps_on_device or data is batch.data:
            self._batches.append((batch, lambda: data))
        else:
            self._batches.append((batch, functools.partial(self._transfer, batch.data, 0)))

    def _step_with_closure(self, optimizer: Optimizer) -> None:
        run, closure = self._run, ReadyClosure(self._loss, self._repeat_window)
        if self._custom_step:
            handle: Any = self.handles[self._optimizers.index(optimizer)]
            run.module.optimizer_step(run.progress.epoch, run.batch_idx, handle, closure)
        else:
            self._step(optimizer, closure)

    def _users_step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None, **arguments: Any
    ) -> Any:
        if not self._custom_step:
            raise RuntimeError(
                "The Fitter steps the optimizer. To do that yourself, set "
                "self.automatic_optimization = False in __init__."
            )
        return self._step(optimizer, closure, **arguments)

    def _step(self, optimizer: Optimizer, closure: Any, **arguments: Any) -> Any:
        if optimizer in self._take_closures or not isinstance(closure, ReadyClosure | None):
            arguments["closure"] = closure
        return self.updates.step(optimizer, **arguments)

    def _loss(self) -> Tensor:
        assert self._accumulation is not None
        return mean_loss(self._run, self._accumulation.losses)

    def _repeat_window(self) -> None:
        """Evaluate the whole window again, at the weights that the optimizer is trying."""
        batches, self._batches = self._batches, []
        with as_repeat(self._run):
            accumulation = self._start_accumulating()
            for self._run.metrics.batch, data in batches:
                self.train_batch(self._run.metrics.batch, data())
            self._batches = batches
            ready, norm = self.updates.prepare(accumulation, self._clipping())
            if ready:
                self.updates.clip(self._optimizers, self._clipping(), norm)


def _takes_closure(optimizer: Optimizer) -> bool:
    """Of torch's own optimizers only LBFGS uses one. Others get one if they take it."""
    if type(optimizer).__module__.startswith("torch.optim"):
        return isinstance(optimizer, LBFGS)
    return "closure" in inspect.signature(type(optimizer).step).parameters
