"""Decide for every batch whether its step is replayed, watched, captured or simply run."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fitlib_strategies import gradients
from fitlib_strategies.cuda_graphs.guard import PLAIN, Label
from fitlib_strategies.cuda_graphs.hazard import CaptureError, Hazard, line_of
from fitlib_strategies.cuda_graphs.host import Host, Recording
from fitlib_strategies.cuda_graphs.reach import Reach
from fitlib_strategies.cuda_graphs.recorder import Recorder
from fitlib_strategies.cuda_graphs.tape import FixedGradients, Tape
from fitlib_strategies.cuda_graphs.trace import HOST_RANDOM, Trace
from fitlib_strategies.nested import map_tensors, outline, tensors_in

__all__ = ["SPARSE", "GraphCounts", "GraphedStep", "Subject"]

#: A step has a tape for each batch shape and each kind of place in a window.
MOST_TAPES = 16
AUDIT_EVERY = 2000
#: Something may happen once, as a cache is filled. The third time it is a habit.
_STRIKES = 3
#: A capture that serves fewer replays has cost more than it saved.
_WORTHWHILE = 20
_MOST_KINDS = 256

_OUTSIDE = Hazard("uses a file or the clock", "Move that to a hook such as on_train_batch_end.")
SPARSE = Hazard("has sparse gradients", "Build the embedding with sparse=False.")
_TOO_MUCH = Hazard(
    "can reach more Python objects than can be watched",
    "Keep data sets and other large structures out of the attributes that the step uses.",
)
_NO_REPEATS = Hazard(
    f"got {_MOST_KINDS} kinds of batches, and none often enough",
    "Pad batches to a few shapes, and keep text and Python numbers out of them.",
)


@dataclass
class GraphCounts:
    """How one step method has run so far."""

    replayed: int = 0
    eager: int = 0
    captures: int = 0
    #: Why it runs eagerly for good, if it does.
    refusal: str | None = None


class Subject:
    """What the framework knows about a step."""

    def parameters(self) -> Sequence[Tensor]:
        """List the tensors whose gradients it may touch."""
        return []

    def reach(self) -> Reach:
        raise NotImplementedError

    def hazard(self, reach: Reach) -> Hazard | None:
        """Judge its code, without running it."""
        return None

    def changed(self) -> bool:
        """Say whether graphs are out of date, for a reason that is no fault of the step."""
        return False

    def undo(self) -> Callable[[], None]:
        """Return the function that takes the framework's bookkeeping back to this moment."""
        return lambda: None

    def refuse(self, hazard: Hazard, late: bool) -> None:
        """Warn or raise. `late` means that replays may have missed it."""
        raise NotImplementedError


@dataclass(eq=False)
class _Kind:
    """The steps that one tape can serve."""

    runs: int = 0
    strikes: int = 0
    trace: Trace | None = None
    tape: Tape | None = None
    inputs: list[Tensor] = dataclasses.field(default_factory=list)
    #: The positions of the inputs that the step changes in place.
    written: list[int] = dataclasses.field(default_factory=list)


class GraphedStep:
    """Each kind of step runs eagerly once, then watched, and is then captured while watched again.

    The tape is kept only if both traces are clean and equal. Before each replay, the Python state
    that the step can reach is compared with what it was. Now and then an audit runs a watched
    step in the place of a replay.
    """

    def __init__(self, subject: Subject, host: Host, recorder: Recorder) -> None:
        self._subject, self._host, self._recorder = subject, host, recorder
        self.counts = GraphCounts()
        self._kinds: dict[Hashable, _Kind] = {}
        self._reach: Reach | None = None
        self._gradients = FixedGradients([])
        self._outputs: Any = None
        self._audit_at = AUDIT_EVERY
        self._fresh_epoch = False
        self._changes = self._replayed_at_change = 0

    def begin_epoch(self) -> None:
        self._audit_at, self._fresh_epoch = 0, True

    def release(self) -> None:
        self._forget_tapes()
        self._kinds, self._reach, self._gradients = {}, None, FixedGradients([])

    def __call__(self, step: Callable[[Any], Any], batch: Any, variant: Hashable) -> Any:
        """Return `step(batch)`. `variant` holds all else that the framework's part depends on."""
        counts = self.counts
        kind = None if counts.refusal is not None else self._kind_of(batch, variant)
        if kind is not None and kind.tape is not None and counts.replayed < self._audit_at:
            counts.replayed += 1
            return self._replay(kind, batch)
        counts.eager += 1
        if kind is None:
            return step(batch)
        kind.runs += 1
        if kind.tape is not None:
            return self._audit(kind, step, batch)
        if kind.runs == 1 or sum(k.tape is not None for k in self._kinds.values()) >= MOST_TAPES:
            return step(batch)  # the first run compiles, tunes and fills caches
        return self._rehearse(kind, step, batch)

    def _kind_of(self, batch: Any, variant: Hashable) -> _Kind | None:
        if self._subject.changed():
            self._forget_tapes()
        if self._reach is not None and (label := self._reach.guard.changed()) is not None:
            self._on_change(label)
        if self._reach is None and self.counts.refusal is None:
            self._survey()
        self._fresh_epoch = False
        if self.counts.refusal is not None:
            return None
        try:
            key = (outline(batch, PLAIN), variant, self._gradients.settle())
        except TypeError as error:
            self._refuse(Hazard(f"gets a batch with {error}", _ONLY_TENSORS))
            return None
        except CaptureError:
            self._refuse(SPARSE)
            return None
        if (kind := self._kinds.get(key)) is None:
            kind = self._new_kind(key, batch)
        return kind

    def _new_kind(self, key: Hashable, batch: Any) -> _Kind | None:
        for tensor in tensors_in(batch):
            plain = type(tensor) is Tensor and not tensor.requires_grad
            if not plain or tensor.device != self._recorder.device:
                what = f"a {type(tensor).__name__} on {tensor.device}"
                what += " that requires grad" if tensor.requires_grad else ""
                self._refuse(Hazard(f"gets a batch with {what}", _ONLY_TENSORS))
                return None
        if len(self._kinds) >= _MOST_KINDS:
            if not self.counts.captures:
                self._refuse(_NO_REPEATS)
                return None
            self._kinds = {k: kind for k, kind in self._kinds.items() if kind.tape is not None}
        return self._kinds.setdefault(key, _Kind())

    def _survey(self) -> None:
        self._reach = reach = self._subject.reach()
        parameters = self._subject.parameters()
        if list(map(id, parameters)) != list(map(id, self._gradients.parameters)):
            self._gradients, self._kinds = FixedGradients(parameters), {}
        if not reach.complete:
            self._refuse(_TOO_MUCH)
        elif reach.outside is not None:
            self._refuse(_OUTSIDE._replace(line=reach.outside))
        elif (hazard := self._subject.hazard(reach)) is not None:
            self._refuse(hazard)

    def _on_change(self, label: Label) -> None:
        """Something outside the step has changed what the step may read."""
        assert self._reach is not None
        line, counts = self._reach.line_of(label.path), self.counts
        if counts.replayed - self._replayed_at_change >= _WORTHWHILE:
            self._changes = 0
        elif not self._fresh_epoch and any(kind.runs > 1 for kind in self._kinds.values()):
            self._changes += 1
        self._replayed_at_change, self._reach = counts.replayed, None
        self._forget_tapes()
        if self._changes >= _STRIKES:
            self._refuse(
                Hazard(
                    f"depends on {label.path}, which changes every few steps",
                    "Keep that value in a buffer, and change it in place, as with .fill_().",
                    line,
                )
            )

    def _forget_tapes(self) -> None:
        for kind in self._kinds.values():
            kind.trace = kind.tape = None

    def _refuse(self, hazard: Hazard, late: bool = False) -> None:
        self.counts.refusal = str(hazard)
        self.release()
        self._subject.refuse(hazard, late)

    # Running

    def _replay(self, kind: _Kind, batch: Any) -> Any:
        assert kind.tape is not None
        given = list(tensors_in(batch))
        gradients.copy(kind.inputs, given)
        for part in kind.tape:
            part()
        for position in kind.written:
            given[position].copy_(kind.inputs[position])
        outputs, self._outputs = self._outputs, None
        return outputs

    def _audit(self, kind: _Kind, step: Callable[[Any], Any], batch: Any) -> Any:
        recording, hazard = self._watch(kind, step, batch, capture=False)
        if hazard is not None:
            self._refuse(hazard, late=True)
        elif recording.complete:
            self._audit_at = self.counts.replayed + AUDIT_EVERY
        outputs, self._outputs = self._outputs, None
        return outputs

    def _rehearse(self, kind: _Kind, step: Callable[[Any], Any], batch: Any) -> Any:
        capture, undo = kind.trace is not None, self._subject.undo()
        pattern = self._gradients.pattern
        trainable = [parameter.requires_grad for parameter in self._gradients.parameters]
        if not kind.inputs:
            kind.inputs = [torch.empty_like(tensor) for tensor in tensors_in(batch)]
        try:
            with self._recorder.rehearsing(capture):
                recording, hazard = self._watch(kind, step, batch, capture)
        except _FailedCapture as failure:
            undo()
            self._gradients.show(pattern)
            for parameter, flag in zip(self._gradients.parameters, trainable, strict=True):
                parameter.requires_grad_(flag)
            self._refuse(failure.args[0])
            return step(batch)
        if hazard is not None:
            kind.trace, kind.strikes = None, kind.strikes + 1
            if kind.strikes >= _STRIKES:
                self._refuse(hazard)
        elif recording.complete and capture:
            kind.tape, kind.strikes = recording.tape, 0
            self.counts.captures += 1
            self._audit_at = self.counts.replayed + AUDIT_EVERY
        elif recording.complete:
            kind.trace = recording.trace
        outputs, self._outputs = self._outputs, None
        return outputs

    def _watch(
        self, kind: _Kind, step: Callable[[Any], Any], batch: Any, capture: bool
    ) -> tuple[Recording, Hazard | None]:
        """Run the step on its fixed inputs, and find what a replay would not do."""
        assert self._reach is not None
        reach, trace, given = self._reach, Trace(self._recorder), list(tensors_in(batch))
        recording = Recording(self._host, self._recorder, trace, self._gradients, capture)
        gradients.copy(kind.inputs, given)
        versions = [tensor._version for tensor in kind.inputs]
        try:
            with trace.watching():
                recording.run(lambda: self._hand_over(step(_refilled(batch, kind.inputs)), trace))
        except RuntimeError as error:
            if recording.has_run or isinstance(error, torch.OutOfMemoryError):
                raise
            raise _FailedCapture(trace.hazard or _failure(error)) from None
        kind.written = [n for n, tensor in enumerate(kind.inputs) if tensor._version != versions[n]]
        for position in kind.written:
            given[position].copy_(kind.inputs[position])

        hazard = trace.hazard
        if hazard is HOST_RANDOM:
            drawing = (name for name in (*reach.attributes, *reach.variables) if "rand" in name)
            hazard = hazard._replace(line=reach.line_of(next(drawing, "")))
        if (label := reach.guard.changed()) is not None:
            self._reach = None
            self._forget_tapes()
            hazard = hazard or Hazard(
                f"changes {label.path}, which a replay would not do",
                "Return what you need from the step, and store it in a hook such as "
                "on_train_batch_end. A buffer may be changed in place.",
                reach.line_of(label.path),
            )
        if hazard is None and kind.trace is not None and recording.complete:
            hazard = trace.difference(kind.trace)
        return recording, hazard

    def _hand_over(self, outputs: Any, trace: Trace) -> None:
        try:
            trace.add(outline(outputs, PLAIN))
        except TypeError as error:
            trace.found(Hazard(f"returns {error}", "Return tensors, or a dict or list of them."))
        template = map_tensors(outputs, lambda _: _PLACEHOLDER)
        self._host.deliver(functools.partial(self._keep, template), *tensors_in(outputs))

    def _keep(self, template: Any, *tensors: Tensor) -> None:
        self._outputs = _refilled(template, tensors)


_PLACEHOLDER = torch.empty(0, device="cpu")
_ONLY_TENSORS = "Build batches from plain tensors on the device, in lists, dicts or dataclasses."


class _FailedCapture(Exception):
    """Nothing of the step has run yet."""


def _failure(error: RuntimeError) -> Hazard:
    first = error
    while isinstance(first.__context__, RuntimeError):
        first = first.__context__
    reason = str(first).partition("\n")[0]
    fix = "Move that out of the step, or leave out cuda_graph."
    return Hazard(f"does something that CUDA cannot capture ({reason})", fix, line_of(first))


def _refilled(nesting: Any, tensors: Sequence[Tensor]) -> Any:
    supply = iter(tensors)
    return map_tensors(nesting, lambda _: next(supply))
