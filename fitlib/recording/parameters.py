"""Hyperparameters of any type as plain values, whole for a file and cut to size for a tracker."""

import argparse
import dataclasses
import json
import math
import numbers
import os
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fitlib.recording.names import encodable
from fitlib.recording.secrets import hide
from fitlib_strategies.secrets import HIDDEN, scrub

_DEEPEST = 20
_LONGEST = 1000


def plain(value: Any) -> Any:
    """Return dicts, lists, numbers and text with no credentials. The rest becomes its `repr`."""
    return hide(as_given(value))


def without_credentials(values: Mapping[str, Any], mark: str = HIDDEN) -> dict[str, Any]:
    """Make plain values of those that show a credential, and keep the others as they are."""
    seen = {name: as_given(value) for name, value in values.items()}
    shown = hide(seen, mark)
    return {
        name: values[name] if name in shown and [shown[name]] == [each] else shown.get(name, HIDDEN)
        for name, each in seen.items()  # in lists, NaN equals itself
    }


def as_given(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """As `plain`, but with the credentials."""
    if id(value) in inside or len(inside) > _DEEPEST:
        return "..."
    inside += (id(value),)
    if isinstance(value, (np.generic, np.ndarray, Tensor)) and math.prod(value.shape) <= 100:
        value = value if getattr(value, "is_meta", False) else value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, (str, os.PathLike)):
        return encodable(os.fsdecode(value))
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, (set, frozenset)):  # whose order changes from process to process
        return sorted((as_given(each, inside) for each in value), key=repr)
    if isinstance(value, Mapping):
        return {encodable(str(name)): as_given(_entry(value, name), inside) for name in value}
    if isinstance(value, Sequence) and not isinstance(value, (bytes, bytearray, range)):
        return [as_given(each, inside) for each in value]
    try:
        text = encodable(repr(value))
    except Exception:  # the object's own code may raise anything
        text = type(value).__qualname__
    return text if len(text) <= _LONGEST else scrub(text)[:_LONGEST]  # half a secret is not known


def _entry(values: Mapping[Any, Any], name: Any) -> Any:
    try:
        return values[name]
    except Exception:  # OmegaConf has no value for what is missing, or cannot be interpolated
        return "???"


def bounded(value: Any) -> Any:
    """Make text of numbers that JSON lacks and of long lists, and cut long text."""
    if isinstance(value, dict):
        return {name: bounded(each) for name, each in value.items()}
    if isinstance(value, list):
        text = json.dumps(value, ensure_ascii=False)
        return list(map(bounded, value)) if len(text) <= _LONGEST else bounded(text)
    if isinstance(value, str) and len(value) > _LONGEST:
        return value[: _LONGEST - 3] + "..."
    too_large = isinstance(value, int) and abs(value) > 2**53
    if too_large or (isinstance(value, float) and not math.isfinite(value)):
        return bounded(str(value))
    return value


def leaves(
    values: Mapping[str, Any], joint: str, prefix: str = "", widest: float = math.inf
) -> Iterator[tuple[str, Any]]:
    """Give the values of nested dicts by their joined names. A wider dict is one value."""
    for name, value in values.items():
        if isinstance(value, dict) and 0 < len(value) <= widest:
            yield from leaves(value, joint, f"{prefix}{name}{joint}", widest)
        else:
            yield f"{prefix}{name}", value


def flat(values: Mapping[str, Any]) -> dict[str, Any]:
    """Join nested names with `/`, and make text of lists."""
    found: dict[str, Any] = {}
    for name, value in leaves(bounded(dict(values)), "/"):
        while name in found:  # "a/b" beside {"a": {"b": ...}}
            name += "_"
        is_nested = isinstance(value, (dict, list))
        found[name] = json.dumps(value, ensure_ascii=False) if is_nested else value
    return found
