"""A snapshot of Python state that is quick enough to compare before every replay."""

import enum
import operator
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
import torch

__all__ = ["PLAIN", "Guard", "Label"]

#: Values that cannot change, and are compared by value.
PLAIN: tuple[type, ...] = (int, float, complex, str, bytes, type(None), range, enum.Enum)
PLAIN += (np.generic, torch.dtype, torch.device)


class Label(NamedTuple):
    """How the user's code calls a piece of state: in full, and its last identifier."""

    path: str
    name: str

    def item(self, key: object) -> "Label":
        return Label(f"{self.path}[{repr(key) if isinstance(key, PLAIN) else '...'}]", self.name)

    def attribute(self, name: str) -> "Label":
        return Label(f"{self.path}.{name}", name)


class _Column:
    """Reads of one kind, side by side, so that no Python code runs while they all hold."""

    def __init__(self, read: Callable[..., Any], same: Callable[[Any, Any], Any], width: int):
        self.read, self.same = read, same
        self.arguments: list[list[Any]] = [[] for _ in range(width)]
        self.values: list[Any] = []
        self.labels: list[Label] = []

    def add(self, label: Label, *arguments: Any) -> Any:
        self.values.append(self.read(*arguments))
        self.labels.append(label)
        for column, argument in zip(self.arguments, arguments, strict=True):
            column.append(argument)
        return self.values[-1]

    def holds(self) -> bool:
        try:
            return all(map(self.same, map(self.read, *self.arguments), self.values))
        except (LookupError, AttributeError, ValueError):
            return False

    def changed(self) -> Label | None:
        for row, arguments in enumerate(zip(*self.arguments, strict=True)):
            try:
                value = self.read(*arguments)
            except (LookupError, AttributeError, ValueError):
                return self.labels[row]
            if not (self.same(value, self.values[row]) or _equal(value, self.values[row])):
                return self.labels[row]
            self.values[row] = value
        return None


class Guard:
    def __init__(self) -> None:
        self.items = _Column(operator.getitem, operator.is_, 2)
        self.attributes = _Column(getattr, operator.is_, 2)
        self.lengths = _Column(len, operator.eq, 1)
        self.addresses = _Column(torch.Tensor.data_ptr, operator.eq, 1)
        self.results = _Column(operator.call, operator.eq, 1)
        self._columns = [self.items, self.attributes, self.lengths, self.addresses, self.results]
        self._namespaces: list[dict[str, Any]] = []
        self._sizes: list[int] = []
        self._known: list[tuple[Label, set[str], Container[str]]] = []

    def namespace(self, label: Label, namespace: dict[str, Any], matter: Container[str]) -> None:
        """Watch for new names that matter."""
        self._namespaces.append(namespace)
        self._sizes.append(len(namespace))
        self._known.append((label, set(namespace), matter))

    def changed(self) -> Label | None:
        """Name something that is no longer what it was."""
        for column in self._columns:
            if not column.holds() and (label := column.changed()) is not None:
                return label
        if (sizes := list(map(len, self._namespaces))) != self._sizes:
            for namespace, (label, known, matter) in zip(
                self._namespaces, self._known, strict=True
            ):
                for name in namespace.keys() - known:
                    if name in matter:
                        return label.attribute(name)
            self._sizes = sizes
        return None


def _equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    return isinstance(one, PLAIN) and bool(one == other)
