"""Step torch's own optimizers in a way that a graph can hold.

They are fused or capturable, with their rate on the device, only while `step` runs. Schedulers,
loggers and checkpoints see the optimizer that the user has built.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from fitlib_strategies.cuda_graphs import hazard as hazards
from fitlib_strategies.cuda_graphs.steps import GraphedStep
from fitlib_strategies.parameters import parameters_of

_FUSED, _CAPTURABLE = {"fused": True, "foreach": False}, {"capturable": True}
_UNFUSED = (optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop)
#: The optimizers that a graph can hold, each with the settings that its step needs for that.
SWITCHES: dict[type, dict[str, bool]] = {
    optim.SGD: _FUSED,
    **dict.fromkeys((optim.Adam, optim.AdamW), _FUSED | _CAPTURABLE),
    **dict.fromkeys(_UNFUSED, _CAPTURABLE),
}


class CapturableSteps:
    """Takes the place of a strategy's `optimizer_step`."""

    def __init__(
        self, optimizers: Sequence[Optimizer], step: Callable[..., Any], graphs: GraphedStep
    ) -> None:
        self._optimizers, self._step, self._graphs = optimizers, step, graphs
        self._device = graphs.recorder.device
        #: By optimizer and group: the rate on the device, and the value that it has there.
        self._rates: dict[tuple[Optimizer, int], tuple[Tensor, float]] = {}

    def prepare(self) -> bool:
        """Bring the rates to the device, and say whether a graph can hold all the optimizers."""
        for optimizer in self._optimizers:
            for number in range(len(optimizer.param_groups)):
                self._rate(optimizer, number)
        return all(self._switches(each) and not hooks_of(each) for each in self._optimizers)

    def __call__(self, optimizer: Optimizer, **arguments: Any) -> Any:
        trace, has_closure = self._graphs.trace, arguments.get("closure") is not None
        switches = self._switches(optimizer) if self._gradients_fit(optimizer) else {}
        if trace is not None:
            if has_closure:
                trace.found(hazards.CLOSURE)
            called = (call.target.owner for call in self._graphs.host.calls)
            if any(getattr(scheduler, "optimizer", None) is optimizer for scheduler in called):
                trace.found(hazards.SETS_RATE)
            trace.expects_step = bool(switches) and not hooks_of(optimizer)
        if has_closure or not switches:
            return self._step(optimizer, **arguments)
        groups = optimizer.param_groups
        before = [{key: group[key] for key in ("lr", *switches)} for group in groups]
        for state in optimizer.state.values():  # a checkpoint's counters arrive on the host
            for key, value in state.items():
                if isinstance(value, Tensor) and value.device != self._device:
                    state[key] = value.to(self._device)
        vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True
        try:
            for number, group in enumerate(groups):
                group.update(switches, lr=self._rate(optimizer, number))
            return self._step(optimizer, **arguments)
        finally:
            for group, settings in zip(groups, before, strict=True):
                group.update(settings)

    def _switches(self, optimizer: Optimizer) -> dict[str, bool]:
        """Return none if the optimizer's kind or settings rule out a graph."""
        switches = SWITCHES.get(type(optimizer), {})
        for group in optimizer.param_groups if switches else ():
            tensors = isinstance(group.get("betas", [0])[0], Tensor)
            if group.get("differentiable") or group.get("fused") is False or tensors:
                return {}
        return switches if "fused" in switches or self._device.type == "cuda" else {}

    def _gradients_fit(self, optimizer: Optimizer) -> bool:
        stepped = {p: p.grad for p in parameters_of(optimizer) if p.grad is not None}
        # SGD's kernel starts all momenta or none, and a layer may thaw late.
        if type(optimizer) is optim.SGD and len({not optimizer.state.get(p) for p in stepped}) > 1:
            return False
        return all(
            p.device == self._device and p.is_floating_point() and not grad.is_sparse
            for p, grad in stepped.items()
        )

    def _rate(self, optimizer: Optimizer, number: int) -> Tensor | None:
        rate = optimizer.param_groups[number].get("lr")
        if rate is None or _is_on_gpu(rate):
            return rate
        tensor, value = self._rates.get((optimizer, number), (None, None))
        if tensor is None:
            tensor = torch.empty((), dtype=torch.float32, device=self._device)
        if float(rate) != value:
            if self._graphs.trace is not None:
                self._graphs.trace.found(hazards.SETS_RATE)
            self._rates[optimizer, number] = tensor.fill_(float(rate)), float(rate)
        return tensor


def frozen_settings(optimizers: Sequence[Optimizer]) -> Hashable:
    """Describe the settings that a graph would freeze: all but a rate that is sent to it."""
    return tuple(
        value.data_ptr() if isinstance(value, Tensor) else repr(value)
        for optimizer in optimizers
        if type(optimizer) in SWITCHES
        for group in optimizer.param_groups
        for name, value in group.items()
        if name not in ("params", "param_names", "lr") or _is_on_gpu(value)
    )


def hooks_of(optimizer: Optimizer) -> int:
    return len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda
