"""Optimizers and schedulers that a config chooses."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.optim import Optimizer, lr_scheduler

#: Annotate an argument with these, and a config gives it a class path and the other arguments.
OptimizerCallable = Callable[[Iterable[Any]], Optimizer]
LRSchedulerCallable = Callable[[Optimizer], lr_scheduler.LRScheduler]


class ReduceLROnPlateau(lr_scheduler.ReduceLROnPlateau):
    """torch's scheduler of this name, for a config.

    Args:
        optimizer: The optimizer whose rate it lowers.
        monitor: The logged name that it watches.
        *args: Further arguments of torch's class.
        **kwargs: The same by name, such as `factor` and `patience`.
    """

    def __init__(self, optimizer: Optimizer, monitor: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(optimizer, *args, **kwargs)
        self.monitor = monitor


def instantiate_class(args: Any, init: Mapping[str, Any]) -> Any:
    """Build an optimizer or a scheduler that a config has described.

    Args:
        args: The first argument, such as the parameters, or a tuple of several.
        init: A dict with a `class_path` and its `init_args`.
    """
    first = args if isinstance(args, tuple) else (args,)
    options = {**init.get("init_args", {}), **init.get("dict_kwargs", {})}
    return pkgutil.resolve_name(init["class_path"])(*first, **options)


def configured(
    arrange: Callable[..., Any],
    module: Any,
    optimizer: Mapping[str, Any],
    scheduler: Mapping[str, Any] | None,
) -> Any:
    """Stand in for a module's `configure_optimizers`. It can be pickled for a spawned rank."""
    built = instantiate_class(module.parameters(), optimizer)
    return arrange(module, built, scheduler and instantiate_class(built, scheduler))
