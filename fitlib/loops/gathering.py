"""`all_gather` for ranks of which some have run out of data."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fitlib.process.snapshot import is_users
from fitlib.state.run import Run
from fitlib_strategies.nested import map_leaves, tensors_in

_READS = (Tensor.tolist, Tensor.item, Tensor.numpy, Tensor.__float__)
_following: ContextVar["Gathered | None"] = ContextVar("gathered", default=None)


def all_gather(run: Run, data: Any, sync_grads: bool) -> Any:
    """Stack the values of the ranks, without those that come from a filler."""
    group, device = run.strategy.data_group, run.strategy.root_device
    if run.metrics.batch is not None and group.size > 1 and not run.lockstep:
        run.progress.gathering_steps.append(run.step_name)
    filling = run.metrics.on_filler and run.metrics.muted  # not in the hooks after its step
    fillers = group.gather(filling, "all_gather")
    real = [rank for rank, filler in enumerate(fillers) if not filler]
    # A loss may look for its own rank's row, and a filler's loss counts for nothing.
    needs_own_row = filling and (sync_grads or run.state.stage == "train")

    def gather(value: Any) -> Any:
        if not isinstance(value, (Tensor, int, float)):
            raise TypeError(f"all_gather takes tensors, numbers, lists and dicts, not {value!r}.")
        rows = group.gather_tensor(torch.as_tensor(value).to(device), sync_grads)
        if len(real) in (0, group.size) or needs_own_row:
            return rows
        kept = [rows[rank] for rank in real]
        return torch.stack(kept) if len({row.shape for row in kept}) == 1 else kept

    result, gathered = map_leaves(data, gather), _following.get()
    return result if needs_own_row or gathered is None else map_leaves(result, gathered.follow)


class Gathered(TorchFunctionMode):
    """Follows a filler's results of `all_gather`, and all that is computed from those alone.

    A list of them is the same on all ranks, and must also be complete on one that has run out.
    """

    def __init__(self, held: Iterable[object]) -> None:
        super().__init__()
        self._lists = [(each, len(each)) for each in held if isinstance(each, list)]
        #: By id, each value that is followed, and the one that it stands for.
        self._values: dict[int, tuple[Any, Any]] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        token = _following.set(self)
        try:
            with self:
                yield
        finally:
            _following.reset(token)

    def follow(self, value: Any) -> Any:
        given = value
        if type(value) in (int, bool):  # equal ones are one object, so an id would not tell
            value = _Integer(value)
        if isinstance(value, (Tensor, np.ndarray, float, _Integer)):
            self._values[id(value)] = (value, given)
        return value

    def keeping(self, restore: Callable[[], None]) -> None:
        """Call `restore`, and add to the lists again what they have got from the other ranks."""
        added = [
            (each, list(filter(self._is_gathered, each[length:]))) for each, length in self._lists
        ]
        restore()
        for each, items in added:
            each += [map_leaves(item, self._original) for item in items]

    def __torch_function__(
        self, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        inputs = [id(each) in self._values for each in tensors_in((args, kwargs))]
        if not inputs or not all(inputs):
            return result
        if function in _READS:
            return map_leaves(result, self.follow)
        for tensor in tensors_in(result):
            self.follow(tensor)
        return result

    def _is_gathered(self, item: Any) -> bool:
        leaves: list[Any] = []
        map_leaves(item, leaves.append)
        some = any(id(leaf) in self._values for leaf in leaves)
        return some and all(id(each) in self._values for each in tensors_in(item))

    def _original(self, leaf: Any) -> Any:
        return self._values.get(id(leaf), (leaf, leaf))[1]


class _Integer(int):
    pass


def names_used(module: object, method: Callable[..., Any]) -> set[str]:
    """List the names in a method's code, and in the user's methods and functions that it names."""
    home = type(module).__module__.partition(".")[0]
    names: set[str] = set()
    waiting, seen = [getattr(method, "__func__", method)], set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if inspect.isfunction(function) and function not in seen:
            seen.add(function)
            own = _names(function.__code__) if is_users(function.__module__ or "", home) else set()
            names |= own
            for scope in (function.__globals__, *map(vars, type(module).__mro__)):
                waiting += [scope[n] for n in own if inspect.isfunction(scope.get(n))]
    return names


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
