"""Copy and compare states, and pack them so that `torch.load(weights_only=True)` opens them."""

import contextlib
import copy
import enum
import io
import pathlib
import re
import sys
import zlib
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fitlib.hparams import AttributeDict
from fitlib_strategies.secrets import scrub
from fitlib_strategies.sharded.shard import Shard

#: The keys and indices that lead to one part of a checkpoint.
Path = tuple[Any, ...]
#: Stands for an attribute or a key that is not there.
ABSENT = "<absent>"

_TAG = "__fitlib__"
_AS_THEY_ARE = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}
DICTS = (dict, OrderedDict, Counter)
FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}


@dataclass(frozen=True)
class Unloaded:
    """Stands for a saved object that was not rebuilt."""

    description: str
    #: Whether `weights_only=False` would rebuild it.
    pickled: bool
    function: bool
    #: The start of its `repr`, if that was saved.
    shown: str = ""


def _from_bytes(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _to_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def _array(dtype: str, shape: tuple[int, ...], data: Tensor) -> Any:
    return np.frombuffer(_to_bytes(data), np.dtype(dtype)).reshape(shape).copy()


def imported_enum(module: str, qualname: str) -> Mapping[str, enum.Enum]:
    """Find an enum's members among what is imported already. An import could run any code."""
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found.__members__ if isinstance(found, enum.EnumMeta) else {}


def _member(module: str, qualname: str, name: str) -> Any:
    missing = Unloaded(qualname, pickled=False, function=False)
    return imported_enum(module, qualname).get(name, missing)


def _defaultdict(factory: str, items: dict[Any, Any]) -> dict[Any, Any]:
    return defaultdict(FACTORIES[factory], items)


#: The types that need no code from the file: each one's name there, its parts, and the way back.
_TYPES: dict[type, tuple[str, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    bytes: ("bytes", lambda it: [_from_bytes(it)], _to_bytes),
    set: ("set", lambda it: [list(it)], set),
    frozenset: ("frozenset", lambda it: [list(it)], frozenset),
    deque: ("deque", lambda it: [list(it), it.maxlen], deque),
    range: ("range", lambda it: [it.start, it.stop, it.step], range),
    timedelta: ("timedelta", lambda it: [it.days, it.seconds, it.microseconds], timedelta),
    datetime: ("datetime", lambda it: [it.isoformat()], datetime.fromisoformat),
    Namespace: ("namespace", lambda it: [vars(it)], lambda items: Namespace(**items)),
    SimpleNamespace: ("simple_namespace", lambda it: [vars(it)], lambda it: SimpleNamespace(**it)),
    AttributeDict: ("attributes", lambda it: [dict(it)], AttributeDict),
    dict: ("dict", lambda it: [list(it.items())], dict),  # if its keys need packing themselves
}
_REBUILD: dict[str, Callable[..., Any]] = {
    "array": _array,
    "numpy": lambda *parts: _array(*parts)[()],
    "enum": _member,
    "path": pathlib.Path,
    "defaultdict": _defaultdict,
    **{name: rebuild for name, _, rebuild in _TYPES.values()},
}


def _describe(value: Any) -> tuple[Any, ...] | None:
    """Return a key of `_REBUILD` and its arguments, if there is one for the value."""
    kind = dict if type(value) in DICTS else type(value)
    if kind in _TYPES:
        name, parts, _ = _TYPES[kind]
        return name, *parts(value)
    is_array = isinstance(value, (np.ndarray, np.generic)) and not hasattr(value, "mask")
    if is_array and value.dtype.kind in "biufcSUMm":
        name = "array" if isinstance(value, np.ndarray) else "numpy"
        return name, value.dtype.str, value.shape, _from_bytes(value.tobytes())
    if isinstance(value, enum.Enum) and value.name in type(value).__members__:
        return "enum", kind.__module__, kind.__qualname__, value.name
    if isinstance(value, pathlib.Path):
        return "path", str(value)
    if kind is defaultdict and value.default_factory in FACTORIES.values():
        return "defaultdict", value.default_factory.__name__, dict(value)
    return None


def _plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_plain_key, key))
    return type(key) in _AS_THEY_ARE and key != _TAG


def map_values(mapping: dict[Any, Any], change: Callable[[Any], Any]) -> dict[Any, Any]:
    result = type(mapping)()
    for key, item in mapping.items():
        result[key] = change(item)
    if hasattr(mapping, "_metadata"):  # a state dict's layer versions
        result._metadata = mapping._metadata  # type: ignore[attr-defined]
    return result


def pack(value: Any, on_object: Callable[[Any], None] | None = None) -> Any:
    """Return new containers of plain values and tensors. The tensors' memory is not copied.

    `on_object` hears of each object that only `weights_only=False` will bring back, if anything.
    """

    def visit(item: Any) -> Any:
        kind = type(item)
        if kind in _AS_THEY_ARE:
            return item
        if kind in (Tensor, torch.nn.Parameter):  # a subclass needs its code, like any object
            return item.detach()
        if kind in (list, tuple):
            return kind(map(visit, item))
        if kind in DICTS and all(map(_plain_key, item)):
            return map_values(item, visit)
        if (described := _describe(item)) is not None:
            return {_TAG: described[0], "parts": visit(described[1:])}
        if on_object is not None:
            on_object(item)
        parts = (kind.__qualname__, _pickled(item), callable(item))
        return {_TAG: "object", "parts": parts, "shown": shown(item)}

    return visit(value)


def shown(value: Any, most: int | None = 1000) -> str:
    """Return the start of its `repr`, without addresses or credentials."""
    try:
        return scrub(re.sub(r" at 0x\w+", "", repr(value)))[:most]
    except Exception:  # the object's own code may raise anything
        return ""


def alike(saved: Any, value: Any) -> bool:
    """Whether a value is what `unpack` has given, as far as types and `repr` tell of objects."""
    if isinstance(saved, Unloaded):
        return saved.description == type(value).__qualname__ and saved.shown in ("", shown(value))
    if isinstance(saved, (Namespace, SimpleNamespace)):
        return alike(vars(saved), getattr(value, "__dict__", None))
    if isinstance(saved, dict) and isinstance(value, dict):
        return saved.keys() == value.keys() and all(alike(saved[k], value[k]) for k in saved)
    if isinstance(saved, (list, tuple)) and isinstance(value, (list, tuple)):
        return len(saved) == len(value) and all(map(alike, saved, value))
    return shown(saved) == shown(value)


def _pickled(value: Any) -> Tensor | None:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except Exception:  # pickling raises whatever the object's own code raises
        return None
    return _from_bytes(buffer.getvalue())


def unpack(value: Any, weights_only: bool) -> Any:
    """Undo `pack`. An object that cannot be rebuilt, or not safely, becomes `Unloaded`."""

    def visit(item: Any) -> Any:
        kind = type(item)
        if kind in (list, tuple):
            return kind(map(visit, item))
        if kind not in DICTS:
            return item
        if _TAG not in item:
            return map_values(item, visit)
        if item[_TAG] != "object":
            return _REBUILD[item[_TAG]](*visit(item["parts"]))
        description, data, function = item["parts"]
        if data is not None:
            # Even safe loading takes the classes given to `add_safe_globals`.
            with contextlib.suppress(Exception):  # the object's own code may raise anything
                file = io.BytesIO(_to_bytes(data))
                return torch.load(file, map_location="cpu", weights_only=weights_only)
        is_pickled = data is not None and weights_only
        return Unloaded(description, is_pickled, function, item.get("shown", ""))

    return visit(value)


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield all that an unpacked value has in its containers, keys too, with the way to each."""
    if isinstance(value, (dict, Namespace, SimpleNamespace)):
        for key, item in (value if isinstance(value, dict) else vars(value)).items():
            yield from leaves(key, path)
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, (list, tuple, set, frozenset, deque)):
        for position, item in enumerate(value):
            yield from leaves(item, f"{path}[{position}]")
    else:
        yield path, value


def unloaded_in(value: Any, path: str) -> Iterator[tuple[str, Unloaded]]:
    return ((where, leaf) for where, leaf in leaves(value, path) if isinstance(leaf, Unloaded))


# Copying and comparing


def copy_containers(value: Any, change: Callable[[Any], Any] = lambda item: item) -> Any:
    """Copy the lists and dicts of a state. What is in them is shared, or goes through `change`."""
    if type(value) in (list, tuple):
        return type(value)(copy_containers(item, change) for item in value)
    if type(value) in DICTS:
        return map_values(value, lambda item: copy_containers(item, change))
    return change(value)


def host_copy(value: Any) -> Any:
    """Copy a state deeply to the host. Of a sharded tensor, that is this rank's part.

    A function, or an object that cannot be copied, is shared instead.
    """

    def copied(item: Any) -> Any:
        if isinstance(item, Shard):
            return item.holding(copied(item.values))
        if isinstance(item, Tensor):
            return item.detach().to("cpu", copy=True)
        try:
            return item if callable(item) else copy.deepcopy(item)
        except (TypeError, RuntimeError):
            return item

    return copy_containers(value, copied)


def fingerprint(value: Any, mark: int = 0) -> int:
    """Return a checksum of a state."""
    if isinstance(value, Shard):
        return fingerprint(value.values, mark)
    if type(value) in (list, tuple, *DICTS):
        for item in value.items() if isinstance(value, dict) else value:
            mark = fingerprint(item, mark)
        return zlib.crc32(b"]", mark)
    if type(value) in (Tensor, torch.nn.Parameter):
        dense = value.detach().cpu().to_dense().resolve_conj()
        flat = (dense.int_repr() if dense.is_quantized else dense).reshape(-1)
        if flat.stride(0) != 1:  # `contiguous` would leave the stride of a single value
            flat = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
        return zlib.crc32(flat.view(torch.uint8).numpy().data, mark)
    if (packed := pack(value)) is not value:
        return fingerprint(packed, mark)
    return zlib.crc32(ascii(value).encode(), mark)


def overlay(whole: Any, path: Path, part: Any) -> Any:
    """Return a copy of a nesting with one part replaced, or removed if that is `ABSENT`."""
    result, (key, *rest) = copy.copy(whole), path
    if rest:
        result[key] = overlay(whole[key], tuple(rest), part)
    elif isinstance(part, str) and part == ABSENT:
        result.pop(key, None)
    else:
        result[key] = part
    return result
