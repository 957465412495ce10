"""Gather configs and overrides, in order, and have jsonargparse check them.

The files are read here and not by it, so that they are decoded, limited and translated alike, and
so that the place of each setting is known.
"""

import contextlib
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from jsonargparse import ArgumentError, Namespace

from fitlib.cli import checks
from fitlib.cli.arguments import Resolved, allowing_objects
from fitlib.cli.config_file import (
    OBJECT,
    ConfigFile,
    KeyPath,
    TextError,
    dump,
    load_value,
    read_config,
)
from fitlib.cli.mistakes import ConfigError, Setting, Settings, plain_names
from fitlib.cli.parser import FitArgumentParser
from fitlib.cli.saved_run import SavedRun
from fitlib.compat.configs import FITTER_KEYS, translated, translated_text
from fitlib.recording.secrets import is_hidden, remember
from fitlib_strategies.io import storage
from fitlib_strategies.secrets import HIDDEN

MAX_INCLUDES = 8

_CLASS_NAME = re.compile(r"(\w+\.)*[A-Z]\w*")
_FITTER_PARTS = {("fitter", name) for name in ("callbacks", "logger", "plugins", "strategy")}
#: What a saved run's config has for the command that started it.
_OF_A_COMMAND = ("ckpt_path", "verbose", "return_predictions", "predictions_path")


class Sources:
    """Later ones override earlier ones. A saved run's config is the first."""

    def __init__(
        self,
        parser: FitArgumentParser,
        command: str | None,
        commands: Collection[str],
        run: SavedRun | None,
    ) -> None:
        self.settings = Settings()
        self._words: list[str] = []
        self._parser, self._command, self._commands, self._run = parser, command, commands, run
        self._fitter_key = next(key for key in FITTER_KEYS if key in parser.sections)
        #: The keys whose value may be the name of a file that holds it.
        self._objects = {plain_names([key]) for key in parser.sections} | _FITTER_PARTS
        self._fixed = {plain_names([key]) for key in parser.sections.keys() - parser.choices}
        if run is not None:
            self.add(run.read_config(), leave_out=_OF_A_COMMAND)
        self._saved = len(self.settings)

    @property
    def overridden(self) -> set[str]:
        """The keys that are given on top of a saved run's config, and those that hold them."""
        given = {setting.names for setting in self.settings[self._saved :]}
        return {".".join(names[: n + 1]) for names in given for n in range(len(names))}

    def add(self, file: ConfigFile, leave_out: Collection[str] = (), depth: int = 0) -> None:
        """Take a config: first the file that it builds on, and last its command's own section."""
        values = {} if file.values is None else file.values
        if not isinstance(values, dict):
            raise ConfigError(
                f"{file.place(())}: A config has keys such as `model:` and `fitter:`, but this "
                f"is {'a list' if isinstance(values, list) else 'one value'}."
            )
        if "config" in values:
            setting = Setting(("config",), values["config"], file.place(("config",)))
            if not isinstance(setting.value, str):
                raise setting.mistake("It takes the name of the config that this one builds on.")
            if depth == MAX_INCLUDES:
                raise setting.mistake(f"Configs build on others past the limit of {depth} files.")
            self.add(read_config(_beside(file, setting.value)), leave_out, depth + 1)
        skipped = {*self._commands, *leave_out, "config", "subcommand"}
        self._add_keys(file, {k: v for k, v in values.items() if k not in skipped}, ())
        if self._command is not None and isinstance(values.get(self._command), dict):
            self._add_keys(file, values[self._command], (self._command,))

    def add_values(self, values: dict[str, Any]) -> None:
        """Take the config that a script has given in the place of words."""
        for each in (file := ConfigFile("args", values)).settings(values):
            if not isinstance(each.value, (dict, list, str)) and OBJECT in dump(each.value):
                kind = type(each.value).__name__
                raise each.mistake(f"A config cannot hold a {kind} object. Give its class_path.")
        self.add(file)

    def add_words(self, words: Sequence[str]) -> None:
        """Take the command line after the command."""
        waiting = list(words)
        while waiting:
            word = waiting.pop(0)
            option, equals, value = word.partition("=")
            has_value = bool(equals) or bool(waiting and not re.match(r"-[^\d.]", waiting[0]))
            if not (option.startswith("--") or option == "-c"):
                self._words.append(word)
            elif not has_value:
                self.settings.append(Setting((option[2:],), None, "command line"))
                self._words.append(f"--{self._renamed(option[2:])}" if option[2:] else word)
            else:
                self._add_option(option, value if equals else waiting.pop(0), joined=bool(equals))
        paths = [each.value for each in self.settings.inside(["ckpt_path"])]
        if self._run is not None and paths and paths[-1] not in (None, "null", "last", "best"):
            self._words.append(f"--ckpt_path={storage.absolute(str(paths[-1]))}")  # from here

    def parse(self) -> tuple[Namespace, Resolved]:
        try:
            with allowing_objects():
                config = self._parser.parse_args(self._words)
        except ArgumentError as error:
            mistake = str(checks.explain(error, self.settings))
            raise ConfigError(mistake + (self._run.advice(mistake) if self._run else "")) from error
        config.pop("config", None)
        resolved = Resolved(self._parser, config)
        remember(resolved.values)
        return config, resolved

    def check_credentials(self, resolved: Resolved) -> None:
        """Raise if a value that has lost its credential is still in force.

        In a run's folder without a record, nothing tells the user's own `***` from one that hides.
        """
        keys, given_again = set(is_hidden(resolved.values)), self.overridden
        has_record = self._run is None or self._run.objects is not None
        hidden = [
            (each.names, each.value)
            for each in resolved.settings
            if isinstance(each.value, str) and HIDDEN in each.value
            if each.key in keys or not (has_record or ".".join(each.names) in given_again)
        ]
        lost = {each.names: each for each in self.settings if (each.names, each.value) in hidden}
        if lost:
            options = " and ".join(f"--{'.'.join(names)}" for names in lost)
            cause = f"A credential was left out when it was saved. Give it again, with {options}."
            raise next(iter(lost.values())).mistake(cause)

    def check_nulls(self, resolved: Resolved) -> None:
        """jsonargparse lets null pass for any type, and for a missing unannotated argument."""
        for each in resolved.arguments:
            if each.value is not None or each.names[:-1] == ("fitter",):  # it checks its own
                continue
            parameter, annotation = each.parameter, each.parameter.annotation
            if self.settings.inside(each.names):
                name = getattr(annotation, "__name__", annotation)
                refused = parameter.default is not None and name in ("bool", "int", "float", "str")
            else:
                refused = annotation is parameter.empty and parameter.default is parameter.empty
            if refused:
                cause = f"It needs a value for {parameter.name}."
                raise self.settings.mistake(each.names, cause, each.owner)

    def _add_option(self, option: str, value: str, joined: bool) -> None:
        key = option[2:]
        if option in ("-c", "--config"):
            is_inline = value.lstrip().startswith("{") or "\n" in value
            self.add(read_config("--config", value) if is_inline else read_config(value))
        elif self._names_file((key,), value):
            self._add_keys(ConfigFile("", None), {key: value}, ())
        else:
            owners = [each.owner for each in self.settings if each.names == plain_names([key])[:-1]]
            owner = value if _CLASS_NAME.fullmatch(value) else next(reversed(owners), "")
            self.settings.append(Setting((key,), value, "command line", owner))
            with contextlib.suppress(TextError):  # the parts of a list or an object
                line = ConfigFile("command line", load_value(value))
                self.settings += list(line.settings(line.values, (), (key,)))[1:]
            option, value = f"--{self._renamed(key)}", translated_text(key, value)
            # argparse would take -1e-3 for an option, and an option may take several words.
            whole = joined or value.startswith("-")
            self._words += [f"{option}={value}"] if whole else [option, value]

    def _add_keys(self, file: ConfigFile, values: dict[Any, Any], at: KeyPath) -> None:
        if all(key in values for key in FITTER_KEYS):
            place = file.place((*at, "trainer"))
            raise ConfigError(f"{place}: trainer: It is another name for fitter. Keep one of them.")
        result = {}
        for key, value in values.items():
            if value is None and plain_names([key]) in self._fixed:
                continue  # a section whose lines are all commented out
            value = self._with_files(file, value, (*at, key), (str(key),))
            if plain_names([key]) in self._fixed and not isinstance(value, dict):
                raise ConfigError(f"{file.place((*at, key))}: {key}: It takes keys with values.")
            result[self._renamed(str(key))] = translated(value, key)
        self._words.append(f"--config={dump(result)}")

    def _with_files(self, file: ConfigFile, value: Any, path: KeyPath, key: KeyPath) -> Any:
        """Note a value's settings, and put each file that it names in that name's place."""
        if self._names_file(key, value):
            file = read_config(_beside(file, value))
            value, path = file.values, ()
        if plain_names(key) == ("fitter",) and isinstance(value, dict):
            self.settings.append(next(file.settings(value, path, key)))
            return {k: self._with_files(file, v, (*path, k), (*key, k)) for k, v in value.items()}
        self.settings += file.settings(value, path, key)
        return value

    def _names_file(self, key: KeyPath, value: Any) -> bool:
        is_name = isinstance(value, str) and value.lower().endswith((".yaml", ".yml", ".json"))
        return is_name and plain_names(key) in self._objects

    def _renamed(self, key: str) -> str:
        return re.sub(rf"^({'|'.join(FITTER_KEYS)})(?=\.|$)", self._fitter_key, key)


def _beside(file: ConfigFile, name: str) -> str:
    """Find a file that a config names: beside it, unless only the working directory has it."""
    if not file.name or not storage.is_local(name) or os.path.isabs(os.path.expanduser(name)):
        return name
    path = storage.join(storage.parent(file.name), name)
    return name if storage.exists(name) and not storage.exists(path) else path
