"""Find the runs below a folder."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, overload

from fitlib.process.console import shorten, warn
from fitlib.run_folder.files import real_path
from fitlib.run_folder.results import curves, report
from fitlib.run_folder.results.comparison import Column, Comparison, ranked
from fitlib.run_folder.results.run import LoggedRun
from fitlib.run_folder.scores import badness, mode_of
from fitlib_strategies.advice import unknown_choice
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location
from fitlib_strategies.secrets import scrub

T = TypeVar("T")
_RECORDS = {"run.yaml", "hparams.yaml", "metrics.csv", "status.txt"}
_PARTS = {"checkpoints", "media", "artifacts"}


class Runs(Sequence[LoggedRun]):
    """A sequence of runs that prints as a table, in a notebook too. `fitlib.runs` returns one.

    The table has up to four scores, monitored and validation metrics first, and the hyperparameters
    and Fitter's settings that differ. To select runs, slice it or build another:

    ```python
    finished = fitlib.Runs(run for run in runs if run.status == "finished")
    ```

    Args:
        runs: The runs, in the order in which to show them.
        order: The metric and the mode by which they are ranked, if they are. Tables show it first.
    """

    def __init__(self, runs: Iterable[LoggedRun], order: Column | None = None) -> None:
        self._runs = list(runs)
        self.order = order

    def best(self, metric: str, mode: str | None = None) -> LoggedRun:
        """Return the run that has reached the best value, at any step. NaN never wins.

        Args:
            metric: A name that the runs have logged.
            mode: `"min"` or `"max"`. By default it is the mode of the callback that monitored the
                metric. If none did, it is `"max"` for a name with a word such as `acc`, `f1`,
                `auc`, `bleu` or `reward`, and `"min"` for any other.
        """
        first = self.ranked(metric, mode)[0]
        if badness(first.score(metric, "min"), "min")[0]:
            raise ValueError(f'No run is best: all values of "{metric}" are NaN.')
        return first

    def ranked(self, metric: str, mode: str | None = None) -> "Runs":
        """Return all runs from best to worst. Those without the metric come last.

        Args:
            metric: A name that the runs have logged.
            mode: `"min"` or `"max"`, with the same default as in `best`.
        """
        if mode not in (None, "min", "max"):
            raise unknown_choice("mode", mode, ["min", "max"])
        self._check_logged([metric])
        modes = {run.monitors.get(metric) for run in self if metric in run.metrics} - {None}
        if mode is None and len(modes) > 1:
            raise ValueError(f'These runs monitored "{metric}" in different modes. Give a mode.')
        order = Column(metric, mode or next(iter(modes), mode_of(metric, {})) or "min")
        return Runs(ranked(self, order), order)

    def report(self, output: Location = "report.html", metrics: Sequence[str] = ()) -> str:
        """Write one HTML page that compares the runs and needs no network, and return its path.

        It shows the best scores, the curves, the settings, logged media, restarts and errors. The
        table has all runs, and the first 40 are drawn. It needs the extra `plot`.

        - A curve of more than 600 points is drawn as 300 local means, with the extremes behind.
        - Positive values that span more than a factor of 8 get a log scale.
        - Of each key's media it shows up to eight steps, shared among the runs, and always each
          run's last, with up to eight files each. A file over 10 MB is left out, as is all after
          the first 100 MB.

        Args:
            output: A path or URL that ends in `.html`.
            metrics: The names to score and draw. By default, the first 36.
        """
        metrics = [metrics] if isinstance(metrics, str) else metrics
        if not (path := storage.absolute(output)).lower().endswith((".html", ".htm")):
            raise ValueError(f"A report's name must end in .html, and {scrub(path)} does not.")
        if metrics or not self:
            self._check_logged(metrics)
        text = report.page(self, self.order, metrics)
        with storage.explained(f"Cannot write {path}"):
            storage.write(path, text.encode())
        return path

    def _check_logged(self, metrics: Sequence[str]) -> None:
        if not self:
            raise ValueError("There are no runs.")
        curves.check_logged(metrics, sorted({name for run in self for name in run.metrics}))

    def __len__(self) -> int:
        return len(self._runs)

    @overload
    def __getitem__(self, index: int) -> LoggedRun: ...
    @overload
    def __getitem__(self, index: slice) -> "Runs": ...
    def __getitem__(self, index: int | slice) -> "LoggedRun | Runs":
        if isinstance(index, slice):
            return Runs(self._runs[index], self.order)
        return self._runs[index]

    def __repr__(self) -> str:
        return Comparison.brief(self, self.order).as_text() if self else "No runs."

    def _repr_html_(self) -> str:
        return Comparison.brief(self, self.order).as_html() if self else "<p>No runs.</p>"


def runs(*folders: Location) -> Runs:
    """List the training runs in and below some folders, in the order of their paths.

    It also reads the folders of Lightning's `CSVLogger`. A folder in which a module was only
    validated or tested is left out. Scores and curves come from each run's `metrics.csv`.

    ```python
    best = fitlib.runs("lightning_logs").best("val_loss")
    module = Classifier.load_from_checkpoint(best.best_checkpoint)
    ```

    Args:
        *folders: Local folders or URLs, which are searched to any depth. The default is
            `lightning_logs`.
    """
    roots = [storage.absolute(folder) for folder in folders or ["lightning_logs"]]
    paths = list(dict.fromkeys(path for root in roots for path in _find(root)))
    parts = [scrub(path).replace(os.sep, "/").split("/") for path in paths]
    shared = len(os.path.commonprefix([each[:-1] for each in parts]))  # noqa: RUF071
    found = [LoggedRun(p, "/".join(each[shared:])) for p, each in zip(paths, parts, strict=True)]

    def read(run: LoggedRun) -> bool:
        """A folder in which modules were only evaluated is no training run."""
        return bool(run.fits or not run.calls) and bool(run.status)

    is_training = _each(read, found, all(map(storage.is_local, roots)))
    return Runs(run for run, wanted in zip(found, is_training, strict=True) if wanted)


def _find(root: str) -> list[str]:
    """Go down level by level, and return the runs' folders with version_2 before version_10."""
    with storage.explained(f"Cannot look for runs in {shorten(root)}"):
        if not storage.exists(root):
            raise FileNotFoundError(2, "There is no such folder")
    found, level, seen = [], [root], set[str]()
    while level := list(_unseen(level, seen)):
        listed, level = zip(level, _each(_entries, level, storage.is_local(root)), strict=True), []
        for path, entries in listed:
            if is_run := _is_run(path, entries):
                found.append(path)
            names = (name for name, is_folder in entries.items() if is_folder and name[0] != ".")
            level += [storage.join(path, n) for n in names if not (is_run and n in _PARTS)]
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path))


def _unseen(paths: list[str], seen: set[str]) -> Iterator[str]:
    """Pass over a link to a folder that has been looked at, such as `latest`."""
    for path in sorted(paths, key=os.path.islink):
        if (real := real_path(path)) not in seen:
            seen.add(real)
            yield path


def _entries(folder: str) -> dict[str, bool]:
    """Map the names in a folder to whether they are folders."""
    try:
        with storage.explained(f"Cannot look for runs in {shorten(folder)}"):
            system, name = storage.filesystem(folder)
            listed = {each["name"].rstrip("/"): each for each in system.ls(name, detail=True)}
    except OSError as error:
        warn(scrub(str(error)))
        return {}
    listed.pop(name, None)
    return {os.path.basename(path): each["type"] == "directory" for path, each in listed.items()}


def _is_run(path: str, entries: dict[str, bool]) -> bool:
    """A copy may lack hidden files, and Lightning's folders have none. One record is too little."""
    is_numbered = re.fullmatch(r"version_\d+", os.path.basename(path)) is not None
    return ".run_id" in entries or len(_RECORDS.intersection(entries)) + is_numbered >= 2


def _each(work: Callable[[Any], T], things: Sequence[Any], is_local: bool) -> list[T]:
    """At a URL, most of the time goes to waiting for answers."""
    if is_local:
        return list(map(work, things))
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(work, things))
