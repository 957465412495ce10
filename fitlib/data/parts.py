"""The objects that a loader is made of, and what they remember from one pass to the next."""

import contextlib
import copy
import functools
import itertools
import logging
import operator
import types
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fitlib.process.seeds import PrivateGenerators

_NUMBERS = (bool, int, float, type(None))
_LEAVES = (*_NUMBERS, str, bytes, Tensor, np.ndarray, type, types.ModuleType, logging.Logger)
_CONTAINERS = (list, tuple, dict)
_MOST_PARTS, _MOST_ITEMS = 5000, 32  # a data set may hold millions of samples
#: Numbers and lists, each by its owner and its attribute's name.
Values = dict[tuple[str, str], Any]


def has_state(thing: object) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


def state_of(thing: Any) -> Any:
    """Copy its `state_dict`, which may hold the very objects that reading changes."""
    return copy.deepcopy(thing.state_dict())


def size_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def is_plain(loader: Any) -> bool:
    """Whether it is a DataLoader that does nothing that a copy of it would not do."""
    steps = ("__iter__", "__len__", "_get_iterator", "_index_sampler", "_auto_collation")
    return (
        isinstance(loader, DataLoader)
        and not has_state(loader)
        and all(getattr(type(loader), name) is getattr(DataLoader, name) for name in steps)
    )


def layers(dataset: Any) -> list[Any]:
    """List a data set and those that it wraps, as `Subset` and `ConcatDataset` do."""
    attributes = getattr(dataset, "__dict__", {})
    inner = [attributes["dataset"]] if attributes.get("dataset") is not None else []
    if isinstance(attributes.get("datasets"), (list, tuple)):
        inner += attributes["datasets"]
    return [dataset, *(layer for child in inner if child is not dataset for layer in layers(child))]


def samplers_of(loader: Any) -> list[Any]:
    """List the sampler that a loader draws from, and those inside it."""
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    found: list[Any] = []
    while sampler is not None and not any(sampler is other for other in found):
        found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


def parts_of(*roots: Any, containers: bool = False) -> list[Any]:
    """List the roots and what they hold, nearest first: transforms, inner loaders and so on.

    The search stays out of fitlib's own objects, such as the module.
    """
    found: dict[int, Any] = {}
    waiting = deque(roots)
    while waiting:
        part = waiting.popleft()
        crowded = len(found) > _MOST_PARTS and not isinstance(part, Dataset)
        if not (id(part) in found or isinstance(part, _LEAVES) or crowded or _is_ours(type(part))):
            found[id(part)] = part
            waiting.extend(_children(part))
    return [part for part in found.values() if containers or type(part) not in _CONTAINERS]


def _is_ours(kind: type) -> bool:
    return any(k.__module__.startswith(("fitlib.bases", "fitlib.wiring")) for k in kind.__mro__)


def _children(part: Any) -> Iterable[Any]:
    if isinstance(part, _CONTAINERS):
        items = part.values() if isinstance(part, dict) else part
        whole = isinstance(next(iter(items), None), Dataset)
        return items if whole else itertools.islice(items, _MOST_ITEMS)
    if isinstance(part, functools.partial):
        return part.func, part.args, part.keywords
    if isinstance(part, (types.MethodType, types.BuiltinMethodType)):
        return [part.__self__]
    if isinstance(part, types.FunctionType):
        children = []
        for cell in part.__closure__ or ():
            with contextlib.suppress(ValueError):  # the variable has no value yet
                children.append(cell.cell_contents)
        return children
    skipped = "_iterator" if isinstance(part, DataLoader) else None  # its last pass
    return [value for name, value in getattr(part, "__dict__", {}).items() if name != skipped]


class Edits:
    """Notices that something has set an attribute of a loader's parts, or added to a list there."""

    def __init__(self, loader: Any) -> None:
        self._parts = parts_of(loader, containers=True)
        self._seen = self._now()

    def forget(self) -> None:
        self._seen = self._now()

    def any(self) -> bool:
        now = self._now()
        return len(now) != len(self._seen) or any(map(operator.is_not, now, self._seen))

    def _now(self) -> list[Any]:
        lasts = [part[-1] for part in self._parts if type(part) in (list, deque) and part]
        return lasts + [v for part in self._parts for v in getattr(part, "__dict__", {}).values()]


def attributes_of(part: Any) -> dict[str, Any]:
    """Return an object's attributes, with the numbers that its class gives them to begin with."""
    defaults = {
        name: value
        for kind in reversed(type(part).__mro__)
        for name, value in vars(kind).items()
        if type(value) in _NUMBERS and not name.startswith("__")
    }
    return defaults | getattr(part, "__dict__", {})


def plain_attributes(dataset: Any) -> dict[str, Any] | None:
    """Name a data set's attributes, with the plain ones' values, unless it keeps an iterator."""
    attributes = attributes_of(dataset)
    if any(isinstance(value, Iterator) for value in attributes.values()):
        return None
    return {name: [value] if type(value) in _NUMBERS else [] for name, value in attributes.items()}


def cancel_pending_start(dataset: Any, before: dict[str, Any], saved: Any) -> None:
    """Undo the note by which `load_state_dict` has the next pass start at the loaded place."""
    for name, value in list(vars(dataset).items()) if saved else ():
        if name not in saved:
            if name not in before:
                delattr(dataset, name)
        elif saved[name] and before.get(name, before) is not value:
            vars(dataset)[name] = saved[name][0]


class Memory:
    """What some parts keep between passes without a `state_dict`.

    That is their generators, their numbers, and lists of names or indices, which they may shuffle
    in place. Only parts that give samples or indices have the last two.
    """

    def __init__(self, parts: list[Any]) -> None:
        self.generators = PrivateGenerators(*parts)
        distinct = {id(part): part for part in parts if hasattr(part, "__dict__")}.values()
        giving = (p for p in distinct if isinstance(p, Iterable) or hasattr(type(p), "__getitem__"))
        self._owners = {f"{i} {type(part).__name__}": part for i, part in enumerate(giving)}

    def values(self) -> Values:
        return {
            (owner, name): value.copy() if type(value) is list else value
            for owner, part in self._owners.items()
            for name, value in attributes_of(part).items()
            if type(value) in _NUMBERS or _is_listing(value)
        }

    def put_back(self, values: Values) -> None:
        for (owner, name), value in values.items():
            now: Any = getattr(self._owners.get(owner), name, None)
            if type(value) is list:
                if _is_listing(now) and now != value and _same_items(now, value):
                    now[:] = value
            elif owner in self._owners and type(now) in _NUMBERS and now != value:
                vars(self._owners[owner])[name] = value

    def capture(self) -> tuple[list[Any], Values]:
        return self.generators.capture(), self.values()

    def restore(self, captured: tuple[list[Any], Values]) -> None:
        self.generators.restore(captured[0])
        self.put_back(captured[1])

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        captured = self.capture()
        try:
            yield
        finally:
            self.restore(captured)


@contextlib.contextmanager
def left_as_found(*roots: Any) -> Iterator[None]:
    """Undo what reading does to these parts of a loader, and to those inside them."""
    with Memory(parts_of(*roots)).preserved(), contextlib.ExitStack() as undo:
        for part in filter(has_state, roots):
            if not isinstance(part, DataLoader):  # whose state is that of one pass
                undo.callback(part.load_state_dict, state_of(part))
        yield


class CarryOver:
    """Finds out whether a stream's next pass goes on from where the last one was cut.

    That shows in an iterator that it keeps, or in a number that reading moves and no pass resets.
    """

    def __init__(self, loader: Any, memory: Memory) -> None:
        self._loader, self._memory = loader, memory
        self._iterators: list[Any] | None = None
        self._numbers: dict[tuple[str, str], int] = {}
        #: The old and the new value of all that the latest first read has changed.
        self.changes: dict[tuple[str, str], tuple[Any, Any]] = {}
        #: After a single pass, this is only a suspicion.
        self.is_kept = False

    @contextlib.contextmanager
    def first_read(self) -> Iterator[None]:
        before = self._memory.values()
        try:
            yield
        finally:
            after = self._memory.values()
            self.changes = {k: (v, after.get(k)) for k, v in before.items() if v != after.get(k)}
        numbers = {k: v for k, v in after.items() if type(v) is int and v != before.get(k)}
        parts = parts_of(self._loader)
        iterators = [p for p in parts if isinstance(p, Iterator) and not isinstance(p, Dataset)]
        if self._iterators is None:
            self.is_kept = bool(iterators or numbers)
        else:  # a number that rises by one counts the passes
            moved = (numbers[k] - self._numbers[k] for k in numbers.keys() & self._numbers.keys())
            same = (new is old for new in iterators for old in self._iterators)
            self.is_kept = any(same) or any(step not in (0, 1) for step in moved)
        self._iterators, self._numbers = iterators, numbers


def changed_by_passes(before: Values, now: Values, passes: int) -> set[tuple[str, str]]:
    """Pick the values that count passes, and the lists that were shuffled.

    Any other number may describe contents that no checkpoint holds, as a replay buffer's size does.
    """
    return {
        key
        for key, value in now.items()
        if type(value) is type(old := before.get(key, key))
        and (
            (type(value) is int and 0 < value - old <= passes)
            or (type(value) is list and value != old and _same_items(value, old))
        )
    }


def _is_listing(value: Any) -> bool:
    if type(value) is not list or not value or not isinstance(value[0], (int, str, PurePath)):
        return False
    return len(set(map(type, value))) == 1


def _same_items(one: Any, other: Any) -> bool:
    return len(one) == len(other) and set(one) == set(other)
