"""What a subclass of `Tracker` defines, which is all that the writing thread uses of it."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from fitlib.loggers.identity import RunIdentity
from fitlib.process.console import say
from fitlib.recording.records import Artifact, Media, Scalars
from fitlib_strategies.io import storage
from fitlib_strategies.secrets import scrub

_GATEWAY_ERRORS = (502, 503, 504)


class UploadError(OSError):
    """The tracker is up, but its store of files is not. Files wait, and the rest goes on."""


class Destination(RunIdentity):
    """The part of a `Tracker` that runs in its thread. That class explains the attributes."""

    needs: ClassVar[tuple[str, str] | None] = None
    only_appends = False
    in_folder = False
    takes_text = False
    interval = 2.0
    patience = 60.0
    most_rows = 1000

    native: Any = None
    #: A connection beside `native`, for a client that would hide its failures.
    _link: Any = None
    #: Whether it takes records for a run that is gone, which must then be looked for at the end.
    _hides_failures = False
    #: What the training thread has yet to tell the user, each with the function that shows it.
    _notices: list[tuple[str, Callable[[str], None]]]

    def open(self, run_id: str | None) -> str | None:
        """Begin a run or continue one, and set `self.native`.

        Args:
            run_id: The run to continue if it is still there, or None for a new one.

        Returns:
            The tracker's id of the run, or None if it has no ids.
        """
        return None

    @abstractmethod
    def write_scalars(self, rows: list[Scalars]) -> None:
        """Write `rows`, each with `values`, `step` and `time`. Write all of them or none."""

    def write_hyperparams(self, params: dict[str, Any]) -> None:
        """Write `params`, which are nested plain values. They are in `hparams.yaml` already."""

    def write_file(self, path: str, name: str) -> None:
        """Keep a copy of a local file, by default in the run's folder.

        Media and artifacts come here, unless `write_media` and `write_artifact` take them. Raise
        `UploadError` if the file cannot be stored while the tracker itself is up.

        Args:
            path: The file, which may be gone once the call has returned.
            name: The name that it is to have, which may have slashes.
        """
        storage.copy(path, storage.join(self.log_dir, name))

    def write_media(self, media: Media) -> None:
        """Write `media`: an `Image`, `Video`, `Audio`, `Text`, `Table` or `Histogram`.

        By default it goes to `write_file`.
        """
        with media.as_file() as path:
            self.write_file(path, media.path)

    def write_artifact(self, artifact: Artifact, files: dict[str, str]) -> None:
        """Write an artifact or a checkpoint.

        Args:
            artifact: The record, with its `name` and `step`.
            files: The local path of each of its files, by the name that the file is to have.
        """
        for name, path in files.items():
            self.write_file(path, f"artifacts/{name}")

    def rewind(self, state: dict[str, Any], until: float) -> None:
        """Remove what came after a checkpoint. Set `only_appends` instead if the tracker cannot.

        Args:
            state: What `state_dict` returned for that checkpoint.
            until: The time of the resume, in seconds since 1970. Later records stay.
        """

    def close(self, status: str) -> None:
        """End the run with the `status` "finished", "failed" or "interrupted". It may reopen."""

    def flush(self) -> None:
        """Send what the user gave to `experiment`, if nothing else will. It is called often."""

    def abandon(self) -> None:
        """Let go of a run that could not be closed, so that nothing waits for it at exit.

        This alone runs in the training thread, and must neither wait nor fail.
        """

    def is_deleted(self) -> bool:
        """Say after a failure whether the open run is gone. If so, `open` is called again."""
        return False

    def is_down(self, error: Exception) -> bool:
        """Say whether a failed write is worth another try later, or was the record's fault.

        By default every `error` is worth it, except for `ValueError`, `TypeError`, `LookupError`
        and `FileNotFoundError`.
        """
        return not isinstance(error, (ValueError, TypeError, LookupError, FileNotFoundError))

    def _notify(self, message: str, show: Callable[[str], None] = say) -> None:
        self._notices.append((message, show))

    def _open_run(self) -> None:
        self._run_id, self._has_worked = self.open(self._run_id), True
        if self._run_id is not None:
            with contextlib.suppress(OSError):  # checkpoints have it too
                self._folder.set_tracker_id(type(self).__name__, self.place, self._run_id)


@contextlib.contextmanager
def uploading() -> Iterator[None]:
    """Each kind of file store has errors of its own, and this makes an `UploadError` of any."""
    try:
        yield
    except Exception as error:
        raise UploadError(f"{type(error).__name__}: {error}") from error


def reach(title: str, server: str, path: str, timeout: float) -> None:
    """Raise `ConnectionError` unless the server answers. Its client would try for minutes."""
    import requests

    problem = f"No {title} server answers at {scrub(server)}. Check the address, and that it runs."
    try:
        reply = requests.get(server.rstrip("/") + path, timeout=timeout, allow_redirects=False)
    except requests.exceptions.SSLError:  # the client has settings of its own for that
        return
    except requests.RequestException as error:
        raise ConnectionError(problem) from error
    if reply.status_code in _GATEWAY_ERRORS:
        raise ConnectionError(problem)
