"""Manual optimization: `training_step` decides what is minimized, and by which optimizer."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from fitlib.data.feed import Batch
from fitlib.loops.batches import discarding_side_effects
from fitlib.loops.handles import ReadyClosure, unwrap
from fitlib.loops.optimization import Optimization, check_loss
from fitlib.state.run import Run
from fitlib_strategies.cuda_graphs.hazard import Hazard
from fitlib_strategies.parameters import parameters_of

__all__ = ["ManualOptimization"]

_CLOSURE = Hazard("gives the optimizer a closure", "Call the closure yourself, and then step().")


@dataclass
class _Pending:
    """What `minimize` has added to one optimizer's gradients since its last step."""

    #: By position in the window: a batch counts once, however many losses it has.
    weights: dict[int, float] = field(default_factory=dict)
    losses: list[Tensor] = field(default_factory=list)


class ManualOptimization(Optimization):
    """Whenever the user's code runs, gradients are unscaled, so that any clipping is right."""

    needs_fillers = True  # only the step knows which optimizers and schedulers move

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._pending: dict[Optimizer, _Pending] = {}
        #: The losses of `manual_backward` since the last step.
        self._losses: list[Tensor] = []
        self._synced = self._in_step = False
        self._frozen: list[Tensor] = []

    def train_batch(self, batch: Batch) -> dict[str, Any]:
        run, arguments = self.run, (batch.data, self.batch_idx)[: self._step_arguments]
        self._in_step = True
        outputs = self._outputs(run.strategy.run_step(self._training_step, *arguments))
        self._in_step = False
        if isinstance(outputs.get("loss"), Tensor):
            outputs["loss"] = outputs["loss"].detach()
        return outputs

    def end_window(self) -> bool:
        for optimizer in self.run.optimizers:
            if optimizer in self._pending:
                self._step_with_all_ranks(optimizer)
        self._step_with_all_ranks(None)
        return super().end_window() or not self.run.optimizers

    def is_last_batch(self) -> bool:
        last = super().is_last_batch()
        if self._in_step and not self.run.feeds["train"][0].shared:
            # Steps move schedulers on this answer, so ranks with uneven shards must share it.
            return not self.run.strategy.group.sum([not last], "is_last_batch")[0]
        return last

    def minimize(self, loss: Tensor, optimizer: Optimizer, retain_graph: bool) -> None:
        optimizer, batch = unwrap(optimizer), self._batch("minimize")
        if optimizer not in self.run.optimizers:
            raise ValueError("minimize(loss, optimizer) needs an optimizer from self.optimizers().")
        if isinstance(optimizer, LBFGS):
            raise ValueError("LBFGS must evaluate its loss again. Use optimizer.step(closure).")
        loss = check_loss(loss, "minimize got")
        parameters = [p for p in parameters_of(optimizer) if p.requires_grad]
        if not parameters:
            raise ValueError("minimize got an optimizer whose parameters are all frozen.")

        propagate = functools.partial(self.run.module.backward, retain_graph=retain_graph)
        with self._outside_autocast():
            if batch.weight or self.run.lockstep:
                with self._scaled(parameters):
                    self._backward(loss, self._share, propagate, only=parameters)
                self._after_backward()
            self.run.host.note(self._count_weight, optimizer)
            if batch.weight and self.run.fitter.on_nonfinite == "skip":
                self.run.host.deliver(self._keep_loss, optimizer, loss.detach())
            if batch is self.window.batches[-1]:
                self._step_with_all_ranks(optimizer)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        run = self.run
        self._batch("manual_backward")
        if not args and "gradient" not in kwargs:
            loss = check_loss(loss, "manual_backward got")
        parameters = [p for p in run.parameters() if p.requires_grad]
        inputs = kwargs.pop("inputs", None)
        only = None if inputs is None else [inputs] if isinstance(inputs, Tensor) else list(inputs)

        def propagate(scaled: Tensor, **options: Any) -> None:
            run.module.backward(scaled, *args, **kwargs, **options)

        with self._outside_autocast():
            with self._scaled(parameters):
                self._backward(loss, self._share_of_round, propagate, only=only)
                self._with_other_ranks(functools.partial(self._sync, parameters))
            self._after_backward()
        run.host.note(setattr, self, "_synced", True)
        if self._share_of_round() and run.fitter.on_nonfinite == "skip":
            run.host.deliver(self._keep_loss, None, loss.detach().sum())

    def toggle(self, optimizer: Optimizer) -> None:
        self.untoggle()
        own = set(parameters_of(optimizer))
        others = parameters_of(*self.run.optimizers)
        self._frozen = [p for p in others if p.requires_grad and p not in own]
        for parameter in self._frozen:
            parameter.requires_grad_(False)

    def untoggle(self) -> None:
        while self._frozen:
            self._frozen.pop().requires_grad_(True)

    def _variant(self) -> Hashable:
        return self._synced

    def _share_of_round(self) -> float:
        if self.run.strategy.group.size == 1:
            return 1.0
        return self._share(self.window.round_weights[self.position])

    def _count_weight(self, optimizer: Optimizer) -> None:
        pending = self._pending.setdefault(optimizer, _Pending())
        if weight := self.window.batches[self.position].weight:
            pending.weights[self.position] = weight

    def _keep_loss(self, optimizer: Optimizer | None, loss: Tensor) -> None:
        (self._losses if optimizer is None else self._pending[optimizer].losses).append(loss)

    def _sync(self, parameters: Sequence[Tensor]) -> None:
        self.run.strategy.sync_gradients(parameters, self.window.batches[self.position].weight)

    def _users_step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None, **arguments: Any
    ) -> Any:
        run = self.run
        for name, unset in (("accumulate_grad_batches", 1), ("gradient_clip_val", 0)):
            if (value := getattr(run.fitter, name) or unset) != unset:
                raise RuntimeError(
                    f"optimizer.step() cannot honour Fitter({name}={value}). Replace backward, "
                    f"step and zero_grad with self.minimize(loss, optimizer), or leave out {name}."
                )
        if closure is not None:
            if run.host.recording is not None:
                run.host.recording.trace.found(_CLOSURE)
            arguments["closure"] = self._evaluated(closure)
        parameters = parameters_of(optimizer)

        def ready() -> bool:
            losses, self._losses = self._losses, []
            return self._check(parameters, losses)

        def update() -> Any:
            self._prepare_step(optimizer, clip=False)
            return self._step(optimizer, **arguments)

        with self._outside_autocast():
            if not self._synced:  # the gradients come from a plain `loss.backward()`
                self._with_other_ranks(
                    functools.partial(run.strategy.sync_gradients, parameters, 1.0)
                )
            run.host.note(setattr, self, "_synced", False)
            return self._when_ready(ready, update)

    def _evaluated(self, closure: Callable[[], Any]) -> ReadyClosure:
        """Run a closure now, since its gradients must be checked before the optimizer starts."""
        run, weight = self.run, self._batch("A step with a closure").weight
        latest = [closure()]

        def repeat() -> None:
            forward = run.strategy.precision_plugin.forward_context(run.strategy.root_device)
            with discarding_side_effects(run, keep_buffers=True), forward:
                latest[0] = closure()

        def result() -> Any:
            if run.strategy.group.size == 1 or not isinstance(latest[0], Tensor):
                return latest[0]
            return self._mean_loss([(latest[0].detach(), weight)])

        return ReadyClosure(result, repeat)

    def _step_with_all_ranks(self, wanted: Optimizer | None) -> None:
        """Step one optimizer, or none, and join the steps that only other ranks have asked for."""
        if self.run.strategy.group.size > 1:
            self.run.host.between(self._await_turn, wanted)
        if wanted is not None:
            self._step_pending(wanted)

    def _await_turn(self, wanted: Optimizer | None) -> None:
        optimizers, group = self.run.optimizers, self.run.strategy.group
        mine = len(optimizers) if wanted is None else optimizers.index(wanted)
        settings = (part.get("lr") for each in optimizers for part in each.param_groups)
        rates = [rate for rate in settings if isinstance(rate, float)]
        while True:
            asked, all_rates = zip(*group.gather((mine, rates), "a step of minimize"), strict=True)
            if (chosen := min(asked)) == len(optimizers):
                return
            if any(theirs != rates for theirs in all_rates):
                raise RuntimeError(
                    f"The ranks have different learning rates, {list(all_rates)}, so their weights "
                    "would drift apart. Step schedulers on all ranks, even if a batch is skipped."
                )
            if chosen == mine:
                return
            self._step_pending(optimizers[chosen])

    def _step_pending(self, optimizer: Optimizer) -> None:
        parameters = parameters_of(optimizer)

        def ready() -> bool:
            pending = self._pending.get(optimizer, _Pending())
            weight = self.run.strategy.sync_gradients(parameters, sum(pending.weights.values()))
            if weight:
                self._correct_for_skips(parameters, weight)
            return bool(weight) and self._check(parameters, pending.losses)

        def update() -> None:
            self._prepare_step(optimizer, clip=True)
            self._step(optimizer)

        self._when_ready(ready, update)
        self.run.host.note(self._forget_pending, optimizer)
        self.run.hooks.call("on_before_zero_grad", optimizer)
        self.run.module.optimizer_zero_grad(self.run.progress.epoch, self.batch_idx, optimizer)

    def _forget_pending(self, optimizer: Optimizer) -> None:
        self._pending.pop(optimizer, None)

    def _batch(self, caller: str) -> Batch:
        if self.run.busy_with != "window" or not self.window.batches:
            raise RuntimeError(f"{caller} works only inside training_step.")
        return self.window.batches[self.position]

    def _outside_autocast(self) -> contextlib.AbstractContextManager[Any]:
        return self.run.strategy.precision_plugin.update_context(self.run.strategy.root_device)

    @contextlib.contextmanager
    def _scaled(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        precision, multiply = self.run.strategy.precision_plugin, self.run.strategy.scale_gradients
        self._with_loss_scale(precision.rescale, parameters, multiply)
        yield
        self._with_loss_scale(precision.unscale, parameters, multiply)
