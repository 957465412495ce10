"""Aim: a repository on disk, or a server."""

import contextlib
import gc
import io
import os
from typing import Any

from fitlib.loggers.tracker import Tracker
from fitlib.recording.parameters import bounded
from fitlib.recording.records import Artifact, Audio, Histogram, Image, Media, Scalars, Video
from fitlib.recording.secrets import scrub
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location

__all__ = ["AimLogger"]


class AimLogger(Tracker):
    """Logs to `repo`, a folder or an `aim://` address, which by default is `save_dir`.

    `experiment` is the `aim.Run`.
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

        options: dict[str, Any] = {"repo": self._repo or self.local_root, "experiment": self.name}
        options |= {"system_tracking_interval": None, "capture_terminal_logs": False}
        was_killed = run_id is not None and self._folder.status() == "running"  # and left its lock
        try:
            run = Run(run_id, force_resume=was_killed, **options)
        except MissingRunError:
            if run_id == self._given_id:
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
        for row in rows:
            values = {name: float(value) for name, value in row.values.items()}
            epoch = row.values.get("epoch")
            self.native.track(values, step=row.step, epoch=epoch if type(epoch) is int else None)

    def write_hyperparams(self, params: dict[str, Any]) -> None:
        self.native["hparams"] = bounded(params)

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
        self.native.track(value, media.name, media.step, context=context)

    def write_artifact(self, artifact: Artifact, files: dict[str, str]) -> None:
        for name, path in files.items():
            self.native.log_artifact(path, name, block=True)

    def close(self, status: str) -> None:
        from aim.sdk.index_manager import RepoIndexManager

        repo = self.native.repo
        try:
            self.native["status"] = status
        finally:
            self.native.close()
            self.native = None
        if not repo.is_remote_repo:  # until then, readers find the run empty
            with contextlib.suppress(Exception):  # a running `aim up` holds the index, and does it
                RepoIndexManager.get_index_manager(repo).index(self.run_id)
        # Only this closes its databases. If they are open and deleted, Aim hangs as Python exits.
        gc.collect()
