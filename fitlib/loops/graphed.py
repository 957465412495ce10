"""`Fitter(cuda_graph=...)`: wrap the parts of a step, which know nothing of it, in graphs."""

import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor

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
    "Leave out cuda_graph. Manual steps are captured on one device, without accumulation, "
    '"16-mixed" and on_nonfinite="skip".',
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
        _capture_manual(run, optimization, graphs, steps)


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


def _capture_manual(
    run: Run, optimization: ManualOptimization, graphs: StepGraphs, steps: CapturableSteps
) -> None:
    """The whole step is one graph, with its updates, as long as the host has no say in them."""
    step, updates = _without_shortcuts(optimization.run_step), optimization.updates
    syncs = type(run.strategy).sync_gradients is not Strategy.sync_gradients
    graphs.host.add(updates, "watch")
    for config in run.training.schedulers:
        graphs.host.add(config.scheduler, "step")

    def replayed(data: Any, *numbers: int) -> Any:
        may_skip = run.strategy.precision_plugin.loss_scale or run.settings.on_nonfinite == "skip"
        if syncs or may_skip or len(run.window.round_weights) > 1:
            graphs.refuse(_DECIDES)
        if not graphs.begin_batch():
            return step(data, *numbers)
        steps.prepare()
        settings = frozen_settings(run.training.optimizers)
        outputs, updates.stepped = graphs(
            lambda data: (step(data, *numbers), updates.stepped), [data], settings
        )
        return outputs

    optimization.run_step = replayed


def _without_shortcuts(step: Callable[..., Any]) -> Callable[..., Any]:
    """Have Transformers do in every step what it does in a capture (tried with 5.27).

    Otherwise it reads each attention mask, to leave out one that hides nothing.
    """
    checks = sys.modules.get("transformers.utils.import_utils")
    if checks is None or not hasattr(checks, "is_cuda_stream_capturing"):
        return step
    return mock.patch.multiple(checks, is_cuda_stream_capturing=lambda: True)(step)
