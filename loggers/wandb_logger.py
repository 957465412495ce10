"""Weights & Biases."""

import html
import io
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from fitlib.loggers.tracker import Tracker
from fitlib.recording.names import file_name, fitted
from fitlib.recording.parameters import bounded
from fitlib.recording.records import Artifact, Audio, Histogram, Image, Media, Scalars, Table, Video
from fitlib_strategies.io.storage import Location

__all__ = ["WandbLogger"]

#: The x axis. W&B drops whatever comes with a lower step of its own than the last.
STEP = "trainer/global_step"
#: It neither wraps the terminal nor asks about the machine, unless `settings` says so.
_SETTINGS = {
    "console": "off",
    "quiet": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_transaction_log_flush_interval": 1.0,  # a kill loses what is not flushed, by default 15 s
}
_EXIT_CODES = {"finished": 0, "interrupted": 255}


class WandbLogger(Tracker):
    """Logs to a W&B run. Further arguments, such as `entity` or `tags`, go to `wandb.init`.

    `experiment` is the `wandb.Run`. One that is given is used as it is, and never finished.
    """

    needs = ("wandb", "wandb")
    only_appends = True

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
        project = project or os.environ.get("WANDB_PROJECT") or "lightning_logs"
        run_id = id or version if experiment is None else experiment.id
        super().__init__(save_dir, project, None, prefix, log_model, run_id)
        self._options = {"name": name, **({"mode": "offline"} if offline else {}), **kwargs}
        self.native, self._is_borrowed = experiment, experiment is not None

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

        if not self._is_borrowed:
            given = self._options.get("settings") or {}
            given = given if isinstance(given, Mapping) else given.model_dump(exclude_unset=True)
            offline = self._options.get("mode", os.environ.get("WANDB_MODE")) == "offline"
            defaults = {
                "dir": self.local_root,
                "resume": None if offline else "allow",
                "reinit": "default" if wandb.run is None else "create_new",
            }
            options = defaults | self._options | {"settings": _SETTINGS | dict(given)}
            self.native = wandb.init(project=self.name, id=run_id, **options)
        self.native.define_metric(STEP)
        self.native.define_metric("*", step_metric=STEP, step_sync=True)
        return str(self.native.id)

    def write_scalars(self, rows: list[Scalars]) -> None:
        for row in rows:
            self.native.log({_key(name): v for name, v in row.values.items()} | {STEP: row.step})

    def write_hyperparams(self, params: dict[str, Any]) -> None:
        self.native.config.update(bounded(params), allow_val_change=True)

    def write_media(self, media: Media) -> None:
        import PIL.Image
        import wandb

        with tempfile.TemporaryDirectory(prefix="fitlib-") as folder:
            value: Any
            if isinstance(media, Image):
                value = wandb.Image(PIL.Image.open(io.BytesIO(media.encode())))
            elif isinstance(media, (Audio, Video)):
                with open(path := os.path.join(folder, f"clip.{media.extension}"), "wb") as file:
                    file.write(media.encode())
                if isinstance(media, Audio):
                    value = wandb.Audio(path, sample_rate=media.sample_rate)
                else:
                    value = wandb.Video(path, format="gif")
            elif isinstance(media, Table):
                value = wandb.Table([*media.columns], media.rows, allow_mixed_types=True)
            elif isinstance(media, Histogram):
                value = wandb.Histogram(np_histogram=(media.counts, media.edges))
            else:
                value = wandb.Html(
                    f"<pre>{html.escape(media.encode().decode())}</pre>", data_is_not_path=True
                )
            self.native.log({_key(file_name(media.name)): value, STEP: media.step})

    def write_artifact(self, artifact: Artifact, files: dict[str, str]) -> None:
        """A run's checkpoints are versions of one artifact, `model-ID`."""
        import wandb

        is_model = artifact.aliases is not None
        name = fitted("model" if is_model else artifact.name, r"[^a-zA-Z0-9_.-]", longest=60)
        kind, metadata = "model" if is_model else "file", {"step": artifact.step}
        made = wandb.Artifact(f"{name}-{self.run_id}", kind, metadata=metadata)
        for entry, path in files.items():
            made.add_file(path, entry.removeprefix("checkpoints/") if is_model else entry)
        self.native.log_artifact(made, aliases=["latest", *(artifact.aliases or ())])

    def close(self, status: str) -> None:
        self.native.summary["status"] = status
        if not self._is_borrowed:
            self.native.finish(_EXIT_CODES.get(status, 1))


def _key(name: str) -> str:
    """Stay clear of the x axis, and of W&B's own names, which start with `_`."""
    return f"-{name}" if name.lstrip("-").startswith(("_", STEP)) else fitted(name, r"[\x00-\x1f]")
