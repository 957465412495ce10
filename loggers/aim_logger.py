"""Aim: a repository on disk, or a server."""

import contextlib
import gc
import io
import os
from collections.abc import Iterator
from typing import Any

from fitlib.loggers.destination import uploading
from fitlib.loggers.tracker import Tracker
from fitlib.recording.parameters import bounded
from fitlib.recording.records import Artifact, Audio, Histogram, Image, Media, Scalars, Video
from fitlib.run_folder.folder import RunFolder
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location
from fitlib_strategies.secrets import scrub

_CLOSED = ".AimLogger.closed"


class AimLogger(Tracker):
    """Logs to an Aim repository or server. It needs the `aim` extra, and Python 3.12 or older.

    `self.experiment` is the `aim.Run`, and the run's status is its parameter `status`. After a
    resume, the points that came after the checkpoint are replaced as the run passes their steps
    again.

    All media have views, except that a table is logged as the text of a CSV file.

    Args:
        repo: A local folder, or an `aim://` address. The default is `save_dir`.
        experiment: The name of the experiment in Aim, and of the folder that holds its runs.
        run_name: The run's name in Aim. The default is that of its folder.
        run_hash: A run to continue. A resume needs none, since the checkpoint has it.
        save_dir: The path or fsspec URL below which the run's folder goes. The default is a local
            `repo`, or else the working directory.
        artifacts_uri: Where Aim keeps artifacts, as `file://...` or `s3://...`. The default is
            `aim_artifacts/` in the run's folder.
        prefix: A text to put before each logged name, with a `-` after it.
        log_model: Which checkpoints to upload. `True` uploads those that are kept when training
            ends, and `"all"` each ranked one as it is written. Both add the final `last.ckpt`.
    """

    needs = ("aim", "aim")

    def __init__(
        self,
        repo: Location | None = None,
        experiment: str = "lightning_logs",
        run_name: str | None = None,
        run_hash: str | None = None,
        *,
        save_dir: Location | None = None,
        artifacts_uri: str | None = None,
        prefix: str = "",
        log_model: bool | str = False,
    ) -> None:
        self._repo = None if repo is None else storage.absolute(repo)
        if self._repo and not (storage.is_local(self._repo) or self._repo.startswith("aim://")):
            raise ValueError(f'repo="{self._repo}" must be a local folder or an aim:// address.')
        save_dir = save_dir or (self._repo if self._repo and storage.is_local(self._repo) else ".")
        super().__init__(save_dir, experiment, None, prefix, log_model, run_hash)
        self._run_name, self._artifacts_uri = run_name, artifacts_uri

    @property
    def place(self) -> str:
        is_server = self._repo and not storage.is_local(self._repo)
        return f"{self.name} at {scrub(str(self._repo))}" if is_server else self.name

    def open(self, run_id: str | None) -> str:
        from aim import Run
        from aim.sdk.errors import MissingRunError

        from fitlib.loggers.aim_connection import AimConnection

        repo = self._repo or self.local_root
        if not storage.is_local(repo):
            self.abandon()
            self._link = AimConnection(repo)
        options: dict[str, Any] = {"system_tracking_interval": None, "capture_terminal_logs": False}
        options |= {"repo": self._link.repo if self._link else repo, "experiment": self.name}
        # A process that was killed, or that had lost its server, has left its lock.
        is_locked = run_id is not None and run_id == self._known_id(self.log_dir)
        with contextlib.suppress(FileNotFoundError):
            os.remove(os.path.join(self.local_dir, _CLOSED))
            is_locked = False
        try:
            run = Run(run_id, force_resume=is_locked, **options)
        except MissingRunError:
            if self._must_find(run_id):
                raise
            run = Run(**options)
        if self._run_name or run.hash != run_id:
            run.name = self._run_name or os.path.basename(self.log_dir)
        if self._artifacts_uri or run.artifacts_uri is None:
            run.set_artifacts_uri(self._artifacts_uri or f"file://{self.local_dir}/aim_artifacts")
        if self.current_step is not None:
            run["status"] = "running"
        self.native = run
        return str(run.hash)

    def write_scalars(self, rows: list[Scalars]) -> None:
        with self._confirmed():
            for row in rows:
                values = {name: float(value) for name, value in row.values.items()}
                epoch = epoch if type(epoch := row.values.get("epoch")) is int else None
                self.native.track(values, step=row.step, epoch=epoch)

    def write_hyperparams(self, params: dict[str, Any]) -> None:
        with self._confirmed():
            self.native["hparams"] = self.native.get("hparams", {}) | bounded(params)

    def write_media(self, media: Media) -> None:
        import aim
        import PIL.Image

        if isinstance(media, (Image, Video)):
            value = aim.Image(PIL.Image.open(io.BytesIO(media.encode())))
        elif isinstance(media, Audio):
            value = aim.Audio(media.encode(), format="wav")
        elif isinstance(media, Histogram):
            value = aim.Distribution(hist=media.counts, bin_range=(media.edges[0], media.edges[-1]))
        else:
            value = aim.Text(media.encode().decode())
        # Within a context, a name can have values of only one kind.
        context = {"kind": type(media).__name__.lower()}
        with self._confirmed():
            self.native.track(value, media.name, media.step, context=context)

    def write_artifact(self, artifact: Artifact, files: dict[str, str]) -> None:
        with self._confirmed(), uploading():
            for name, path in files.items():
                self.native.log_artifact(path, name, block=True)

    def flush(self) -> None:
        if self._link is not None:
            self._link.send()

    def close(self, status: str) -> None:
        from aim.sdk.index_manager import RepoIndexManager

        repo = self.native.repo
        with self._confirmed():
            self.native["status"] = status
        self.native.close()
        self.native = None
        if not repo.is_remote_repo:  # until then, readers find the run empty
            with contextlib.suppress(Exception):  # a running `aim up` holds the index, and does it
                RepoIndexManager.get_index_manager(repo).index(self.run_id)
        # Only this closes its databases. If they are open and deleted, Aim hangs as Python exits.
        gc.collect()
        if self._link is not None:
            self._link.disconnect()
            self.abandon()
        with contextlib.suppress(OSError):
            RunFolder(self.local_dir).write(_CLOSED, "")

    def abandon(self) -> None:
        if self._link is not None:
            self._link.give_up()

    def is_deleted(self) -> bool:
        return self._link is not None and not self._link.has_run(self.run_id)

    @contextlib.contextmanager
    def _confirmed(self) -> Iterator[None]:
        """Add no writes while earlier ones fail, and return only when the server has them."""
        self.flush()
        yield
        self.flush()
