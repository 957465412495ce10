"""Read a YAML or JSON config as editors save it, and know where each setting stands."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fitlib.cli import yaml_values
from fitlib.cli.mistakes import ConfigError, Setting
from fitlib.cli.yaml_values import KeyPath, TextError
from fitlib.process.console import shorten
from fitlib_strategies.io import storage

__all__ = ["ConfigFile", "is_config_name", "read_config"]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, with which it begins
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass
class ConfigFile:
    name: str
    values: Any
    lines: dict[KeyPath, int]

    def place(self, path: KeyPath) -> str:
        """Name the file and the line. What an alias has brought in has the alias's line."""
        known = (self.lines.get(path[:length]) for length in range(len(path), 0, -1))
        line = next(filter(None, known), None)
        return shorten(self.name) + (f":{line}" if line else "")

    def settings(
        self, value: Any, path: KeyPath, key: KeyPath, inside: Setting | None = None
    ) -> Iterator[Setting]:
        """List the value at `path` in this file, which sets `key`, and all that is inside it."""
        owner = _class_path(value) or (inside.owner if inside else None)
        beside = inside is not None and _class_path(inside.value) is not None
        yield (setting := Setting(key, value, self.place(path), owner, beside))
        if isinstance(value, (dict, list)):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self.settings(item, (*path, name), (*key, name), setting)


def _class_path(value: Any) -> str | None:
    found = value.get("class_path") if isinstance(value, dict) else None
    return found if isinstance(found, str) else None


def is_config_name(value: object) -> bool:
    return isinstance(value, str) and value.lower().endswith((".yaml", ".yml", ".json"))


def read_config(path: str) -> ConfigFile:
    try:
        found, name = storage.filesystem(path)
        with open(name, "rb") if storage.is_local(path) else found.open(name, "rb") as file:
            data = file.read(yaml_values.MAX_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(f"{shorten(path)}: There is no such config or run folder.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{shorten(path)}: Cannot read the config: {cause}.") from None
    if len(data) > yaml_values.MAX_BYTES:
        raise ConfigError(
            f"{shorten(path)}: It is larger than the limit of {yaml_values.MAX_BYTES} bytes for "
            "a config."
        )
    try:
        return ConfigFile(path, *_parse(_decode(data), path.lower().endswith(".json")))
    except TextError as error:
        raise ConfigError(f"{shorten(path)}:{error.line}: {error}") from None


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:  # a code page would be a guess, and a path could be wrong
        raise TextError(
            f"The byte 0x{data[error.start]:02X} is not valid {encoding.upper()}. Save the file "
            "as UTF-8.",
            data.count(b"\n", 0, error.start) + 1,
        ) from None
    text = re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    if found := re.search(r"(?m)^[ \t]*\xa0|^[\w .-]+:\xa0", text):
        line = text.count("\n", 0, found.start()) + 1
        raise TextError("This line has a no-break space, as text from a web page does.", line)
    if not text.strip():
        raise TextError("The file is empty.", 1)
    if text.lstrip().startswith("```"):
        raise TextError("It begins with a Markdown fence. Remove the lines with ```.", 1)
    return text


def _parse(text: str, is_json: bool) -> tuple[Any, dict[KeyPath, int]]:
    """JSON has its own parser for the values, as YAML's differs on tabs and on escapes."""
    if not (is_json or text.lstrip().startswith("{")):
        return yaml_values.load(text)
    with contextlib.suppress(RecursionError):  # the YAML reader names the limit
        try:
            values = json.loads(text, parse_float=yaml_values.number)
        except ValueError as error:
            if is_json:
                cause, line = getattr(error, "msg", error), getattr(error, "lineno", 1)
                advice = "JSON has no comments, single quotes or trailing commas."
                raise TextError(f"This is not valid JSON: {cause}. {advice}", line) from None
        else:  # the limits, the lines and the check for a doubled key
            as_yaml = re.sub(r"(?i)\\u(d[89a-f])|[\t\x7f-\x9f\u2028\u2029]", _for_yaml, text)
            return values, yaml_values.load(re.sub(r'"(\s+):', r'":\1', as_yaml))[1]
    return yaml_values.load(text)


def _for_yaml(found: re.Match[str]) -> str:
    return rf"\u4{found[1][1]}" if found[1] else " "
