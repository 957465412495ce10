"""How the framework's own part of a step tells a capture what must happen on the host."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from fitlib_strategies.cuda_graphs.hazard import Hazard
from fitlib_strategies.cuda_graphs.recorder import Recorder
from fitlib_strategies.cuda_graphs.tape import Action, Branch, FixedGradients, Number, Segment, Tape

if TYPE_CHECKING:
    from fitlib_strategies.cuda_graphs.trace import Trace

__all__ = ["Host", "Recording"]

T = TypeVar("T")

_SETS_RATE = Hazard("sets a learning rate", "Set it in on_train_batch_start, or use a scheduler.")
_DROPS_GRADIENTS = Hazard(
    "adds or removes gradients just before an update that may be skipped",
    "Do that in on_after_backward.",
)


class Host:
    """Without a `recording`, each method just makes the call that it is given.

    With one, the call is also repeated at every replay, so it must take whatever varies from
    the run's state at that time. Its arguments are frozen, except for the contents of tensors.
    """

    def __init__(self) -> None:
        self.recording: Recording | None = None
        self._numbers: dict[Hashable, Number] = {}

    def note(self, call: Callable[..., Any], *args: Any) -> None:
        """Do bookkeeping that touches no tensor."""
        if self.recording is not None:
            self.recording.segment.notes.append((call, args))
        call(*args)

    def deliver(self, call: Callable[..., Any], *args: Any) -> None:
        """Hand over tensors to keep. Under a recording that waits until they have their values."""
        if self.recording is None:
            call(*args)
        else:
            self.recording.trace.add(self.recording.trace.describe(args))
            self.recording.segment.deliveries.append((call, args))

    def between(self, call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run something that no graph can hold, between two graphs."""
        if self.recording is None:
            return call(*args, **kwargs)
        self.recording.trace.add(self.recording.trace.describe((args, kwargs)))
        return self.recording.between(functools.partial(call, *args, **kwargs))

    def provided(self, test: Callable[[], bool], body: Callable[[], T]) -> T | None:
        """Run `test` between two graphs, and `body` only if it passes."""
        if self.recording is None:
            return body() if test() else None
        return self.recording.provided(test, body)

    def number(
        self, name: Hashable, read: Callable[[], float], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Return a scalar on the device that holds what `read` gives, also in a replay."""
        if (name, dtype) not in self._numbers:
            self._numbers[name, dtype] = Number(dtype, device)
        number = self._numbers[name, dtype]
        if self.recording is None:
            number.set(read())
        else:
            self.recording.use(number, read)
        return number.tensor


class Recording:
    """Cuts one run of a step into a tape. Without `capture` it only rehearses that.

    Each graph is replayed as soon as it is complete, so the run is a real step either way.
    """

    def __init__(
        self,
        host: Host,
        recorder: Recorder,
        trace: "Trace",
        gradients: FixedGradients,
        capture: bool,
    ) -> None:
        self._host, self._recorder, self._gradients = host, recorder, gradients
        self.trace, self._capture = trace, capture
        self.tape: Tape = []
        #: Whether anything has really run. Until then, the step can be started again.
        self.has_run = not capture
        #: False if a part was left out, as after an fp16 overflow.
        self.complete = True
        #: Whether a scheduler has stepped, and may have changed an optimizer's settings.
        self.scheduled = False
        self._values: list[tuple[Callable[[], float], float]] = []

    def run(self, step: Callable[[], None]) -> None:
        self.trace.paused = True
        self._open()
        try:
            step()
            self._close()
        except BaseException:
            self._host.recording, self.trace.paused = None, True
            if self.trace.capturing:
                self._recorder.abort()
            raise

    def use(self, number: Number, read: Callable[[], float]) -> None:
        self.segment.numbers[number] = read
        self._values.append((read, read()))
        if not self._capture:
            with self._unwatched():
                number.set(read())

    def between(self, call: Callable[[], T]) -> T:
        self._close()
        result = call()
        self.tape.append(Action(self._gradients, call))
        self._open()
        return result

    def provided(self, test: Callable[[], bool], body: Callable[[], T]) -> T | None:
        self._close()
        passed, result = test(), None
        branch = Branch(self._gradients, test, body, self._gradients.settle(), [])
        self.tape.append(branch)
        if passed:
            outer, self.tape = self.tape, branch.tape
            self._open()
            result = body()
            self._close()
            self.tape = outer
        self.complete &= passed
        self._open()
        if self._gradients.pattern != branch.pattern:
            self.trace.found(_DROPS_GRADIENTS)
        return result

    def _open(self) -> None:
        self.segment = Segment(self._gradients, self._gradients.settle())
        if self._capture:
            self._recorder.begin()
        self._host.recording, self.trace.paused, self.trace.capturing = self, False, self._capture

    def _close(self) -> None:
        segment, values, self._values = self.segment, self._values, []
        if any(read() != value for read, value in values):
            self.trace.found(_SETS_RATE)
        self._host.recording, self.trace.paused = None, True
        segment.after = self._gradients.settle(may_allocate=not self._capture)
        segment.gather_outputs()
        if self._capture:
            segment.graph = self._recorder.end()
        self.trace.capturing, self.has_run = False, True
        segment.run()
        self.tape.append(segment)

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        self.trace.paused = True
        try:
            yield
        finally:
            self.trace.paused = False
