"""From a command line to a checked config."""

import argparse
import glob
import inspect
import os
import pkgutil
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jsonargparse import ArgumentError, Namespace

from fitlib.checkpoint.choosing import checkpoint_at, is_folder
from fitlib.cli import complaints, yaml_values
from fitlib.cli.command import RUNS, unknown_command
from fitlib.cli.config_file import ConfigFile, read_config
from fitlib.cli.mistakes import ConfigError, Setting, plain_names
from fitlib.cli.parser import FitArgumentParser
from fitlib.cli.saved_run import SavedRun
from fitlib.cli.saving import is_hidden, resolved_values
from fitlib.cli.sources import Sources
from fitlib.cli.stored import open_stored
from fitlib.process.console import say, warn
from fitlib_strategies import CheckpointError
from fitlib_strategies.io import storage

__all__ = ["ArgsType", "Request", "parse"]

ArgsType = Sequence[str] | Mapping[str, Any] | Namespace | None


@dataclass
class Request:
    """What was asked for, before any class is known."""

    command: str | None
    words: list[str]
    #: A config that a script has given in the place of words.
    values: dict[str, Any] | None = None
    run: SavedRun | None = None

    @classmethod
    def of(cls, args: Any, commands: Collection[str], program: str) -> "Request":
        """With no `commands`, none is expected."""
        if isinstance(args, (Mapping, argparse.Namespace)):
            values = args.as_dict() if isinstance(args, Namespace) else dict(args)
            named = [values["subcommand"]] if values.get("subcommand") else list(values)
            words = [word for word in named if word in commands][:1]
        else:
            values, words = None, [os.fspath(word) for word in args]
        command = _take_command(words, commands, program) if commands else None
        if not words or words[0].startswith("-"):
            return cls(command, words, values)
        if is_folder(words[0]):
            return cls(command, words[1:], values, SavedRun(words[0]))
        return cls(command, ["--config", *words], values)

    def gather(self, sources: Sources, default_files: Sequence[str]) -> None:
        for pattern in default_files if self.run is None else ():
            for path in sorted(glob.glob(os.path.expanduser(pattern))):
                sources.add(read_config(path))
        if self.run is not None:
            own = ("ckpt_path", "verbose", "return_predictions", "predictions_path")
            sources.add(read_config(self.run.config), leave_out=own)
        if self.values is not None:
            sources.add(ConfigFile("args", self.values))
        sources.add_words(self.words)
        paths = [each.value for each in sources.settings if each.names == ("ckpt_path",)]
        if self.run is not None and paths and paths[-1] not in (None, "null", "last", "best"):
            sources.arguments.append(f"--ckpt_path={storage.absolute(str(paths[-1]))}")  # from here


def _take_command(words: list[str], commands: Collection[str], program: str) -> str:
    """Remove the command from the words. Configs may come before it."""
    position = 0
    while words[position:] and words[position].partition("=")[0] in ("-c", "--config"):
        position += 1 if "=" in words[position] else 2
    word = words[position] if words[position:] else ""
    if word in commands:
        return words.pop(position)
    if word in ("-h", "--help"):
        listed = "".join(f"  {name:10}{RUNS.get(name, '')}\n" for name in commands)
        print(f"usage: {program} COMMAND [CONFIG | FOLDER] [--key value ...]\n\n{listed}")
        print("Each command has its own --help.")
        raise SystemExit(0)
    if word and not word.startswith("-"):
        raise unknown_command(word, list(commands))
    raise ConfigError(f"A command must come first. Choose from: {', '.join(commands)}.")


def parse(parser: FitArgumentParser, sources: Sources, run: SavedRun | None) -> Namespace:
    try:
        config = _parsed(parser, sources)
    except ConfigError as error:
        raise ConfigError(f"{error}{run.advice(str(error)) if run else ''}") from error.__cause__
    values = resolved_values(parser, config)
    if run is None and (saved := _from_checkpoint(values, sources)):
        sources.add(ConfigFile(values["ckpt_path"], saved))
        config = _parsed(parser, sources)
        values = resolved_values(parser, config)
    resolved = list(ConfigFile("", values).settings(values, (), ()))[1:]
    _check_credentials(resolved, sources)
    _check_nulls(resolved, sources, parser)
    return config


def _parsed(parser: FitArgumentParser, sources: Sources) -> Namespace:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"(?s).*Unable to serialize")
            config: Namespace = parser.parse_args(sources.arguments)
    except ArgumentError as error:
        raise complaints.explain(str(error), sources.settings) from error
    config.pop("config", None)
    return config


def _from_checkpoint(values: dict[str, Any], sources: Sources) -> dict[str, Any]:
    """Return the model's hyperparameters in the checkpoint that the config leaves open."""
    path, model = values.get("ckpt_path"), values.get("model") or {}
    arguments = model.get("init_args", {}) if "class_path" in model else model
    left_open = [name for name in arguments if not sources.mentions("model", name)]
    if path in (None, "last", "best") or not left_open:
        return {}
    try:
        saved = open_stored(checkpoint_at(path, best=False)).contents.get("hyper_parameters")
    except (CheckpointError, OSError):  # the Fitter says why, or opens it with weights_only=False
        return {}
    other = {
        name: value
        for name, value in (saved.items() if isinstance(saved, dict) else ())
        if name in left_open and _is_plain(value)
        if yaml_values.dump(value) != yaml_values.dump(arguments[name])
    }
    taken = {name: value for name, value in other.items() if not _could_run_code(value)}
    for name in other.keys() - taken.keys():
        warn(
            f"The checkpoint has {name}={other[name]!r}, which could name code to run, so it is "
            f"not taken over. To use it, give --model.{name}."
        )
    if not taken:
        return {}
    say(f"From the checkpoint: {', '.join(f'model.{name}' for name in taken)}.")
    return {"model": {"init_args": taken} if "class_path" in model else taken}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str)


def _could_run_code(value: Any) -> bool:
    """Whether jsonargparse might take it for a class path, or for a file or text with one."""
    if isinstance(value, (list, tuple, dict)):
        return any(map(_could_run_code, value.items() if isinstance(value, dict) else value))
    if not isinstance(value, str):
        return False
    is_dotted = "." in value and all(part.isidentifier() for part in value.split("."))
    is_structure = "\n" in value or value.lstrip().startswith(("[", "{"))
    return (
        is_dotted
        or is_structure
        or "class_path" in value
        or os.path.isfile(os.path.expanduser(value))
    )


def _check_credentials(resolved: list[Setting], sources: Sources) -> None:
    hidden = [
        (each.names, each.value) for each in resolved if is_hidden(each.names[-1], each.value)
    ]
    for setting in sources.settings:
        if (setting.names, setting.value) in hidden:
            raise setting.mistake("A credential was left out when it was saved. Give it again.")


def _check_nulls(resolved: list[Setting], sources: Sources, parser: FitArgumentParser) -> None:
    """jsonargparse lets null pass for any type, and uses it for a missing unannotated argument."""
    for each in resolved:
        if not isinstance(each.value, dict) or each.names == ("fitter",):  # it checks its own
            continue
        kind, arguments = None if each.key[1:] else parser.sections.get(each.key[0]), each.value
        if "class_path" in each.value and "init_args" in each.value:
            kind, arguments = _imported(each.value["class_path"]), each.value["init_args"]
        for parameter in _parameters(kind):
            if not isinstance(arguments, dict) or arguments.get(parameter.name, "") is not None:
                continue
            annotation, key = parameter.annotation, ".".join((*each.names, parameter.name))
            if sources.mentions(key):
                name = getattr(annotation, "__name__", annotation)
                refused = parameter.default is not None and name in ("bool", "int", "float", "str")
            else:
                refused = annotation is parameter.empty and parameter.default is parameter.empty
            if refused:
                cause = f"It needs a value for {parameter.name}."
                raise complaints.mistake_at(plain_names([key]), cause, sources.settings, each.owner)


def _imported(class_path: Any) -> Any:
    try:
        return pkgutil.resolve_name(str(class_path))
    except (ImportError, AttributeError, ValueError):  # a plain dict may have such keys too
        return None


def _parameters(kind: Any) -> list[inspect.Parameter]:
    function = kind.__init__ if isinstance(kind, type) else kind  # type: ignore[misc]
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # it is no function, or a built-in one
        return []
