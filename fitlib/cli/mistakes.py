"""Say which setting an error is about, and end the program without a traceback."""

import contextlib
import functools
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fitlib.compat.configs import FITTER_KEYS
from fitlib.recording.secrets import hide
from fitlib_strategies import CheckpointError, RankError
from fitlib_strategies.secrets import HIDDEN, scrub

#: The keys with which a config describes an object.
OF_AN_OBJECT = ("class_path", "init_args", "dict_kwargs", "prior_init_args")

_DELIBERATE = (ValueError, TypeError, OSError, ImportError, CheckpointError, RankError)
#: All objects of a config but the Fitter are built by these, some once training has begun.
_BUILDERS = {"fitlib.cli.optimizers", "fitlib.cli.parser"}
_FRAMEWORK = ("fitlib", "fitlib_strategies", "jsonargparse", "contextlib")


class ConfigError(ValueError):
    """A mistake in a config or on the command line. The message says where it is."""


@dataclass(frozen=True)
class Setting:
    """A value as the user gave it, with its file and line."""

    key: tuple[Any, ...]
    value: Any
    place: str
    #: The class path of the object that it belongs to.
    owner: str = ""

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return plain_names(self.key)

    def belongs_to(self, class_path: str) -> bool:
        return self.owner.rpartition(".")[2] == class_path.rpartition(".")[2]

    def mistake(self, cause: str) -> ConfigError:
        parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.key)
        if not isinstance(self.value, (dict, list)) and self.names:
            text = str(self.value)  # a message may quote it
            if text and hide({self.names[-1]: text}) == {self.names[-1]: HIDDEN}:
                cause = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", HIDDEN, cause)
        return ConfigError(scrub(f"{self.place}: {''.join(parts).removeprefix('.')}: {cause}"))


def plain_names(key: Sequence[Any]) -> tuple[str, ...]:
    """Reduce a key to what all its spellings share: `("fitter", "callbacks", "patience")`."""
    parts = (name.rstrip("+") for part in key if isinstance(part, str) for name in part.split("."))
    names = [name for name in parts if name not in OF_AN_OBJECT]
    return ("fitter", *names[1:]) if names and names[0] in FITTER_KEYS else tuple(names)


class Settings(list[Setting]):
    """All that the user gave. Later ones override earlier ones."""

    def inside(self, key: Sequence[Any]) -> list[Setting]:
        """List those of this key and of its parts."""
        names = plain_names(key)
        return [each for each in self if each.names[: len(names)] == names]

    def mistake(
        self, names: tuple[str, ...], cause: str, owner: str = "", got: Any = ...
    ) -> ConfigError:
        """Name the last setting of this key or of a part of it, or else of the closest around it.

        The items of a list share a key. There, the value that was `got` and the class decide.
        """

        def fit(each: Setting) -> tuple[int, ...]:
            return (
                -abs(len(each.names) - len(names)),
                str(each.value) == str(got),
                each.belongs_to(owner),
                each.key[-1] not in OF_AN_OBJECT,
            )

        # An object may stand under a name of the user's, in a dict.
        further = [each for each in self.inside(names[:-1]) if each.names[-1:] == names[-1:]]
        further = [each for each in further if owner and each.belongs_to(owner)]
        around = [each for each in self if each.names and each.names == names[: len(each.names)]]
        if found := (self.inside(names) if names else []) or further or around:
            return max(reversed(found), key=fit).mistake(cause)
        places = dict.fromkeys(re.sub(r":\d+$", "", each.place) for each in self)
        return ConfigError(": ".join(filter(None, [", ".join(places), ".".join(names), cause])))


@contextlib.contextmanager
def reporting(program: str) -> Iterator[None]:
    """Exit with a message for a mistake. An error in the user's own code keeps its traceback."""
    try:
        yield
    except _DELIBERATE as error:
        mistaken = isinstance(error, ConfigError)
        if os.environ.get("FITLIB_TRACEBACK", "0") != "0" or not (mistaken or _is_refusal(error)):
            raise
        print(f"{program}: error: {scrub(_message(error))}", file=sys.stderr)
        raise SystemExit(2 if mistaken else 1) from error


@contextlib.contextmanager
def locating(settings: Settings, sections: Mapping[str, Any], building: bool) -> Iterator[None]:
    """Put the place of a setting before the error that its value has led to.

    A constructor's error belongs to its object, and to the argument whose name or value it has. Any
    other is about a setting only if it has `name=`, or is about the file that the setting names.
    `sections` has the classes that the config gives no class path for.
    """
    try:
        yield
    except ConfigError:
        raise
    except _DELIBERATE as error:
        message = _message(error)
        if own := _of_the_object(error, settings, sections):
            culprit = _quoted(own, message, r"\b", by_value=True) or own[0]
        elif found := _quoted(settings, message, "=", isinstance(error, OSError | CheckpointError)):
            culprit = found
        else:
            raise
        if _is_refusal(error):
            raise culprit.mistake(message) from error
        is_configured = building or not _BUILDERS.isdisjoint(_modules(error))
        if not (own and is_configured) or isinstance(error, TypeError):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
        raise culprit.mistake(f"{message} ({where})") from error


def _quoted(settings: list[Setting], message: str, after: str, by_value: bool) -> Setting | None:
    """Find the last setting whose name and value stand in the first sentence, or one of the two."""
    sentence = re.split(r"\.\s", message)[0]

    def has(text: str, end: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(text)}{end}", sentence))

    def count(each: Setting) -> int:
        if isinstance(each.value, dict) or not each.names:
            return 0
        value = _as_quoted(each.value)
        is_named, is_shown = has(each.names[-1], after), len(value) > 2 and has(value, r"(?!\w)")
        return is_named + has(each.names[-1], "=") + 2 * (is_shown and (by_value or is_named))

    best = max(reversed(settings), key=count, default=None)
    return best if best is not None and count(best) else None


def _as_quoted(value: Any) -> str:
    """Return what a message would show of a value: -0.001 for "-1e-3", and the end of a path."""
    with contextlib.suppress(ValueError):
        value = float(value) if isinstance(value, str) and not value.isdigit() else value
    return str(value).lstrip("./~")


def _of_the_object(
    error: BaseException, settings: Settings, sections: Mapping[str, Any]
) -> list[Setting]:
    """If the error has come out of a constructor, list the settings of that object."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    got = next((each.f_locals for each in frames if each.f_code.co_name == "__init__"), {})
    kind = type(got.get("self"))
    own = [each for each in settings if each.belongs_to(kind.__name__)]
    own += [each for key in sections if sections[key] is kind for each in settings.inside([key])]
    # Another object of the class has another value than the constructor got.
    plain = {name: value for name, value in got.items() if isinstance(value, (int, float, str))}
    others = {each.key[:-2] for each in own if plain.get(each.key[-1], each.value) != each.value}
    return [each for each in own if not any(each.key[: len(key)] == key for key in others)] or own


def _is_refusal(error: BaseException) -> bool:
    """Whether fitlib has raised the error on purpose, with none of the user's code in between."""
    last = traceback.extract_tb(error.__traceback__)[-1].line or ""
    packages = {name.partition(".")[0] for name in _modules(error)}
    return last.startswith("raise") and packages.issubset(_FRAMEWORK)


def _modules(error: BaseException) -> list[str]:
    return [f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(error.__traceback__)]


def _message(error: BaseException) -> str:
    return re.sub(r"^\[Errno \d+\] ", "", str(error))
