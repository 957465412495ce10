"""The settings of optimizers and schedulers: saved ones come back, unless the user's code changed.

A checkpoint holds them as they were at the start, before and after `on_train_start`. One that is
now given differently wins. If it bears on the rate, the new schedule is taken to the present step.
"""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from fitlib.checkpoint.plain import ABSENT
from fitlib.process.console import say, some_of
from fitlib.state.optimizers import SchedulerConfig
from fitlib.state.run import Run
from fitlib_strategies.nested import map_leaves, map_tensors

#: ("group", optimizer, group, name), or ("scheduler", scheduler, 0, name).
Key = tuple[str, int, int, str]
Values = dict[Key, Any]

#: The strategy may choose these, and they leave the update as it is.
NO_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable")
_MEMORY = "_settings_of_last_fit"
_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")


def capture(run: Run) -> Values:
    """Copy the settings of each group of parameters, and the state of each scheduler."""
    found = {
        (*place, name): value
        for place, values in _holders(run).items()
        for name, value in values.items()
        if name not in NO_SETTINGS
    }
    copied: Values = map_tensors(found, torch.clone)
    return copied


def as_given(run: Run) -> Values:
    """Capture them before training. Objects that an earlier `fit` has used count as it got them."""
    found = capture(run)
    for i, optimizer in enumerate(run.training.optimizers):
        first, left, schedulers = vars(optimizer).get(_MEMORY, ({}, {}, []))
        pairs = enumerate(zip(schedulers, run.training.schedulers, strict=False))
        used = {("group", i)} | {("scheduler", n) for n, (s, c) in pairs if s is c.scheduler}
        for key, value in comparable(found).items() if first else ():
            scheduled = key[3] == "lr" and (*key[:3], "initial_lr") in left
            untouched = scheduled or not differs(value, left.get(key))
            if key[:2] in used and key in first and untouched:
                found[key] = first[key]
    return found


def remember(run: Run) -> None:
    """Note on each optimizer how this `fit` got it and left it, in case it is used again."""
    schedulers = [config.scheduler for config in run.training.schedulers]
    left = comparable(capture(run))
    for optimizer in run.training.optimizers:
        vars(optimizer)[_MEMORY] = (run.training.given, left, schedulers)


def put(run: Run, settings: Values) -> None:
    for place, values in _holders(run).items():
        new = {key[3]: value for key, value in settings.items() if key[:3] == place}
        for name, value in map_tensors(new, torch.clone).items():
            if isinstance(value, str) and value == ABSENT:
                values.pop(name, None)
            elif _is_scalar(values.get(name)) and (_is_scalar(value) or isinstance(value, float)):
                values[name].fill_(value)
            else:
                values[name] = value
        if new and place[0] == "scheduler":
            run.training.schedulers[place[1]].scheduler.load_state_dict(values)


def comparable(settings: Values) -> Values:
    """Keep what can be compared and stored. Functions and other objects become None."""

    def leaf(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.item() if value.numel() == 1 else None
        return value if isinstance(value, (int, float, str)) else None

    return {key: map_leaves(value, leaf) for key, value in settings.items()}


def differs(one: Any, other: Any) -> bool:
    """Compare what `comparable` gives. Lists may grow with the groups, and dicts with torch."""
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return any(map(differs, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        others = any(not isinstance(key, str) for key in one.keys() ^ other.keys())
        return others or any(differs(one[key], other[key]) for key in one.keys() & other.keys())
    if isinstance(one, float) and isinstance(other, float):  # a rate may have been kept in fp32
        return not math.isclose(one, other, rel_tol=2e-7) and repr(one) != repr(other)
    return bool(one != other)


def layout(run: Run) -> list[list[list[str]]]:
    """Name the parameters of each optimizer's groups. One outside the module has no name."""
    names: dict[Tensor, str] = {p: name for name, p in run.module.named_parameters()}
    return [
        [[names.get(p, "") for p in group["params"]] for group in optimizer.param_groups]
        for optimizer in run.training.optimizers
    ]


def shapes(run: Run) -> dict[str, tuple[int, ...]]:
    named = run.module.named_parameters()
    return {name: tuple(each.shape) for name, each in named if not is_lazy(each)}


def describe(run: Run) -> dict[str, Any]:
    """Say what `configure_optimizers` has built, apart from its settings."""
    return {
        "optimizers": [_kind(optimizer) for optimizer in run.training.optimizers],
        "schedulers": [_schedule(config) for config in run.training.schedulers],
        "layout": layout(run),
    }


def apply_changes(run: Run, first: dict[str, Any], given: Values) -> Values:
    """Let what is given differently replace the loaded settings, and return it."""
    before, after, saved = first["before"], first["after"], capture(run)
    changed = {
        key: given[key]
        for key, value in comparable(given).items()
        if key in after and differs(value, after[key]) and differs(value, before.get(key, ABSENT))
    }
    put(run, {key: given[key] for key in given.keys() - saved.keys()} | changed)
    for number, optimizer in enumerate(run.training.optimizers):
        rates = [key for key in changed if key[:2] == ("group", number) and key[3] in _RATES]
        own = {
            i: config
            for i, config in enumerate(run.training.schedulers)
            if getattr(config.scheduler, "optimizer", None) is optimizer
            and not config.reduce_on_plateau
        }
        if not all(isinstance(config.scheduler, LRScheduler) for config in own.values()):
            # Such a schedule cannot be run again, so it goes on in proportion.
            scaled = (key for key in rates if key[3] == "lr" and after[key])
            put(run, {key: saved[key] * given[key] / after[key] for key in scaled})
        elif own and (rates or any(_is_new(i, own[i], first, changed, given) for i in own)):
            _run_schedules(run, number, own, first, given, saved, after | changed)
    now, then = comparable(capture(run)), comparable(saved)
    shown = [
        f"{key[3]}={now[key]:.6g} (saved: {then[key]:.6g})"
        for key in now
        if (key[0] == "group" or key in changed) and not key[3].startswith(("_", "initial"))
        if {type(now[key]), type(then.get(key))} <= {int, float} and differs(now[key], then[key])
    ]
    if shown:
        say(f"Settings have changed. Training goes on with {some_of([*dict.fromkeys(shown)])}.")
    return changed


def _holders(run: Run) -> dict[tuple[str, int, int], dict[str, Any]]:
    groups = {
        ("group", i, number): group
        for i, optimizer in enumerate(run.training.optimizers)
        for number, group in enumerate(optimizer.param_groups)
    }
    schedulers = enumerate(run.training.schedulers)
    states = {("scheduler", i, 0): dict(c.scheduler.state_dict() or {}) for i, c in schedulers}
    return groups | states


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0


def _kind(optimizer: Optimizer) -> str | None:
    """Name torch's optimizer that it is or extends. Others are known by their settings alone."""
    kinds = (kind for kind in type(optimizer).__mro__ if kind is not Optimizer)
    return next((k.__name__ for k in kinds if k.__module__.startswith("torch.optim")), None)


def _schedule(config: SchedulerConfig) -> str:
    names = "+".join(type(each).__name__ for each in _with_inner(config.scheduler))
    return f"{names} every {config.frequency} {config.interval}"


def _with_inner(scheduler: Any) -> Iterator[Any]:
    """Yield a scheduler and those that it chains, or its `state_dict` and theirs."""
    yield scheduler
    state = scheduler if isinstance(scheduler, dict) else getattr(scheduler, "__dict__", {})
    for inner in state.get("_schedulers", ()):
        yield from _with_inner(inner)


def _is_new(
    number: int, config: SchedulerConfig, first: dict[str, Any], changed: Values, given: Values
) -> bool:
    """Whether the user's code now gives another schedule than it did at the first start."""
    if first["schedulers"][number] != _schedule(config):
        return True
    if any(key[:2] == ("scheduler", number) for key in changed):
        return True
    # No state shows what a function does, so it is asked for the last rate again. One that follows
    # something else than its argument, such as the epoch, gives itself away at step 0.
    fresh = _state_of(given, number)
    for each, start in zip(_with_inner(config.scheduler), _with_inner(fresh), strict=False):
        if isinstance(each, LambdaLR) and each.last_epoch > 0:
            follows_steps = not differs(_rates_at(each, 0), list(map(float, start["_last_lr"])))
            last = list(map(float, each.get_last_lr()))[: len(start["_last_lr"])]
            if follows_steps and differs(_rates_at(each, each.last_epoch), last):
                return True
    return False


def _rates_at(scheduler: LambdaLR, step: int) -> list[float]:
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=False)
    return [float(rate * factor(step)) for rate, factor in pairs]


def _run_schedules(
    run: Run,
    number: int,
    configs: dict[int, SchedulerConfig],
    first: dict[str, Any],
    given: Values,
    saved: Values,
    start: Values,
) -> None:
    """Take an optimizer's schedulers from their new start to where the run stands."""
    optimizer, progress = run.training.optimizers[number], run.progress
    groups, kept = len(optimizer.param_groups), {}
    for group in range(groups):
        rate, initial = ("group", number, group, "lr"), ("group", number, group, "initial_lr")
        if group < len(first["layout"][number]):
            put(run, {rate: start[rate]})
        elif initial in saved:  # training has added this group
            put(run, {rate: saved[initial]})
        else:
            kept[rate] = saved[rate]
    for i, config in configs.items():
        updates = progress.global_step - run.training.steps_before
        steps = updates if config.interval == "step" else progress.epoch
        steps //= config.frequency
        fresh = {key: value for key, value in given.items() if key[:2] == ("scheduler", i)}
        if first["schedulers"][i] == _schedule(config):
            steps = _position(saved, i) - _position(fresh, i)
        known = len(first["layout"][number])
        put(run, {k: _grown(v, saved.get(k), known, groups) for k, v in fresh.items()})
        with warnings.catch_warnings(action="ignore"):  # of steps that no update comes with
            for _ in range(steps):
                config.scheduler.step()
    put(run, kept)


def _position(found: Values, scheduler: int) -> int:
    states = _with_inner(_state_of(found, scheduler))
    return int(next(state["last_epoch"] for state in states if "last_epoch" in state))


def _state_of(found: Values, scheduler: int) -> dict[str, Any]:
    return {key[3]: value for key, value in found.items() if key[:2] == ("scheduler", scheduler)}


def _grown(fresh: Any, saved: Any, known: int, groups: int) -> Any:
    """Add the saved entries of the groups that training has added to a scheduler's new state."""
    if isinstance(fresh, dict) and isinstance(saved, dict):
        return type(fresh)({k: _grown(v, saved.get(k), known, groups) for k, v in fresh.items()})
    if not (isinstance(fresh, list) and isinstance(saved, list)):
        return fresh
    if len(saved) == groups and known <= len(fresh) and not isinstance(saved[0], dict):
        return fresh[:known] + saved[known:]
    return [_grown(*pair, known, groups) for pair in zip(fresh, saved + fresh, strict=False)]
