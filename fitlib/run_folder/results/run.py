"""One run, as its folder tells it."""

import contextlib
import functools
import itertools
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fitlib.process.console import shorten
from fitlib.run_folder import files, goodput, outcome
from fitlib.run_folder.folder import RunFolder
from fitlib.run_folder.goodput import Goodput, Start
from fitlib.run_folder.outcome import Outcome
from fitlib.run_folder.results import curves
from fitlib.run_folder.results.history import History
from fitlib.run_folder.scores import Score, mode_of, scores_of
from fitlib_strategies.advice import unknown_choice
from fitlib_strategies.io import storage
from fitlib_strategies.secrets import scrub


class Restart(NamedTuple):
    """A `fit` after the run's first: at which `step` and `time`, and from which `checkpoint`."""

    step: int | None
    time: str
    checkpoint: str | None


class LoggedRun:
    """A training run's results. `fit` returns one, and `fitlib.runs` lists them.

    It reads each file once, when that is first needed, and changes none. To see how a live run has
    gone on, list the runs again. With `logger=False` there are `hparams`, `status` and checkpoints,
    but the history is empty.

    Args:
        path: The run's folder, local or a URL.
        name: What tables and charts call it. The default is the folder's name.
        ended: How its `fit` has ended. Only `fit` itself gives this.

    Attributes:
        path: The run's folder.
        name: The end of that path which tells it from the runs that it was listed with.
    """

    def __init__(self, path: storage.Location, name: str = "", ended: Outcome | None = None):
        self.path = storage.absolute(path)
        self.name = name or os.path.basename(self.path)
        # `fit` hands over how it ended, as other ranks return before rank 0 has written that.
        self._folder, self._ended = RunFolder(self.path), ended
        self._problems: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"<Run {scrub(shorten(self.path))}: {self.status}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoggedRun) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    # How it was set up

    @functools.cached_property
    def hparams(self) -> dict[str, Any]:
        """The hyperparameters of the module and the data module, from `hparams.yaml`."""
        return self._yaml("hparams.yaml")

    @functools.cached_property
    def calls(self) -> list[dict[str, Any]]:
        """The contents of `run.yaml`, `run.1.yaml` and so on, without the packages."""
        names = (f"run.{n}.yaml" if n else "run.yaml" for n in itertools.count())
        return [self._yaml(name) for name in itertools.takewhile(self._has, names)]

    @property
    def fits(self) -> list[dict[str, Any]]:
        """Those of `calls` that are of `fit`, and those whose record is too damaged to tell."""
        return [call for call in self.calls if call.get("call", "fit") == "fit"]

    @property
    def monitors(self) -> dict[str, str]:
        """The metrics that its callbacks went by, each with its mode."""
        known = self.fits[-1].get("monitors") if self.fits else None
        return (known if isinstance(known, dict) else {}) | self._outcome.monitors

    @property
    def restarts(self) -> list[Restart]:
        """The `step`, `time` and `checkpoint` of each `fit` after the first."""
        found = []
        for count, fit in enumerate(self.fits[1:], 1):
            step = fit["step"] if "step" in fit else self._step_in_log(count)
            found.append(Restart(step, str(fit.get("started", "")), fit.get("ckpt_path")))
        return found

    # How it went

    @property
    def status(self) -> str:
        """How the run stands.

        | Status | Meaning |
        |---|---|
        | `"running"` | A process is at work on it. |
        | `"finished"` | `fit` has returned. |
        | `"pruned"` | Optuna's `TrialPruned` has ended it. |
        | `"interrupted"`, `"failed"` | A signal has ended it, or an error has. |
        | `"killed"` | Its process has gone. From another machine, this shows after a minute. |
        | `"damaged"` | A record cannot be read, or `last.ckpt` is cut off. See `problems`. |
        | `"unknown"` | It has no `status.txt`. |
        """
        return "damaged" if self.problems else self._recorded_status

    @property
    def goodput(self) -> Goodput | None:
        """Where the time of all its starts has gone, if it has recorded that."""
        return found if (found := Goodput.of(self._starts)).total else None

    @property
    def error(self) -> str | None:
        """The exception that ended its last `fit`."""
        return self._outcome.error

    @property
    def problems(self) -> list[str]:
        """What is wrong with its files. All else in them is still read."""
        for part in ("hparams", "calls", "_scores", "_outcome", "_checked_last"):
            getattr(self, part)
        return [f"{name}: {cause}" for name, cause in sorted(self._problems.items())]

    @functools.cached_property
    def history(self) -> History:
        """A sequence with a dict for each step, which `pandas.DataFrame` takes.

        `history.curve(name)` gives one metric's steps and values as arrays. A `validate` or `test`
        on the same Fitter adds its metrics at training's last step, and replaces no value there.
        """
        return self.read_history()

    def read_history(self) -> History:
        """Return the history as it is now, without keeping it in memory."""
        history, has_ended = History(), self._recorded_status == "finished"
        with self._noting("metrics.csv"):
            if self._has("metrics.csv"):
                with storage.reading(self._folder.file("metrics.csv")) as file:
                    history = History.read(file)
            if count := history.unreadable + (history.is_torn and has_ended):
                raise ValueError(f"{count} of its rows cannot be read")
            if self._has(aside := "metrics.set-aside-1.csv"):
                raise ValueError(f"rows that fitlib could not read are in {aside}")
        return history

    @property
    def metrics(self) -> list[str]:
        """The names under which it has logged numbers."""
        return list(self._scores)

    @property
    def last_step(self) -> int | None:
        """The number of its last update, from 0 as in `history`, whether or not that was logged.

        In a folder without `goodput.json`, such as Lightning's, it is the last logged step.
        """
        if self._starts:
            return self._starts[-1].last - 1 if self._starts[-1].last else None
        return max((each["last"].step for each in self._scores.values()), default=None)

    def score(self, metric: str, mode: str | None = None) -> Score | None:
        """Return a metric's best `value` and its `step`, or None if it was never logged.

        Args:
            metric: The logged name.
            mode: `"min"`, `"max"` or `"last"`. The default is that of `Runs.best`.
        """
        if mode not in (None, "min", "max", "last"):
            raise unknown_choice("mode", mode, ["min", "max", "last"])
        return self._scores.get(metric, {}).get(mode or mode_of(metric, self.monitors) or "min")

    def plot(self, *metrics: str) -> Any:
        """Draw metrics against the step, and return the matplotlib figure.

        Args:
            *metrics: The names to draw, each in a chart of its own. By default, the first 36.
        """
        curves.check_logged(metrics, self.history.metrics)
        return curves.figure(curves.of(self.history, metrics), metrics)

    # Its checkpoints

    @property
    def checkpoints(self) -> list[str]:
        """The paths of its checkpoints that are there now, newest first.

        Those outside the run's folder are known once its `fit` has ended.
        """
        times = self._outcome.still_there() | (self._folder.checkpoints() if self._names else {})
        return sorted(times, key=times.__getitem__, reverse=True)

    @property
    def last_checkpoint(self) -> str | None:
        """The path of its newest checkpoint, if it has one."""
        return next(iter(self.checkpoints), None)

    @property
    def best_checkpoint(self) -> str | None:
        """The best by the checkpoint callback's `monitor`. Without one, there is none."""
        best, kept = self._outcome.best_checkpoint, self.checkpoints
        if kept and not self._outcome.checkpoints:  # no `fit` has said how it ended
            best = outcome.best_according_to(kept[0], kept)
        return best if best in kept else None

    # Reading

    @functools.cached_property
    def _names(self) -> set[str]:
        with self._noting("the folder"):
            return set(storage.children(self.path))
        return set()

    def _has(self, name: str) -> bool:
        return name in self._names

    @functools.cached_property
    def _starts(self) -> list[Start]:
        with contextlib.suppress(Exception):  # it may be being written
            if self._has(goodput.FILE):
                Goodput.of(starts := goodput.read(self._folder))  # which checks them
                return starts
        return []

    @functools.cached_property
    def _recorded_status(self) -> str:
        if self._ended is not None:
            return "finished"
        with self._noting("status.txt"):
            status = self._folder.status() or "unknown"
            if status not in ("running", "finished", "failed", "interrupted", "unknown"):
                raise ValueError("it names no status")
            if status == "running" and not self._folder.is_live():
                return self._folder.status().replace("running", "killed")  # it may just have ended
            error = self._yaml(outcome.FILE).get("error") if status == "failed" else None
            return "pruned" if str(error).startswith("TrialPruned") else status  # Optuna's
        return "unknown"

    @functools.cached_property
    def _outcome(self) -> Outcome:
        with self._noting(outcome.FILE):
            if self._recorded_status not in ("running", "killed"):  # or it is an earlier fit's
                return self._ended or Outcome.from_file(self._yaml(outcome.FILE), self._folder)
        return Outcome()

    @functools.cached_property
    def _scores(self) -> dict[str, dict[str, Score]]:
        history = vars(self).get("history") or self.read_history()
        return {name: scores_of(*history.curve(name)) for name in history.metrics}

    @functools.cached_property
    def _checked_last(self) -> None:
        """Look only at its two ends, as reading a checkpoint whole would take too long."""
        path = self._folder.file(name := "checkpoints/last.ckpt")
        with self._noting(name):
            if self._has("checkpoints") and not files.written_at(path) and storage.exists(path):
                system, place = storage.filesystem(path)
                with system.open(place) as file:
                    if file.read(2) in (b"", b"PK") and not zipfile.is_zipfile(file):
                        raise ValueError("it is cut off")

    def _step_in_log(self, count: int) -> int | None:
        """Find where a `fit` began in the text log, for a record that does not say."""
        with contextlib.suppress(OSError, IndexError):
            log = self._folder.read("rank_0.log") or ""
            before = log.split(" Starting fit as rank 0 ")[count]
            return int(re.findall(r"(?:Resuming from .*,|Ended fit at) step (\d+)", before)[-1])
        return None

    def _yaml(self, name: str) -> dict[str, Any]:
        with self._noting(name):
            if self._has(name):
                return self._folder.read_yaml(name)
        return {}

    @contextlib.contextmanager
    def _noting(self, name: str) -> Iterator[None]:
        """Keep a file that cannot be read from hiding the run's other files, or other runs."""
        try:
            yield
        except Exception as error:
            self._problems[name] = scrub(" ".join(str(error).split())[:200]) or repr(error)


class UnloggedRun(LoggedRun):
    """The run of a `fit` that had no folder. Whatever lies in `path` is not its own."""

    def __init__(self, path: str, hparams: Mapping[str, Any], ended: Outcome) -> None:
        super().__init__(path, ended=ended)
        self.hparams, self._names = dict(hparams), set()
