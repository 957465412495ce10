"""Ask for the values that a saved config could not hold: credentials and objects."""

import json
from collections.abc import Iterable
from typing import Any

from jsonargparse import ArgumentParser

from fitlib.cli.arguments import arguments_in, as_written, holds_object
from fitlib.cli.config_file import ConfigFile
from fitlib.cli.sources import Sources
from fitlib.recording.secrets import HIDDEN, MARK, hide, is_hidden
from fitlib.run_folder.folder import RunFolder

__all__ = ["LeftOut", "check_credentials", "for_saving", "objects_in"]

_RECORD = ".left_out.json"


class LeftOut:
    """A run's record of the keys that had objects. An older folder may have none."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def write(self, keys: Iterable[str]) -> None:
        self._folder.write(_RECORD, json.dumps(sorted(keys)))

    def read(self) -> list[str] | None:
        keys: list[str] | None = json.loads(self._folder.read(_RECORD) or "null")
        return keys


def objects_in(values: dict[str, Any], parser: ArgumentParser) -> set[str]:
    """Name the keys that have an object other than their parameter's default."""
    keys = {
        each.key
        for each in arguments_in(values, parser)
        if holds_object(each.value) and as_written(each.value) != as_written(each.parameter.default)
    }
    own = values.get("fitter") or values.get("trainer") or {}
    return keys | {f"fitter.{name}" for name, value in own.items() if holds_object(value)}


def for_saving(values: dict[str, Any], parser: ArgumentParser) -> dict[str, Any]:
    """Hide credentials, and leave out each argument that holds an object. It changes `values`."""
    for each in [each for each in arguments_in(values, parser) if holds_object(each.value)]:
        del each.beside[each.parameter.name]
    saved: dict[str, Any] = hide(_without_objects(values), MARK)
    return saved


def check_credentials(values: dict[str, Any], sources: Sources, has_record: bool) -> None:
    """Raise if a value that has lost its credential is still in force.

    In a run's folder without a record, nothing tells the user's own `***` from one that hides.
    """
    keys, given_again = set(is_hidden(values)), sources.overridden
    hidden = {
        (each.names, each.value)
        for each in ConfigFile("", values).settings(values, (), ())
        if isinstance(each.value, str) and HIDDEN in each.value
        if each.key in keys or not (has_record or ".".join(each.names) in given_again)
    }
    lost = {
        setting.names: setting
        for setting in sources.settings
        if isinstance(setting.value, str) and (setting.names, setting.value) in hidden
    }
    if lost:
        options = " and ".join(dict.fromkeys(f"--{'.'.join(names)}" for names in lost))
        cause = f"A credential was left out when it was saved. Give it again, with {options}."
        raise next(iter(lost.values())).mistake(cause)


def _without_objects(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {
            key: each
            for key, each in value.items()
            if isinstance(each, dict) or not holds_object(each)
        }
        return {key: _without_objects(each) for key, each in kept.items()}
    return list(map(_without_objects, value)) if isinstance(value, list) else value
