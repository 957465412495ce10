"""Find the code that a step may run, and watch the Python state that this code may read or change.

It goes by names. If any code that was found mentions an attribute `x`, then `x` counts on every
object that was found. That holds for branches which have not run yet, for hooks that the backward
pass calls in other threads, and for compiled code, none of which a profiler would see.
"""

import collections
import enum
import inspect
import io
import itertools
import operator
import pickle
import random
import re
import time
import types
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fitlib_strategies.cuda_graphs import hazard as hazards
from fitlib_strategies.cuda_graphs.hazard import Hazard, Line, is_library
from fitlib_strategies.cuda_graphs.source import mentions

#: Values that cannot change, and are compared by value.
PLAIN: tuple[type, ...] = (int, float, complex, str, bytes, type(None), range, enum.Enum)
PLAIN += (np.generic, torch.dtype, torch.device)

#: Of a longer container, only the length and the ends are watched.
_MOST_ITEMS = 1024
_MOST_BYTES = 1 << 16
_MOST_OBJECTS = 200_000
#: Python and torch call these unasked.
_IMPLICIT = {"forward", "backward", "training", "__call__", "__getattr__", "__setattr__"}
_IMPLICIT |= {"__getitem__", "__setitem__", "__iter__", "__next__", "__enter__", "__exit__"}
_IMPLICIT |= {"__wrapped__", "_forward_pre_hooks", "_forward_hooks"}
_IMPLICIT |= {"_backward_pre_hooks", "_backward_hooks"}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_OUTSIDE = (open, torch.save, np.save, time.time, time.monotonic, time.perf_counter, time.sleep)
#: Objects that only wrap others, with the attributes that hold those.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((types.MethodType, staticmethod, classmethod), ("__func__", "__self__")),
    **dict.fromkeys((types.BuiltinMethodType, types.MethodWrapperType), ("__self__",)),
    **dict.fromkeys((partial, cached_property), ("func", "args", "keywords")),
    property: ("fget", "fset"),
}
_Read = Callable[[], Any]


class _Attribute(NamedTuple):
    owner: Any
    name: str
    path: str
    read: _Read


class Reach:
    """`named` holds what the framework's properties lead to, by the name of the property.

    `skips` says, of an object or class and a name, whether that method runs outside the graph.
    """

    def __init__(
        self,
        device: torch.device,
        roots: Mapping[str, Any],
        named: Mapping[str, _Read],
        skips: Callable[[Any, str], bool],
    ) -> None:
        #: The functions by their names, and the attributes that they mention.
        self.codes: dict[str, set[types.CodeType]] = {}
        self.attributes: dict[str, Line] = {}
        #: Why no graph can stand in for that code.
        self.hazard: Hazard | None = None
        self._device, self._skips = device, skips
        #: The user's own packages, and all names that their code mentions.
        classes = (type(getattr(root, "__self__", root)) for root in roots.values())
        self._own = {_package(base) for each in classes for base in each.__mro__}
        self._own_names: dict[str, Line] = {}
        #: Classes whose code reaches attributes by names that it computes.
        self._computing: tuple[type, ...] = ()
        #: Paths, reads and their results. Side by side, they are compared with no Python code run.
        self._equal: tuple[list[str], list[_Read], list[Any]] = ([], [], [])
        self._same: tuple[list[str], list[_Read], list[Any]] = ([], [], [])
        #: Those that no code has mentioned so far.
        self._waiting = [_Attribute(None, name, name, read) for name, read in named.items()]
        self._seen: dict[int, Any] = {}
        try:
            for path, value in roots.items():
                self._visit(value, path)
            while self._follow_mentioned():
                pass
        except RecursionError:
            self.hazard = hazards.TOO_MUCH

    def watch(self, path: str, read: _Read, by_value: bool = True) -> Any:
        """Note what `read` gives, which must stay equal, or else the same object."""
        value = read()
        paths, reads, values = self._equal if by_value or isinstance(value, PLAIN) else self._same
        paths.append(path)
        reads.append(read)
        values.append(value)
        return value

    def changed(self) -> str | None:
        """Name something that is no longer what it was."""
        for (paths, reads, values), same in ((self._equal, _equal), (self._same, operator.is_)):
            now: list[Any] = []
            try:
                now.extend(map(operator.call, reads))
                if now == values if same is _equal else all(map(same, now, values)):
                    continue
            except (LookupError, AttributeError, ValueError, RuntimeError):
                pass  # it is gone, or has become an array
            return paths[[*map(same, now, values), False].index(False)]
        return None

    def line_of(self, path: str) -> Line | None:
        """Find a line that mentions a part of a path, if possible one in the user's own package."""
        names = re.findall(r"[^\W\d]\w*", path.removeprefix("self."))[::-1]
        tables = (self._own_names, self.attributes)
        return next((table[name] for table in tables for name in names if name in table), None)

    def line_with(self, text: str) -> Line | None:
        """Find a line that mentions a name with this text in it."""
        names = self._own_names | self.attributes
        return self.line_of(" ".join(name for name in names if text in name))

    def _follow_mentioned(self) -> bool:
        """Follow the attributes that code has mentioned by now, and say whether there were any."""
        waiting, self._waiting, found = self._waiting, [], False
        for attribute in waiting:
            owner, name, path, read = attribute
            computed = isinstance(owner, self._computing) and name[0] != "_"
            mentioned = computed or name in self.attributes or name in _IMPLICIT
            # A metric's state changes only after a replay, and so too late for the step.
            late = mentioned and self._skips(owner, "update") and isinstance(read(), (Tensor, list))
            if not mentioned or (late and name not in self._own_names):
                self._waiting.append(attribute)
            elif late:
                self.watch(path, partial(getattr, owner, "update_count", None))
            elif owner is None and not isinstance(read(), PLAIN):  # a property builds it anew
                self._visit(read(), path)
                found = True
            elif not self._skips(owner, name):
                self._follow(path, read, owner if isinstance(owner, type) else None)
                found = True
        return found

    def _follow(self, path: str, read: _Read, owner: type | None = None) -> None:
        self._visit(self.watch(path, read, by_value=False), path, owner)

    def _visit(self, value: Any, path: str, owner: type | None = None) -> None:
        """`owner` is the class that the value is a method of."""
        if isinstance(value, PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self._seen) > _MOST_OBJECTS:
            raise RecursionError
        if isinstance(value, Tensor):
            self._tensor(value, path)
        elif isinstance(value, np.ndarray):
            self.watch(path, value.tobytes if value.nbytes <= _MOST_BYTES else partial(len, value))
        elif isinstance(value, _GENERATORS):
            self.watch(path, partial(pickle.dumps, value))
        elif isinstance(value, (dict, list, tuple, set, collections.deque)):
            self._container(value, path)
        elif isinstance(value, types.FunctionType):
            self._function(value, path, owner)
        elif isinstance(value, type):
            self._visit(value.__init__, path)  # type: ignore[misc]
            self._class(value)
        elif isinstance(value, io.IOBase):
            self._uses_outside(self.attributes.get("write"))
        elif inner := next((v for kind, v in _WRAPPERS.items() if isinstance(value, kind)), None):
            owner = type(value.__self__) if inspect.ismethod(value) else owner
            for name in inner:
                self._visit(getattr(value, name, None), path, owner)
        elif not (isinstance(value, types.ModuleType) and is_library(value.__name__)):
            self._object(value, path)

    def _tensor(self, tensor: Tensor, path: str) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
            return
        self.watch(path, tensor.data_ptr)
        if tensor.is_cpu and self._device.type != "cpu" and tensor.nbytes <= _MOST_BYTES:
            self.watch(path, tensor.tolist)
        if isinstance(tensor, nn.Parameter):
            self.watch(f"{path}.requires_grad", partial(getattr, tensor, "requires_grad"))
            self._follow(path, partial(getattr, tensor, "_backward_hooks"))
            for hook in (getattr(tensor, "_post_accumulate_grad_hooks", None) or {}).values():
                self._visit(hook, path)

    def _container(self, value: Any, path: str) -> None:
        short = len(value) <= _MOST_ITEMS
        keys: Any = range(len(value)) if short else (0, -1)
        if isinstance(value, tuple):
            for key in keys:
                self._visit(value[key], f"{path}[{key}]")
            return
        self.watch(path, value.copy if isinstance(value, set) and short else value.__len__)
        if isinstance(value, dict):
            keys = list(itertools.islice(value, None if short else 1))
        for key in () if isinstance(value, set) else keys:
            item = f"{path}[{repr(key) if isinstance(key, PLAIN) else '...'}]"
            self._follow(item, partial(operator.getitem, value, key))
        if not is_library(type(value).__module__):
            self._object(value, path)

    def _function(self, function: Any, path: str, owner: type | None) -> None:
        self._visit(vars(function).get("__wrapped__"), path, owner)
        code, scope = function.__code__, function.__globals__
        if is_library(scope.get("__name__")):
            return
        self.codes.setdefault(path.rpartition(".")[2], set()).add(code)
        found = mentions(code)
        self.attributes = found.attributes | self.attributes
        # The user's own code is not installed, or from the package of a module or callback.
        if own := "-packages" not in code.co_filename or _package(function) in self._own:
            self._own_names = found.variables | found.attributes | self._own_names
        if found.computes_names and owner is not None:
            self._computing += (owner,)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, line in found.variables.items():
            value = open if name == "open" else None
            if name in cells and cells[name] != types.CellType():  # which has no value yet
                value = self.watch(name, partial(getattr, cells[name], "cell_contents"), False)
            elif name in scope:
                value = self.watch(name, partial(operator.getitem, scope, name), False)
            # The globals of a large package lead to all of it, so only its file is followed.
            if own or name in cells or (inspect.isfunction(value) and value.__globals__ is scope):
                self._visit(value, name)
            used = [(value, line)]
            if isinstance(value, types.ModuleType):
                used = [(vars(value).get(each), at) for each, at in found.attributes.items()]
            for thing, at in used if own else ():
                self._uses_outside(at if any(thing is each for each in _OUTSIDE) else None)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._visit(default, f"a default of {code.co_name}")

    def _uses_outside(self, line: Line | None) -> None:
        if line is not None and self.hazard is None:
            self.hazard = hazards.OUTSIDE._replace(line=line)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not is_library(base.__module__) and -id(base) not in self._seen:
                self._seen[-id(base)] = base
                self._offer(base, vars(base), base.__name__)

    def _object(self, value: Any, path: str) -> None:
        kind = type(value)
        self._class(kind)
        for name in getattr(kind, "__slots__", ()):
            if not name.startswith("__") and hasattr(value, name):
                read = partial(getattr, value, name)
                self._waiting.append(_Attribute(value, name, f"{path}.{name}", read))
        if not isinstance(namespace := getattr(value, "__dict__", None), dict):
            return
        if not isinstance(value, types.ModuleType):
            self.watch(f"the attributes of {path}", namespace.__len__)
        # torch's own layers and callables read all their settings, and their code is not looked at.
        stock = callable(value) and is_library(kind.__module__)
        if isinstance(value, nn.Module):
            stock = any(_package(each) == "torch" for each in kind.__mro__ if each is not nn.Module)
            for name in ("_modules", "_parameters", "_buffers"):
                if isinstance(members := namespace[name], dict):
                    self.watch(f"the attributes of {path}", members.__len__)
                    self._offer(value, members, path, stock or name == "_modules")
        self._offer(value, namespace, path, stock)

    def _offer(self, owner: Any, holder: Mapping[str, Any], path: str, used: bool = False) -> None:
        """Have attributes wait for a mention. If they are `used`, only private ones wait."""
        for name in list(holder):
            read = partial(operator.getitem, holder, name)
            if used and (name[0] != "_" or holder is not vars(owner)):
                self._follow(f"{path}.{name}", read)
            else:
                self._waiting.append(_Attribute(owner, name, f"{path}.{name}", read))


def _equal(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and bool(one == other))


def _package(thing: Any) -> str:
    return (getattr(thing, "__module__", None) or "").partition(".")[0]
