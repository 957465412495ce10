"""Follow jsonargparse's checks, so that a refusal has a key and a likely fix.

Its errors carry nothing but text. So each check of a value or of a parser's keys notes its failure,
and the checks around it put their keys in front. All use of its private parts is in this file
(tried with 4.55). A failure that cannot be explained is passed on in its own words.
"""

import contextlib
import copy
import functools
import json
import pkgutil
import sys
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace, _typehints
from jsonargparse._util import NestedArg, parse_value_or_config

from fitlib.cli.mistakes import OF_AN_OBJECT, ConfigError, Setting, Settings, plain_names
from fitlib.compat.configs import translated_text
from fitlib_strategies.advice import did_you_mean

_WORDS = {int: "an integer", float: "a number", bool: "true or false", str: "text"}
_WORDS |= {types.NoneType: "null", list: "a list", dict: "keys with values"}


@dataclass
class _Failure:
    #: An argument with the value that it got, or a parser with its words or its config.
    checker: Any
    given: Any
    error: BaseException
    names: tuple[str, ...] = ()
    #: The first cause of the error that has gone outwards. A union keeps that of one type only.
    passed_on: BaseException | None = None


#: For each check that has failed inside those that are under way, its innermost failure.
_failures: list[_Failure] = []


@contextlib.contextmanager
def watching(checker: Any, given: Any) -> Iterator[None]:
    earlier = len(_failures)
    try:
        yield
    except Exception as error:
        cause, inner = _first_cause(error), _failures[earlier:]
        if isinstance(checker, ArgumentParser):  # it goes on from values that it only tries
            inner = [each for each in inner if each.passed_on is cause]
        own = _Failure(checker, given, cause)
        failure = max(inner, key=lambda each: len(each.names), default=own)
        failure.names = plain_names([getattr(checker, "dest", None), *failure.names])
        failure.passed_on = cause
        _failures[earlier:] = [failure]
        raise
    del _failures[earlier:]  # those were other types of a union


def explain(error: ArgumentError, settings: Settings) -> ConfigError:
    """Turn the error of `parse_args` into one that names the file, the line and the likely fix."""
    failure = _failures.pop()
    with contextlib.suppress(ImportError, AttributeError):  # another release has other parts
        if mistake := _mistake(failure, settings):
            return mistake
    if not isinstance(failure.error, ArgumentError):  # argparse's own, about the words
        return settings.mistake(failure.names, str(error))
    advice = "Write a setting as --key value, and another config as --config FILE."
    return ConfigError(f"command line: {error}. {advice}")


def _mistake(failure: _Failure, settings: Settings) -> ConfigError | None:
    from jsonargparse._required import iter_required_keys

    checker, given, names = failure.checker, failure.given, failure.names
    hint = getattr(checker, "_typehint", None)
    parser = checker.container.parser if hint else checker
    owner = next(iter(parser.groups), "")  # an object's parser has one group, named for its class
    inside = settings.inside(names)
    objects = {each.key[:-1] for each in inside if each.key[-1] == "class_path"}
    for each in inside:
        if cause := _misshapen(each, each.key[:-1] in objects):
            return each.mistake(cause)
        if hint and each.names == names and (cause := _bad_class(each, hint)):
            return each.mistake(cause)
    if hint:
        return settings.mistake(names, _bad_type(given, hint, failure.error), owner, given)

    is_line = not isinstance(given, Namespace)
    keys = [w[2:].partition("=")[0] for w in given if w[:2] == "--"] if is_line else given.keys()
    for key, advice in _unknown(keys, parser):
        if owner in ("FitModule", "FitDataModule"):
            advice += " Choose the class first, with class_path."
        return settings.mistake((*names, *key), f"There is no such argument.{advice}", owner)
    missing = [] if is_line else [k for k in iter_required_keys(parser) if given.get(k) is None]
    if missing == ["model"] and not names:
        advice = "Give --model CLASS_PATH, or a config with a `model` key."
        return ConfigError(f"There is no model. {advice}")
    cause = f"It needs a value for {', '.join(missing)}."
    return settings.mistake(names, cause, owner) if missing else None


def _unknown(keys: Iterable[str], parser: ArgumentParser) -> Iterator[tuple[tuple[str, ...], str]]:
    """Give each key that the parser lacks, up to its first wrong part, with the likely fix."""
    spellings = [
        action.dest if option[2:].startswith(action.dest) else option.lstrip("-")
        for action in parser._actions
        for option in [f"--{action.dest}", *action.option_strings]
    ]
    known = [tuple(each.split(".")) for each in spellings if not each.endswith(".help")]
    for key in (tuple(each.rstrip("+").split(".")) for each in keys if "__" not in each):
        for depth, name in enumerate(key):
            beside = {each[depth] for each in known if each[:depth] == key[:depth] and each[depth:]}
            if name in beside or (depth and not beside):  # the parser of an object knows the rest
                continue
            advice = did_you_mean(name, beside)
            if homes := [".".join(each) for each in known if each[-1] == name]:
                advice = f' Did you mean "{homes[0]}"?'
            elif name in OF_AN_OBJECT:
                advice = " The class is fixed here, so give its arguments directly."
            yield plain_names(key[: depth + 1]), advice
            break


def _misshapen(setting: Setting, is_beside_class: bool) -> str | None:
    key, name = setting.key, setting.key[-1]
    if " " in str(name) and (len(key) <= 2 or key[-2] == "init_args"):
        return "A key has no spaces."
    if name == "class_path" and not isinstance(setting.value, str):
        return "It takes the name of a class, as in package.module.Class."
    if name == "init_args" and not isinstance(setting.value, dict | None):
        return "It takes keys with values."
    if is_beside_class and name not in OF_AN_OBJECT:
        advice = did_you_mean(name, ["init_args"]) or " Arguments go under init_args."
        return f"It cannot stand beside class_path.{advice}"
    return None


def _bad_class(setting: Setting, hint: Any) -> str | None:
    """If the setting is to name a class that the annotation takes, say why it does not."""
    text, bases = setting.value, _typehints.get_class_types(hint)
    is_name = isinstance(text, str) and all(map(str.isidentifier, text.split(".")))
    if not (is_name and (bases or setting.key[-1] == "class_path")):
        return None
    module, _, name = translated_text(setting.names[-1], text).rpartition(".")
    try:
        if not module:
            if _typehints.resolve_class_path_by_name(bases, name) != name:
                return None
            return f'No class "{name}" is known. Give its class path, as in package.module.Class.'
        kind = pkgutil.resolve_name(f"{module}:{name}")
    except ModuleNotFoundError as error:
        advice = did_you_mean(error.name, sys.modules) if "." in str(error.name) else ""
        start = "Start in the folder that holds it, or install it."
        return f"There is no module {error.name}. {start}{advice}"
    except Exception as error:  # importing runs the user's code
        if not (isinstance(error, AttributeError) and module in sys.modules):
            return f"{type(error).__name__}: {error}"
        known = dir(sys.modules[module]) + getattr(sys.modules[module], "__all__", [])
        return f"{module} has no {name}.{did_you_mean(name, known)}"
    fits = any(_typehints.is_subclass_or_implements_protocol(kind, base) for base in bases)
    is_other = bases and isinstance(kind, type) and not fits
    return f"{module}.{name} is no {bases[0].__name__}." if is_other else None


def _bad_type(value: Any, hint: Any, error: BaseException) -> str:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kinds, bases = typing.get_args(hint) if is_union else (hint,), _typehints.get_class_types(hint)
    words = {kind: _WORDS[kind] for kind in kinds if kind in _WORDS}
    words |= {k: f"one of {', '.join(k.__members__)}" for k in kinds if hasattr(k, "__members__")}
    if not words.keys() - {types.NoneType} and (isinstance(value, (str, dict)) or not is_union):
        return str(error)  # a path or a class may be refused for many reasons
    words |= {kind: f"a {kind.__name__}" for kind in bases}
    expected = " or ".join(words.get(kind) or _typehints.type_to_str(kind) for kind in kinds)
    shown, advice = json.dumps(value, ensure_ascii=False, default=repr), ""
    if str in kinds and isinstance(value, (int, float, dict)):
        advice = " If it is text, put it in quotes."
    elif types.NoneType in kinds and str(value).lower() == "none":
        advice = " For Python's None, write null."
    elif bases and float not in kinds:
        advice = " An object is a class_path, with its arguments under init_args."
    return f"It takes {expected}, but got {shown[:77]}{'...' * (len(shown) > 77)}.{advice}"


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


# What jsonargparse calls in the place of its own functions

_own_check: Any = _typehints.ActionTypeHint._check_type


class _Unread(NestedArg):
    """An override for an argument of an object, which only that argument's type can read.

    jsonargparse would read it first, and hand on what `str` makes of the result.
    """


@functools.wraps(_own_check)
def _check_type(action: Any, value: Any, *more: Any, **options: Any) -> Any:
    if isinstance(value, NestedArg) and not value.key.endswith(OF_AN_OBJECT):
        is_at_risk = "." in value.key or str(value.val).startswith(("[", "{"))
        value = _Unread(*value) if is_at_risk and not _has_entries([action._typehint]) else value
    with watching(action, value):
        return _own_check(action, value, *more, **options)


def _has_entries(hints: Sequence[Any]) -> bool:
    """Whether `--key.name` may set an entry of a value with such an annotation."""
    kinds = [kind for each in hints if isinstance(kind := typing.get_origin(each) or each, type)]
    inner = (_has_entries(typing.get_args(each)) for each in hints)
    return any(issubclass(kind, (Mapping, tuple)) for kind in kinds) or any(inner)


def _read(value: Any, **options: Any) -> Any:
    return (value, None) if isinstance(value, _Unread) else parse_value_or_config(value, **options)


def _copy(value: Any) -> Any:
    """Each item of a list gets a copy of the options, which hold the whole list twice.

    The check changes neither list. If the copies share them, it takes linear time.
    """
    shared = []
    if isinstance(value, dict) and value.keys() >= {"orig_val", "prev_val"}:
        shared = [value["orig_val"], isinstance(value["prev_val"], list) and value["prev_val"]]
    return copy.deepcopy(value, {id(each): each for each in shared})


vars(_typehints).update(deepcopy=_copy, parse_value_or_config=_read)
_typehints.ActionTypeHint._check_type = _check_type  # type: ignore[method-assign, assignment]
