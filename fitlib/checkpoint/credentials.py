"""Leave credentials out of a checkpoint, and put them back into its state when it is loaded.

A hyperparameter loses whatever looks like one, since whoever builds the module can give it again.
The state of callbacks and hooks must come back exactly. So it loses only what the run was given
from outside, which the run that resumes it is given too.
"""

import contextlib
import functools
import os
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fitlib.checkpoint.plain import map_values
from fitlib.recording.parameters import as_given, without_credentials
from fitlib.recording.secrets import MARK, MARKED, hide, is_hidden, remember
from fitlib_strategies import secrets
from fitlib_strategies.secrets import HIDDEN

_LOGIN = MARK.format("login")
_LOGIN_AT = re.compile(rf"{re.escape(_LOGIN)}@([\w.:-]*)(?![^/])")
_WITHOUT_TEXT = (int, float, bytes, type, types.FunctionType, types.ModuleType, Tensor, np.ndarray)


def remember_from(*owners: object) -> None:
    """Take note of the credentials among these objects' hyperparameters and text attributes."""
    for owner in owners:
        attributes = getattr(owner, "__dict__", {})
        values = {k: v for k, v in attributes.items() if isinstance(v, (str, os.PathLike))}
        hparams = as_given(attributes.get("_hparams", {}))
        remember({type(owner).__name__: as_given(values) | hparams})


def withheld(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return them as they are saved: one that holds a credential as plain values without it."""
    saved, known = without_credentials(hyperparameters, MARK), secrets.known_secrets()
    for name, value in hyperparameters.items():
        is_kept = saved[name] is value
        if _holds_secret(value, known) if is_kept else not is_hidden({name: saved[name]}):
            saved[name] = MARK.format(f"in a {type(value).__name__}")
    return saved


def concealed(state: Any) -> Any:
    """Put marks in the place of the credentials that this process has been given."""
    names = {secret: name for name, secret in secrets.known_secrets().items()}

    def login(found: re.Match[str]) -> str:
        is_known = secrets.logins.get(found["host"]) == found["login"]
        return f"{_LOGIN}@{found['host']}" if is_known else found[0]

    def conceal(text: str) -> str:
        if text in names:
            return MARK.format(names[text])
        text = secrets.LOGIN.sub(login, text) if "@" in text else text
        return secrets.replace(text, secrets.given, MARK)

    return _map_texts(state, conceal)


def revealed(state: Any) -> Any:
    """Undo `concealed`, as far as this process has been given the same.

    A file may be a stranger's. So a login goes only to its own host, and nothing of the environment
    goes into a longer text, which could be an address.
    """
    known = {MARK.format(name): secret for name, secret in secrets.known_secrets().items()}

    def reveal(text: str) -> str:
        if HIDDEN not in text or text in known:
            return known.get(text, text)
        text = _LOGIN_AT.sub(lambda at: f"{secrets.logins.get(at[1], HIDDEN)}@{at[1]}", text)
        text = text.replace(_LOGIN, HIDDEN)
        return MARKED.sub(lambda mark: secrets.given.get(mark[1], mark[0]), text)

    return _map_texts(state, reveal)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    visit = functools.partial(_map_texts, change=change)
    if type(value) in (list, tuple):
        return type(value)(map(visit, value))
    if type(value) is dict:
        return {visit(key): visit(item) for key, item in value.items()}
    if type(value).__name__ == "OrderedDict":
        return map_values(value, visit)
    return change(value) if type(value) is str else value


def _holds_secret(root: Any, known: Mapping[str, str]) -> bool:
    """Look at all that pickling would save, which may be far more than an object shows."""
    texts = []
    for each in _reachable(root):
        if isinstance(each, str):
            texts.append(each)
        names = map(str, each) if isinstance(each, Mapping) else ()
        with contextlib.suppress(Exception):
            named = {name: as_given(each[name]) for name in names if secrets.could_be_secret(name)}
            if named and hide(named) != named:
                return True
    text = "\n".join(texts)
    return secrets.scrub(text, known) != text


def _reachable(root: Any) -> Iterator[Any]:
    seen, waiting = {}, [root]
    while waiting:
        if isinstance(each := waiting.pop(), _WITHOUT_TEXT) or id(each) in seen:
            continue
        seen[id(each)] = each  # kept, so that its id stays its own
        yield each
        if isinstance(each, dict):
            waiting += [*each, *each.values()]
        elif isinstance(each, (list, tuple)):
            waiting += each
        elif not isinstance(each, str):
            with contextlib.suppress(Exception):  # then it cannot be pickled either
                waiting += each.__reduce_ex__(4)[1:3]
