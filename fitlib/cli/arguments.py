"""A parsed config as plain values, and the parameter of a constructor that each of them goes to."""

import inspect
import pkgutil
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from fitlib.cli import yaml_values
from fitlib.cli.config_file import ConfigFile

__all__ = ["Argument", "arguments_in", "as_written", "holds_object", "resolved_values"]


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
    def key(self) -> str:
        return ".".join(self.names)

    @property
    def value(self) -> Any:
        return self.beside[self.parameter.name]


def resolved_values(parser: ArgumentParser, config: Namespace) -> dict[str, Any]:
    """Return the config as plain values, with every default written out."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*Unable to serialize")
        text = parser.dump(config, "fitlib", skip_unset=False, skip_validation=True)
    return dict(yaml_values.load(text)[0])


def arguments_in(values: dict[str, Any], parser: ArgumentParser) -> Iterator[Argument]:
    """List the arguments of each object in `resolved_values`, the Fitter's own aside."""
    for each in ConfigFile("", values).settings(values, (), ()):
        if not isinstance(each.value, dict) or each.names in ((), ("fitter",)):
            continue
        kind = None if each.key[1:] else getattr(parser, "sections", {}).get(each.key[0])
        given = each.value
        if "class_path" in given and isinstance(given.get("init_args"), dict):
            kind, given = _imported(given["class_path"]), given["init_args"]
        function = kind.__init__ if isinstance(kind, type) else kind  # type: ignore[misc]
        declared = _parameters(function)
        for name in given if declared else ():
            parameter = declared.get(name) or _passed_on(name)
            if parameter is not None:
                yield Argument((*each.names, name), parameter, function, each.owner, given)


def holds_object(value: Any) -> bool:
    """Whether a resolved value, short of the objects that it describes, has lost an object."""
    if isinstance(value, dict):
        return "class_path" not in value and any(map(holds_object, value.values()))
    if isinstance(value, list):
        return any(map(holds_object, value))
    return isinstance(value, str) and value.startswith(yaml_values.OBJECT)


def as_written(value: Any) -> str:
    """Return text that is the same for a value, its copies and its resolved form."""
    return re.sub(r" at 0x\w+", "", yaml_values.dump_any(value))


def _passed_on(name: Any) -> inspect.Parameter | None:
    """Stand in for a parameter of a base class, which gets it through `**kwargs`."""
    try:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
    except (TypeError, ValueError):
        return None


def _imported(class_path: Any) -> Any:
    try:
        return pkgutil.resolve_name(str(class_path))
    except (ImportError, AttributeError, ValueError):  # a plain dict may have such keys too
        return None


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # it is no function, or a built-in one
        return {}
