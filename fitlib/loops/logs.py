"""Open the loggers and this rank's text log for a call of the Fitter, and close them."""

import contextlib
import dataclasses
import functools
import os
import platform
import time
import traceback
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from fitlib.callback import Checkpoint
from fitlib.process import console, seeds
from fitlib.recording.names import encodable
from fitlib.run_folder.folder import RunFolder
from fitlib.run_folder.outcome import Outcome
from fitlib.state.run import Run
from fitlib_strategies.io import storage
from fitlib_strategies.secrets import scrub


@dataclasses.dataclass
class _TextLog:
    """Keeps what a rank says until it is told its file. Trouble with the file stops no run."""

    path: str | None = None
    lines: list[str] = dataclasses.field(default_factory=list)

    def add(self, text: str) -> None:
        self.lines.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {scrub(encodable(text))}\n")
        if self.path is not None and storage.is_local(self.path):  # an upload would be too slow
            self.write()

    def write(self) -> None:
        text, self.lines = "".join(self.lines), []
        if self.path is None or not text:
            return
        with contextlib.suppress(Exception):
            if storage.is_local(self.path):
                storage.append(self.path, [text.encode()])
            else:
                folder, name = RunFolder(storage.parent(self.path)), os.path.basename(self.path)
                folder.write(name, (folder.read(name) or "") + text)


_text_logs: dict[Run, _TextLog] = {}


@contextlib.contextmanager
def listening(run: Run) -> Iterator[None]:
    """For the length of a call, tell the loggers the step and keep what is said."""
    recorders = [*run.loggers, run.loggers]
    for recorder in recorders if run.state.fn != "predict" else ():  # it has no steps
        recorder.current_step = functools.partial(_step, run)
    earlier = console.listener.set(_text_logs.setdefault(run, _TextLog()).add)
    try:
        yield
    finally:
        console.listener.reset(earlier)
        _text_logs.pop(run).write()
        for recorder in recorders:
            recorder.stop_following()


def start(run: Run, step: int) -> None:
    """Open each logger's run on rank 0, and let the other ranks know which it is."""
    group = run.strategy.group
    random_state = seeds.capture()
    for logger in run.writing_loggers:
        logger.start()
        logger.log_settings(_settings(run, step))
    seeds.restore(random_state)  # whatever a tracker has drawn
    if group.size > 1:
        states = [logger.state_dict() for logger in run.writing_loggers]
        states = group.broadcast(states, "the loggers' run")
        if not run.writing_loggers:
            for logger, state in zip(run.loggers, states, strict=False):
                logger.load_state_dict(state)
    if folder := next((logger.log_dir for logger in run.loggers if logger.log_dir), None):
        _text_logs[run].path = storage.join(folder, f"rank_{group.rank}.log")
    console.note(
        f"Starting {run.state.fn} as rank {group.rank} of {group.size}: process {os.getpid()} on "
        f"{platform.node()}, device {run.strategy.root_device}."
    )


def finish(run: Run, outcome: str, error: BaseException | None) -> None:
    """End every logger's run, even if one of them fails."""
    if error is not None and outcome == "failed":
        console.note("".join(traceback.format_exception(error)).rstrip())
    console.note(f"Ended {run.state.fn} at step {run.progress.global_step}: {outcome}.")
    with contextlib.ExitStack() as each:
        for logger in run.writing_loggers if run.state.fn != "predict" else ():
            each.callback(logger.finalize, outcome)
        if run.state.fn == "fit" and _text_logs[run].path is not None:  # its loggers have started
            for folder in folders_of(run):
                outcome_of(run, error).write(folder)


def folders_of(run: Run) -> set[RunFolder]:
    """Return those that this rank's loggers write to."""
    paths = (logger.log_dir for logger in run.writing_loggers)
    return {RunFolder(storage.absolute(path)) for path in paths if path}


def outcome_of(run: Run, error: BaseException | None = None) -> Outcome:
    states = [each.state_dict() for each in run.callbacks if isinstance(each, Checkpoint)]
    return Outcome.of(states, _monitors(run, "mode"), error)


def _monitors(run: Run, attribute: str) -> dict[str, str]:
    """Map the metrics that callbacks go by to the modes that they have in that attribute."""
    pairs = [(getattr(c, "monitor", None), getattr(c, attribute, None)) for c in run.callbacks]
    return {name: str(m) for name, m in pairs if isinstance(name, str) and m in ("min", "max")}


def _step(run: Run) -> int:
    done = run.progress.windows
    return done if run.busy_with == "window" else max(done - 1, 0)


def _settings(run: Run, step: int) -> dict[str, Any]:
    values = {f.name: getattr(run.settings, f.name) for f in dataclasses.fields(run.settings)}
    return {
        "call": run.state.fn,
        "module": type(run.module).__qualname__,
        "ckpt_path": run.ckpt_path,
        "step": step,
        "monitors": _monitors(run, "_given_mode"),
        "seed": run.seed,
        "fitter": {
            "strategy": type(run.strategy).__name__,
            "device": str(run.strategy.root_device),
            "world_size": run.strategy.group.size,
            "precision": run.strategy.precision_plugin.precision,
            **{name: str(v) if isinstance(v, timedelta) else v for name, v in values.items()},
            "callbacks": [type(each).__qualname__ for each in run.callbacks],
            "logger": [type(each).__qualname__ for each in run.loggers],
        },
    }
