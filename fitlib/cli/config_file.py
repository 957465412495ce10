"""From YAML or JSON to plain values and back, within limits, with the line of each key."""

import enum
import json
import math
import pathlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import yaml

from fitlib.cli.mistakes import ConfigError, Setting
from fitlib.process.console import shorten
from fitlib_strategies.io import storage

if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader
else:
    from yaml import CSafeLoader as SafeLoader


MAX_BYTES = 2**20
MAX_DEPTH = 32
#: The keys, values and list items of a config, with each alias counted as what it stands for.
MAX_VALUES = 50_000

#: How jsonargparse begins the text that it writes in the place of an object.
OBJECT = "Unable to serialize instance"

KeyPath = tuple[Any, ...]

_WORDS = {"": None, "~": None, "null": None, ".inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_WORDS |= {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Not YAML 1.1's, where 010 is 8, 1:30 is 90 and 1e-3 is text.
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,99}|0x[0-9a-fA-F]{1,99})")
_DIGITS = "[0-9]+(_[0-9]+)*"
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(?=[.eE])(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?[0-9]+)?")
_TAGS = "tag:yaml.org,2002:"
_TOO_DEEP = f"It nests deeper than the limit of {MAX_DEPTH} levels."
#: The likely fix, by a word in PyYAML's error.
_ADVICE = {
    "any token|tab": "Indent with spaces, not tabs. Put text that begins with `, @ or % in quotes.",
    "nesting depth": _TOO_DEEP,
    "escape": "Put a path with backslashes in single quotes.",
    "alias": "If it is text that begins with *, put it in quotes.",
    "mapping values": "Check the indentation, and that the colon in the line above has an "
    "ordinary space after it. Put text with a colon in quotes.",
    "": "Check the indentation, and put text with `:`, `#`, brackets or braces in quotes.",
}


class TextError(ValueError):
    """The text cannot be read as a config."""

    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line


@dataclass
class ConfigFile:
    name: str
    values: Any
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def place(self, path: KeyPath) -> str:
        """Name the file and the line. What `<<` has brought in has the line of its section."""
        known = (self.lines.get(path[:length]) for length in range(len(path), 0, -1))
        line = next(filter(None, known), None)
        return shorten(self.name) + (f":{line}" if line else "")

    def settings(
        self, value: Any, path: KeyPath = (), key: KeyPath = (), owner: str = ""
    ) -> Iterator[Setting]:
        """List the value at `path` in this file, which sets `key`, and all that is inside it."""
        owner = str(value.get("class_path", owner)) if isinstance(value, dict) else owner
        yield Setting(key, value, self.place(path), owner)
        if isinstance(value, (dict, list)):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self.settings(item, (*path, name), (*key, name), owner)


def read_config(path: str, text: str | None = None) -> ConfigFile:
    """Read the file at `path`, or else `text`, of which `path` is then only the name."""
    try:
        data = _bytes_at(path) if text is None else text.encode(errors="surrogatepass")
        if not data.strip():
            raise TextError("The file is empty.", 1)
        if len(data) <= MAX_BYTES:
            return ConfigFile(path, *(_load_json if path.lower().endswith(".json") else load)(data))
        cause = f" It is larger than the limit of {MAX_BYTES} bytes for a config."
    except TextError as error:
        cause = f"{error.line}: {error}"
    except FileNotFoundError:
        cause = " There is no such config or run folder."
    except (OSError, ValueError) as error:
        cause = f" Cannot read the config: {getattr(error, 'strerror', None) or error}."
    raise ConfigError(f"{shorten(path)}:{cause}")


def _bytes_at(path: str) -> bytes:
    found, name = storage.filesystem(path)
    with open(name, "rb") if storage.is_local(path) else found.open(name, "rb") as file:
        return file.read(MAX_BYTES + 1)


def _load_json(data: bytes) -> tuple[Any, dict[KeyPath, int]]:
    """JSON's parser gives the values, and YAML's the lines, the limits and the doubled keys."""
    try:
        text = data.decode(json.detect_encoding(data))
        values = json.loads(text, parse_float=number)
    except UnicodeError as error:
        raise ValueError(f"{error}. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        advice = "JSON has no comments, single quotes or trailing commas."
        raise TextError(f"This is not valid JSON: {error.msg}. {advice}", error.lineno) from None
    except RecursionError:
        return load(data)  # it names the limit
    # YAML has no surrogate pairs, allows fewer characters, and wants the colon in its key's line.
    text = re.sub(r"(?i)(?<=\\u)d|[\t\x7f-\x9f\u2028\u2029]", lambda c: " 4"[c[0].isalpha()], text)
    return values, load(re.sub(r'"(\s+):', r'":\1', text))[1]


def load(text: str | bytes) -> tuple[Any, dict[KeyPath, int]]:
    """Return the values, and the line of each key and list item."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    try:
        _check_depth(data)
        documents = [each for each in yaml.compose_all(data, _Loader) if each.value != ""]
        if documents[1:]:
            raise TextError(
                "A second document follows a `---`. Keep only one.", _line(documents[1])
            )
        lines = _lines(documents[0]) if documents else {}
        return _Loader("").construct_object(documents[0]) if documents else None, lines
    except yaml.reader.ReaderError as error:
        cause = f"This is not text that YAML allows: {error.reason}. Save the file as UTF-8."
        raise TextError(cause, data.count(b"\n", 0, error.position) + 1) from None
    except yaml.MarkedYAMLError as error:
        # For an unclosed quote or bracket, the line where it opens says more than the file's end.
        is_open = re.search("quoted|flow|simple key", error.context or "")
        mark: Any = (is_open and error.context_mark) or error.problem_mark
        cause = " ".join(filter(None, [error.problem, error.context]))
        advice = next(fix for words, fix in _ADVICE.items() if re.search(words, cause))
        raise TextError(f"This is not valid YAML: {cause}. {advice}", mark.line + 1) from None


def load_value(text: str) -> Any:
    """Read what jsonargparse hands over: a whole config, or any text that may be a value."""
    text = text.removeprefix("\ufeff")
    if "\n" not in text and not text.lstrip().startswith(("[", "{")):
        return scalar(text) if text else text  # "# 1" and "a: b" are text here
    is_template = re.fullmatch(r"\{[^\s\"']+\}", text)  # such as "{epoch:02d}"
    values = None if is_template else load(text)[0]
    return values if isinstance(values, (dict, list)) else text


def dump(values: Any) -> str:
    """An object becomes text that begins with `OBJECT`."""
    return str(yaml.dump(values, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=2**30))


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


class _Loader(SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_plain = kind is yaml.ScalarNode and implicit[0] and value != "<<"
        return "plain" if is_plain else super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """Build each alias anew, since jsonargparse changes values in place."""
        match node.id, node.tag.removeprefix(_TAGS):
            case "mapping", "map":
                return self.construct_mapping(node)
            case "sequence", "seq":
                return self.construct_sequence(node)
            case "scalar", "str" | "merge":
                return node.value
            case "scalar", "float" if isinstance(scalar(node.value), int):
                return float(scalar(node.value))
            case "scalar", "plain" | "int" | "float" | "bool" | "null":
                return scalar(node.value)
        cause = f"The tag {node.tag.replace(_TAGS, '!!')} is not supported."
        raise TextError(f"{cause} Write plain values, and class_path for an object.", _line(node))


def _check_depth(data: bytes) -> None:
    """Look before composing, which recurses in C."""
    depth = 0
    for event in yaml.parse(data, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH + 1:
            raise TextError(_TOO_DEEP, _line(event))


def _lines(document: yaml.Node) -> dict[KeyPath, int]:
    """Find the lines, and stop as soon as the values, with aliases written out, pass a limit."""
    lines: dict[KeyPath, int] = {}
    size = 0
    for count, (path, node) in enumerate(_walk(document, ()), 1):
        line = lines.setdefault(path, _line(node))
        text = node.value if isinstance(node, yaml.ScalarNode) else ""
        if node.tag == "plain" and re.match(r"([\w.-]+:)?\xa0", text):  # it would pass for a letter
            raise TextError("This line has a no-break space, as text from a web page does.", line)
        if len(path) > MAX_DEPTH:
            raise TextError(_TOO_DEEP, lines[path[:1]])
        if count > MAX_VALUES or (size := size + len(text)) > MAX_BYTES:
            limit = f"{MAX_VALUES} values" if count > MAX_VALUES else f"{MAX_BYTES} bytes"
            cause = f"It has more than the limit of {limit} with its aliases written out."
            raise TextError(cause, lines[path[:1]])
    return lines


def _walk(node: yaml.Node, path: KeyPath) -> Iterator[tuple[KeyPath, yaml.Node]]:
    """Give each node with its path. A key comes before its value, and has the same path."""
    yield path, node
    seen: dict[Any, int] = {}
    for index, item in enumerate(node.value if isinstance(node, yaml.SequenceNode) else ()):
        yield from _walk(item, (*path, index))
    for key, item in node.value if isinstance(node, yaml.MappingNode) else ():
        if not isinstance(key, yaml.ScalarNode):
            raise TextError("A key must be a word. Put text with braces in quotes.", _line(key))
        if key.value.lower() in _WORDS:  # an argument may be called "on"
            key.tag = f"{_TAGS}str"
        name = scalar(key.value) if key.tag == "plain" else key.value
        if name in seen:
            raise TextError(f"{name} is given twice, here and in line {seen[name]}.", _line(key))
        seen[name] = _line(key)
        yield (*path, name), key
        yield from _walk(item, (*path, name))


def _line(part: Any) -> int:
    return int(part.start_mark.line) + 1


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        stays_text = isinstance(scalar(text), str) and text.isprintable()
        return self.represent_scalar(f"{_TAGS}str", text, None if stays_text else '"')

    def represent_other(self, value: Any) -> yaml.ScalarNode:
        if isinstance(value, (pathlib.PurePath, enum.Enum)):
            return self.represent_text(value.name if isinstance(value, enum.Enum) else str(value))
        return self.represent_text(f"{OBJECT} {value}")


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(None, _Dumper.represent_other)
