"""ClearML, through a task that is not its process's main one."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fitlib.loggers.destination import uploading
from fitlib.loggers.tracker import Tracker
from fitlib.recording.parameters import flat
from fitlib.recording.records import Artifact, Media, Scalars
from fitlib_strategies.io.storage import Location


class ClearMLLogger(Tracker):
    """Logs to a ClearML task. It needs the `clearml` extra.

    ClearML's own configuration names the server, and `CLEARML_OFFLINE_MODE=1` does without one.
    `self.experiment` is the `clearml.Task`. `Task.init` is not called, so for ClearML's automatic
    logging, or to clone the task for an agent, call it yourself and pass the task. Under an agent,
    the logger writes to the agent's task, and leaves its status to the agent.

    Names that agree up to their last `/` are drawn in one chart. ClearML would draw NaN and
    infinity as 0, so they go to the chart `non-finite values`.

    Tables and histograms are plots, and other media are debug samples. The task ends as completed,
    failed or stopped, and has that as a tag too. After a resume, the points that came after the
    checkpoint are replaced as the run passes their steps again, and no offset is added to a step.
    If the server is not there when the process exits, ClearML's own work at exit is left out.

    Args:
        project_name: The project in ClearML, and the folder that holds its runs.
        task_name: The task's name. The default is that of the run's folder.
        task_id: A task to continue. A resume needs none, since the checkpoint has it.
        tags: Tags for the task.
        output_uri: Where ClearML keeps the task's artifacts.
        task: A `clearml.Task` to use, which is then not closed.
        save_dir: The path or fsspec URL below which the run's folder goes.
        prefix: A text to put before each logged name, with a `-` after it.
        log_model: Which checkpoints to upload. `True` uploads those that are kept when training
            ends, and `"all"` each ranked one as it is written. Both add the final `last.ckpt`.
    """

    needs = ("clearml", "clearml")
    only_appends = True
    interval = 5.0

    def __init__(
        self,
        project_name: str = "lightning_logs",
        task_name: str | None = None,
        *,
        task_id: str | None = None,
        tags: Sequence[str] = (),
        output_uri: str | None = None,
        task: Any = None,
        save_dir: Location = ".",
        prefix: str = "",
        log_model: bool | str = False,
    ) -> None:
        run_id = task_id if task is None else task.id
        super().__init__(save_dir, project_name, None, prefix, log_model, run_id)
        self._task_name, self._output_uri = task_name, output_uri
        self._tags = [tags] if isinstance(tags, str) else list(tags)
        self.native, self._is_borrowed = task, task is not None

    def open(self, run_id: str | None) -> str:
        from fitlib.loggers import clearml_link as link

        link.reach_server(timeout := self.patience / 3)
        if not self._is_borrowed and (task := link.agents_task()) is not None:
            self.native, self._is_borrowed = task, True
        elif not self._is_borrowed or (self._has_worked and not link.exists(self.native.id)):
            task = None if run_id is None else link.find(run_id)
            if task is None and run_id is not None and self._must_find(run_id):
                raise ValueError(f'ClearML has no task with task_id="{run_id}".')
            name = self._task_name or os.path.basename(self.log_dir)
            self.native = link.begin(task, self.name, name, self._output_uri)
            self._is_borrowed = False
        self._link = link.TaskLink(self.native, timeout)
        self._link.tag(self._tags)
        return str(self.native.id)

    def write_scalars(self, rows: list[Scalars]) -> None:
        self._link.send_scalars(rows)

    def write_hyperparams(self, params: dict[str, Any]) -> None:
        with self._link.editing():
            self.native.update_parameters({f"General/{k}": v for k, v in flat(params).items()})

    def write_media(self, media: Media) -> None:
        self._link.send_media(media)

    def write_artifact(self, artifact: Artifact, files: dict[str, str]) -> None:
        options = {"metadata": {"step": artifact.step}, "wait_on_upload": True}
        with uploading(), self._link.editing():
            for name, path in files.items():
                if not self.native.upload_artifact(name, Path(path), **options):
                    raise OSError(f"ClearML did not take {name}")

    def close(self, status: str) -> None:
        self._link.tag([*self._tags, status])  # which is all that an offline session keeps of it
        self.native.flush(wait_for_uploads=True)
        if not self._is_borrowed:
            self._link.end(status)

    def is_deleted(self) -> bool:
        return bool(self._link.is_deleted())
