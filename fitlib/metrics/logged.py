"""Takes what is logged, keeps it on the device, and shows it when the loop says so."""

import contextlib
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fitlib.data.feed import Batch
from fitlib.metrics import objects
from fitlib.metrics.epoch import SUFFIX, EpochMetrics
from fitlib.metrics.meter import Meter, Value, reduction_name
from fitlib_strategies import Group
from fitlib_strategies.advice import did_you_mean
from fitlib_strategies.reading import read_numbers


class Entry(NamedTuple):
    """One call of `log`, checked."""

    #: Its names as a step's value and as an epoch's, or None, and the name that covers both.
    step_name: str | None
    epoch_name: str | None
    alias: str
    value: Value | None
    #: The torchmetrics object that was logged, which computes the epoch's value itself.
    metric: Any
    batch_size: Value | None
    reduction: str
    prog_bar: bool
    logger: bool

    def meter(self) -> Meter:
        return Meter(self.reduction, self.prog_bar, self.logger, self.alias)


@dataclass(slots=True)
class _Step:
    """What a name has got in one window, not yet read."""

    #: An empty meter of its kind.
    meter: Meter
    stamp: int
    #: A value and its weight by the batch's position. Within one batch, the last value counts.
    batches: dict[int, tuple[Value, Value]]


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
        #: The number of the loader that is being read, if there are several.
        self.loader_idx: int | None = None
        #: By name, whether a higher value is better, if a metric object gave the value.
        self._directions: dict[str, bool] = {}
        #: By name, the stamp of its latest value.
        self._stamps: dict[str, int] = {}
        #: What the running step has logged. It counts once the step has succeeded.
        self.held: list[Entry] | None = None

    @property
    def on_filler(self) -> bool:
        return self.batch is not None and self.batch.filler

    @property
    def suffix(self) -> str:
        return "" if self.loader_idx is None else f"{SUFFIX}{self.loader_idx}"

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool,
        logger: bool,
        on_step: bool | None,
        on_epoch: bool | None,
        reduce_fx: Any,
        batch_size: Value | None,
        add_dataloader_idx: bool,
    ) -> None:
        if self.muted:
            return
        in_epoch = self.epoch is not None and not self._closed
        if not isinstance(name, str):
            raise TypeError(f"self.log takes a name and then a value, but the name is {name!r}.")
        if not in_epoch or (on_step and self.batch is None):
            raise RuntimeError(_misplaced(name, in_epoch))
        per_step = self.training and self.batch is not None
        on_step = per_step if on_step is None else on_step
        on_epoch = not per_step if on_epoch is None else on_epoch
        if not (on_step or on_epoch):
            raise ValueError(f'self.log("{name}") needs on_step=True or on_epoch=True.')

        metric = value if not isinstance(value, Tensor) and objects.is_metric(value) else None
        higher = None if per_step and metric is None else getattr(value, "higher_is_better", None)
        if metric is not None:
            value = objects.last_batch_value(metric) if on_step else None
            if value is None and not on_epoch:
                raise ValueError(
                    f'The metric logged as "{name}" has no value for this step. Call it, as in '
                    "metric(preds, target), or log it with on_epoch=True."
                )
        if metric is None or value is not None:
            value = _checked(name, value)
        suffix = self.suffix if add_dataloader_idx and self.loader_idx is not None else ""
        step_name = epoch_name = alias = name + suffix
        if on_step and on_epoch:
            step_name, epoch_name = f"{name}_step{suffix}", f"{name}_epoch{suffix}"
        names = (step_name if on_step else None, epoch_name if on_epoch else None, alias)
        if isinstance(higher, bool):
            self._directions |= {each: higher for each in names if each is not None}
        size = None if batch_size is None else _checked_size(name, batch_size)
        self.add(Entry(*names, value, metric, size, reduction_name(reduce_fx), prog_bar, logger))

    def add(self, entry: Entry) -> None:
        step_name, _, alias, value = entry[:4]
        if step_name is not None and value is not None:
            latest = value if isinstance(value, Tensor) else _as_tensor(value)
            self.for_callbacks[step_name] = self.for_callbacks[alias] = latest
        if self.held is None:
            self._count(entry, None)
        else:
            self.held.append(entry)

    def hold(self) -> None:
        """Keep what is logged from counting, until `commit`."""
        self.held = []

    def commit(self, loss_weight: Value) -> None:
        """Count what a training step has logged. Its values weigh as much as its loss does."""
        held, self.held = self.held or (), None
        for entry in held:
            self._count(entry, loss_weight)
        if self.group.size > 1:
            self.count_samples()

    def count_samples(self) -> None:
        """Add the running batch to the weight of what this rank logs when the epoch ends."""
        if self.epoch is not None and self.batch is not None and not self.muted:
            self.epoch.samples[self.loader_idx or 0] += self.batch.samples()

    def _count(self, entry: Entry, loss_weight: Value | None) -> None:
        assert self.epoch is not None
        step_name, epoch_name, alias, value, metric, size = entry[:6]
        if self.loader_idx is not None and epoch_name is not None:
            self.epoch.loaders.setdefault(epoch_name, set()).add(self.loader_idx)
        if metric is not None:
            self.epoch.to_reset[id(metric)] = metric
            if epoch_name is not None:
                self.epoch.objects[epoch_name] = (metric, entry.meter())
        elif epoch_name is not None and value is not None:
            if epoch_name not in self.epoch.meters:
                self.epoch.meters[epoch_name] = entry.meter()
            if size is not None:
                self.epoch.add(epoch_name, value, size)
            elif self.batch is not None:
                self.epoch.add(epoch_name, value, self.batch.samples())
            else:
                self.epoch.add(epoch_name, value, self.epoch.rank_weight(epoch_name, value))
        if step_name is not None and value is not None and self.batch is not None:
            if (step := self.steps.get(step_name)) is None:
                step = self.steps[step_name] = _Step(entry.meter(), self.stamp, {})
            elif step.stamp != self.stamp:
                step.stamp, step.batches = self.stamp, {}
            if size is None:
                size = self.batch.samples() if loss_weight is None else loss_weight
            step.batches[self.batch.position] = (value, size)
            self._stamps[step_name] = self._stamps[alias] = self.stamp

    @contextlib.contextmanager
    def evaluating(self, log: bool) -> Iterator[None]:
        """Set the training epoch aside."""
        before = (self.epoch, self.steps, self.training, self.batch)
        self.epoch = EpochMetrics() if log else None
        self.steps, self.training, self.batch = {}, False, None
        try:
            yield
        finally:
            self.epoch, self.steps, self.training, self.batch = before
            self.loader_idx = None

    def clear(self) -> None:
        self.for_callbacks, self.for_bar, self.for_loggers, self.steps = {}, {}, {}, {}
        self._stamps = {}

    def keep_shown(self, earlier: "Metrics") -> None:
        """Go on showing an earlier call's values."""
        self.for_callbacks, self.for_bar = earlier.for_callbacks, earlier.for_bar
        self.for_loggers = earlier.for_loggers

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
            meters: dict[str, Meter] = {}
            for name in dict.fromkeys(name for steps in row for name in steps):
                ranks = [steps[name] for steps in row if name in steps]
                newest = max(step.stamp for step in ranks)
                values = [step.batches[0] for step in ranks if step.stamp == newest]
                total, _ = _reduced(ranks[0].meter, values)
                meters[name] = replace(ranks[0].meter, total=total, weight=1.0, empty=False)
            merged.append(meters)
        return merged

    def show_steps(self) -> dict[str, Meter]:
        """Reduce the latest values of training steps, and show them."""
        (meters,), self.steps = self.read_steps([self.steps]), {}
        self.show(meters)
        return meters

    def read_epoch(self, module: nn.Module) -> dict[str, Meter]:
        """Reduce the running epoch's values, and show them."""
        assert self.epoch is not None
        meters = self.epoch.reduce(module, self.group)
        if self.training:
            objects.claim(self.epoch.found or {}, "train")
        self.show(meters)
        for name, meter in meters.items():
            self._stamps[name] = self._stamps[meter.alias] = self.stamp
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
        steps = self.steps
        if self.group.size == 1:  # the latest value may be a validation's of the same name
            steps = {name: step for name, step in steps.items() if len(step.batches) > 1}
        for name, meter in self.read_steps([steps])[0].items():
            values[name] = values[meter.alias] = meter.result()
        return self.group.broadcast(values, "the monitored values")

    def agreed_stamp(self, name: str) -> int | None:
        """Say from which window a name's latest value is, if it came through `log`."""
        stamps = self.group.gather(self._stamps.get(name), "the age of a monitored value")
        return max((stamp for stamp in stamps if stamp is not None), default=None)

    def higher_is_better(self, name: str) -> bool | None:
        """Return what the metric object says whose value has this name, if there is one."""
        said = self.group.gather(self._directions.get(name), "the direction of a monitored value")
        return next((each for each in said if each is not None), None)

    # Resuming

    def state_dict(self, module: nn.Module) -> dict[str, Any]:
        """Return what this rank has logged and not yet shown, and what it shows."""
        steps = {name: _on_host(step) for name, step in self.steps.items()}
        return {
            "epoch": (self.epoch or EpochMetrics()).state_dict(module),
            "objects": objects.capture(module),
            "steps": {
                name: (asdict(step.meter), *step.batches[0], step.stamp)
                for name, step in steps.items()
            },
            "stamps": dict(self._stamps),
            "directions": dict(self._directions),
            "latest": dict(self.for_callbacks),
            "bar": dict(self.for_bar),
        }

    def resume(self, module: nn.Module, states: list[dict[str, Any]]) -> None:
        """Take this rank's part of the states of all the ranks that there were."""
        mine = states[self.group.rank :: self.group.size]
        self.epoch = EpochMetrics.from_states(module, [state["epoch"] for state in mine])
        self.epoch.ended = states[0]["epoch"].get("ended", False)
        self._directions = dict(states[0].get("directions", {}))
        objects.sync_over(self.group, objects.find(module, foreign=False))
        self.epoch.unmerged += objects.restore(module, [state["objects"] for state in mine])
        self.steps = {
            name: _Step(Meter(**meter), stamp, {0: (value, weight)})
            for state in mine
            for name, (meter, value, weight, stamp) in state["steps"].items()
        }
        shown = (mine or states)[0]
        self.for_callbacks, self.for_bar = dict(shown["latest"]), dict(shown["bar"])
        stamps = (item for state in states for item in state.get("stamps", {}).items())
        self._stamps = dict(sorted(stamps, key=lambda item: item[1]))


def _as_tensor(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _on_host(step: _Step) -> _Step:
    """Read a window's values, and leave one that stands for all its batches."""
    numbers = read_numbers([number for pair in step.batches.values() for number in pair])
    pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
    return replace(step, batches={0: _reduced(step.meter, pairs)})


def _reduced(kind: Meter, pairs: Sequence[tuple[Value, Value]]) -> tuple[Value, Value]:
    if len(pairs) == 1:
        return pairs[0]
    meter = replace(kind)
    for value, weight in pairs:
        meter.add(value, weight)
    return meter.result(), meter.weight


def _checked_size(name: str, batch_size: Any) -> Value:
    weight = _checked(f"batch_size of {name}", batch_size)
    if not isinstance(weight, Tensor) and not weight >= 0:
        raise ValueError(f'self.log("{name}") got batch_size={batch_size}, which is below 0.')
    return weight


def _checked(name: str, value: Any) -> Value:
    """Return a number, or a scalar tensor that later changes to the original cannot reach."""
    if isinstance(value, Tensor) and not value.ndim and value.dtype.is_floating_point:
        return value.detach().clone()
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return _checked(name, (value if value.is_floating_point() else value.float()).reshape(()))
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
