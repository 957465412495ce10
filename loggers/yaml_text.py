"""Write hyperparameters as YAML that any safe loader reads, without a YAML library."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

__all__ = ["to_yaml"]

_WORDS = re.compile(r"(?i)y|n|yes|no|on|off|true|false|null")
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")


def to_yaml(values: Mapping[str, Any], indent: str = "") -> str:
    """Write plain values: dicts, lists, text, numbers and None."""
    lines = (
        f"{indent}{_key(name)}:\n{to_yaml(value, indent + '  ')}"
        if isinstance(value, Mapping) and value
        else f"{indent}{_key(name)}: {_value(value)}\n"
        for name, value in values.items()
    )
    return "".join(lines) or "{}\n"


def _key(name: Any) -> str:
    text = str(name)
    bare = text.isascii() and text.isidentifier() and not _WORDS.fullmatch(text)
    return text if bare else _quoted(text)


def _quoted(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", quoted)


def _value(value: Any) -> str:
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            return str(value).replace("nan", ".nan").replace("inf", ".inf")
        return re.sub(r"^(-?\d)e", r"\1.0e", repr(value))  # YAML 1.1 reads 1e-05 as text
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_key(k)}: {_value(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    return json.dumps(value)
