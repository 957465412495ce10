"""Write hyperparameters as YAML that any safe loader reads, without a YAML library."""

import argparse
import dataclasses
import json
import math
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

__all__ = ["to_yaml"]

_WORDS = re.compile(r"(?i)y|n|yes|no|on|off|true|false|null")
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")


def to_yaml(values: Mapping[str, Any]) -> str:
    return "".join(f"{_key(name)}: {_value(value)}\n" for name, value in values.items()) or "{}\n"


def _key(name: Any) -> str:
    text = str(name)
    bare = text.isascii() and text.isidentifier() and not _WORDS.fullmatch(text)
    return text if bare else _quoted(text)


def _quoted(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", quoted)


def _value(value: Any) -> str:
    if isinstance(value, (np.generic, np.ndarray, Tensor)) and math.prod(value.shape) <= 100:
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        if not math.isfinite(value):
            return str(float(value)).replace("nan", ".nan").replace("inf", ".inf")
        return re.sub(r"^(-?\d)e", r"\1.0e", repr(float(value)))  # YAML 1.1 reads 1e-05 as text
    if isinstance(value, (str, os.PathLike)):
        return _quoted(os.fspath(value))
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_key(k)}: {_value(v)}" for k, v in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(_value, value)) + "]"
    return _quoted(repr(value)[:1000])
