"""Which rank this process is, for code that has no strategy at hand."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

__all__ = ["process_rank", "rank_zero_only"]

P = ParamSpec("P")
T = TypeVar("T")


def process_rank() -> int:
    """Return this process's global rank, which is known before any process group exists."""
    return int(os.environ.get("RANK", 0))


def rank_zero_only(function: Callable[P, T]) -> Callable[P, T | None]:
    """Make a function do nothing and return None on every rank but the first."""

    @functools.wraps(function)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if process_rank() == 0 else None

    return on_rank_zero
