"""The table that compares runs: their scores, and the settings that differ."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fitlib.process import console
from fitlib.recording.parameters import leaves, plain
from fitlib.run_folder.results.markup import Cell, row, table, tag
from fitlib.run_folder.results.run import LoggedRun
from fitlib.run_folder.scores import badness, mode_of, words
from fitlib_strategies.secrets import scrub

_EVALUATION = {"val", "valid", "validation", "eval", "dev", "test"}
_MOST_SCORES = 4


class Column(NamedTuple):
    """A metric, and which of its values stands for a run: "min", "max" or "last"."""

    metric: str
    mode: str


def columns(runs: Sequence[LoggedRun], first: Column | None = None) -> list[Column]:
    """List all metrics, first those that say most about which run is best."""
    monitors = {n: mode for run in runs for n, mode in run.monitors.items() if n in run.metrics}
    names = dict.fromkeys(name for run in runs for name in run.metrics)
    found = [Column(name, mode_of(name, monitors) or "last") for name in names]

    def rank(column: Column) -> tuple[Any, ...]:
        name, parts = column.metric, words(column.metric)
        tests = (name in monitors, parts & _EVALUATION, column.mode != "last", "test" not in parts)
        return *(not each for each in tests), "loss" not in parts, name

    found.sort(key=rank)
    return [first, *(each for each in found if each.metric != first.metric)] if first else found


def ranked(runs: Iterable[LoggedRun], by: Column) -> list[LoggedRun]:
    return sorted(runs, key=lambda run: badness(run.score(*by), by.mode))


class Comparison:
    """The cells that follow a run's name and status, in a terminal, a notebook and the report."""

    def __init__(self, runs: Sequence[LoggedRun], scores: Sequence[Column]) -> None:
        self._runs, self._scores = runs, scores
        self._winners = {c: ranked(runs, c)[0] for c in scores if c.mode != "last" and runs[1:]}
        hparams, given = [_flat(plain(run.hparams)) for run in runs], list(map(_given, runs))
        #: Each run's hyperparameters, and under other names what its last `fit` was given.
        self.settings = {
            run: mine | theirs | mine
            for run, mine, theirs in zip(runs, hparams, given, strict=True)
        }
        own = {name for each in hparams for name in each}
        self.differing = _differing(hparams) + [n for n in _differing(given) if n not in own]

    @classmethod
    def brief(cls, runs: Sequence[LoggedRun], first: Column | None) -> "Comparison":
        return cls(runs, columns(runs, first)[:_MOST_SCORES])

    def heading(self) -> list[Cell]:
        titles = ["step", *(f"{mode} {shown(metric, 60)}" for metric, mode in self._scores)]
        settings = [Cell(shown(name, 60), "setting") for name in self.differing]
        return [Cell(title, "number") for title in titles] + settings

    def cells(self, run: LoggedRun) -> list[Cell]:
        cells = [Cell("" if run.last_step is None else run.last_step, "number")]
        for column in self._scores:
            score = run.score(*column)
            kind = "number.best" if self._winners.get(column) is run else "number"
            text, hint = (digits(score.value), f"step {score.step:,}") if score else ("", None)
            cells.append(Cell(text, kind, hint))
        for text in (self.settings[run].get(name, "") for name in self.differing):
            short = shown(_rounded(text), 32)
            cells.append(Cell(short, "setting", None if short == text else shown(text, 2000)))
        return cells

    def as_text(self) -> str:
        rows = [[str(cell.content) for cell in cells] for cells in self._rows()]
        text, notes = console.table(rows, range(2, 3 + len(self._scores))), self._notes()
        return "\n".join([text, "", *notes] if notes else [text])

    def as_html(self) -> str:
        (heading, *rows), notes = self._rows(), (tag("p", note) for note in self._notes())
        # A notebook would take text between dollar signs for a formula.
        return tag("div.tex2jax_ignore.mathjax_ignore", table(heading, map(row, rows)), notes)

    def _rows(self) -> list[list[Cell]]:
        rows = ([Cell(shown(r.name, 200)), Cell(r.status), *self.cells(r)] for r in self._runs)
        return [[Cell("run"), Cell("status"), *self.heading()], *rows]

    def _notes(self) -> list[str]:
        return [shown(scrub(f"{r.name}: {each}"), 500) for r in self._runs for each in r.problems]


def _given(run: LoggedRun) -> dict[str, str]:
    fit = run.fits[-1] if run.fits else {}
    given = {name: value for name, value in fit.items() if name in ("module", "seed", "fitter")}
    if isinstance(seed := given.get("seed"), int):
        # Show what the user set. Each run of a process adds 2**32, and torch's own has 64 bits.
        given["seed"] = seed % 2**32 if seed < 2**48 else "random"
    return _flat(given)


def _differing(runs: Sequence[Mapping[str, str]]) -> list[str]:
    """A run that has no record of them does not make all of them differ."""
    names = dict.fromkeys(name for each in runs for name in each)
    return [name for name in names if len({each.get(name) for each in runs if each}) > 1]


def _flat(values: Mapping[str, Any]) -> dict[str, str]:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return json.dumps(value, ensure_ascii=False, default=str)
        return value if isinstance(value, str) and value else repr(value)

    return {name: text(value) for name, value in leaves(values, ".")}


def _rounded(setting: str) -> str:
    """A search draws its numbers with 17 digits."""
    return f"{float(setting):.6g}" if re.fullmatch(r"-?\d+\.\d{8,}(e.\d+)?", setting) else setting


def digits(score: float) -> str:
    """Keep the zeros at the end, so that the points in a column line up."""
    return f"{score:#.5g}".removesuffix(".")


def shown(text: str, widest: int) -> str:
    """Fit text into one line of a cell, with nothing in it that a terminal would act on."""
    if len(text) > widest:
        text = f"{text[: widest // 2 - 1]}...{text[2 - widest // 2 :]}"
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
