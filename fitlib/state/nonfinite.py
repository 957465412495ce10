"""Notice a loss or gradient that is not finite, without waiting for the device."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fitlib_strategies import Group
from fitlib_strategies.reading import is_traced, read_numbers

_KINDS = ("loss", "gradient")
_FOLD_AT = 1024


def any_nonfinite(values: Sequence[Tensor]) -> bool:
    """Read now whether any of some scalars is NaN or infinite."""
    return not all(map(math.isfinite, read_numbers(values)))


class NonFiniteWatch:
    """Collects scalars on the device, and names the first bad one when it is asked."""

    def __init__(self) -> None:
        self._values: list[Tensor] = []
        #: Four numbers for each value: its step, epoch, batch and kind.
        self._places: list[int] = []
        #: The place of the first bad value among those folded so far, or -1s. On the device.
        self._first: Tensor | None = None
        self._error: str | None = None

    def next_flag(self) -> Tensor:
        """Return a zero on the CPU to `add` next. If it is set by then, it counts as non-finite."""
        return self._each_flag[len(self._values)]

    @functools.cached_property
    def _flags(self) -> Tensor:
        return torch.zeros(_FOLD_AT, dtype=torch.float32, device="cpu")

    @functools.cached_property
    def _each_flag(self) -> Sequence[Tensor]:
        return self._flags.unbind()

    def add(self, kind: str, value: Tensor, step: int, epoch: int, batch: int) -> None:
        self._values.append(value)
        self._places += (step, epoch, batch, _KINDS.index(kind))
        if len(self._values) >= _FOLD_AT and not is_traced(value):
            self._fold()

    def check(self, group: Group) -> None:
        """Raise on all ranks if any has seen a bad value. Once it has raised, it always will."""
        if self._error is None:
            places = enumerate(group.distinct(self._read(), "the check for non-finite values"))
            found = [(place[0], place[3], rank, place) for rank, place in places if place[0] >= 0]
            if not found:
                return
            _, _, rank, (step, epoch, batch, kind) = min(found)
            where = f" on rank {rank}" if group.size > 1 and _KINDS[kind] == "loss" else ""
            self._error = (
                f"The {_KINDS[kind]} was non-finite (NaN or inf) at step {step} (epoch {epoch}, "
                f"batch {batch}){where}. No checkpoint has been written since. Lower the learning "
                "rate, find the cause with Fitter(detect_anomaly=True), or drop such updates with "
                'Fitter(on_nonfinite="skip").'
            )
        raise FloatingPointError(self._error)

    def _read(self) -> list[int]:
        """Return the place of the first bad value since the last read, or [-1]."""
        first: list[int] = [-1] if self._first is None else self._first.tolist()
        if first[0] < 0 and self._values:
            traced = is_traced(self._values[-1])
            numbers = read_numbers(self._values) if traced else self._stacked().tolist()
            finite = list(map(math.isfinite, numbers))
            if not all(finite):
                first = self._places[4 * finite.index(False) :][:4]
        self._first, self._values, self._places = None, [], []
        return first

    def _stacked(self) -> Tensor:
        self._flags.masked_fill_(self._flags > 0, math.nan)
        try:
            return torch.stack(self._values)
        except RuntimeError:  # they lie on several devices
            return torch.stack([value.to(self._values[-1].device) for value in self._values])

    def _fold(self) -> None:
        bad = ~self._stacked().isfinite()
        places = torch.tensor(self._places, device="cpu").to(bad.device, non_blocking=bad.is_cuda)
        first = places.view(-1, 4).index_select(0, bad.int().argmax().reshape(1))[0]
        first = torch.where(bad.any(), first, -1)
        if self._first is not None:
            first = torch.where(self._first[0] >= 0, self._first, first)
        self._first, self._values, self._places = first, [], []
