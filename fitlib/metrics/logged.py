"""Takes what is logged, keeps it on the device, and shows it when the loop says so."""

import contextlib
import numbers
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fitlib.data.feed import Batch
from fitlib.metrics import objects
from fitlib.metrics.epoch import EpochMetrics
from fitlib.metrics.meter import Meter, Value, merge_by_name, reduction_name
from fitlib_strategies import Group
from fitlib_strategies.advice import did_you_mean

__all__ = ["Metrics", "never_logged"]


class _Step(NamedTuple):
    """A value of one step, not yet read."""

    meter: Meter
    value: Value
    weight: Value
    stamp: int


def never_logged(monitor: str, logged: Any) -> str:
    """Word the error for an unknown monitor."""
    names = sorted(logged)
    return (
        f'monitor="{monitor}" was never logged.{did_you_mean(monitor, names)} '
        f"Logged: {', '.join(names) or 'nothing'}."
    )


class Metrics:
    """The loops say where `log` is called from, and when values may be read."""

    def __init__(self) -> None:
        #: The latest value of every name. Those of a step are this rank's own until a log point.
        self.for_callbacks: dict[str, Tensor] = {}
        #: Values as of the last time that they were read.
        self.for_bar: dict[str, float] = {}
        self.for_loggers: dict[str, float] = {}

        self.group = Group()
        #: The running epoch's values. None where nothing may be logged.
        self.epoch: EpochMetrics | None = None
        self.steps: dict[str, _Step] = {}
        self.training = True
        self.muted = self._closed = False
        #: The batch whose step or hook is running, and a number that rises from step to step.
        self.batch: Batch | None = None
        self.stamp = 0
        self.suffix = ""
        #: While a compiled step runs, the arguments for `log` collect here.
        self.postponed: list[Any] | None = None

    def log(
        self,
        name: str,
        value: Any,
        shown: tuple[bool, bool],
        on_step: bool | None,
        on_epoch: bool | None,
        reduce_fx: Any,
        batch_size: Value | None,
        add_dataloader_idx: bool,
        is_copy: bool = False,
    ) -> None:
        if self.muted:
            return
        epoch, batch = None if self._closed else self.epoch, self.batch
        if not isinstance(name, str):
            raise TypeError(f"self.log takes a name and then a value, but the name is {name!r}.")
        if epoch is None or (on_step and batch is None):
            raise RuntimeError(_misplaced(name, epoch is not None))
        per_step = self.training and batch is not None
        on_step = per_step if on_step is None else on_step
        on_epoch = not per_step if on_epoch is None else on_epoch
        if not (on_step or on_epoch):
            raise ValueError(f'self.log("{name}") needs on_step=True or on_epoch=True.')

        reduction, suffix = reduction_name(reduce_fx), self.suffix if add_dataloader_idx else ""
        alias, both = name + suffix, on_step and on_epoch
        epoch_name = f"{name}_epoch{suffix}" if both else alias
        if not isinstance(value, Tensor) and objects.is_metric(value):
            epoch.to_reset[id(value)] = value
            if on_epoch:
                epoch.objects[epoch_name] = (value, Meter(reduction, *shown, alias))
            value = objects.last_batch_value(value) if on_step else None
            if value is None and on_epoch:
                return
            if value is None:
                raise ValueError(
                    f'The metric logged as "{name}" has no value for this step. Call it, as in '
                    "metric(preds, target), or log it with on_epoch=True."
                )
            on_epoch = False

        value = _checked(name, value, is_copy)
        weight = self._weight(name, batch_size, needed=on_epoch or self.group.size > 1)
        if on_epoch:
            if epoch_name not in epoch.meters:
                epoch.meters[epoch_name] = Meter(reduction, *shown, alias)
            epoch.add(epoch_name, value, weight)
        if on_step:
            step_name = f"{name}_step{suffix}" if both else alias
            self.steps[step_name] = _Step(
                Meter(reduction, *shown, alias), value, weight, self.stamp
            )
            latest = value if isinstance(value, Tensor) else _as_tensor(value)
            self.for_callbacks[step_name] = self.for_callbacks[alias] = latest

    def _weight(self, name: str, batch_size: Value | None, needed: bool) -> Value:
        if batch_size is None:
            return self.batch.samples() if needed and self.batch is not None else 1
        weight = _checked(f"batch_size of {name}", batch_size)
        if not isinstance(weight, Tensor) and not weight >= 0:
            raise ValueError(f'self.log("{name}") got batch_size={batch_size}, which is below 0.')
        return weight

    @contextlib.contextmanager
    def evaluating(self, log: bool) -> Iterator[None]:
        """Set the training epoch aside."""
        before = (self.epoch, self.steps, self.training, self.batch)
        self.epoch, self.steps, self.training, self.batch = (
            EpochMetrics() if log else None,
            {},
            False,
            None,
        )
        try:
            yield
        finally:
            self.epoch, self.steps, self.training, self.batch = before
            self.suffix = ""

    def clear(self) -> None:
        self.for_callbacks, self.for_bar, self.for_loggers, self.steps = {}, {}, {}, {}

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Refuse values, as the epoch that they would belong to is over."""
        self._closed = True
        try:
            yield
        finally:
            self._closed = False

    # Reading. Every rank must make these calls, and each waits for the device.

    def read_steps(self, rows: list[dict[str, _Step]]) -> list[dict[str, Meter]]:
        """Reduce rows of step values across ranks. Of each name, the latest step counts."""
        if self.epoch is not None:
            self.epoch.read()
        local = [{name: _on_host(step) for name, step in row.items()} for row in rows]
        merged = []
        for row in zip(*self.group.gather(local, "the logged values"), strict=True):
            newest: dict[str, int] = {}
            for name, step in (item for steps in row for item in steps.items()):
                newest[name] = max(step.stamp, newest.get(name, step.stamp))
            merged.append(
                merge_by_name(
                    {n: _as_meter(step) for n, step in steps.items() if step.stamp == newest[n]}
                    for steps in row
                )
            )
        return merged

    def read_epoch(self, module: nn.Module) -> dict[str, Meter]:
        """Reduce the running epoch's values, and show them."""
        assert self.epoch is not None
        meters = self.epoch.reduce(module, self.group)
        self.show(meters)
        return meters

    def show(self, meters: dict[str, Meter]) -> None:
        for name, meter in meters.items():
            value = meter.result()
            self.for_callbacks[name] = self.for_callbacks[meter.alias] = _as_tensor(value)
            if meter.prog_bar:
                self.for_bar[name] = value

    def agreed(self) -> dict[str, float]:
        """Return the latest value of every name, the same on all ranks, and change nothing."""
        values = {name: float(tensor) for name, tensor in self.for_callbacks.items()}
        if self.group.size > 1:
            for name, meter in self.read_steps([self.steps])[0].items():
                values[name] = values[meter.alias] = meter.result()
        return self.group.broadcast(values, "the monitored values")

    # Resuming

    def state_dict(self, module: nn.Module) -> dict[str, Any]:
        """Return what this rank has logged and not yet shown, and what it shows."""
        steps = {name: _on_host(step) for name, step in self.steps.items()}
        return {
            "epoch": (self.epoch or EpochMetrics()).state_dict(module),
            "objects": objects.capture(module),
            "steps": {name: (asdict(step.meter), *step[1:]) for name, step in steps.items()},
            "latest": dict(self.for_callbacks),
            "bar": dict(self.for_bar),
        }

    def resume(self, module: nn.Module, states: list[dict[str, Any]]) -> None:
        """Take this rank's part of the states of all the ranks that there were."""
        mine = states[self.group.rank :: self.group.size]
        self.epoch = EpochMetrics.from_states(module, [state["epoch"] for state in mine])
        objects.restore(module, [state["objects"] for state in mine])
        self.steps = {
            name: _Step(Meter(**meter), *rest)
            for state in mine
            for name, (meter, *rest) in state["steps"].items()
        }
        shown = (mine or states)[0]
        self.for_callbacks = dict(shown["latest"])
        self.for_bar = dict(shown["bar"])


def _as_tensor(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _on_host(step: _Step) -> _Step:
    return step._replace(value=float(step.value), weight=float(step.weight))


def _as_meter(step: _Step) -> Meter:
    meter = Meter(step.meter.reduction, step.meter.prog_bar, step.meter.logger, step.meter.alias)
    meter.add(step.value, step.weight)
    return meter


def _checked(name: str, value: Any, is_copy: bool = False) -> Value:
    """Return a number, or a scalar tensor that later changes to the original cannot reach."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        if is_copy and value.dim() == 0 and value.is_floating_point():
            return value
        value = value.detach() if value.dim() == 0 else value.detach().reshape(())
        kept: Tensor = value.clone() if value.is_floating_point() else value.float()
        return kept
    if isinstance(value, (numbers.Real, np.bool_)):
        return float(value)
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    if isinstance(value, (Tensor, np.ndarray)):
        problem = f"has shape {tuple(value.shape)}. Reduce it first, as with .mean()"
    elif isinstance(value, dict):
        problem = "is a dict. Use self.log_dict"
    else:
        problem = f"is {value!r}"
    raise ValueError(f'self.log needs one real number, but "{name}" {problem}.')


def _misplaced(name: str, in_epoch: bool) -> str:
    if in_epoch:
        return f'self.log("{name}", on_step=True) works only in a step or in a hook of its batch.'
    return (
        f'self.log("{name}") does not work here. It works in training, validation and test steps '
        "and in the hooks of their batches and epochs. Elsewhere, call self.logger.log_metrics."
    )
