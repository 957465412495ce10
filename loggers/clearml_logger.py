"""ClearML, through a task that is not its process's main one.

`Task.init` would seed torch, take signals and patch `os.fork`. The public `Task.create` refuses the
offline mode, so the private `Task._create` stands in for it (tried with 2.1.12).
"""

import html
import io
import logging
import math
import os
import sys
from collections.abc import Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from fitlib.loggers.tracker import Tracker
from fitlib.recording.names import fitted
from fitlib.recording.parameters import flat
from fitlib.recording.records import Artifact, Histogram, Media, Scalars, Table
from fitlib_strategies.io.storage import Location

__all__ = ["ClearMLLogger"]

_STATUSES = ("finished", "failed", "interrupted")
_CONTROLS = r"[\x00-\x1f]"


class ClearMLLogger(Tracker):
    """Logs to a task on the server that ClearML is set up for, or offline if it is set to that.

    `experiment` is the `clearml.Task`. One that is given as `task`, or that an agent runs, is used
    as it is, and never closed.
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
        from clearml import Task

        if not self._is_borrowed and not Task.running_locally():
            self.native, self._is_borrowed = Task.current_task(), Task.current_task() is not None
        if not self._is_borrowed:
            name = self._task_name or os.path.basename(self.log_dir)
            self.native = self._find(run_id) or Task._create(self.name, name)
            self.native.mark_started(force=True)
            if Task.is_offline():
                os.makedirs(self.native.get_offline_mode_folder() / "data", exist_ok=True)
            elif self._output_uri is not None:
                self.native.output_uri = self._output_uri
        # The first call makes a queue. Of two threads that make it at once, one loses its reports.
        self.native.get_logger()
        self._set_status(None)
        return str(self.native.id)

    def write_scalars(self, rows: list[Scalars]) -> None:
        """A chart for each name up to its last slash. ClearML would draw NaN and inf as 0."""
        reports = self.native.get_logger()
        for row in rows:
            for name, value in row.values.items():
                series = fitted(name, _CONTROLS)
                title = series.rpartition("/")[0] or series
                if not math.isfinite(value):
                    title, series, value = "non-finite values", f"{series} is {value}", 1
                reports.report_scalar(title, series, value, row.step)
        self._flush()

    def write_hyperparams(self, params: dict[str, Any]) -> None:
        self.native.update_parameters({f"General/{k}": v for k, v in flat(params).items()})

    def write_media(self, media: Media) -> None:
        reports, name = self.native.get_logger(), fitted(media.name, _CONTROLS, longest=60)
        if isinstance(media, Histogram):
            labels = [(a + b) / 2 for a, b in zip(media.edges, media.edges[1:], strict=False)]
            reports.report_histogram(name, name, media.counts, media.step, xlabels=labels)
        elif isinstance(media, Table):
            cells = [list(map(_literal, row)) for row in [media.columns, *media.rows]]
            reports.report_table(name, name, media.step, table_plot=cells)
        else:  # ClearML numbers files anew in each process, so the step goes into their names
            reports.report_media(
                name,
                type(media).__name__.lower(),
                media.step,
                stream=io.BytesIO(media.encode()),
                file_extension=f"step{media.step}.{media.extension}",
                max_history=-1,
            )
        self._flush()

    def write_artifact(self, artifact: Artifact, files: dict[str, str]) -> None:
        for name, path in files.items():
            options = {"metadata": {"step": artifact.step}, "wait_on_upload": True}
            if not self.native.upload_artifact(name, Path(path), **options):
                raise OSError(f"ClearML did not take {name}")

    def close(self, status: str) -> None:
        task = self.native
        self._set_status(status)
        self._flush()
        if not self._is_borrowed:
            marks = {"finished": task.mark_completed, "interrupted": task.mark_stopped}
            marks.get(status, task.mark_failed)(force=True)
            task.close()

    def _flush(self) -> None:
        """Wait for ClearML's own queue, which has no bound, and which only logs its failures."""
        errors, log = BufferingHandler(sys.maxsize), logging.getLogger("clearml.metrics")
        errors.setLevel(logging.ERROR)
        log.addHandler(errors)
        try:
            for _ in range(2):  # the first may only see the end of a round that began too early
                self.native.flush(wait_for_uploads=True)
        finally:
            log.removeHandler(errors)
        if errors.buffer:
            raise ConnectionError(errors.buffer[0].getMessage())

    def _set_status(self, status: str | None) -> None:
        """As a tag too, which is all that an offline session keeps of it."""
        kept = [
            tag for tag in [*(self.native.get_tags() or ()), *self._tags] if tag not in _STATUSES
        ]
        self.native.set_tags(list(dict.fromkeys([*kept, *filter(None, [status])])))

    def _find(self, task_id: str | None) -> Any:
        from clearml import Task

        if task_id is None:
            return None
        if Task.is_offline():
            task = Task.get_task(task_id)
            found = task if task.get_offline_mode_folder().joinpath("task.json").exists() else None
        else:
            found = next(iter(Task.get_tasks(task_ids=[task_id])), None)
        if found is None and task_id == self._given_id:
            raise ValueError(f'ClearML has no task with task_id="{task_id}".')
        return found


def _literal(cell: Any) -> Any:
    """Plotly, which draws a table, would take tags in a cell for markup. JSON has no NaN."""
    if isinstance(cell, float) and not math.isfinite(cell):
        return str(cell)
    return html.escape(cell, quote=False) if isinstance(cell, str) else cell
