"""Records that wait together for a tracker that is down, and what the user is told of them."""

import dataclasses
import time
from collections.abc import Callable

from fitlib.loggers.outbox import Outbox
from fitlib.process.console import say, shorten, warn
from fitlib.recording.secrets import scrub

__all__ = ["Lane", "News", "UploadError", "cause_of"]

#: Messages for the training thread, each with the function that shows it.
News = list[tuple[Callable[[str], None], str]]

_LONGEST_PAUSE = 30.0


class UploadError(OSError):
    """The tracker is up, but its store of files is not. Files wait, and the rest goes on."""


@dataclasses.dataclass
class Lane:
    """An outbox whose records are sent in order."""

    title: str
    outbox: Outbox
    news: News
    #: Why they cannot be sent, and when to try next.
    trouble: str | None = None
    retry_at: float = 0.0
    pause: float = 0.0

    def fail(self, cause: Exception | str) -> None:
        if self.trouble is None:
            self.trouble = cause_of(cause)
            advice = f"Training goes on, and its records wait in {shorten(self.outbox.path)}."
            self.news.append((warn, f"{self.title} has failed: {self.trouble} {advice}"))

    def back_off(self, error: Exception) -> None:
        self.fail(error)
        self.pause = min(2 * self.pause or 0.5, _LONGEST_PAUSE)
        self.retry_at = time.monotonic() + self.pause

    def recover(self) -> None:
        if self.trouble is not None:
            self.trouble, self.pause = None, 0.0
            self.news.append((say, f"{self.title} is back, and gets what it missed."))

    def close(self) -> None:
        """Close the outbox, and say where the records are that it still has."""
        outbox, place = self.outbox, shorten(self.outbox.path)
        if outbox.close():
            left = f"{self.title} did not take all records. They are in {place}"
            self.news.append((warn, f"{left}: a resumed run sends them, as does resend()."))
        if outbox.rescued:
            left = f"{self.title} has left its last records in {outbox.rescued}"
            advice = f"Add its lines to {place}, which could not be written, and call resend()."
            self.news.append((warn, f"{left}. {advice}"))
        if outbox.lost:
            self.news.append((warn, f"{outbox.lost} records are lost: {place} is not writable."))


def cause_of(error: Exception | str) -> str:
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    return scrub(text)[:500].rstrip(". ") + "."
