"""`Fitter(cuda_graph=...)`: what the capture of a step must know about the run."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fitlib.logger import Logger
from fitlib.process.console import warn
from fitlib.state.hooks import overrides
from fitlib.state.run import Run
from fitlib_strategies.cuda_graphs.hazard import CaptureError, Hazard
from fitlib_strategies.cuda_graphs.optimizers import CAPTURED
from fitlib_strategies.cuda_graphs.reach import Reach, Watched
from fitlib_strategies.cuda_graphs.recorder import Capturable
from fitlib_strategies.cuda_graphs.source import argument_use
from fitlib_strategies.cuda_graphs.steps import SPARSE, GraphedStep, Subject
from fitlib_strategies.parameters import sparse_weights

if TYPE_CHECKING:
    from fitlib.loops.optimization import Optimization

__all__ = ["graphed_step", "schedulers_between_graphs"]

_HOOKS = ["on_before_backward", "on_after_backward"]
_HOOKS += ["on_before_optimizer_step", "on_before_zero_grad"]
_METHODS = ("backward", "configure_gradient_clipping", "optimizer_zero_grad")
_STRATEGY_METHODS = ("run_step", "backward", "gradient_norm", "clip_gradients", "optimizer_step")

_IN_A_BUFFER = (
    "Work out what you need from it in on_train_batch_start, and pass that on in a buffer, "
    "set with .fill_(). Anything that happens only in some steps belongs in such a hook."
)
_IN_A_HOOK = "Move that to a hook outside the step, such as on_train_batch_end."
_LOGGER_CALLS = [n for n in dir(Logger) if n.startswith("log_") and callable(getattr(Logger, n))]
#: Attributes of the Fitter or the module that a step cannot use, with the fix.
_FORBIDDEN = {
    **dict.fromkeys(("global_step", "batches_done"), _IN_A_BUFFER),
    **dict.fromkeys(("is_last_batch", "callback_metrics", "logged_metrics"), _IN_A_HOOK),
    **dict.fromkeys(("progress_bar_metrics", "reduced_metrics", "save_checkpoint"), _IN_A_HOOK),
    **dict.fromkeys(["experiment", *_LOGGER_CALLS], _IN_A_HOOK),
}


def graphed_step(
    run: Run, name: str, optimization: "Optimization | None" = None
) -> GraphedStep | None:
    """Return the graphs of a step method for this call of the Fitter, if they were asked for."""
    if not run.fitter.cuda_graph:
        return None
    if run.recorder is None:
        assert isinstance(run.strategy, Capturable)
        kind = run.strategy.graph_recorder()
        assert kind is not None
        run.recorder = kind(run.strategy.root_device)
    if name not in run.graphs:
        run.graphs[name] = GraphedStep(_Step(run, name, optimization), run.host, run.recorder)
        run.graph_counts[name] = run.graphs[name].counts
    return run.graphs[name]


@contextlib.contextmanager
def schedulers_between_graphs(run: Run) -> Iterator[None]:
    """Make the scheduler steps inside a recorded step happen at its replays too."""
    recording = run.host.recording

    def step(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        assert recording is not None
        recording.scheduled = True
        return run.host.between(functools.partial(type(scheduler).step, scheduler), *args, **kwargs)

    schedulers = [] if recording is None else [config.scheduler for config in run.schedulers]
    for scheduler in schedulers:
        vars(scheduler)["step"] = functools.partial(step, scheduler)
    try:
        yield
    finally:
        for scheduler in schedulers:
            vars(scheduler).pop("step", None)


class _Step(Subject):
    def __init__(self, run: Run, name: str, optimization: "Optimization | None") -> None:
        self._run, self._name, self._optimization = run, name, optimization

    def parameters(self) -> Sequence[Tensor]:
        return [] if self._optimization is None else self._run.parameters()

    def reach(self) -> Reach:
        run, module, fitter = self._run, self._run.module, self._run.fitter
        roots: dict[str, Any] = {"self": module, self._name: getattr(module, self._name)}
        # Code may reach these through `self.parameters()` or an optimizer, without their names.
        roots |= dict(module.named_parameters()) | dict(module.named_buffers())
        roots |= {f"strategy.{name}": getattr(run.strategy, name) for name in _STRATEGY_METHODS}
        if self._optimization is not None:
            roots |= {name: getattr(module, name) for name in _METHODS}
            for name in _HOOKS:
                hooks = run.hooks.receivers[name].values()
                roots |= {f"{name} {n}": _method(hook) for n, hook in enumerate(hooks)}
            for number, optimizer in enumerate(run.optimizers):
                parts = [group["params"] for group in optimizer.param_groups]
                replaced = Watched(lambda o: (id(o.state), len(o.param_groups)), optimizer)
                roots[f"optimizer {number}"] = (*parts, replaced)
                if type(optimizer) in CAPTURED:
                    roots[f"the state of optimizer {number}"] = optimizer.state

        def rates() -> list[Any]:
            return [optimizer.param_groups for optimizer in run.optimizers]

        named: dict[str, Callable[[], Any]] = {
            **dict.fromkeys(("param_groups", "get_last_lr", "_last_lr"), rates),
            **dict.fromkeys(("fitter", "trainer", "should_stop"), lambda: fitter),
            "hparams": lambda: module.hparams,
            "datamodule": lambda: run.datamodule,
            "callbacks": lambda: run.callbacks,
            "last_epoch": lambda: [config.scheduler for config in run.schedulers],
        }
        steady = ["current_epoch", "sanity_checking", "validating", "stage"]
        settings = ("gradient_clip_val", "gradient_clip_algorithm", "on_nonfinite")
        roots["the Fitter's settings"] = Watched(operator.attrgetter(*settings), fitter)
        for name in steady if self._optimization else [*steady, "global_step", "batches_done"]:
            named[name] = functools.partial(getattr, run.state if name == "stage" else fitter, name)
        return Reach(run.strategy.root_device, roots, named)

    def hazard(self, reach: Reach) -> Hazard | None:
        module, training = self._run.module, self._optimization is not None
        for name, fix in _FORBIDDEN.items():
            if name in reach.attributes and (training or fix is not _IN_A_BUFFER):
                return Hazard(f"uses {name}", fix, reach.attributes[name])
        if training and any(weight.requires_grad for weight in sparse_weights(module).values()):
            return SPARSE
        numbered = [(getattr(module, self._name), 1)]
        if training and overrides(module, "optimizer_zero_grad"):
            numbered += [(module.optimizer_zero_grad, 0), (module.optimizer_zero_grad, 1)]
        for method, position in numbered:
            if (line := argument_use(method, position, reach.codes)) is not None:
                return Hazard(f"uses {('epoch', 'batch_idx')[position]}", _IN_A_BUFFER, line)
        return None

    def changed(self) -> bool:
        steps = self._optimization.capturable_steps if self._optimization else None
        return steps is not None and steps.changed()

    def undo(self) -> Callable[[], None]:
        return super().undo() if self._optimization is None else self._optimization.undo()

    def refuse(self, hazard: Hazard, late: bool) -> None:
        reason = str(hazard)
        if self._optimization is None:
            word = self._name.removesuffix("_step")
            reason = reason.replace("on_train_batch", f"on_{word}_batch")
        if late:
            reason += " An audit has found this, so replays since the last one may have missed it."
        if self._run.fitter.cuda_graph == "strict":
            raise CaptureError(f"{self._name} cannot run as a CUDA graph, because {reason}")
        warn(f"{self._name} runs eagerly in spite of cuda_graph=True, because {reason}")


def _method(hook: Any) -> Any:
    """Take the Fitter and the module off a callback's bound hook."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    return hook
