"""Find the code that a step may run, and the Python state that this code may read or change.

It goes by names. If any code that was found mentions an attribute `x`, then `x` counts on every
object that was found. That holds for branches which have not run yet, and for compiled code.
"""

import collections
import contextlib
import functools
import inspect
import io
import itertools
import pickle
import random
import re
import time
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fitlib_strategies.cuda_graphs.guard import PLAIN, Guard, Label
from fitlib_strategies.cuda_graphs.hazard import Line, is_library
from fitlib_strategies.cuda_graphs.source import mentions

__all__ = ["Reach", "Watched"]

#: Of a longer container, only the length and the ends are watched.
_MOST_ITEMS = 1024
_MOST_BYTES = 1 << 16
_MOST_OBJECTS = 200_000
#: Python and torch call these unasked.
_IMPLICIT = {"forward", "backward", "training", "__call__", "__getattr__", "__setattr__"}
_IMPLICIT |= {"__getitem__", "__setitem__", "__iter__", "__next__", "__enter__", "__exit__"}
_ALL_MEMBERS = {"modules", "named_modules", "children", "named_children", "_modules"}
_MEMBERS = ("_modules", "_parameters", "_buffers")
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_OUTSIDE = (open, torch.save, np.save, time.time, time.monotonic, time.perf_counter, time.sleep)


class Watched(functools.partial[Any]):
    """A call whose result must stay the same."""


class Reach:
    """`named` holds what the framework's properties lead to, by the name of the property."""

    def __init__(
        self, device: torch.device, roots: Mapping[str, Any], named: Mapping[str, Callable[[], Any]]
    ) -> None:
        self.guard = Guard()
        #: The functions, by the names under which they were found.
        self.codes: dict[str, set[types.CodeType]] = collections.defaultdict(set)
        #: The attributes and variables that the code mentions.
        self.attributes: dict[str, Line] = {}
        self.variables: dict[str, Line] = {}
        #: Where the code uses a file or the clock.
        self.outside: Line | None = None
        #: False if there was too much to look at.
        self.complete = True
        self._device, self._names = device, set(_IMPLICIT)
        self._own_lines: dict[str, Line] = {}
        self._seen: dict[int, Any] = {}
        self._classes: set[type] = set()
        self._queue: list[tuple[Any, Label]] = [(v, Label(k, "")) for k, v in roots.items()][::-1]
        #: Attributes that no code has mentioned so far, each with its owner and how to watch it.
        self._waiting: list[tuple[str, Any, Callable[[], Any], Label]] = []
        self._classes_with_computed_names: list[type] = []
        self._own = {
            _package(kind) for root in roots.values() for kind in type(_owner(root)).__mro__
        }
        for name, read in named.items():
            watch = functools.partial(self._watch_result, read, Label(name, name))
            self._waiting.append((name, None, watch, Label(name, name)))
        while self._queue:
            self._visit(*self._queue.pop())
            if len(self._seen) > _MOST_OBJECTS:
                self.complete = False
                break
            if not self._queue:
                self._take_up_mentioned()

    def line_of(self, path: str) -> Line | None:
        """Find a line that mentions a part of a path, if possible one in the user's own package."""
        names = re.findall(r"[^\W\d]\w*", path.removeprefix("self."))[::-1]
        tables = (self._own_lines, self.attributes, self.variables)
        return next((table[name] for table in tables for name in names if name in table), None)

    def _take_up_mentioned(self) -> None:
        waiting, self._waiting = self._waiting, []
        computed = tuple(self._classes_with_computed_names)
        lists_members = not _ALL_MEMBERS.isdisjoint(self._names)
        for entry in waiting:
            name, owner, watch, label = entry
            listed = lists_members and isinstance(owner, nn.Module) and name in owner._modules
            if name in self._names or listed or (isinstance(owner, computed) and name[0] != "_"):
                self._queue.append((watch(), label))
            else:
                self._waiting.append(entry)

    def _watch_result(self, read: Callable[[], Any], label: Label) -> Any:
        value = read()
        return self.guard.results.add(label, read) if isinstance(value, PLAIN) else value

    def _visit(self, value: Any, label: Label) -> None:
        if isinstance(value, PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._tensor(value, label)
        elif isinstance(value, Watched):
            self.guard.results.add(label, value)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _MOST_BYTES:
                self.guard.results.add(label, value.tobytes)
        elif isinstance(value, _GENERATORS):
            self.guard.results.add(label, functools.partial(pickle.dumps, value))
        elif isinstance(value, (dict, list, tuple, set, collections.deque)):
            self._container(value, label)
        elif isinstance(value, types.FunctionType):
            self._function(value, label)
        elif isinstance(value, type):
            self._class(value, label, called=True)
        elif isinstance(value, io.IOBase):
            self.outside = self.outside or self.attributes.get("write")
        elif not self._wrapper(value, label):
            self._object(value, label)

    def _tensor(self, tensor: Tensor, label: Label) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
            return
        self.guard.addresses.add(label, tensor)
        if tensor.is_cpu and self._device.type != "cpu" and tensor.nbytes <= _MOST_BYTES:
            self.guard.results.add(label, tensor.tolist)
        if isinstance(tensor, nn.Parameter):
            self.guard.attributes.add(label.attribute("requires_grad"), tensor, "requires_grad")
            hooks = self.guard.attributes.add(label, tensor, "_backward_hooks")
            later = getattr(tensor, "_post_accumulate_grad_hooks", None) or {}
            self._queue += [(each, label) for each in (hooks, *later.values())]

    def _container(self, value: Any, label: Label) -> None:
        short = len(value) <= _MOST_ITEMS
        if isinstance(value, tuple):
            self._queue += [(each, label.item(n)) for n, each in enumerate(value[:_MOST_ITEMS])]
            return
        self.guard.lengths.add(label, value)
        keys: Iterable[Any]
        if isinstance(value, set):
            keys = ()
            if short:
                self.guard.results.add(label, value.copy)
        elif isinstance(value, dict):
            keys = list(itertools.islice(value, None if short else 1))
        else:
            keys = range(len(value)) if short else (0, -1)
        for key in keys:
            self._queue.append((self.guard.items.add(label.item(key), value, key), label.item(key)))
        if not is_library(type(value).__module__):
            self._object(value, label)

    def _wrapper(self, value: Any, label: Label) -> bool:
        inner: list[Any]
        if isinstance(value, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
            inner = [getattr(value, "__func__", None), value.__self__]
        elif isinstance(value, functools.partial):
            inner = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, property):
            inner = [value.fget, value.fset]
        elif isinstance(value, functools.cached_property):
            inner = [value.func]
        elif isinstance(value, (staticmethod, classmethod)):
            inner = [value.__func__]
        else:
            return False
        self._queue += [(each, label) for each in inner]
        return True

    def _function(self, function: Any, label: Label, owner: type | None = None) -> None:
        self._queue.append((vars(function).get("__wrapped__"), label))
        code, scope = function.__code__, function.__globals__
        if is_library(scope.get("__name__")):
            return
        self.codes[label.name].add(code)
        found = mentions(code)
        self._names |= found.attributes.keys()
        own = self._is_own(function, code.co_filename)
        _add_new(self.attributes, found.attributes)
        _add_new(self.variables, found.variables)
        if own:
            _add_new(self._own_lines, found.variables | found.attributes)
        if found.computes_names and owner is not None:
            self._classes_with_computed_names.append(owner)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, line in found.variables.items():
            label, value = Label(name, name), open if name == "open" else None
            if name in cells:
                with contextlib.suppress(ValueError):  # it has no value yet
                    value = self.guard.attributes.add(label, cells[name], "cell_contents")
            elif name in scope:
                value = self.guard.items.add(label, scope, name)
            # The globals of a large package lead to all of it, so only its file is followed.
            if own or name in cells or (inspect.isfunction(value) and value.__globals__ is scope):
                self._queue.append((value, label))
            used = [(value, line)]
            if isinstance(value, types.ModuleType):
                used = [(vars(value).get(each), at) for each, at in found.attributes.items()]
            for thing, at in used if own else ():
                if any(thing is each for each in _OUTSIDE):
                    self.outside = self.outside or at
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._queue += [(each, Label(f"a default of {code.co_name}", "")) for each in defaults]

    def _is_own(self, thing: Any, file: str) -> bool:
        """Whether it is the user's: not installed, or from the package of a module or callback."""
        return "-packages" not in file or _package(thing) in self._own

    def _class(self, kind: type, label: Label, called: bool = False) -> None:
        for base in kind.__mro__:
            if is_library(base.__module__):
                continue
            if called:
                self._queue.append((vars(base).get("__init__"), label))
            if base in self._classes:
                continue
            self._classes.add(base)
            for name in vars(base):
                inner = Label(base.__name__, "").attribute(name)
                watch = functools.partial(self._watch_in_class, base, name, inner)
                self._waiting.append((name, None, watch, inner))

    def _watch_in_class(self, kind: type, name: str, label: Label) -> Any:
        value = vars(kind)[name]
        if isinstance(value, types.FunctionType):
            self._function(value, label, kind)
            return None
        return self.guard.items.add(label, vars(kind), name)

    def _object(self, value: Any, label: Label) -> None:
        kind, guard = type(value), self.guard
        if isinstance(value, types.ModuleType) and is_library(value.__name__):
            return
        self._class(kind, label)
        for name in getattr(kind, "__slots__", ()):
            if not name.startswith("__") and hasattr(value, name):
                watch = functools.partial(guard.attributes.add, label.attribute(name), value, name)
                self._waiting.append((name, value, watch, label.attribute(name)))
        namespace = getattr(value, "__dict__", None)
        if not isinstance(namespace, dict):
            return
        holders, stock = [namespace], callable(value) and is_library(kind.__module__)
        if isinstance(value, nn.Module):
            holders += [namespace[name] for name in _MEMBERS if isinstance(namespace[name], dict)]
            stock = any(_package(k) == "torch" for k in kind.__mro__ if k is not nn.Module)
            self._queue += [(namespace.get(name), label) for name in _MODULE_HOOKS]
            if stock:
                guard.lengths.add(label, namespace["_modules"])
        for holder in holders:
            if holder is namespace or not stock:
                guard.namespace(label, holder, self._names)
            for name in list(holder):
                inner = label.attribute(name)
                watch = functools.partial(guard.items.add, inner, holder, name)
                # torch's own layers read all their settings, and their code is not looked at.
                if name == "__wrapped__" or (stock and (name[0] != "_" or holder is not namespace)):
                    self._queue.append((watch(), inner))
                else:
                    self._waiting.append((name, value, watch, inner))


def _add_new(table: dict[str, Line], more: dict[str, Line]) -> None:
    for name, line in more.items():
        table.setdefault(name, line)


def _package(thing: Any) -> str:
    return (getattr(thing, "__module__", None) or "").partition(".")[0]


def _owner(root: Any) -> Any:
    while isinstance(root, functools.partial):
        root = root.func
    return getattr(root, "__self__", root)
