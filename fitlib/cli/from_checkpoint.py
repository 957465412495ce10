"""Let a checkpoint's hyperparameters stand in for the defaults of the model's arguments.

A default never stands in for them: what cannot be taken from the file has to be given.
"""

import enum
import os
import pathlib
import types
import typing
from collections import abc
from collections.abc import Iterable
from typing import Any

from fitlib.checkpoint.credentials import withheld
from fitlib.checkpoint.plain import alike
from fitlib.cli.arguments import Argument, Resolved, as_written
from fitlib.cli.config_file import ConfigFile
from fitlib.cli.mistakes import ConfigError
from fitlib.cli.sources import Sources
from fitlib.cli.stored import open_stored
from fitlib.module import FitModule
from fitlib.process.console import say, shorten
from fitlib.recording.parameters import as_given
from fitlib.recording.secrets import MARK, hide, is_hidden
from fitlib_strategies import CheckpointError

_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS = (list, tuple, dict, abc.Sequence, abc.Mapping, typing.Union, types.UnionType)


class FromCheckpoint:
    def __init__(self) -> None:
        self.path = ""
        #: What no config can hold. Only the model that is built shows whether it is its own.
        self.objects: dict[str, Any] = {}

    def fill_in(self, resolved: Resolved, sources: Sources) -> bool:
        """Add to `sources` what the checkpoint has for arguments left open. Say if it had any."""
        values, taken, refused = resolved.values, {}, []
        left_open = {
            each.names[1]: each
            for each in resolved.arguments
            if each.names[:-1] == ("model",) and not sources.settings.inside(each.names)
        }
        if values.get("ckpt_path") in (None, "last", "best") or not left_open:
            return False
        self.path = values["ckpt_path"]
        for name, value in _saved(self.path, values.get("weights_only"), left_open).items():
            argument = left_open[name]
            is_typed = _takes_only_plain_values(argument)
            if not _is_plain(value, is_typed):
                self.objects[name] = value
            elif is_hidden({name: as_given(value)}):
                if as_written({name: value}) != as_written(hide({name: argument.value}, MARK)):
                    refused.append(name)
            elif as_written(value) != as_written(argument.value):
                if is_typed or not _could_run_code(value):
                    taken[name] = value
                else:
                    refused.append(name)
        self._ask_for(refused, "it held a credential, or could name code to run")
        if taken:
            say(f"From the checkpoint: {', '.join(f'model.{name}' for name in taken)}.")
            model = {"init_args": taken} if "class_path" in values["model"] else taken
            sources.add(ConfigFile(self.path, {"model": model}))
        return bool(taken)

    def check(self, model: FitModule) -> None:
        built = withheld({k: v for k, v in model.hparams.items() if k in self.objects})
        others = [name for name, value in built.items() if not alike(self.objects[name], value)]
        self._ask_for(sorted(others), "it is an object, and not the default")

    def _ask_for(self, names: list[str], reason: str) -> None:
        if names:
            options = " and ".join(f"--model.{name}" for name in names)
            raise ConfigError(
                f"{shorten(self.path)}: The model cannot take {', '.join(names)} from this "
                f"checkpoint, since {reason}. Give {options}."
            )


def _saved(path: str, weights_only: bool | None, arguments: dict[str, Argument]) -> dict[str, Any]:
    try:
        contents = open_stored(path, weights_only is not False).contents
    except (CheckpointError, OSError):  # the Fitter says why
        return {}
    saved, holder = contents.get("hyper_parameters"), contents.get("hparams_name")
    if not isinstance(saved, dict):
        return {}
    if holder in arguments and holder not in saved:  # they came as one dict or dataclass
        known = arguments[holder].value or saved
        return {holder: {name: value for name, value in saved.items() if name in known}}
    return {name: value for name, value in saved.items() if name in arguments}


def _takes_only_plain_values(argument: Argument) -> bool:
    """Whether its annotation keeps jsonargparse from taking any text for a class path."""

    def is_plain(kind: Any) -> bool:
        origin, parts = typing.get_origin(kind), typing.get_args(kind)
        if origin in _CONTAINERS:
            return bool(parts) and all(map(is_plain, parts))
        is_named = isinstance(kind, enum.EnumMeta) or origin is typing.Literal
        return is_named or kind in (*_SCALARS, pathlib.Path, ...)

    try:
        hints = typing.get_type_hints(argument.function)
    except (NameError, TypeError):  # an annotation that exists only for type checkers
        return False
    return is_plain(hints.get(argument.parameter.name, Any))


def _is_plain(value: Any, is_typed: bool) -> bool:
    """Paths and enums go through a config as text, and only an annotation turns them back."""
    if type(value) in (list, tuple, dict):
        return all(_is_plain(each, is_typed) for each in _parts(value))
    return type(value) in _SCALARS or (is_typed and isinstance(value, (pathlib.Path, enum.Enum)))


def _could_run_code(value: Any) -> bool:
    """Whether jsonargparse might take it for a class path, or for a file or text with one."""
    if isinstance(value, (list, tuple, dict)):
        return any(map(_could_run_code, _parts(value)))
    if not isinstance(value, str):
        return False
    is_dotted = "." in value and all(part.isidentifier() for part in value.split("."))
    is_structure = "\n" in value or value.lstrip().startswith(("[", "{"))
    is_file = os.path.isfile(os.path.expanduser(value))
    return is_dotted or is_structure or is_file or "class_path" in value


def _parts(value: Any) -> Iterable[Any]:
    return value.items() if isinstance(value, dict) else value
