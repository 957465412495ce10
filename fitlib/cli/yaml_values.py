"""YAML to plain values and back, within limits, with the line of each key."""

import copy
import math
import re
from dataclasses import dataclass
from typing import Any

import yaml

__all__ = ["KeyPath", "TextError", "dump", "load", "load_value", "number"]

MAX_BYTES = 2**20
MAX_DEPTH = 32
#: The keys, values and list items of a config, with each alias counted as what it stands for.
MAX_VALUES = 50_000

KeyPath = tuple[Any, ...]

_WORDS = {"": None, "~": None, "null": None, ".inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_WORDS |= {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Not YAML 1.1's, where 010 is 8, 1:30 is 90 and 1e-3 is text.
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,99}|0x[0-9a-fA-F]{1,99})")
_DIGITS = "[0-9]+(_[0-9]+)*"
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(?=[.eE])(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?[0-9]+)?")
_TOO_DEEP = f"It nests deeper than the limit of {MAX_DEPTH} levels."
_TAGS = "tag:yaml.org,2002:"
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class TextError(ValueError):
    """The text cannot be read as a config."""

    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line


def load(text: str) -> tuple[Any, dict[KeyPath, int]]:
    """Return the values, and the line of each key and list item."""
    if len(text) > MAX_BYTES:
        raise TextError(f"It is larger than the limit of {MAX_BYTES} bytes.", 1)
    builder = _Builder(text)
    try:
        return builder.document(), builder.lines
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except (yaml.YAMLError, UnicodeError):
        found = re.search("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff]", text)
        name = f"U+{ord(found[0]):04X} " if found else ""
        line = text.count("\n", 0, found.start() if found else 0) + 1
        raise TextError(f"The character {name}is not allowed in YAML.", line) from None


def load_value(text: str) -> Any:
    """Read what jsonargparse hands over: a whole config, or any text that may be a value."""
    text = text.removeprefix("\ufeff")
    if "\n" not in text and not text.lstrip().startswith(("[", "{")):
        return scalar(text) if text else text  # "# 1" and "a: b" are text here
    is_template = re.fullmatch(r"\{[^\s\"']+\}", text)  # such as "{epoch:02d}"
    values = None if is_template else load(text)[0]
    return values if isinstance(values, (dict, list)) else text


def dump(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=2**30)


def scalar(text: str) -> Any:
    """Return what text without quotes stands for."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    return number(text) if _FLOAT.fullmatch(text) else text


def number(text: str) -> int | float:
    """Read `1e5` as an integer, since that serves an argument of either type."""
    whole = re.fullmatch(r"([-+]?[0-9]{1,9})[eE]\+?0?([1-9])", text)
    return int(whole[1]) * int(10 ** int(whole[2])) if whole else float(text)


@dataclass
class _Anchored:
    value: Any
    values: int
    characters: int
    levels: int


class _Builder:
    """Works on the parser's events, so that it stops as soon as a limit is passed."""

    def __init__(self, text: str) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._events: Any = yaml.parse(text, Loader=_PARSER)
        self._anchors: dict[str, _Anchored] = {}
        self._values = self._characters = self._deepest = 0

    def document(self) -> Any:
        next(self._events)
        if isinstance(next(self._events), yaml.StreamEndEvent):
            return None
        values = self._node(next(self._events), ())
        for event in self._events:  # a last "---" with nothing below it is harmless
            if isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
                raise TextError("A second document follows a `---`. Keep only one.", _line(event))
        return values

    def _node(self, event: Any, path: KeyPath) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if (known := self._anchors.get(event.anchor or "")) is None:
                raise TextError(
                    f"The alias *{event.anchor} has no finished &{event.anchor} above it. If it "
                    "is text, put it in quotes.",
                    _line(event),
                )
            self._count(event, known.values, known.characters, len(path) + known.levels)
            return copy.deepcopy(known.value)

        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._count(event, 1, len(getattr(event, "value", "")), len(path))
        tag = (event.tag or "").removeprefix(_TAGS)
        if tag not in ("", "!", "str", "int", "float", "bool", "null", "seq", "map"):
            raise TextError(
                f"The tag {event.tag.replace(_TAGS, '!!')} is not supported. Write plain values, "
                "and class_path for an object.",
                _line(event),
            )
        if isinstance(event, yaml.ScalarEvent):
            is_text = tag in ("!", "str") or (event.style and not tag)
            value = event.value if is_text else scalar(event.value)
            value = float(value) if tag == "float" and isinstance(value, int) else value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(path)
        else:
            value = self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(
                value,
                self._values - values,
                self._characters - characters,
                self._deepest - len(path),
            )
        self._deepest = max(self._deepest, deepest)
        return value

    def _sequence(self, path: KeyPath) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self.lines[*path, len(items)] = _line(event)
            items.append(self._node(event, (*path, len(items))))
        return items

    def _mapping(self, path: KeyPath) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key, line = self._node(event, (*path, None)), _line(event)
            if isinstance(key, (dict, list)):
                raise TextError("A key must be a word. Put text with braces in quotes.", line)
            if key is None or isinstance(key, bool):  # an argument may be called "on"
                key = getattr(event, "value", key)
            if key in own:
                first = self.lines[*path, key]
                raise TextError(f"{key} is given twice, here and in line {first}.", line)
            self.lines[*path, key] = line
            if key != "<<":
                own[key] = self._node(next(self._events), (*path, key))
                continue
            bases = self._node(next(self._events), (*path, key))
            for base in bases if isinstance(bases, list) else [bases]:
                if not isinstance(base, dict):
                    raise TextError("<< merges keys, so it needs an alias of a section.", line)
                merged = base | merged
        return merged | own

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        expanded = " with its aliases written out" if self._anchors else ""
        if depth > MAX_DEPTH:
            raise TextError(_TOO_DEEP, _line(event))
        if self._values > MAX_VALUES:
            cause = f"It has more than the limit of {MAX_VALUES} values{expanded}."
            raise TextError(cause, _line(event))
        if self._characters > MAX_BYTES:
            cause = f"It is larger than the limit of {MAX_BYTES} bytes{expanded}."
            raise TextError(cause, _line(event))


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> TextError:
    # For an unclosed quote or bracket, the line where it opens says more than the file's end.
    context = error.context or ""
    opened = any(part in context for part in ("quoted", "flow", "simple key"))
    mark = (opened and error.context_mark) or error.problem_mark
    line = mark.line if mark else 0
    if "nesting depth" in (error.problem or ""):  # libyaml looks ahead, and has a limit of its own
        return TextError(_TOO_DEEP, line + 1)
    written = "".join(text.split("\n")[line : line + 1])
    advice = "Check the indentation, and put text with `:`, `#`, brackets or braces in quotes."
    if re.match(r" *\t", written):
        advice = "Indent with spaces, not tabs."
    elif re.match(r" *\w+:\S", "".join(text.split("\n")[max(line - 1, 0) : line])):
        advice = "In the line above, the colon needs a space after it."
    elif "quoted" in context and "\\" in written:
        advice = "Put a path with backslashes in single quotes."
    cause = " ".join(filter(None, [error.problem, context]))
    return TextError(f"This is not valid YAML: {cause}. {advice}", line + 1)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        stays_text = isinstance(scalar(text), str) and text.isprintable()
        return self.represent_scalar(f"{_TAGS}str", text, None if stays_text else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
