"""Let callbacks that have served one run start afresh in the next."""

import contextlib
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fitlib.callback import Callback
from fitlib.checkpoint.plain import host_copy

_RECORD = "_served"


@dataclass
class _Served:
    """What a callback keeps of the run that it serves, so that a copy of it starts afresh too."""

    run: str
    #: Its `state_dict` and its attributes before that run.
    state: dict[str, Any]
    before: dict[str, Any]
    #: Its attributes as the last `fit` left them. One that differs later was set by the user.
    after: dict[str, Any] = field(default_factory=dict)
    #: Its `state_dict` and attributes when another run took it over.
    left: tuple[dict[str, Any], dict[str, Any]] | None = None


#: What a Fitter keeps of the callbacks of its last `fit`.
Service = list[tuple[Callback, _Served]]


@contextlib.contextmanager
def serving(callbacks: Sequence[Callback], run: str) -> Iterator[Service]:
    """Surround a `fit` of the run that has this key.

    What goes back is what a resume would bring: the `state_dict`, and plain numbers.
    """
    for callback in callbacks:
        served: _Served | None = vars(callback).pop(_RECORD, None)
        if served is not None and served.run != run:
            _put_back(callback, served)
        if served is None or served.run != run:
            served = _Served(run, _state_of(callback), _copied(vars(callback)))
        else:
            served.before |= _copied(_set_by_user(callback, served))
        vars(callback)[_RECORD] = served
    try:
        yield [(callback, vars(callback)[_RECORD]) for callback in callbacks]
    finally:
        for callback in callbacks:
            now = {name: value for name, value in vars(callback).items() if name != _RECORD}
            vars(callback)[_RECORD].after = now


def take_back(service: Service) -> None:
    """Before a run goes on, undo what other runs have done to its callbacks in the meantime."""
    for callback, served in service:
        if served.left is not None:
            (state, attributes), served.left = served.left, None
            _put_back(callback, vars(callback).pop(_RECORD))
            if state:
                callback.load_state_dict(state)
            vars(callback).update(attributes | {_RECORD: served})


def _put_back(callback: Callback, served: _Served) -> None:
    served.left = _state_of(callback), dict(vars(callback))
    attributes, chosen = vars(callback), _set_by_user(callback, served)
    callback._leave_run()
    if served.state:
        callback.load_state_dict(served.state)
    for name in [name for name, value in attributes.items() if _is_number(value)]:
        if name in served.before:
            attributes[name] = served.before[name]
        else:
            del attributes[name]
    attributes |= chosen


def _state_of(callback: Callback) -> dict[str, Any]:
    try:
        return dict(host_copy(callback.state_dict()))
    except Exception:  # its hooks build that state, and so build it anew for each run
        return {}


def _set_by_user(callback: Callback, served: _Served) -> dict[str, Any]:
    def is_same(now: Any, then: Any) -> bool:
        return now is then or (isinstance(now, (numbers.Real, str)) and repr(now) == repr(then))

    now = vars(callback).items()
    return {k: v for k, v in now if k not in served.after or not is_same(v, served.after[k])}


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copy the scalar tensors among them, which may be changed in place."""
    scalars = {k: v for k, v in attributes.items() if isinstance(v, Tensor) and v.dim() == 0}
    return attributes | {name: value.detach().clone() for name, value in scalars.items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.dim() == 0)
