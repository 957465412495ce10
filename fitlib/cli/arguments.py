"""A parsed config as plain values: the parameter that each goes to, and what cannot be saved."""

import contextlib
import inspect
import pkgutil
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from fitlib.cli.config_file import OBJECT, ConfigFile, dump, load
from fitlib.cli.mistakes import Setting
from fitlib.recording.secrets import MARK, hide


@dataclass(frozen=True)
class Argument:
    #: Such as `("model", "width")`.
    names: tuple[str, ...]
    parameter: inspect.Parameter
    #: The function that takes it, and the class path of its object.
    function: Any
    owner: str
    #: The values of all arguments of that object.
    beside: dict[str, Any]

    @property
    def value(self) -> Any:
        return self.beside[self.parameter.name]


class Resolved:
    """A parsed config, with every default written out."""

    def __init__(self, parser: ArgumentParser, config: Namespace) -> None:
        with allowing_objects():
            text = parser.dump(config, "fitlib", skip_unset=False, skip_validation=True)
        self.values: dict[str, Any] = load(text)[0]
        self.settings = list(ConfigFile("", self.values).settings(self.values))
        sections = getattr(parser, "sections", {})
        self.arguments = [a for each in self.settings[1:] for a in _arguments_of(each, sections)]

    def objects(self) -> set[str]:
        """Name the keys that have an object other than their parameter's default."""
        return {
            ".".join(each.names)
            for each in self.arguments
            if _holds_object(each.value)
            if as_written(each.value) != as_written(each.parameter.default)
        }

    def for_saving(self) -> dict[str, Any]:
        """Hide credentials, and leave out each argument that holds an object. Call it last."""
        for each in [each for each in self.arguments if _holds_object(each.value)]:
            del each.beside[each.parameter.name]
        saved: dict[str, Any] = hide(_without_objects(self.values), MARK)
        return saved


@contextlib.contextmanager
def allowing_objects() -> Iterator[None]:
    """jsonargparse warns of each object that it writes as text."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*Unable to serialize")
        yield


def as_written(value: Any) -> str:
    """Return text that is the same for a value, its copies and its resolved form."""
    return re.sub(r" at 0x\w+", "", dump(value))


def _arguments_of(setting: Setting, sections: dict[str, Any]) -> Iterator[Argument]:
    if not isinstance(given := setting.value, dict):
        return
    kind = None if setting.key[1:] else sections.get(setting.key[0])
    try:
        if "class_path" in given and isinstance(given.get("init_args"), dict):
            kind, given = pkgutil.resolve_name(str(given["class_path"])), given["init_args"]
        function: Any = kind.__init__ if isinstance(kind, type) else kind  # type: ignore[misc]
        declared = inspect.signature(function).parameters
    except (ImportError, AttributeError, TypeError, ValueError):  # a plain dict, or built-in code
        return
    for name in given:
        with contextlib.suppress(TypeError, ValueError):  # a key that is no identifier
            of_a_base = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            parameter = declared.get(name, of_a_base)
            yield Argument((*setting.names, name), parameter, function, setting.owner, given)


def _without_objects(value: Any) -> Any:
    if isinstance(value, dict):
        kept = [k for k, each in value.items() if isinstance(each, dict) or not _holds_object(each)]
        return {key: _without_objects(value[key]) for key in kept}
    return list(map(_without_objects, value)) if isinstance(value, list) else value


def _holds_object(value: Any) -> bool:
    """Whether a resolved value, short of the objects that it describes, has lost an object."""
    if isinstance(value, dict):
        return "class_path" not in value and any(map(_holds_object, value.values()))
    if isinstance(value, list):
        return any(map(_holds_object, value))
    return isinstance(value, str) and value.startswith(OBJECT)
