"""torchmetrics objects, recognised by their methods so that the package is never imported.

This is the one place that uses their private attributes (tried with torchmetrics 1.9).
"""

import copy
from typing import Any

from torch import nn

from fitlib.process.console import warn
from fitlib_strategies.nested import move_to_device

__all__ = ["capture", "is_metric", "last_batch_value", "restore"]


def is_metric(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("update", "compute", "reset"))


def last_batch_value(metric: Any) -> Any:
    """Return what calling the metric last gave, or None if it was only updated."""
    return getattr(metric, "_forward_cache", None)


def _with_state(module: nn.Module) -> dict[str, Any]:
    """Find the metrics. A collection is none, but its members are."""
    named = module.named_modules()
    return {path: each for path, each in named if "_update_count" in vars(each)}


def capture(module: nn.Module) -> dict[str, Any]:
    """Copy what the module's metrics have gathered so far."""
    return {
        path: {"updates": metric._update_count, "state": copy.deepcopy(metric.metric_state)}
        for path, metric in _with_state(module).items()
    }


def restore(module: nn.Module, captures: list[dict[str, Any]]) -> None:
    """Give each metric the state of one capture, of several together, or of none."""
    for path, metric in _with_state(module).items():
        saved = [each[path] for each in captures if path in each and each[path]["updates"]]
        metric.reset()
        if not saved:
            continue
        first, *others = (move_to_device(each["state"], metric.device) for each in saved)
        for name, value in copy.deepcopy(first).items():
            setattr(metric, name, value)
        metric._update_count = sum(each["updates"] for each in saved)
        for state in others:
            try:
                metric.merge_state(state)
            except RuntimeError:
                warn(f"{path} cannot merge the states of several ranks: this epoch's value is off.")
                break
