"""What the capture of a step must know about the run: what the step can see, and may not use."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fitlib.logger import Logger
from fitlib.loops.step import widened
from fitlib.metrics import objects
from fitlib.process.console import warn
from fitlib.state.run import Run
from fitlib_strategies.cuda_graphs import hazard as hazards
from fitlib_strategies.cuda_graphs.hazard import CaptureError, Hazard
from fitlib_strategies.cuda_graphs.host_calls import HostCalls
from fitlib_strategies.cuda_graphs.optimizers import SWITCHES, hooks_of
from fitlib_strategies.cuda_graphs.reach import Reach
from fitlib_strategies.cuda_graphs.source import use_of
from fitlib_strategies.cuda_graphs.steps import GraphedStep

_STRATEGY_METHODS = ("run_step", "backward", "gradient_norm", "clip_gradients", "optimizer_step")
#: Attributes of the Fitter or the module that no step can use, and those that training cannot.
_HOST_WORK = ["is_last_batch", "callback_metrics", "logged_metrics", "progress_bar_metrics"]
_HOST_WORK += ["reduced_metrics", "save_checkpoint", "experiment", "loggers", "data_seconds"]
_HOST_WORK += [
    name for name in dir(Logger) if name.startswith("log_") and callable(getattr(Logger, name))
]
_COUNTERS = ["global_step", "batches_done"]
#: What reads or changes a metric object's state. The last is private (tried: torchmetrics 1.9).
_OF_METRICS = ("forward", "update", "compute", "reset", "_compute_groups_create_state_ref")


class StepGraphs(GraphedStep):
    """The graphs of the step method with this name."""

    def __init__(self, run: Run, name: str) -> None:
        strategy: Any = run.strategy
        shared = [graphs.recorder for graphs in run.graphs.values()]
        recorder = shared[0] if shared else strategy.graph_recorder()(strategy.root_device)
        super().__init__(recorder, HostCalls(compiled=run.settings.compile is not False))
        self.host.add(run.metrics, "log")
        self._run, self._name, self._training = run, name, name == "training_step"
        self._manual = self._training and not run.module.automatic_optimization
        self._epoch: object = None
        run.graphs[name] = self

    def begin_batch(self) -> bool:
        """Say whether the running batch may use graphs. Each epoch's first one is audited."""
        metrics = self._run.metrics
        if self._epoch is not metrics.epoch:
            self._epoch = metrics.epoch
            self.audit_next()
        batch = metrics.batch
        weightless = batch is None or batch.filler or (self._training and not batch.weight)
        eager = weightless or self.counts.refusal is not None
        self.counts.eager += eager
        return not eager

    def on_device(self, number: float | Tensor | None) -> Any:
        """Turn a number that changes into an input of the graph."""
        if number is None:
            return None
        dtype = widened(next(self._run.module.parameters(), torch.zeros(())).dtype)
        return torch.full((), float(number), dtype=dtype, device=self.recorder.device)

    def survey(self) -> tuple[Reach, Sequence[Tensor]]:
        run = self._run
        for metric in objects.find(run.module).values():
            if any(kind.__module__.startswith("torchmetrics.") for kind in type(metric).__mro__):
                for name in filter(partial(hasattr, metric), _OF_METRICS):
                    self.host.add(metric, name)
        reach = Reach(self.recorder.device, self._roots(), self._properties(), self.host.covers)
        for name in ("gradient_clip_val", "gradient_clip_algorithm", "on_nonfinite"):
            reach.watch(name, partial(getattr, run.settings, name))
        if self._training:
            reach.watch("an optimizer", lambda: list(map(_make_up, run.training.optimizers)))
        reach.hazard = reach.hazard or self._forbidden(reach)
        return reach, run.parameters() if self._training else []

    def report(self, hazard: Hazard, late: bool) -> None:
        word = "train" if self._training else self._name.removesuffix("_step")
        reason = str(hazard).replace("on_train_batch", f"on_{word}_batch")
        if late:
            reason += " An audit has found this, so replays since the last one may have missed it."
        if self._run.settings.cuda_graph == "strict":
            raise CaptureError(f"{self._name} cannot run as a CUDA graph, because {reason}")
        warn(f"{self._name} runs eagerly in spite of cuda_graph=True, because {reason}")

    def _roots(self) -> dict[str, Any]:
        run, module = self._run, self._run.module
        roots = {"self": module, self._name: getattr(module, self._name), "fitter": run.fitter}
        # Code may reach these through `self.parameters()` or an optimizer, without their names.
        roots |= dict(module.named_parameters()) | dict(module.named_buffers())
        roots |= {f"strategy.{name}": getattr(run.strategy, name) for name in _STRATEGY_METHODS}
        if not self._training:
            return roots
        hooks = ["on_before_backward", "on_before_optimizer_step"]
        methods = ["backward", "configure_gradient_clipping"]
        if self._manual:
            hooks += ["on_after_backward", "on_before_zero_grad"]
            methods += ["optimizer_zero_grad"]
        roots |= {name: getattr(module, name) for name in methods}
        for name in hooks:
            for key, hook in run.hooks.receivers[name].items():
                while isinstance(hook, partial):  # which binds the Fitter and the module
                    hook = hook.func
                roots[f"{key}.{name}"] = hook
        for number, optimizer in enumerate(run.training.optimizers):
            state = [optimizer.state] if type(optimizer) in SWITCHES else []
            roots[f"optimizer {number}"] = (*(g["params"] for g in optimizer.param_groups), *state)
        return roots

    def _properties(self) -> dict[str, Callable[[], Any]]:
        run = self._run

        def rates() -> list[Any]:
            return [optimizer.param_groups for optimizer in run.training.optimizers]

        plain = [field.name for field in dataclasses.fields(run.settings)]
        plain += ["current_epoch", "sanity_checking", "validating", "should_stop", "datamodule"]
        plain += ["callbacks", "precision_plugin"]
        plain += [] if self._training else _COUNTERS
        return {
            **{name: partial(getattr, run.fitter, name) for name in plain},
            **dict.fromkeys(("param_groups", "get_last_lr", "_last_lr"), rates),
            "hparams": lambda: run.module.hparams,
            "stage": lambda: run.state.stage,
            "last_epoch": lambda: [config.scheduler for config in run.training.schedulers],
        }

    def _forbidden(self, reach: Reach) -> Hazard | None:
        for name in _HOST_WORK + _COUNTERS * self._training:
            if name in reach.attributes:
                fix = hazards.IN_A_BUFFER if name in _COUNTERS else hazards.IN_A_HOOK
                return Hazard(f"uses {name}", fix, reach.attributes[name])
        numbered = [(self._name, 1, "batch_idx")]
        if self._manual:
            numbered += [
                ("optimizer_zero_grad", 0, "epoch"),
                ("optimizer_zero_grad", 1, "batch_idx"),
            ]
        for name, position, number in numbered:
            method = getattr(self._run.module, name)
            code = getattr(inspect.unwrap(method), "__code__", None)
            if code is None or hazards.is_library(getattr(method, "__module__", None)):
                continue
            if line := use_of(code, position + inspect.ismethod(method), reach.codes):
                return Hazard(f"uses {number}", hazards.IN_A_BUFFER, line)
        return None


def _make_up(optimizer: Any) -> tuple[int, ...]:
    return id(optimizer.state), len(optimizer.param_groups), hooks_of(optimizer)
