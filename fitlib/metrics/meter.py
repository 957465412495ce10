"""The running value of one logged name."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fitlib_strategies.advice import unknown_choice
from fitlib_strategies.hardware import has_float64
from fitlib_strategies.reading import is_traced

Value = Tensor | float

_REDUCTIONS: dict[Any, str] = {
    **{name: name for name in ("mean", "sum", "min", "max")},
    torch.mean: "mean",
    torch.sum: "sum",
    torch.min: "min",
    torch.max: "max",
    "avg": "mean",
    sum: "sum",
    min: "min",
    max: "max",
}


def reduction_name(reduce_fx: Any) -> str:
    if reduce_fx not in _REDUCTIONS:
        raise unknown_choice("reduce_fx", reduce_fx, ["mean", "sum", "min", "max"])
    return _REDUCTIONS[reduce_fx]


@dataclass(slots=True)
class Meter:
    """A weighted mean, a sum or an extreme. It stays on the device until `on_host`."""

    reduction: str
    prog_bar: bool
    logger: bool
    #: The name without its `_step` or `_epoch`, under which callbacks see it too.
    alias: str
    #: For a mean, the sum of value times weight.
    total: Value = 0.0
    weight: Value = 0.0
    empty: bool = True

    def add(self, value: Value, weight: Value) -> None:
        if isinstance(value, Tensor):
            wide = has_float64(value.device) and not is_traced(value)
            value = value.to(torch.float64 if wide else torch.float32)
        if self.reduction == "mean":
            # A mean of nothing is often NaN, and must not spoil the rest.
            if isinstance(weight, Tensor):
                value = torch.where(weight > 0, value * weight, 0.0)
            else:
                value = value * weight if weight > 0 else 0.0
        self._include(value, weight)

    def on_host(self) -> "Meter":
        return replace(self, total=float(self.total), weight=float(self.weight))

    def result(self) -> float:
        if self.reduction != "mean":
            return float(self.total)
        return float(self.total) / float(self.weight) if self.weight > 0 else math.nan

    def _include(self, total: Value, weight: Value) -> None:
        if self.empty:
            self.total = total
        elif self.reduction in ("mean", "sum"):
            self.total = self.total + total
        elif isinstance(total, Tensor) or isinstance(self.total, Tensor):
            pair: Any = (total, self.total) if isinstance(total, Tensor) else (self.total, total)
            self.total = (torch.clamp_min if self.reduction == "max" else torch.clamp_max)(*pair)
        elif not math.isnan(self.total):
            self.total = (max if self.reduction == "max" else min)(total, self.total)
        self.weight, self.empty = self.weight + weight, False


def merge_by_name(ranks: Iterable[dict[str, Meter]]) -> dict[str, Meter]:
    """Combine the ranks' meters, whichever names each has and in whatever order."""
    merged: dict[str, Meter] = {}
    for meters in ranks:
        for name, meter in meters.items():
            if name in merged:
                merged[name]._include(meter.total, meter.weight)
            else:
                merged[name] = replace(meter)
    return merged
