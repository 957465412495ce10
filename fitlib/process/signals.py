"""Turn the signals that end a job into a request to stop after the window."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

__all__ = ["STOP_SIGNALS", "StopSignal", "exception_for", "is_listening"]

STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
)


class StopSignal:
    """Remembers the first signal that this process got while it was listening."""

    def __init__(self) -> None:
        self.number = 0
        self._process, self._speaks = os.getpid(), True

    @contextlib.contextmanager
    def listening(self, speaks: bool) -> Iterator[None]:
        """Of the processes that share a terminal, only one should answer a Ctrl-C in words."""
        self.number, self._process, self._speaks = 0, os.getpid(), speaks
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # None stands for a handler that was set from C, which Python could not put back.
        ours = [number for number in STOP_SIGNALS if signal.getsignal(number) is not None]
        earlier = {number: signal.signal(number, self._receive) for number in ours}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # a fork, such as a pool's worker that is being ended
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT and self.number:
            raise KeyboardInterrupt
        self.number = self.number or number
        if number == signal.SIGINT and self._speaks:
            with contextlib.suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, b"\nStopping after this window. Press Ctrl-C again to stop at once.\n")


def is_listening() -> bool:
    """Whether SIGTERM would let this process go on until it has saved."""
    return isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopSignal)


def exception_for(number: int) -> BaseException:
    """Return what ends the process with the signal's usual status."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
