"""A strategy as the conformance suite runs it."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import pytest

from fitlib.fitter import Fitter
from fitlib.testing.suite.oracle import chunks
from fitlib.testing.suite.toys import quiet_fitter
from fitlib_strategies import RankError, Strategy


@dataclass(frozen=True)
class Target:
    """A strategy as the conformance suite runs it.

    Each test runs whole on every rank, with a limit of 120 seconds. The ranks stay up from test to
    test.

    Args:
        strategy: A registered name, or a factory without arguments that other ranks can import.
        ranks: How many ranks share out the data.
        accelerator: The kind of device that they run on.
        options: More arguments for each Fitter.
        environment: Variables that the ranks need from their start. With any, even one rank gets a
            process of its own.
        refuses: What it cannot do, as in `{"test_sparse_gradients": "no sparse gradients"}`. A test
            whose name starts so, or a case as `"name[case"`, must end in an error with those words.
        split: How many processes work on each rank's batches, as under tensor parallelism.
    """

    strategy: str | Callable[[], Strategy]
    ranks: int = 1
    accelerator: str = "cpu"
    options: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, object] = field(default_factory=dict)
    refuses: Mapping[str, str] = field(default_factory=dict)
    split: int = 1

    def __str__(self) -> str:
        name = getattr(self.strategy, "__name__", self.strategy)
        return (
            f"{name if isinstance(name, str) else 'strategy'}-{self.accelerator}x{self.processes}"
        )

    @property
    def processes(self) -> int:
        """The number of processes that a test starts."""
        return self.ranks * self.split

    @property
    def rank(self) -> int:
        """Among the ranks that share out the data."""
        return int(os.environ.get("RANK", 0)) // self.split

    @property
    def is_first(self) -> bool:
        """Whether this is the one process that logs and warns."""
        return int(os.environ.get("RANK", 0)) == 0

    def fitter(self, **options: Any) -> Fitter:
        """Build a quiet Fitter on this strategy."""
        strategy = self.strategy if isinstance(self.strategy, str) else self.strategy()
        place = {"strategy": strategy, "accelerator": self.accelerator, "devices": self.processes}
        fitter: Fitter = quiet_fitter(**{**place, **self.options, **options})
        return fitter

    def fit(self, module: Any, *loaders: Any, **options: Any) -> Fitter:
        """Fit a `module` on these `loaders`, for one epoch unless the `options` set a limit."""
        fitter = self.fitter(**options if "max_steps" in options else {"max_epochs": 1} | options)
        fitter.fit(module, *loaders)
        return fitter

    def windows(self, batches: Iterable[Any], accumulate: int = 1) -> list[list[Any]]:
        """Group an epoch's `batches` by update, if each rank is to `accumulate` so many."""
        windows: list[list[Any]] = chunks(list(batches), accumulate * self.ranks)
        return windows

    def raises(self, kind: type[BaseException], match: str) -> AbstractContextManager[Any]:
        """Expect an error of this `kind` with the words `match`, or a RankError that quotes it."""
        return pytest.raises(kind if self.processes == 1 else (kind, RankError), match=match)

    def warns(self, match: str) -> AbstractContextManager[Any]:
        """Expect a warning with the words `match`, in the one process that warns."""
        if self.is_first:
            return pytest.warns(UserWarning, match=match)
        return contextlib.nullcontext()

    def refusal(self, test: str) -> str | None:
        """Return the words of the error that this `test` must end in, or None if it must pass."""
        case = test.replace(f"{self}-", "").replace(f"-{self}", "")
        return next((w for start, w in self.refuses.items() if case.startswith(start)), None)
