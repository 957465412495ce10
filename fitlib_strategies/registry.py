"""Strategies by name."""

import functools
from collections.abc import Callable
from importlib import metadata

from fitlib_strategies.advice import unknown_choice
from fitlib_strategies.base import Strategy
from fitlib_strategies.hardware import Hardware
from fitlib_strategies.single_device import SingleDeviceStrategy

__all__ = ["available_strategies", "register_strategy", "strategy_for"]

_ENTRY_POINTS = "fitlib.strategies"
_factories: dict[str, Callable[[], Strategy]] = {}


def register_strategy(name: str, factory: Callable[[], Strategy], override: bool = False) -> None:
    """Make `Fitter(strategy=name)` call `factory()`. A Strategy subclass is such a factory."""
    if not isinstance(name, str) or not callable(factory):
        raise TypeError(
            f"register_strategy takes a name and a callable, but got {name!r} and {factory!r}."
        )
    if name == "auto" or (_factories.get(name, factory) is not factory and not override):
        raise ValueError(f'The strategy name "{name}" is taken. Choose another.')
    _factories[name] = factory


def available_strategies() -> list[str]:
    """List the names that `Fitter(strategy=...)` takes."""
    return sorted({"auto", *_factories, *metadata.entry_points(group=_ENTRY_POINTS).names})


def strategy_for(name: str, hardware: Hardware) -> Strategy:
    """Build the strategy of that name, not yet configured."""
    if name == "auto":
        name = "single_device"
    factory = _factories.get(name)
    if factory is None:
        for entry in metadata.entry_points(group=_ENTRY_POINTS, name=name):
            factory = entry.load()
    if factory is None:
        raise unknown_choice("strategy", name, available_strategies())
    strategy = factory()
    if not isinstance(strategy, Strategy):
        raise TypeError(f'The factory of strategy "{name}" returned {strategy!r}, not a Strategy.')
    return strategy


register_strategy("single_device", SingleDeviceStrategy)
for _kind in ("cpu", "cuda", "mps"):
    register_strategy(_kind, functools.partial(SingleDeviceStrategy, _kind))
