"""A captured step: graphs, and between them the work that only the host can do."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fitlib_strategies import gradients
from fitlib_strategies.cuda_graphs.hazard import CaptureError
from fitlib_strategies.cuda_graphs.recorder import Graph

__all__ = ["Action", "Branch", "Call", "FixedGradients", "Number", "Segment", "Tape"]

Call = tuple[Callable[..., Any], tuple[Any, ...]]
Tape = list[Callable[[], None]]
_grad = operator.attrgetter("grad")


class FixedGradients:
    """Gives each gradient one address, so that all graphs and eager steps can add to it.

    What remains of their state is the *pattern*: which parameters have one.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.pattern = bytes(len(parameters))
        self._buffers: dict[Tensor, Tensor] = {}
        self._shown: list[Tensor | None] = [None] * len(parameters)

    def settle(self, may_allocate: bool = True) -> bytes:
        """Move gradients that lie elsewhere to their addresses, and return the pattern."""
        if all(map(operator.is_, map(_grad, self.parameters), self._shown)):
            return self.pattern
        targets, sources = [], []
        for parameter in self.parameters:
            if (grad := parameter.grad) is None or grad is self._buffers.get(parameter):
                continue
            if grad.is_sparse:
                raise CaptureError("A gradient has become sparse, which cuda_graph cannot follow.")
            if parameter not in self._buffers:
                if not may_allocate:
                    raise CaptureError("A parameter got its first gradient during the capture.")
                self._buffers[parameter] = torch.empty_like(parameter, dtype=grad.dtype)
            targets.append(self._buffers[parameter])
            sources.append(grad.detach())
        gradients.copy(targets, sources)
        self.show(bytes(parameter.grad is not None for parameter in self.parameters))
        return self.pattern

    def show(self, pattern: bytes) -> None:
        pairs = zip(self.parameters, pattern, strict=True)
        self._shown = [self._buffers[parameter] if has else None for parameter, has in pairs]
        self.pattern = pattern
        for parameter, grad in zip(self.parameters, self._shown, strict=True):
            parameter.grad = grad


class Number:
    """A Python number that graphs read from the device, so that it may change."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.empty((), dtype=dtype, device=device)
        self._value: float | None = None

    def set(self, value: float) -> None:
        if value != self._value:
            self._value = value
            self.tensor.fill_(value)


@dataclass(eq=False)
class Segment:
    """A stretch of a step that needs nothing from the host while it runs."""

    gradients: FixedGradients
    before: bytes
    after: bytes = b""
    graph: Graph | None = None
    numbers: dict[Number, Callable[[], float]] = field(default_factory=dict)
    #: Bookkeeping that takes no tensor.
    notes: list[Call] = field(default_factory=list)
    #: Calls that get tensors, which the next replay overwrites, and so get copies.
    deliveries: list[Call] = field(default_factory=list)
    _stacks: list[Tensor] = field(default_factory=list)
    _others: list[Tensor] = field(default_factory=list)
    _places: list[list[tuple[int, int]]] = field(default_factory=list)

    def gather_outputs(self) -> None:
        """Stack the scalars that are delivered, so that one copy serves all of a type."""
        given = [a for _, args in self.deliveries for a in args if isinstance(a, Tensor)]
        scalars: dict[Any, list[Tensor]] = {}
        for tensor in {id(tensor): tensor for tensor in given}.values():
            if tensor.dim() == 0:
                scalars.setdefault((tensor.dtype, tensor.device), []).append(tensor)
            else:
                self._others.append(tensor)
        with torch.no_grad():
            self._stacks = [torch.stack(alike) for alike in scalars.values()]
        ordered = [*(tensor for alike in scalars.values() for tensor in alike), *self._others]
        index = {id(tensor): number for number, tensor in enumerate(ordered)}
        self._places = [
            [(place, index[id(a)]) for place, a in enumerate(args) if isinstance(a, Tensor)]
            for _, args in self.deliveries
        ]
        # No autograd graph may outlive its step.
        self._others = [tensor.detach() for tensor in self._others]
        self.deliveries = [
            (call, tuple(None if isinstance(a, Tensor) else a for a in args))
            for call, args in self.deliveries
        ]

    def __call__(self) -> None:
        moves_gradients = self.before != self.after
        if self.gradients.pattern != self.before and (self.graph or moves_gradients):
            raise CaptureError(
                "Other parameters have gradients than when this step was captured, since another "
                "rank has used them. Use the same layers on all ranks, or leave out cuda_graph."
            )
        for call, args in self.notes:
            call(*args)
        if moves_gradients:
            self.gradients.show(self.after)
        self.run()

    def run(self) -> None:
        if self.graph is not None:
            for number, read in self.numbers.items():
                number.set(read())
            self.graph.replay()
        copies: list[Tensor] = []
        for stack in self._stacks:
            copies += stack.clone().unbind()
        copies += map(Tensor.clone, self._others)
        for (call, template), places in zip(self.deliveries, self._places, strict=True):
            args = list(template)
            for place, index in places:
                args[place] = copies[index]
            call(*args)


@dataclass(eq=False)
class Action:
    """Work that is done eagerly at every replay."""

    gradients: FixedGradients
    call: Callable[[], Any]

    def __call__(self) -> None:
        self.call()
        self.gradients.settle()


@dataclass(eq=False)
class Branch:
    """A decision on the host, and the tape of the work that depends on it."""

    gradients: FixedGradients
    test: Callable[[], bool]
    body: Callable[[], Any]
    pattern: bytes
    tape: Tape

    def __call__(self) -> None:
        passed = self.test()
        if self.gradients.settle() == self.pattern and passed:
            for part in self.tape:
                part()
        elif passed:
            self.body()
            self.gradients.settle()
