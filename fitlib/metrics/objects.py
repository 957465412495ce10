"""torchmetrics objects, recognised by their methods so that the package is never imported.

This is the one place that uses their private attributes (tried with torchmetrics 1.9).
"""

import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fitlib.process.snapshot import reach
from fitlib_strategies import Group
from fitlib_strategies.nested import map_tensors, move_to_device
from fitlib_strategies.reading import read_tensors

#: What one metric has gathered: the number of its "updates", and its "state" by name.
Gathered = dict[str, Any]
#: Plain attributes that belong to the state. The first is ours, the second a `Running` wrapper's.
_STAGE, _SEEN = "_fitlib_stage", "_num_vals_seen"


def is_metric(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("update", "compute", "reset"))


def last_batch_value(metric: Any) -> Any:
    """Return what calling the metric last gave, or None if it was only updated."""
    return getattr(metric, "_forward_cache", None)


def find(holder: Any, foreign: bool = True) -> dict[str, Any]:
    """Find the metrics by path. A module's include those of its callbacks and its data module.

    Without `foreign`, they are only those with torchmetrics' states. The search visits every
    layer, and is spared if there can be none.
    """
    if not foreign:
        return with_state(find(holder)) if "torchmetrics" in sys.modules else {}
    found = reach(holder)
    if (run := getattr(holder, "_run", None)) is not None:
        for other in (run.datamodule, *run.callbacks):
            name = f"<{getattr(other, 'state_key', 'datamodule')}>"
            found |= {name + path: each for path, each in reach(other).items() if path}
    metrics: dict[int, tuple[str, Any]] = {}
    for path, each in found.items():
        if hasattr(type(each), "compute") and is_metric(each):
            metrics.setdefault(id(each), (path, each))
    return dict(metrics.values())


def with_state(metrics: dict[str, Any]) -> dict[str, Any]:
    """Keep those of torchmetrics. A collection is none, but its members are."""
    return {path: each for path, each in metrics.items() if hasattr(each, "_update_count")}


def is_filled(metric: Any) -> bool:
    return any(each._update_count for each in find(metric, foreign=False).values())


def reset(metrics: Iterable[Any]) -> None:
    with torch.inference_mode(False):  # or training could not update their new tensors
        for metric in metrics:
            metric.reset()


def claim(metrics: dict[str, Any], stage: str) -> None:
    """Give a stage the metrics that it is the first to have filled."""
    for metric in with_state(metrics).values():
        if is_filled(metric):
            vars(metric).setdefault(_STAGE, stage)


def stage_of(metric: Any) -> str | None:
    return getattr(metric, _STAGE, None)


def compute(metric: Any, group: Group) -> Any:
    """Return the value over all ranks."""
    sync_over(group, inner := find(metric, foreign=False))
    for each in inner.values():
        each._computed = None  # a rank that answered from its cache would miss the sync
    with warnings.catch_warnings():  # this rank may have had no batch
        warnings.filterwarnings("ignore", "The ``compute`` method of metric")
        return metric.compute()


def mark_results(metrics: dict[str, Any], undo: ExitStack) -> None:
    """For a while, have `compute` put the metric's `higher_is_better` on its result."""
    for metric in with_state(metrics).values():
        if (compute := vars(metric).get("compute")) and not isinstance(compute, _Marking):
            undo.callback(setattr, metric, "compute", compute)
            metric.compute = _Marking(compute, metric.higher_is_better)


@dataclass
class _Marking:
    inner: Callable[..., Any]
    higher_is_better: bool | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.inner(*args, **kwargs)
        if isinstance(result, Tensor) and self.higher_is_better is not None:
            vars(result)["higher_is_better"] = self.higher_is_better
        return result


def capture(holder: Any) -> dict[str, Gathered]:
    """Copy what the metrics of a module, or those inside a metric, have gathered so far."""
    return {
        path: map_tensors(_gathered(metric), lambda tensor: tensor.detach().clone())
        for path, metric in find(holder, foreign=False).items()
    }


def restore(
    holder: Any, captures: Sequence[dict[str, Gathered]], final: bool = False
) -> list[tuple[str, Gathered]]:
    """Give each metric the state of one capture, of several together, or of none.

    Some states take no more updates once they are merged, as a correlation's. Unless this is
    `final`, such a metric gets one of them, and the others are returned with its path.
    """
    metrics, left = find(holder, foreign=False), []
    reset(metrics.values())  # all of them first, as a wrapper resets what it wraps
    with torch.inference_mode(False):
        for path, metric in metrics.items():
            parts = [move_to_device(each[path], metric.device) for each in captures if path in each]
            filled = [part for part in parts if part["updates"]]
            if len(filled) > 1 and not final and _stacks(metric):
                left += [(path, part) for part in filled[1:]]
                parts = filled[:1]
            if parts:
                for name, value in map_tensors(_merged(metric, parts), torch.clone).items():
                    setattr(metric, name, value)
                metric._update_count = sum(part["updates"] for part in parts)
                vars(metric).update((filled or parts)[0].get("attributes", {}))
    return left


def sync_over(group: Group, metrics: dict[str, Any]) -> None:
    """Make `compute` merge the states of a group's ranks, however many batches each has had."""
    for metric in with_state(metrics).values():
        vars(metric).pop("_sync_dist", None)
        unchanged = metric._sync_dist.__module__.startswith("torchmetrics")
        sender = getattr(metric.dist_sync_fn, "__self__", metric.dist_sync_fn)
        unchanged &= metric.process_group is None and isinstance(sender, Group | None)
        if group.size > 1 and unchanged:
            metric._sync_dist = _Sync(metric, group)


class _Sync:
    """torchmetrics' own sync needs states of the same types and lengths on all ranks."""

    __slots__ = ("_group", "_metric")

    def __init__(self, metric: Any, group: Group) -> None:
        self._metric, self._group = metric, group

    def __call__(self, *_: Any, **__: Any) -> None:
        metric, mine = self._metric, _gathered(self._metric)
        mine["state"] |= {name: [whole] for name, whole in _joined(metric, mine["state"]).items()}
        parts = self._group.gather(read_tensors(mine), f"the state of {type(metric).__name__}")
        merged = _merged(metric, parts)
        for name, value in (merged | _joined(metric, merged)).items():
            stays = metric.compute_on_cpu and isinstance(metric._defaults[name], list)
            setattr(metric, name, value if stays else move_to_device(value, metric.device))

    def __reduce__(self) -> Any:
        """A copy of the metric cannot take the group along."""
        return functools.partial, (type(self._metric)._sync_dist, self._metric)


def _gathered(metric: Any) -> Gathered:
    attributes = {name: value for name, value in vars(metric).items() if name in (_STAGE, _SEEN)}
    return {"updates": metric._update_count, "state": metric.metric_state, "attributes": attributes}


def _reduction(metric: Any, name: str) -> str:
    return getattr(metric._reductions[name], "__name__", "").removeprefix("dim_zero_")


def _joined(metric: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Return one tensor for each list in a state that is to be concatenated."""
    return {
        name: metric._reductions[name](value)
        for name, value in state.items()
        if isinstance(value, list) and value and _reduction(metric, name) == "cat"
    }


def _stacks(metric: Any) -> bool:
    """Whether it keeps the ranks' states side by side, for `compute` to merge."""
    reductions = metric._reductions.items()
    return any(fx is None and isinstance(metric._defaults[name], Tensor) for name, fx in reductions)


def _merged(metric: Any, parts: Sequence[Gathered]) -> dict[str, Any]:
    """Merge states by their `dist_reduce_fx`. A merged one may be merged again."""
    filled = [part for part in parts if part["updates"]] or parts[:1]
    merged = {}
    for name in parts[0]["state"].keys() & metric._reductions.keys():
        reduction, kind = metric._reductions[name], _reduction(metric, name)
        # A reset may keep a sum or a list, as of the real images in an FID.
        is_list = isinstance(metric._defaults[name], list)
        values = [part["state"][name] for part in (parts if is_list or kind == "sum" else filled)]
        if len(values) == 1:
            merged[name] = values[0]
        elif is_list:
            merged[name] = [item for value in values for item in value]
        elif kind == "cat":
            merged[name] = torch.cat([torch.atleast_1d(value) for value in values])
        elif reduction is None:
            plain = metric._defaults[name].dim()
            merged[name] = torch.cat([v if v.dim() > plain else v[None] for v in values])
        elif kind == "mean":
            total = sum(part["updates"] for part in filled)
            merged[name] = sum(part["state"][name] * (part["updates"] / total) for part in filled)
        else:  # an update may have given the state another shape and type than its default has
            merged[name] = reduction(torch.stack(torch.broadcast_tensors(*values)))
    return merged
