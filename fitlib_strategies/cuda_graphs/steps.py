"""Decide for every call whether a function is replayed, watched, captured or simply run."""

import collections
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor

from fitlib_strategies import gradients
from fitlib_strategies.cuda_graphs import hazard as hazards
from fitlib_strategies.cuda_graphs.addresses import FixedGradients
from fitlib_strategies.cuda_graphs.hazard import CaptureError, Hazard
from fitlib_strategies.cuda_graphs.host_calls import Call, HostCalls, detached, make
from fitlib_strategies.cuda_graphs.reach import PLAIN, Reach
from fitlib_strategies.cuda_graphs.recorder import Graph, Recorder
from fitlib_strategies.cuda_graphs.trace import Trace
from fitlib_strategies.nested import map_tensors, outline, tensors_in

#: A part of a step has a graph for each batch shape and each kind of place in a window.
MOST_GRAPHS = 16
AUDIT_EVERY = 2000
#: Something may happen once, as a cache is filled. The third time it is a habit.
_STRIKES = 3
#: A capture that serves fewer replays has cost more than it saved.
_WORTHWHILE = 20
_MOST_KINDS = 256
#: What may leave a step, beside tensors.
_CONSTANTS = (*PLAIN, torch.nn.Module, BuiltinFunctionType, FunctionType)


@dataclass
class GraphCounts:
    """How one step method has run so far."""

    replayed: int = 0
    eager: int = 0
    captures: int = 0
    #: Why it runs eagerly for good, if it does.
    refusal: str | None = None


@dataclass(eq=False)
class _Kind:
    """The calls that one graph can serve."""

    runs: int = 0
    strikes: int = 0
    inputs: Sequence[Tensor] = ()
    trace: Trace | None = None
    graph: Graph | None = None
    captured: bool = False
    #: What a replay leaves: its result, calls to make, changed inputs and the gradients' pattern.
    result: Any = None
    calls: Sequence[Call] = ()
    written: Sequence[int] = ()
    pattern: bytes = b""


class GraphedStep(ABC):
    """Runs the parts of a step, which are functions from nested tensors to nested tensors.

    Each kind of call runs eagerly once, then watched, and is then captured while watched again.
    The graph is kept only if both traces are clean and equal. Before each replay, the Python state
    that the step can reach is compared with what it was. Now and then an audit runs a watched call
    in the place of a replay. A subclass adds what the framework knows about the step.
    """

    def __init__(self, recorder: Recorder, host: HostCalls) -> None:
        self.recorder, self.host = recorder, host
        #: By part. The first is the step method's own.
        self._counts: dict[str, GraphCounts] = collections.defaultdict(GraphCounts)
        self.counts = self._counts[""]
        #: The trace of the call that is being watched.
        self.trace: Trace | None = None
        self._kinds: dict[tuple[Any, ...], _Kind] = {}
        self._reach: Reach | None = None
        self._gradients = FixedGradients([])
        self._audit_at: dict[str, int] = {}
        self._changes = self._replayed_at_change = 0

    @abstractmethod
    def survey(self) -> tuple[Reach, Sequence[Tensor]]:
        """Find and judge the step's code and state, and list the parameters that it may train."""

    @abstractmethod
    def report(self, hazard: Hazard, late: bool) -> None:
        """Warn or raise. `late` means that replays may have missed it."""

    def audit_next(self) -> None:
        self._audit_at = {}

    def forget_graphs(self) -> None:
        self._kinds = {key: _Kind(kind.runs, kind.strikes) for key, kind in self._kinds.items()}

    def release(self) -> None:
        self._kinds, self._reach, self._gradients = {}, None, FixedGradients([])

    def refuse(self, hazard: Hazard, late: bool = False) -> None:
        if self.counts.refusal is None:
            self.counts.refusal = str(hazard)
            self.release()
            self.report(hazard, late)

    def __call__(
        self, function: Callable[..., Any], inputs: Sequence[Any], variant: Hashable, part: str = ""
    ) -> Any:
        """Return `function(*inputs)`. `variant` holds all else that its course depends on."""
        counts, kind = self._counts[part], self._kind_of(inputs, (part, variant))
        if kind is not None and kind.captured and counts.replayed < self._audit_at.get(part, 0):
            counts.replayed += 1
            return self._replay(kind, list(tensors_in(inputs)))
        counts.eager += 1
        if kind is None:
            return function(*inputs)
        kind.runs += 1
        graphs = sum(each.captured for key, each in self._kinds.items() if key[0][0] == part)
        # The first run compiles, tunes and fills caches. Other parts wait for the step's own.
        early = kind.runs == 1 or (part and not any(k.trace for k in self._kinds.values()))
        if early or (graphs >= MOST_GRAPHS and not kind.captured):
            with self.host.noting(None):
                return function(*inputs)
        return self._watch(kind, function, inputs, part)

    # Which kind of call it is

    def _kind_of(self, inputs: Any, variant: Hashable) -> _Kind | None:
        if self._reach is not None and (path := self._reach.changed()) is not None:
            self._on_change(path, self._reach.line_of(path))
        if self._reach is None and self.counts.refusal is None:
            self._reach, parameters = self.survey()
            if list(map(id, parameters)) != list(map(id, self._gradients.parameters)):
                self._gradients, self._kinds = FixedGradients(parameters), {}
            if self._reach.hazard is not None:
                self.refuse(self._reach.hazard)
        if self.counts.refusal is not None:
            return None
        try:
            key = (variant, outline(inputs, PLAIN), self._gradients.fix())
            if key in self._kinds:
                return self._kinds[key]
            _require_plain(inputs, self.recorder.device)
        except (TypeError, CaptureError) as error:
            odd = Hazard(f"gets a batch with {error}", hazards.ONLY_TENSORS)
            self.refuse(odd if isinstance(error, TypeError) else hazards.SPARSE)
            return None
        if len(self._kinds) >= _MOST_KINDS:
            self._kinds = {k: kind for k, kind in self._kinds.items() if kind.captured}
            if not self.counts.captures:
                self.refuse(hazards.NO_REPEATS)
                return None
        return self._kinds.setdefault(key, _Kind())

    def _on_change(self, path: str, line: hazards.Line | None) -> None:
        """Something outside the step has changed what the step may read."""
        if self.counts.replayed - self._replayed_at_change >= _WORTHWHILE:
            self._changes = 0
        elif self._audit_at and any(kind.runs > 1 for kind in self._kinds.values()):
            self._changes += 1  # that is no new epoch, and no warm-up
        self._replayed_at_change, self._reach = self.counts.replayed, None
        self.forget_graphs()
        if self._changes >= _STRIKES:
            cause = f"depends on {path}, which changes every few steps"
            self.refuse(Hazard(cause, hazards.IN_A_BUFFER, line))

    # Running

    def _replay(self, kind: _Kind, given: list[Tensor]) -> Any:
        gradients.copy(kind.inputs, given)
        if kind.graph is not None:
            kind.graph.replay()
        if kind.pattern != self._gradients.fix():
            self._gradients.show(kind.pattern)
        for position in kind.written:
            given[position].copy_(kind.inputs[position])
        return make(kind.calls, kind.result)

    def _watch(self, kind: _Kind, function: Callable[..., Any], inputs: Any, part: str) -> Any:
        """Run a call on its kind's own inputs, and find what a replay would not do."""
        audit, capture = kind.captured, kind.trace is not None and not kind.captured
        given, trace = list(tensors_in(inputs)), Trace(self.recorder, capture)
        kind.inputs = kind.inputs or [torch.empty_like(tensor) for tensor in given]
        gradients.copy(kind.inputs, given)
        versions, supply = [tensor._version for tensor in kind.inputs], iter(kind.inputs)
        pattern, self.trace = self._gradients.fix(), trace
        trainable = [(each, each.requires_grad) for each in self._gradients.parameters]
        try:
            with self.recorder.rehearsing(capture), trace.recording():
                with trace.watching(), self.host.noting(trace) as calls:
                    result = function(*map_tensors(inputs, lambda _: next(supply)))
                result = map_tensors(result, detached)
                if capture:
                    kind.pattern = self._gradients.fix(may_allocate=False)
        except RuntimeError as error:
            if not capture or isinstance(error, torch.OutOfMemoryError):
                raise
            self._gradients.show(pattern)  # nothing of it has run yet
            for parameter, flag in trainable:
                parameter.requires_grad_(flag)
            self.trace = None
            self.refuse(trace.hazard or hazards.from_error(error))
            return function(*inputs)
        finally:
            self.trace = None
        if trace.graph is not None:
            trace.graph.replay()
        kind.written = [n for n, each in enumerate(kind.inputs) if each._version != versions[n]]
        for position in kind.written:
            given[position].copy_(kind.inputs[position])

        noted = [(id(call.target), call.arguments) for call in calls]
        hazard = self._judge(trace, kind.trace, (result, noted))
        due = self._counts[part].replayed + AUDIT_EVERY
        self._audit_at[part] = due if audit or capture else self._audit_at.get(part, 0)
        if hazard is not None:
            kind.trace, kind.strikes = None, kind.strikes + 1
            if audit or kind.strikes >= _STRIKES:
                self.refuse(hazard, late=audit)
        elif capture:
            kind.captured, kind.graph, kind.strikes = True, trace.graph, 0
            kind.result, kind.calls = result, calls
            self._counts[part].captures += 1
        elif not audit:
            kind.trace = trace
        if self._reach is None:
            self.forget_graphs()
        return make(calls if capture else (), result)

    def _judge(self, trace: Trace, earlier: Trace | None, result: Any) -> Hazard | None:
        assert self._reach is not None
        reach = self._reach
        try:
            trace.add(outline(result, _CONSTANTS))
            self._gradients.fix()  # a capture could not make room for them
        except CaptureError:
            trace.found(hazards.SPARSE)
        except TypeError as error:
            trace.found(Hazard(f"returns {error}", "Return tensors, or a dict or list of them."))
        hazard = trace.hazard
        if hazard is hazards.HOST_RANDOM:
            hazard = hazard._replace(line=reach.line_with("rand"))
        if (path := reach.changed()) is not None:
            cause, self._reach = f"changes {path}, which a replay would not do", None
            return hazard or Hazard(cause, hazards.STORE_IN_A_HOOK, reach.line_of(path))
        return hazard or (None if earlier is None else trace.difference(earlier))


def _require_plain(inputs: Any, device: torch.device) -> None:
    for tensor in tensors_in(inputs):
        if type(tensor) is not Tensor or tensor.requires_grad or tensor.device != device:
            needs_grad = " that requires grad" if tensor.requires_grad else ""
            raise TypeError(f"a {type(tensor).__name__} on {tensor.device}{needs_grad}")
