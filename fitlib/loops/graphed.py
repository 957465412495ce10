"""`Fitter(cuda_graph=...)`: wrap the parts of a step, which know nothing of it, in graphs."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor

from fitlib.data.feed import Batch
from fitlib.loops.accumulation import Accumulation
from fitlib.loops.automatic import AutomaticOptimization
from fitlib.loops.graph_subject import StepGraphs
from fitlib.loops.manual import ManualOptimization
from fitlib.loops.step import Share
from fitlib.state.run import Run
from fitlib_strategies import Strategy
from fitlib_strategies.cuda_graphs.hazard import Hazard
from fitlib_strategies.cuda_graphs.optimizers import CapturableSteps, frozen_settings

_DECIDES = Hazard(
    "makes its own updates, and the host must decide on each",
    'Leave out cuda_graph. Manual steps are captured on one device, without "16-mixed" and '
    'on_nonfinite="skip".',
)
_CARRIES = Hazard(
    "accumulates more than plain gradients from batch to batch",
    "Call minimize for every optimizer in every batch, on fp32 weights that no two of them share, "
    "and define loss_weight for a mean over labels. Or leave out accumulate_grad_batches.",
)


def captured_evaluation(run: Run, name: str, step: Callable[..., Any]) -> Callable[..., Any]:
    graphs, step = StepGraphs(run, name), _without_shortcuts(step)

    def replayed(data: Any, *numbers: int) -> Any:
        if not graphs.begin_batch():
            return step(data, *numbers)
        return graphs(lambda data: step(data, *numbers), [data], numbers[1:])

    return replayed


def capture_training(run: Run, optimization: AutomaticOptimization | ManualOptimization) -> None:
    graphs, updates = StepGraphs(run, "training_step"), optimization.updates
    steps = CapturableSteps(run.training.optimizers, updates.step_optimizer, graphs)
    updates.step_optimizer = steps
    if isinstance(optimization, AutomaticOptimization):
        _capture_automatic(run, optimization, graphs, steps)
    else:
        optimization.run_step = _ManualStep(run, optimization, graphs, steps)


def _capture_automatic(
    run: Run, optimization: AutomaticOptimization, graphs: StepGraphs, steps: CapturableSteps
) -> None:
    """Forward and backward are one graph, and the update another. The host decides in between."""
    forward_backward = _without_shortcuts(optimization.forward_backward)
    updates, apply = optimization.updates, optimization.updates.apply
    precision: Any = run.strategy.precision_plugin

    def replayed_pass(arguments: tuple[Any, ...], share: Share | None, final: bool) -> Any:
        """No pass is `final`, since no graph can start a sync."""
        if not graphs.begin_batch():
            return forward_backward(arguments, share, False)

        def scaled(data: Any, share: Share | None, scale: Tensor | None) -> Any:
            with mock.patch.object(precision, "loss_scale", scale):
                return forward_backward((data, *arguments[1:]), share, False)

        share = share and Share(*map(graphs.on_device, share))
        inputs = [arguments[0], share, graphs.on_device(precision.loss_scale)]
        return graphs(scaled, inputs, run.lockstep)

    def replayed_update(optimizers: Any, clipping: Any, norm: Tensor | None, step: Any) -> None:
        update = functools.partial(apply, optimizers, clipping, step=step)
        if steps.prepare() and run.metrics.batch is not None:
            graphs(update, [norm], (clipping, frozen_settings(optimizers)), "update")
            updates.stepped = True
        else:
            update(norm)

    optimization.forward_backward = replayed_pass
    if not optimization.uses_closures:
        vars(updates)["apply"] = replayed_update


class _ManualStep:
    """The whole step is one graph, with its updates, as long as the host has no say in them.

    A replay runs none of `minimize`'s bookkeeping. So the step is made a function from what was
    pending before it to what is pending after it.
    """

    def __init__(
        self, run: Run, manual: ManualOptimization, graphs: StepGraphs, steps: CapturableSteps
    ) -> None:
        self._run, self._manual, self._graphs, self._steps = run, manual, graphs, steps
        self._step = _without_shortcuts(manual.run_step)
        graphs.host.add(manual.updates, "watch")
        for config in run.training.schedulers:
            graphs.host.add(config.scheduler, "step")

    def __call__(self, data: Any, *numbers: int) -> Any:
        run, graphs, batch = self._run, self._graphs, self._run.metrics.batch
        assert batch is not None
        syncs = type(run.strategy).sync_gradients is not Strategy.sync_gradients
        if syncs or run.strategy.precision_plugin.loss_scale or run.settings.on_nonfinite == "skip":
            graphs.refuse(_DECIDES)
        if not graphs.begin_batch():
            return self._step(data, *numbers)
        if (before := self._state(batch.position)) is None:
            graphs.counts.eager += 1
            return self._step(data, *numbers)

        def step(data: Any, share: Tensor | None) -> Any:
            self._set_state(before, batch.position)
            with mock.patch.object(self._manual, "share_of", functools.partial(_share_of, share)):
                return self._step(data, *numbers), self._state(batch.position + 1)

        self._steps.prepare()
        alone, final = len(run.window.round_weights) == 1, batch is run.window.batches[-1]
        share = graphs.on_device(None if alone else batch.weight / run.window.weight)
        variant = (before, final, frozen_settings(run.training.optimizers))
        outputs, after = graphs(step, [data, share], variant)
        if after is None or not (alone or self._manual.labels is None):
            graphs.refuse(_CARRIES)
        else:
            self._set_state(after, batch.position + 1)
        return outputs

    def _state(self, position: int) -> Any:
        """Describe what is pending before a batch, if it is simply all batches' gradients."""
        pending, weights = self._manual.pending, self._run.window.round_weights
        covered = sum(map(len, pending)) == len(self._run.training.optimizers)
        plain = all(
            math.isclose(each.weight, sum(weights[:position])) and not each.held.sums
            for each, _ in pending.values()
        )
        if not plain or not (covered or position in (0, len(weights))):
            return None
        updates = tuple((numbers, clipping) for numbers, (_, clipping) in pending.items())
        return updates, self._manual.updates.stepped

    def _set_state(self, state: Any, position: int) -> None:
        manual, weight = self._manual, sum(self._run.window.round_weights[:position])
        updates, manual.updates.stepped = state
        manual.pending, manual.minimized = {}, set()
        for numbers, clipping in updates:
            manual.accumulation(numbers, clipping).weight = weight


def _share_of(on_device: Tensor | None, accumulation: Accumulation, batch: Batch) -> Share | None:
    share = accumulation.share(batch)
    return share if share is None or on_device is None else share._replace(of_batch=on_device)


def _without_shortcuts(step: Callable[..., Any]) -> Callable[..., Any]:
    """Have Transformers do in every step what it does in a capture (tried with 5.27).

    Otherwise it reads each attention mask, to leave out one that hides nothing.
    """
    checks = sys.modules.get("transformers.utils.import_utils")
    if checks is None or not hasattr(checks, "is_cuda_stream_capturing"):
        return step
    return mock.patch.multiple(checks, is_cuda_stream_capturing=lambda: True)(step)
