"""Manual optimization: `training_step` decides what is minimized, and by which optimizers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from fitlib.data.feed import Batch
from fitlib.loops.accumulation import Accumulation
from fitlib.loops.bare_calls import GradientWatch, seeing_steps
from fitlib.loops.batches import bind_step
from fitlib.loops.handles import OptimizerHandle, ReadyClosure, unwrap
from fitlib.loops.labels import Labels, labels_of
from fitlib.loops.side_effects import as_repeat
from fitlib.loops.step import (
    WEIGHTLESS,
    Share,
    after_backward,
    as_outputs,
    backward,
    check_loss,
    widened,
)
from fitlib.loops.update import Clipping, Updates, mean_loss
from fitlib.state.hooks import overrides
from fitlib.state.run import Run
from fitlib_strategies import gradients
from fitlib_strategies.parameters import parameters_of

#: Optimizers that make one update together, by their numbers.
Numbers = tuple[int, ...]


class ManualOptimization:
    """Whenever the user's code runs, gradients are unscaled, so that any clipping is right."""

    needs_fillers = True  # only the step knows which optimizers and schedulers move
    share_of = staticmethod(Accumulation.share)

    def __init__(self, run: Run, training_step: Callable[..., Any]) -> None:
        self._run, self._optimizers = run, run.training.optimizers
        self.run_step: Callable[..., Any] = functools.partial(run.strategy.run_step, training_step)
        self.updates = Updates(run, scaled=False)
        self.handles = [OptimizerHandle(each, self.step) for each in self._optimizers]
        self._arguments = bind_step(run, "training_step", ["batch", "batch_idx"])
        self._counts_labels = not overrides(run.module, "loss_weight")
        self._plain = GradientWatch(self._after_plain_backward)
        self._frozen: list[Tensor] = []

        #: What `minimize` has added in this window and not applied yet.
        self.pending: dict[Numbers, tuple[Accumulation, Clipping]] = {}
        #: The optimizers that `minimize` has had in this batch, and the last labels that it met.
        self.minimized: set[int] = set()
        self.labels: Labels | None = None
        self.in_step = False
        #: The losses of `manual_backward` since the last step, and whom no sync is owed since.
        self._losses: list[Tensor] = []
        self._synced: set[Optimizer] = set()
        self._went_past_minimize = False

    @contextlib.contextmanager
    def seeing_bare_calls(self) -> Iterator[None]:
        """Count `optimizer.step()` and `loss.backward()`, however they are reached."""
        with seeing_steps(self._optimizers, self.step, self.updates), self._plain:
            yield

    # The loop's calls

    def begin_window(self) -> None:
        self.updates.begin_window()
        self._went_past_minimize = False
        if self._accumulates or self._run.strategy.data_group.size > 1:
            self._plain.follow(parameters_of(*self._optimizers))

    def train_batch(self, batch: Batch, data: Any) -> dict[str, Any]:
        """Run `training_step`, and return its outputs."""
        run, self.minimized, self.labels, self.in_step = self._run, set(), None, True
        run.metrics.hold()
        outputs = as_outputs(self.run_step(*(data, run.batch_idx)[: self._arguments]))
        run.metrics.commit(batch.weight if self.labels is None else self.labels.counted)
        self.in_step = False
        if isinstance(outputs.get("loss"), Tensor):
            outputs["loss"] = outputs["loss"].detach()
        return outputs

    def end_window(self) -> bool:
        """Apply what is still pending, and say whether any optimizer has stepped."""
        for numbers in sorted(self.pending):
            if numbers in self.pending:
                self._update_with_all_ranks(numbers)
        self._update_with_all_ranks(None)
        return self.updates.end_window() or not self._optimizers

    # minimize

    def minimize(
        self, loss: Tensor, optimizers: Sequence[Optimizer], retain_graph: bool, clipping: Clipping
    ) -> None:
        run, batch = self._run, self._batch("minimize")
        numbers, loss = self._numbers(optimizers), check_loss(loss, "minimize got")
        accumulation = self.accumulation(numbers, clipping)
        parameters = [p for p in parameters_of(*accumulation.optimizers) if p.requires_grad]
        if not parameters:
            raise ValueError("minimize got an optimizer whose parameters are all frozen.")

        propagate = functools.partial(run.module.backward, retain_graph=retain_graph)
        final, share = batch is run.window.batches[-1], self.share_of(accumulation, batch)
        with self._outside_autocast():
            if final:
                accumulation.held.put_back()
            if batch.weight or run.lockstep:
                with self._own_backward(parameters):
                    labels = backward(run, loss, share, propagate, only=parameters)
                if batch.weight:
                    self.labels = labels or self.labels
                    self.updates.watch("loss", accumulation.add(batch, loss.detach(), labels))
                after_backward(run)
            if share is not None:  # another optimizer may step before this one does
                others = [o for o in self._optimizers if o not in accumulation.optimizers]
                shared = set(parameters_of(*others))
                accumulation.held.take([p for p in parameters if p in shared])
            if final:
                self._update_with_all_ranks(numbers)
            else:
                accumulation.held.take_halves(parameters)

    def accumulation(self, numbers: Numbers, clipping: Clipping) -> Accumulation:
        """Return what is pending for these optimizers, which may be nothing yet."""
        if numbers not in self.pending:
            optimizers = [self._optimizers[number] for number in numbers]
            new = Accumulation(self._run, optimizers, self._counts_labels)
            self.pending[numbers] = (new, clipping)
        return self.pending[numbers][0]

    def _numbers(self, given: Sequence[Optimizer]) -> Numbers:
        optimizers = list(map(unwrap, given))
        if not optimizers or any(each not in self._optimizers for each in optimizers):
            raise ValueError("minimize(loss, optimizer) needs an optimizer from self.optimizers().")
        if any(isinstance(each, LBFGS) for each in optimizers):
            raise ValueError("LBFGS must evaluate its loss again. Use optimizer.step(closure).")
        numbers = tuple(sorted(set(map(self._optimizers.index, optimizers))))
        taken = self.minimized.union(*(other for other in self.pending if other != numbers))
        if self._accumulates and taken.intersection(numbers):
            raise RuntimeError(
                "minimize got one optimizer for two updates, in a window that accumulates batches. "
                "The second needs the weights of the first, which is made only when the window "
                "ends. For one update, add the losses and call minimize once. For several, as a "
                "WGAN's critic gets, leave out accumulate_grad_batches and batches_per_update."
            )
        self.minimized.update(numbers)
        return numbers

    def _update_with_all_ranks(self, wanted: Numbers | None) -> None:
        """Make one update, or none, and join those that only other ranks have asked for."""
        group = self._run.strategy.group
        while group.size > 1:
            settings = (part.get("lr") for each in self._optimizers for part in each.param_groups)
            rates = [rate for rate in settings if isinstance(rate, float)]
            mine = wanted and (wanted, tuple(self.pending[wanted][1]))
            asked, all_rates = zip(
                *group.distinct((mine, rates), "a step of minimize"), strict=True
            )
            if not any(asked):
                return
            if any(theirs != rates for theirs in all_rates):
                raise RuntimeError(
                    f"The ranks have different learning rates, {list(all_rates)}, so their weights "
                    "would drift apart. Step schedulers on all ranks, even if a batch is skipped."
                )
            first, clipping = min(filter(None, asked), key=lambda request: request[0])
            if first == wanted:
                break
            self.accumulation(first, Clipping(*clipping))
            self._update(first)
        if wanted is not None:
            self._update(wanted)

    def _update(self, numbers: Numbers) -> None:
        if self._went_past_minimize and self._accumulates:
            raise RuntimeError(
                "A backward pass outside minimize has added to gradients that accumulate, and "
                "without its batch's share of the window. Add that loss to the one that minimize "
                "gets. For the gradient of an input, use torch.autograd.grad."
            )
        run, (accumulation, clipping) = self._run, self.pending.pop(numbers)
        self.updates.update(accumulation, clipping, self.updates.step)
        for optimizer in accumulation.optimizers:
            run.hooks.call("on_before_zero_grad", optimizer)
            run.module.optimizer_zero_grad(run.progress.epoch, run.batch_idx, optimizer)

    # The single calls

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        run, batch = self._run, self._batch("manual_backward")
        if not args and "gradient" not in kwargs:
            loss = check_loss(loss, "manual_backward got")
        parameters = [p for p in run.parameters() if p.requires_grad]
        inputs = kwargs.pop("inputs", None)
        only = None if inputs is None else [inputs] if isinstance(inputs, Tensor) else list(inputs)

        def propagate(scaled: Tensor, **options: Any) -> None:
            run.module.backward(scaled, *args, **kwargs, **options)

        with self._outside_autocast():
            share, watched = self._share_across_ranks(batch, loss)
            with self._own_backward(parameters):
                backward(run, loss, share, propagate, only=only)
                run.strategy.sync_gradients(parameters, batch.weight)
            after_backward(run)
        self._synced, self._went_past_minimize = set(self._optimizers), True
        if share is not WEIGHTLESS:
            self.updates.watch("loss", watched)
            self._losses += [watched] if run.settings.on_nonfinite == "skip" else []

    def step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None, **arguments: Any
    ) -> Any:
        run = self._run
        for name, most in (
            ("accumulate_grad_batches", 1),
            ("batches_per_update", run.strategy.data_group.size),
            ("gradient_clip_val", 0),
        ):
            if (value := getattr(run.settings, name) or 0) > most:
                raise RuntimeError(
                    f"optimizer.step() cannot honour Fitter({name}={value}). Replace backward, "
                    f"step and zero_grad with self.minimize(loss, optimizer), or leave out {name}."
                )
        if closure is not None:
            arguments["closure"] = self._evaluated(closure)
        parameters = parameters_of(optimizer)
        with self._outside_autocast():
            if optimizer not in self._synced:  # the user may have set the gradients
                self._sync_local(parameters)
            self._synced.discard(optimizer)
            ready = Accumulation(run, [optimizer], counts_labels=False)
            ready.parameters, ready.correction = parameters, 1.0
            ready.losses, self._losses = [(loss, 1.0) for loss in self._losses], []
            return self.updates.update(
                ready, None, functools.partial(self.updates.step, **arguments)
            )

    def toggle(self, optimizer: Optimizer) -> None:
        self.untoggle()
        own = set(parameters_of(optimizer))
        others = parameters_of(*self._optimizers)
        self._frozen = [p for p in others if p.requires_grad and p not in own]
        for parameter in self._frozen:
            parameter.requires_grad_(False)

    def untoggle(self) -> None:
        while self._frozen:
            self._frozen.pop().requires_grad_(True)

    def _share_across_ranks(self, batch: Batch, loss: Tensor) -> tuple[Share | None, Tensor]:
        """Return a loss's share of all ranks' batches, and the value that must be finite."""
        group, value = self._run.strategy.data_group, loss.detach().sum()
        if group.size == 1:
            return None, value
        factor: float | Tensor = self._weight_across_ranks()
        labels = labels_of(loss) if self._counts_labels else None
        if self._counts_labels and all(group.distinct(labels is not None, "the number of labels")):
            assert labels is not None
            mine = labels.counted.to(widened(loss.dtype)) * bool(batch.weight)
            total = group.sum_tensor(mine, "the number of labels")
            factor = torch.where(total > 0, mine * group.size / total, 0)
            self.labels, value = labels, torch.where(mine > 0, value, 0)
        return Share(factor) if batch.weight else WEIGHTLESS, value

    def _weight_across_ranks(self) -> float:
        run, batch = self._run, self._run.metrics.batch
        if batch is None or run.strategy.data_group.size == 1:
            return 1.0
        total = run.window.round_weights[batch.position]
        return batch.weight and batch.weight * run.strategy.data_group.size / total

    def _after_plain_backward(self) -> None:
        self._went_past_minimize, self._synced = True, set()
        # Now, so that the user's clipping is right. A sharded gradient could take no second pass.
        if not self._run.strategy.reads_shards:
            self._sync_local([p for p in self._run.parameters() if p.requires_grad])
            self._synced = set(self._optimizers)

    def _sync_local(self, parameters: Sequence[Tensor]) -> None:
        """Take the weighted mean across ranks. What all had already stays as it is."""
        whole = [p for p in parameters if type(p.grad) is Tensor]
        with torch.no_grad():
            gradients.multiply(whole, self._weight_across_ranks())
        self._run.strategy.sync_gradients(parameters, 1.0)

    def _evaluated(self, closure: Callable[[], Any]) -> ReadyClosure:
        """Run a closure now, since its gradients must be checked before the optimizer starts."""
        run, weight = self._run, self._batch("A step with a closure").weight
        latest = [closure()]

        def repeat() -> None:
            forward = run.strategy.precision_plugin.forward_context(run.strategy.root_device)
            with as_repeat(run), forward:
                latest[0] = closure()

        def result() -> Any:
            if run.strategy.data_group.size == 1 or not isinstance(latest[0], Tensor):
                return latest[0]
            counted = self.labels.counted if self.labels and weight else weight
            return mean_loss(run, [(latest[0].detach(), counted)])

        return ReadyClosure(result, repeat)

    # For all of them

    @property
    def _accumulates(self) -> bool:
        return len(self._run.window.round_weights) > 1

    def _batch(self, caller: str) -> Batch:
        if self._run.busy_with != "window" or self._run.metrics.batch is None:
            raise RuntimeError(f"{caller} works only inside training_step.")
        return self._run.metrics.batch

    def _outside_autocast(self) -> contextlib.AbstractContextManager[Any]:
        return self._run.strategy.precision_plugin.update_context(self._run.strategy.root_device)

    @contextlib.contextmanager
    def _own_backward(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        strategy = self._run.strategy
        strategy.precision_plugin.rescale(parameters, strategy.scale_gradients)
        with self._plain.paused():
            yield
        strategy.precision_plugin.unscale(parameters, strategy.scale_gradients)
