"""One page that compares runs. It has no script, and loads nothing."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import resources

from fitlib.process.console import some_of
from fitlib.run_folder.goodput import KINDS
from fitlib.run_folder.results import comparison, curves
from fitlib.run_folder.results.comparison import Column, Comparison, digits, ranked, shown
from fitlib.run_folder.results.gallery import galleries
from fitlib.run_folder.results.markup import Cell, Markup, row, table, tag
from fitlib.run_folder.results.run import LoggedRun
from fitlib_strategies.advice import require
from fitlib_strategies.secrets import scrub

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
_MOST_DRAWN, _MOST_SCORES, _MOST_CARDS = 40, 8, 4
#: What one run adds to a table, after its name.
_Rows = Iterable[Iterable[object]]


def page(runs: Sequence[LoggedRun], order: Column | None, metrics: Sequence[str] = ()) -> str:
    """Rank the runs by `order`, or else by the first of `metrics` or of all that they logged."""
    require("matplotlib", "plot")
    by_name = {column.metric: column for column in comparison.columns(runs, order)}
    columns = [by_name[name] for name in metrics or by_name]
    scores = [column for column in columns if column.mode != "last"]
    if by := order or next(iter(scores), None):
        runs = ranked(runs, by)
    drawn, compared = runs[:_MOST_DRAWN], Comparison(runs, (scores or columns)[:_MOST_SCORES])
    title = runs[0].name if len(runs) == 1 else f"{len(runs):,} runs"

    def summary(run: LoggedRun) -> _Rows:
        yield _badge(run.status), *compared.cells(run)

    sections = {
        "Best scores": _cards(runs, scores[:_MOST_CARDS]),
        "Curves": _charts(drawn, [column.metric for column in columns], len(runs)),
        "Runs": _table(runs, ["status", *compared.heading()], summary),
        "Media": galleries(drawn),
        "Goodput": _goodput(drawn),
        "Restarts": _table(runs, ["at step", "time", "from"], _restarts),
        "Errors and damage": _table(runs, ["cause"], _troubles),
        "Shared settings" if len(runs) > 1 else "Settings": _shared(compared),
    }
    filled = ((heading, list(parts)) for heading, parts in sections.items())
    main = [tag("section", tag("h2", heading), parts) for heading, parts in filled if parts]
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", **{"http-equiv": "Content-Security-Policy"}, content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"fitlib report: {title}"),
        tag("style", _style(len(drawn))),
    ]
    counts = Counter(run.status for run in runs).most_common()
    badges = [_badge(status, f"{count:,} " if len(runs) > 1 else "") for status, count in counts]
    header = tag("header", tag("h1", title), badges)
    body = tag("body", header, _legend(drawn) if len(runs) > 1 else None, tag("main", main))
    return f"<!DOCTYPE html>\n{tag('html', tag('head', head), body, lang='en')}\n"


def _style(count: int) -> Markup:
    """Pointing at a run anywhere dims the other curves, and its checkbox hides it."""
    rules = (
        f".r{n}{{--run:{curves.color(n)}}}"
        f"body:has(.r{n}:hover) .curve:not(.r{n}){{opacity:.1}}"
        f"body:has(.r{n}:hover) :is(label,tr).r{n}{{background:var(--pointed)}}"
        f"body:has(.r{n} input:not(:checked)) :is(.curve,.medium).r{n}{{display:none}}\n"
        for n in range(count)
    )
    return Markup(resources.files(__package__).joinpath("report.css").read_text() + "".join(rules))


def _badge(status: str, before: str = "") -> Markup:
    return tag(f"span.badge.{status}", before, status)


def _named(run: LoggedRun) -> list[Markup]:
    return [tag("i"), tag("span", shown(run.name, 40), title=run.name)]


def _legend(runs: Sequence[LoggedRun]) -> Markup:
    box = tag("input", type="checkbox", checked="")
    names = (tag("span", shown(run.name, 26), title=run.name) for run in runs)
    return tag("nav", (tag(f"label.r{n}", box, name) for n, name in enumerate(names)))


def _cards(runs: Sequence[LoggedRun], columns: Sequence[Column]) -> Iterator[Markup]:
    cards = []
    for column in columns:
        if score := (run := ranked(runs, column)[0]).score(*column):
            where = tag("p", [_named(run), ", "] if runs[1:] else None, f"step {score.step:,}")
            label = tag("p", "Lowest " if column.mode == "min" else "Highest ", column.metric)
            value = tag("b", digits(score.value))
            cards.append(tag(f"div.card.r{runs.index(run)}", label, value, where))
    if cards:
        yield tag("div.scores", cards)


def _charts(runs: Sequence[LoggedRun], metrics: list[str], total: int) -> Iterator[Markup]:
    if not (names := metrics[: curves.MOST_CHARTS]):
        yield tag("p.note", "No metrics.csv has any numbers.")
        return
    thinned = [curves.of(run.read_history(), names) for run in runs]  # one history at a time
    charts = (tag("figure.card", tag("h3", name), _chart(name, runs, thinned)) for name in names)
    yield tag("div.charts", charts)
    if any(curve.extremes for each in thinned for curve in each.values()):
        yield tag("p.note", "A long curve shows local means, with the extremes behind them.")
    if any(run.restarts for run in runs):
        yield tag("p.note", "A dashed line marks a restart.")
    if total > len(runs):
        yield tag("p.note", f"Curves and media are those of the table's first {len(runs)} runs.")
    if rest := metrics[len(names) :]:
        yield tag("p.note", f"Not drawn: {some_of(rest)}. Choose with --metrics.")


def _chart(name: str, runs: Sequence[LoggedRun], thinned: list[dict[str, curves.Curve]]) -> Markup:
    """Draw an SVG that has none of the user's text, and then give each curve its run's name."""
    look = {"svg.fonttype": "none", "svg.hashsalt": ascii(name)}
    with require("matplotlib.style", "plot").context(["default", look]):
        figure = require("matplotlib.figure", "plot").Figure((5.2, 3.7))
        axes = figure.add_axes((0.11, 0.11, 0.86, 0.85))
        having = {index: each[name] for index, each in enumerate(thinned) if name in each}
        curves.draw(axes, having)
        for index in having:
            dashed = {"color": curves.color(index), "linewidth": 0.8, "dashes": (4, 3)}
            for step in {each.step for each in runs[index].restarts if each.step is not None}:
                axes.axvline(step, gid=f"run-{index}", **dashed)
        blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text := io.StringIO(), format="svg", metadata=blank)

    def group(found: re.Match[str]) -> str:
        if found[1] is None:
            return "<g>"
        return f'<g class="curve r{found[1]}">{tag("title", runs[int(found[1])].name)}'

    svg = re.sub(r' xmlns(:\w+)?="[^"]*"', "", "<svg" + text.getvalue().partition("<svg")[2])
    svg = re.sub(r"(\.\d\d)\d+(?= [\d\n])", r"\1", svg)  # a hundredth of a point is fine enough
    return Markup(re.sub(r'<g id="(?:run-(\d+)|[^"]*)">', group, svg))


def _table(
    runs: Sequence[LoggedRun], heading: list[object], rows_of: Callable[[LoggedRun], _Rows]
) -> Iterator[Markup]:
    """Give a table, unless no run has a row for it."""
    rows = [
        row([_named(run), *cells], f"r{index}")
        for index, run in enumerate(runs)
        for cells in rows_of(run)
    ]
    if rows:
        yield tag("div.card.wide", table(["run", *heading], rows))


def _goodput(runs: Sequence[LoggedRun]) -> Iterator[Markup]:
    kinds = [Cell([tag(f"i.t{n}"), kind], "number") for n, kind in enumerate(KINDS)]
    yield from _table(runs, ["", Cell("goodput", "number"), *kinds], _times)
    for run in runs:
        for rank, share in run.goodput.slow_ranks.items() if run.goodput else ():
            late = f"rank {rank} is steadily slower. It was late in {share:.0%} of the updates."
            yield tag("p.note", f"In {run.name}, {late}")


def _times(run: LoggedRun) -> _Rows:
    if (found := run.goodput) is not None:
        times = found.seconds.values()
        bar = (tag(f"b.t{n}", style=f"flex:{s / found.total:.4f}") for n, s in enumerate(times))
        texts = [f"{found.share:.0%}", *map(_duration, times)]
        yield [Cell(tag("div.bar", bar), "long"), *(Cell(text, "number") for text in texts)]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _restarts(run: LoggedRun) -> _Rows:
    for step, time, path in run.restarts:
        source = scrub(str(path).removeprefix(f"{run.path}/")) if path else "no checkpoint"
        yield step, time.replace("T", " "), source


def _troubles(run: LoggedRun) -> _Rows:
    error = [run.error] if run.status == "failed" and run.error else []
    return ([Cell(text, "long")] for text in run.problems + error)


def _shared(compared: Comparison) -> Iterator[Markup]:
    """The Fitter has some thirty settings, which stay folded."""
    differing, settings = set(compared.differing), compared.settings.values()
    values = {name: text for own in settings for name, text in own.items() if name not in differing}
    pairs = {
        name: tag("div", tag("dt", name), tag("dd", shown(text, 200), title=shown(text, 2000)))
        for name, text in values.items()
    }
    folded = [pairs.pop(name) for name in values if name.startswith("fitter.")]
    more = tag("details", tag("summary", "The Fitter's settings"), tag("dl", folded))
    if values:
        yield tag("div.card", tag("dl", pairs.values()), more if folded else None)
