"""Weights & Biases."""

import contextlib
import os
import shlex
import subprocess
import sys
import time
import uuid
import weakref
from collections.abc import Mapping
from typing import Any

from fitlib.loggers.destination import reach, uploading
from fitlib.loggers.tracker import Tracker
from fitlib.process.console import shorten
from fitlib.recording.names import file_name, fitted
from fitlib.recording.parameters import bounded
from fitlib.recording.records import Artifact, Audio, Histogram, Image, Media, Scalars, Table, Video
from fitlib.recording.secrets import scrub_command
from fitlib.run_folder.folder import RunFolder
from fitlib_strategies.io.storage import Location

#: The x axis. W&B drops whatever comes with a lower step of its own than the last.
STEP = "trainer/global_step"
#: It neither wraps the terminal nor asks about the machine, unless `settings` says so.
_SETTINGS = {
    "console": "off",
    "quiet": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "finish_timeout_raises": True,
    "x_transaction_log_flush_interval": 1.0,  # a kill loses what is not flushed, by default 15 s
}
_EXIT_CODES = {"finished": 0, "interrupted": 255}
#: Names W&B's log of a start for as long as the server may lack its end.
_UNSYNCED = "WandbLogger.unsynced.txt"
_FIND_RUN = """query FindRun($entity: String, $project: String, $name: String!) {
    project(entityName: $entity, name: $project) { run(name: $name) { id } }
}"""
#: The seconds between two such queries, since W&B limits their rate.
_ASK_EVERY = 30.0
#: The runs that no logger takes for the user's: those that a logger has begun, and deleted ones.
_passed_over: weakref.WeakSet[Any] = weakref.WeakSet()


class WandbLogger(Tracker):
    """Logs to a run of Weights & Biases. It needs the `wandb` extra.

    `self.experiment` is the `wandb.Run`, and the x axis is `trainer/global_step`. In a sweep, the
    logger writes to the trial's run, whose agent chooses the project and the id. W&B's system
    monitor and metadata are off unless `settings` turns them on, and its error reports are off
    unless their variable is set.

    A trial's settings are in `wandb.init().config`, or in `WandbLogger().experiment.config` if the
    logger is to begin the run.

    W&B's own process uploads the points. If that is killed, or cannot finish within 60 seconds of
    the end, a resumed run or `resend()` calls `wandb sync` on its log. A run that the program has
    begun waits for the server at exit, unless it has the setting `finish_timeout`.

    The logger asks every 30 seconds, and at the end, whether the run has been deleted. It then
    begins another, except in a sweep, and that gets the points and media since it last asked too.
    On a resume, W&B takes its `init_timeout` of 90 seconds to report a deleted run.

    W&B cannot remove points. After a resume, one that comes again with the same value is not sent
    twice. Where the value differs, both show.

    Text is logged as HTML, and all other media have views of their own. A name that starts with
    `_` gets a leading `-`. The exit code is 0, 1 or 255 for a run that has finished, failed or been
    interrupted, and the summary has that as `status`.

    Args:
        name: The run's name in W&B.
        save_dir: The path or fsspec URL below which the run's folder goes.
        version: Another name for `id`.
        offline: Write to `save_dir/wandb` only, for `wandb sync`. W&B makes a folder there for each
            start of the run, so sync them in order.
        id: The id of a run to continue or to begin. A resume needs none, since the checkpoint has
            it.
        project: The project. The default is `WANDB_PROJECT`, or else `"lightning_logs"`.
        log_model: Which checkpoints to upload. `True` uploads those that are kept when training
            ends, and `"all"` each ranked one as it is written. Both add the final `last.ckpt`. They
            become versions of the artifact `model-ID`.
        experiment: A `wandb.Run` to use, which is then not finished. The default is the one that
            the program has begun with `wandb.init`, unless `id` or `project` names another.
        prefix: A text to put before each logged name, with a `-` after it.
        **kwargs: Further arguments of `wandb.init`, such as `entity`, `tags` and `settings`.
    """

    needs = ("wandb", "wandb")
    only_appends = _hides_failures = True

    def __init__(
        self,
        name: str | None = None,
        save_dir: Location = ".",
        version: str | None = None,
        offline: bool = False,
        *,
        id: str | None = None,
        project: str | None = None,
        log_model: bool | str = False,
        experiment: Any = None,
        prefix: str = "",
        **kwargs: Any,
    ) -> None:
        # A run is lent if it is given as an argument, and borrowed if the logger has not begun it.
        self._named_project, self._is_lent = project, experiment is not None
        project = project or os.environ.get("WANDB_PROJECT") or "lightning_logs"
        run_id = id or version if experiment is None else experiment.id
        super().__init__(save_dir, project, None, prefix, log_model, run_id)
        self._options = {"name": name, **({"mode": "offline"} if offline else {}), **kwargs}
        self.native, self._is_borrowed = experiment, self._is_lent
        #: The project and the entity of a run that has been left, for the one that follows it.
        self._found_in: dict[str, Any] = {}
        #: The server of a run that is online, and when it was last asked whether it has the run.
        self._server: str | None = None
        self._asked_at, self._is_deleted = 0.0, False
        #: What has been logged since, to a run that may have been gone by then.
        self._unconfirmed: list[Scalars | Media] = []

    @property
    def version(self) -> int | str:
        """The run's id, once it has one."""
        return self.run_id or super().version

    @property
    def place(self) -> str:
        return f"{self._options.get('entity') or ''}/{self.name}"

    def open(self, run_id: str | None) -> str:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if self._is_deleted:
            self._leave_deleted_run()
            run_id = uuid.uuid4().hex[:8]
        if not self._is_lent:
            self._is_borrowed = self._suits(wandb.run)
            self.native = wandb.run if self._is_borrowed else self._begin(run_id)
            if self._is_borrowed:  # for a later call, after the program has finished it
                self._found_in = {"project": self.native.project, "entity": self.native.entity}
        is_online = not (self.native.disabled or self.native.offline)
        self._server = _server_of(self.native.settings) if is_online else None
        missed = self._unconfirmed if self._is_deleted else []
        self._asked_at, self._is_deleted, self._unconfirmed = time.monotonic(), False, []
        self.native.define_metric(STEP)
        self.native.define_metric("*", step_metric=STEP, step_sync=True)
        for record in missed:
            self._log(record)
        return str(self.native.id)

    def write_scalars(self, rows: list[Scalars]) -> None:
        self._check_run()
        for row in rows:
            self._log(row)

    def write_hyperparams(self, params: dict[str, Any]) -> None:
        config = self.native.config  # which warns of any write to a value that a sweep has set
        new = {k: v for k, v in bounded(params).items() if k not in config or config[k] != v}
        config.update(new, allow_val_change=True)

    def write_media(self, media: Media) -> None:
        self._check_run()
        self._log(media)

    def write_artifact(self, artifact: Artifact, files: dict[str, str]) -> None:
        """A run's checkpoints are versions of one artifact, `model-ID`."""
        import wandb

        is_model = artifact.aliases is not None
        name = fitted("model" if is_model else artifact.name, r"[^a-zA-Z0-9_.-]", longest=60)
        kind, metadata = "model" if is_model else "file", {"step": artifact.step}
        made = wandb.Artifact(f"{name}-{self.run_id}", kind, metadata=metadata)
        for entry, path in files.items():
            made.add_file(path, entry.removeprefix("checkpoints/") if is_model else entry)
        self._check_run()
        logged = self.native.log_artifact(made, aliases=["latest", *(artifact.aliases or ())])
        if self._server is not None:  # here it has the time that its size needs, unlike in `finish`
            with uploading():
                logged.wait()

    def close(self, status: str) -> None:
        self.native.summary["status"] = status
        if not self._is_borrowed:
            self.native.finish(_EXIT_CODES.get(status, 1))
            self._forget_log()

    def abandon(self) -> None:
        """W&B's process has taken records that the server lacks, and has them in its log."""
        if self._server is not None and not self._is_borrowed:
            log = shorten(self.native.settings.sync_file)
            self._notify(f"W&B lacks the end of {log}: a resumed run sends it, as does resend().")

    def is_deleted(self) -> bool:
        """W&B's process would not tell, so this asks through its `ServiceApi` (tried with 0.32)."""
        from wandb.apis.public.service_api import ServiceApi

        self._reach(self._server)
        run, self._asked_at = self.native, time.monotonic()
        # A sweep's trial can have no other id than the one that its agent has chosen.
        if self._server is not None and not (self._is_deleted or run.sweep_id):
            names = {"entity": run.entity, "project": run.project, "name": run.id}
            with contextlib.suppress(Exception):  # only a clear answer counts
                api = ServiceApi(run.settings, self.patience / 3)
                reply = api.execute_graphql(_FIND_RUN, names)
                self._is_deleted = reply["project"]["run"] is None
        if not self._is_deleted:
            self._unconfirmed.clear()
        return self._is_deleted

    def _log(self, record: Scalars | Media) -> None:
        if isinstance(record, Scalars):
            self.native.log({_key(k): v for k, v in record.values.items()} | {STEP: record.step})
        else:
            with record.as_file() as path:
                view = _view(record, path)
                self.native.log({_key(file_name(record.name)): view, STEP: record.step})
        if self._server is not None and time.monotonic() - self._asked_at < _ASK_EVERY:
            self._unconfirmed.append(record)

    def _check_run(self) -> None:
        """Raise rather than hand W&B's process what it could not deliver."""
        if time.monotonic() - self._asked_at < _ASK_EVERY:
            self._reach(self._server)
        elif self.is_deleted():
            raise LookupError(f'W&B has no run "{self.run_id}".')

    def _leave_deleted_run(self) -> None:
        """`finish` would try for a minute, and make the program's own `wandb.log` raise."""
        _passed_over.add(self.native)
        self._is_lent = False
        self._found_in = {"project": self.native.project, "entity": self.native.entity}
        self._forget_log()
        if not self._is_borrowed:
            _drop(self.native.id)
            with contextlib.suppress(AttributeError):  # private, tried with 0.32
                self.native._run_status_checker.stop()

    def _forget_log(self) -> None:
        with contextlib.suppress(OSError):
            os.remove(os.path.join(self.local_dir, _UNSYNCED))

    def _suits(self, run: Any) -> bool:
        """Whether this is the program's own run, and the logger was not told of another."""
        if run is None or run in _passed_over:
            return False
        if run.sweep_id or os.environ.get("WANDB_SWEEP_ID"):
            return True
        return self._given_id in (None, run.id) and self._named_project in (None, run.project)

    def _begin(self, run_id: str | None) -> Any:
        import wandb

        given = self._options.get("settings") or {}
        given = given if isinstance(given, Mapping) else given.model_dump(exclude_unset=True)
        known = wandb.setup().settings.model_copy(update=dict(given))
        is_online = (self._options.get("mode") or known.mode) in ("online", "shared")
        options: dict[str, Any] = {
            "dir": self.local_root,
            "resume": "allow" if is_online else None,
            "reinit": "default" if wandb.run is None else "create_new",
        }
        if not known.sweep_id:  # whose agent has chosen the project and the id
            options |= {"project": self.name, "id": run_id} | self._found_in
        settings = _SETTINGS | {"finish_timeout": known.finish_timeout or self.patience}
        options |= self._options | {"settings": settings | dict(given)}
        if is_online and run_id is not None:
            self._reach(_server_of(known))
            self._sync(known)
        try:
            run = _init(options)
        except wandb.errors.CommError as error:
            if failed := options.get("id") or known.run_id:  # or it stays "in use"
                _drop(failed)
            if "previously created and deleted" not in str(error) or not self._has_worked:
                raise
            run = _init(options | {"id": uuid.uuid4().hex[:8]})
        _passed_over.add(run)
        if is_online:  # now, since the process may be killed
            with contextlib.suppress(OSError):
                log = os.path.relpath(run.settings.sync_file, self.local_dir)
                RunFolder(self.local_dir).write(_UNSYNCED, log)
        return run

    def _sync(self, settings: Any) -> None:
        """Have `wandb sync` send the log that an earlier start was left with."""
        folder = RunFolder(self.local_dir)
        if (name := folder.read(_UNSYNCED)) is None:
            return
        log = os.path.normpath(folder.file(name))
        login = {"WANDB_BASE_URL": settings.base_url, "WANDB_API_KEY": settings.api_key}
        variables = {**os.environ, **login, "WANDB_SERVICE": None}
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [sys.executable, "-m", "wandb", "sync", "--no-skip-online", log],
                env={name: value for name, value in variables.items() if value is not None},
                input=b"",
                capture_output=True,
                timeout=max(2 * self.patience, 60),
            )
        if not os.path.exists(f"{log}.synced"):
            self._reach(_server_of(settings))
            advice = f"Try: wandb sync --no-skip-online {shlex.quote(shorten(log))}"
            self._notify(f"W&B did not take the end of an earlier start. {advice}")
        self._forget_log()

    def _reach(self, server: str | None) -> None:
        if server is not None:
            reach("W&B", server, "/healthz", self.patience / 3)


def _view(media: Media, path: str) -> Any:
    import html

    import wandb

    if isinstance(media, Image):
        return wandb.Image(path)
    if isinstance(media, Audio):
        return wandb.Audio(path, sample_rate=media.sample_rate)
    if isinstance(media, Video):
        return wandb.Video(path, format="gif")
    if isinstance(media, Table):
        return wandb.Table([*media.columns], media.rows, allow_mixed_types=True)
    if isinstance(media, Histogram):
        return wandb.Histogram(np_histogram=(media.counts, media.edges))
    return wandb.Html(f"<pre>{html.escape(media.encode().decode())}</pre>", data_is_not_path=True)


def _init(options: dict[str, Any]) -> Any:
    """W&B records the command line, and has no setting for it."""
    import wandb

    given, sys.argv = sys.argv, scrub_command(sys.argv)
    try:
        return wandb.init(**options)
    finally:
        sys.argv = given


def _drop(run_id: str) -> None:
    """Have W&B's process let go of a run, and wait for nothing."""
    import wandb

    wandb.setup().ensure_service().inform_finish(run_id)


def _server_of(settings: Any) -> str | None:
    """Behind a proxy that only W&B knows, the server cannot be asked."""
    return None if settings.http_proxy or settings.https_proxy else str(settings.base_url)


def _key(name: str) -> str:
    """Stay clear of the x axis, and of W&B's own names, which start with `_`."""
    return f"-{name}" if name.lstrip("-").startswith(("_", STEP)) else fitted(name, r"[\x00-\x1f]")
