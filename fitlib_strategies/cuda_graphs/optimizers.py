"""Step torch's own optimizers in a way that a graph can hold.

They are fused or capturable, with their rate on the device, only while `step` runs. Schedulers,
loggers and checkpoints see the optimizer that the user has built.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from fitlib_strategies.cuda_graphs.host import Host

__all__ = ["CAPTURED", "CapturableSteps"]

_FUSED = (optim.Adam, optim.AdamW, optim.SGD)
_CAPTURABLE = (optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop)
CAPTURED = (*_FUSED, *_CAPTURABLE)
_Group = dict[str, Any]


class CapturableSteps:
    """Any other optimizer steps eagerly between two graphs, as does one whose settings vary."""

    def __init__(self, host: Host, device: torch.device) -> None:
        self._host, self._device = host, device
        self._settings: dict[Optimizer, list[_Group]] = {}
        self._varying: set[Optimizer] = set()

    def changed(self) -> bool:
        """Say whether a setting that graphs hold has changed. From then on they do not hold it."""
        found = False
        for optimizer, saved in list(self._settings.items()):
            groups = optimizer.param_groups
            if len(groups) != len(saved) or _has_hooks(optimizer):
                del self._settings[optimizer]
                found = True
            elif not all(map(_same_settings, groups, saved)):
                del self._settings[optimizer]
                self._varying.add(optimizer)
                found = True
        return found

    def step(self, optimizer: Optimizer, call: Callable[[], Any]) -> Any:
        """Run `call`, which steps the optimizer without a closure."""
        switches, recording = self._switches(optimizer), self._host.recording
        if switches is None:
            return self._host.between(call)
        switched = functools.partial(self._switched, optimizer, switches, call)
        if recording is None:
            return switched()
        if optimizer in self._varying or recording.scheduled or _has_hooks(optimizer):
            return self._host.between(switched)
        self._settings[optimizer] = [dict(group) for group in optimizer.param_groups]
        recording.trace.expects_step = True
        result = switched()
        recording.trace.expects_step = False
        return result

    def _switches(self, optimizer: Optimizer) -> _Group | None:
        kind, groups = type(optimizer), optimizer.param_groups
        for group in groups:
            tensors = isinstance(group.get("betas", [0])[0], Tensor)
            if group.get("differentiable") or tensors or not all(map(self._fits, group["params"])):
                return None
        if kind in _FUSED and all(group["fused"] is not False for group in groups):
            fused = {"fused": True, "foreach": False}
            return fused if kind is optim.SGD else fused | {"capturable": True}
        if kind in _CAPTURABLE and self._device.type == "cuda":
            return {"capturable": True}
        return None

    def _fits(self, parameter: Tensor) -> bool:
        dense = parameter.grad is None or not parameter.grad.is_sparse
        return dense and parameter.device == self._device and parameter.is_floating_point()

    def _switched(self, optimizer: Optimizer, switches: _Group, call: Callable[[], Any]) -> Any:
        groups = optimizer.param_groups
        before = [{key: group[key] for key in ("lr", *switches)} for group in groups]
        rates = [self._rate(optimizer, number) for number in range(len(groups))]
        for state in optimizer.state.values():  # a checkpoint's counters arrive on the host
            for key, value in state.items():
                if isinstance(value, Tensor) and value.device != self._device:
                    state[key] = value.to(self._device)
        vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True
        try:
            for group, rate in zip(groups, rates, strict=True):
                group.update(switches, lr=rate)
            return call()
        finally:
            for group, settings in zip(groups, before, strict=True):
                group.update(settings)

    def _rate(self, optimizer: Optimizer, number: int) -> Tensor:
        rate = optimizer.param_groups[number]["lr"]
        if isinstance(rate, Tensor) and rate.is_cuda:
            return rate

        def read() -> float:
            return float(optimizer.param_groups[number]["lr"])

        return self._host.number((optimizer, number), read, torch.float32, self._device)


def _has_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def _same_settings(group: _Group, saved: _Group) -> bool:
    rate, saved_rate = group["lr"], saved["lr"]
    if isinstance(saved_rate, Tensor) and saved_rate.is_cuda and rate is not saved_rate:
        return False
    saved["lr"] = rate
    try:
        return group == saved
    except RuntimeError:  # a tensor has been replaced
        return False
