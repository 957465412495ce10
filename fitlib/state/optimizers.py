"""Read what `configure_optimizers` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fitlib.process.console import warn
from fitlib.state.settings import check_count
from fitlib_strategies.advice import did_you_mean, unknown_choice

__all__ = ["SchedulerConfig", "clear_gradients", "read_configuration"]


@dataclass
class SchedulerConfig:
    """A scheduler and when to step it. Its fields are the keys of the `"lr_scheduler"` dict."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


def clear_gradients(optimizer: Optimizer) -> None:
    """Do as `zero_grad` does. For a small model, its profiler mark costs more than its work."""
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def read_configuration(
    returned: Any, manual: bool
) -> tuple[list[Optimizer], list[SchedulerConfig]]:
    """Return the optimizers and schedulers in any of the forms that are allowed."""
    optimizers, schedulers = _split(returned)
    if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise TypeError(
            f"configure_optimizers returned {_outline(returned)}. Return an optimizer, a list of "
            'them, ([optimizers], [schedulers]), or {"optimizer": ..., "lr_scheduler": ...}.'
        )
    if not optimizers and not manual:
        raise TypeError(
            "configure_optimizers returned no optimizer. Is a `return` missing? To train without "
            "one, set self.automatic_optimization = False."
        )
    if len(optimizers) > 1 and not manual:
        raise ValueError(
            f"configure_optimizers returned {len(optimizers)} optimizers, which needs manual "
            "optimization. Set self.automatic_optimization = False in __init__, and call "
            "self.minimize(loss, optimizer) for each in training_step."
        )
    return optimizers, [_scheduler_config(each, optimizers, manual) for each in schedulers]


def _split(returned: Any) -> tuple[list[Any], list[Any]]:
    if returned is None:
        return [], []
    items = list(returned) if isinstance(returned, (list, tuple)) else [returned]
    if len(items) == 2 and isinstance(items[0], (list, tuple)):
        second = items[1] if isinstance(items[1], (list, tuple)) else [items[1]]
        return list(items[0]), list(second)
    optimizers, schedulers = [], []
    for item in items:
        if not isinstance(item, Mapping):
            optimizers.append(item)
            continue
        _check_keys(item, ["optimizer", "lr_scheduler", "monitor"])
        optimizers.append(item["optimizer"])
        if (scheduler := item.get("lr_scheduler")) is not None:
            config = dict(scheduler) if isinstance(scheduler, Mapping) else {"scheduler": scheduler}
            schedulers.append(
                {"monitor": item["monitor"], **config} if "monitor" in item else config
            )
    return optimizers, schedulers


def _scheduler_config(given: Any, optimizers: list[Optimizer], manual: bool) -> SchedulerConfig:
    options = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    _check_keys(options, [field.name for field in fields(SchedulerConfig)])
    config = SchedulerConfig(**options)
    scheduler, title = config.scheduler, type(config.scheduler).__name__
    needed = ("step", "state_dict", "load_state_dict")
    if isinstance(scheduler, Optimizer) or not all(hasattr(scheduler, name) for name in needed):
        raise TypeError(f"{title} is no scheduler: one needs {', '.join(needed)}.")
    if getattr(scheduler, "optimizer", None) not in (None, *optimizers):
        raise ValueError(f"{title} steps an optimizer that configure_optimizers did not return.")
    if config.interval not in ("step", "epoch"):
        raise unknown_choice("interval", config.interval, ["step", "epoch"])
    check_count("frequency", config.frequency, 1)
    config.reduce_on_plateau |= isinstance(scheduler, ReduceLROnPlateau)
    if manual:
        if ignored := sorted(options.keys() & {"interval", "frequency", "monitor"}):
            warn(
                f"{title} has {', '.join(ignored)} set, but in manual optimization you step it "
                "yourself: self.lr_schedulers().step()."
            )
    elif config.reduce_on_plateau and config.monitor is None:
        raise ValueError(
            f"{title} needs a value to watch. Return "
            '{"optimizer": ..., "lr_scheduler": {"scheduler": ..., "monitor": "val_loss"}}.'
        )
    return config


def _check_keys(given: Mapping[str, Any], known: list[str]) -> None:
    """Check that all keys are known, and that the first known one is there."""
    for key in given:
        if key not in known:
            inner = key in {field.name for field in fields(SchedulerConfig)} - {"scheduler"}
            hint = ' It belongs in the "lr_scheduler" dict.' if inner else did_you_mean(key, known)
            raise ValueError(
                f'configure_optimizers returned the unknown key "{key}".{hint} '
                f"Allowed here: {', '.join(known)}."
            )
    if known[0] not in given:
        raise ValueError(f'configure_optimizers returned a dict without "{known[0]}".')


def _outline(returned: Any) -> str:
    if isinstance(returned, (list, tuple)):
        return f"({', '.join(map(_outline, returned))})"
    return type(returned).__name__
