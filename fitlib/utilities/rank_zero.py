"""Speak once, however many ranks there are."""

import logging
import warnings
from typing import Any

from fitlib_strategies import ranks
from fitlib_strategies.ranks import process_rank

__all__ = [
    "rank_zero_debug",
    "rank_zero_deprecation",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
]

_logger = logging.getLogger("fitlib.user")


class _RankZeroOnly:
    """Decorates a function so that only rank 0 runs it. `rank` is this process's."""

    __call__ = staticmethod(ranks.rank_zero_only)

    @property
    def rank(self) -> int:
        return process_rank()


rank_zero_only = _RankZeroOnly()


def rank_zero_info(message: object, *args: object, stacklevel: int = 2, **options: Any) -> None:
    """Show a notice above the progress bar. It takes the arguments of `logging.info`."""
    if process_rank() == 0:
        _logger.info(message, *args, stacklevel=stacklevel, **options)


def rank_zero_debug(message: object, *args: object, stacklevel: int = 2, **options: Any) -> None:
    """As `rank_zero_info`, at the level DEBUG."""
    if process_rank() == 0:
        _logger.debug(message, *args, stacklevel=stacklevel, **options)


def rank_zero_warn(message: str | Warning, stacklevel: int = 2, **options: Any) -> None:
    """Warn, and point at the caller. It takes the keywords of `warnings.warn`."""
    if process_rank() == 0:
        warnings.warn(message, stacklevel=stacklevel, **options)


def rank_zero_deprecation(message: str | Warning, stacklevel: int = 2, **options: Any) -> None:
    """As `rank_zero_warn`, with a `DeprecationWarning`."""
    rank_zero_warn(message, stacklevel + 1, **{"category": DeprecationWarning} | options)
