"""Calls that a step makes for their effect on the host, which are made again after each replay.

Logging a value and updating a metric object are such calls. Their arguments leave the graph as its
outputs. What they return may go into further such calls and the step's result, and nowhere else.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from fitlib_strategies.cuda_graphs import hazard as hazards
from fitlib_strategies.cuda_graphs.trace import Trace
from fitlib_strategies.nested import map_tensors, outline, tensors_in


@dataclass
class _Target:
    owner: Any
    name: str
    stand_in: Callable[..., Any]
    #: The real method while the stand-in has its place, and what that returned last.
    method: Any = None
    result: Any = None


class Call(NamedTuple):
    target: _Target
    arguments: tuple[Sequence[Any], dict[str, Any]]
    #: The tensors that it has returned. In a capture they are empty, and stand for the real ones.
    results: list[Tensor]


class HostCalls:
    """A watched run makes the calls and notes them. A capture only notes them."""

    def __init__(self, compiled: bool) -> None:
        self._compiled = compiled
        self._targets: list[_Target] = []
        self._trace: Trace | None = None
        #: Those that the running step has made so far, if it is watched.
        self.calls: list[Call] = []

    def add(self, owner: Any, name: str) -> None:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return self._stand_in(target, args, kwargs)

        if not self.covers(owner, name):
            hidden = torch.compiler.disable(stand_in) if self._compiled else stand_in
            target = _Target(owner, name, hidden)
            self._targets.append(target)

    def covers(self, owner: Any, name: str) -> bool:
        """Whether that method of this object, or of an object of this class, is such a call."""
        owners = (each.owner for each in self._targets if each.name == name)
        return any(owner is one for each in owners for one in (each, *type(each).__mro__))

    @contextlib.contextmanager
    def noting(self, trace: Trace | None) -> Iterator[list[Call]]:
        """Surround each real run, watched or not, so that compiled code meets the same methods."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(mock.patch.multiple(self, _trace=trace, calls=[]))
            for each in self._targets:
                each.method = getattr(each.owner, each.name)
                undo.enter_context(mock.patch.object(each.owner, each.name, each.stand_in))
            yield self.calls

    def _stand_in(self, target: _Target, args: Any, kwargs: Any) -> Any:
        trace = self._trace
        if trace is None or trace.paused:
            return target.method(*args, **kwargs)
        with trace.pausing():
            # Copies, as the step may go on to change them, and a call may keep them.
            args, kwargs = map_tensors(
                (args, kwargs), lambda t: t if id(t) in trace.off_limits else t.clone()
            )
            if trace.capturing:
                result = map_tensors(target.result, torch.empty_like)
            else:
                result = target.method(*args, **kwargs)
                target.result = map_tensors(result, Tensor.detach)
            arguments = map_tensors((args, kwargs), detached)
        self.calls.append(Call(target, arguments, list(tensors_in(result))))
        trace.off_limits.update(map(id, tensors_in(result)))
        try:
            outline(result, (NoneType,))
        except TypeError:  # a number, which a capture would take for a constant
            trace.found(hazards.READS)
        return result


def detached(tensor: Tensor) -> Tensor:
    """No autograd graph may outlive its step, and a call's result must keep its identity."""
    return tensor.detach() if tensor.requires_grad else tensor


def make(calls: Sequence[Call], result: Any) -> Any:
    """Make the calls that a graph has left out, and return the step's result.

    Both get copies, which the next replay does not overwrite.
    """
    real: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        return real[id(tensor)] if id(tensor) in real else tensor.clone()

    for target, arguments, results in calls:
        args, kwargs = map_tensors(arguments, copy)
        returned = getattr(target.owner, target.name)(*args, **kwargs)
        real.update(zip(map(id, results), tensors_in(returned), strict=True))
    return map_tensors(result, copy)
