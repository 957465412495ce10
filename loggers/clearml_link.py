"""Send to a ClearML task, and hear whether it has arrived.

ClearML queues reports for a thread or a process that only logs their failures, and at exit it waits
for the server without end. So this uses the parts below that queue, and the private exit handlers
of a task and of its reporter. `Task.init` would seed torch, take signals and patch `os.fork`, and
`Task.create` refuses the offline mode, so the private `Task._create` stands in (tried with 2.1.12).
"""

import atexit
import contextlib
import html
import io
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

from clearml import Task
from clearml.backend_api import Session
from clearml.backend_interface.metrics import Metrics
from clearml.backend_interface.metrics.events import MediaEvent, PlotEvent, ScalarEvent
from clearml.config import get_remote_task_id
from clearml.utilities.plotly_reporter import create_plotly_table

from fitlib.loggers.destination import UploadError, reach
from fitlib.recording.names import fitted
from fitlib.recording.records import Histogram, Media, Scalars, Table

_CONTROLS = r"[\x00-\x1f]"
_STATUSES = ("finished", "failed", "interrupted")


def agents_task() -> Any:
    if Task.running_locally():
        return None
    return Task.current_task() or Task.get_task(get_remote_task_id())


def exists(task_id: str) -> bool:
    """Raise if the server cannot tell, where `Task.get_task` would report a missing task."""
    return bool(Task.is_offline() or Task.query_tasks(task_filter={"id": [task_id]}))


def find(task_id: str) -> Any:
    task: Any = Task.get_task(task_id) if exists(task_id) else None
    is_made_up = Task.is_offline() and not (task.get_offline_mode_folder() / "task.json").exists()
    return None if is_made_up else task


def begin(task: Any, project: str, name: str, output_uri: str | None) -> Any:
    """Mark a task as running, or else a new one of that name."""
    task = task or Task._create(project, name)
    _checked(task.started(force=True))
    task.reload()
    if Task.is_offline():
        (task.get_offline_mode_folder() / "data").mkdir(parents=True, exist_ok=True)
    elif output_uri is not None:
        task.output_uri = output_uri
    return task


class TaskLink:
    def __init__(self, task: Any, timeout: float) -> None:
        self._task, self._timeout = task, timeout
        # Under an agent, `Task.init` shifts each report by the steps of the task's earlier starts.
        task.set_initial_iteration(0)
        # The first call makes a queue. Of two threads that make it at once, one loses its reports.
        task.get_logger()
        suffix = task._get_output_destination_suffix("metrics")
        self._metrics = Metrics(task.session, task, None, suffix)
        self._exit = _guarded_exit(task, timeout)

    def send_scalars(self, rows: list[Scalars]) -> None:
        """A chart for each name up to its last slash. ClearML would draw NaN and inf as 0."""
        events = []
        for row in rows:
            for name, value in row.values.items():
                series = fitted(name, _CONTROLS)
                title = series.rpartition("/")[0] or series
                if not math.isfinite(value):
                    title, series, value = "non-finite values", f"{series} is {value}", 1
                when = {"iter": row.step, "timestamp": int(1000 * row.time)}
                events.append(ScalarEvent(title, series, float(value), **when))
        self._send(events)

    def send_media(self, media: Media) -> None:
        name = fitted(media.name, _CONTROLS, longest=60)
        when = {"iter": media.step, "timestamp": int(1000 * media.time)}
        if isinstance(media, (Histogram, Table)):
            self._send([PlotEvent(name, name, json.dumps(_plot(media, name)), **when)])
            return
        event = MediaEvent(
            name,
            type(media).__name__.lower(),
            io.BytesIO(media.encode()),
            upload_uri=self._task.get_logger().get_default_upload_destination(),
            override_filename=f"step{media.step}",
            override_filename_ext=media.extension,
            **when,
        )
        self._send([event])
        if event.upload_exception is not None:
            raise UploadError(str(event.upload_exception))

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Raise if the server refuses a change of the task, which ClearML would only log."""
        reach_server(self._timeout)
        task, replies = self._task, []

        def send(*args: Any, **kwargs: Any) -> Any:
            replies.append(type(task).send(task, *args, **kwargs))
            return replies[-1]

        task.send = send
        try:
            yield
        finally:
            vars(task).pop("send", None)
        for reply in replies:
            _checked(reply)

    def tag(self, tags: list[str]) -> None:
        """Add these, and take off the status of an earlier start."""
        with self.editing():
            kept = (tag for tag in self._task.get_tags() or () if tag not in _STATUSES)
            self._task.set_tags(list(dict.fromkeys([*kept, *tags])))

    def is_deleted(self) -> bool:
        reach_server(self._timeout)
        return not exists(self._task.id)

    def end(self, status: str) -> None:
        """Close the task, which then has nothing left to do at exit."""
        marks = {"finished": self._task.mark_completed, "interrupted": self._task.stopped}
        _checked(marks.get(status, self._task.mark_failed)(force=True))
        self._task.close()
        atexit.unregister(self._exit)

    def _send(self, events: list[Any]) -> None:
        reach_server(self._timeout)
        reply = _checked(self._metrics.write_events(events, async_enable=False))
        if reply is not None and reply.response_data.get("errors"):
            raise ValueError(f"ClearML did not add all events: {reply.response_data}")


def _checked(reply: Any) -> Any:
    """Return the server's reply, or None if it is offline. Raise if it reports an error."""
    if reply is None or reply.ok():
        return reply
    is_refusal = reply.meta.result_code in (400, 413)
    raise (ValueError if is_refusal else ConnectionError)(f"ClearML's server says {reply.meta}")


def reach_server(timeout: float) -> None:
    """ClearML's default server is not asked until it has a session, which takes credentials."""
    server = Session.get_api_server_host()
    if not Task.is_offline() and (server != Session.default_host or Session._sessions_created):
        reach("ClearML", server, "/debug.ping", timeout)


def _guarded_exit(task: Any, timeout: float) -> Callable[[], None]:
    """Have what ClearML does for the task at exit left out, if its server is then not there."""
    handlers = [task._at_exit] if task.is_main_task() else []
    handlers.append(task._reporter._handle_program_exit)

    def at_exit() -> None:
        with contextlib.suppress(ConnectionError):
            reach_server(timeout)
            for handler in handlers:
                handler()

    for handler in handlers:
        atexit.unregister(handler)
    return atexit.register(at_exit)


def _plot(media: Histogram | Table, name: str) -> Any:
    """Describe a figure for Plotly."""
    if isinstance(media, Table):
        cells = [list(map(_literal, row)) for row in [media.columns, *media.rows]]
        return create_plotly_table(cells, name, name)
    middles = [(a + b) / 2 for a, b in zip(media.edges, media.edges[1:], strict=False)]
    return {"data": [{"type": "bar", "x": middles, "y": media.counts}], "layout": {"title": name}}


def _literal(cell: Any) -> Any:
    """Plotly would take tags in a cell for markup, and JSON has no NaN."""
    if isinstance(cell, float) and not math.isfinite(cell):
        return str(cell)
    return html.escape(cell, quote=False) if isinstance(cell, str) else cell
