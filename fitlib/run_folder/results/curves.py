"""Draw metrics against the step, with matplotlib."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitlib.process.console import some_of, warn
from fitlib.run_folder.results.history import History
from fitlib.run_folder.scores import mode_of
from fitlib_strategies.advice import did_you_mean, require

Points = tuple[NDArray[Any], NDArray[Any]]

MOST_CHARTS, _STRETCHES = 36, 300
_COLORS = (
    *("#2563eb", "#ea580c", "#16a34a", "#db2777", "#7c3aed", "#0891b2", "#ca8a04", "#dc2626"),
    *("#475569", "#65a30d", "#60a5fa", "#fb923c", "#34d399", "#f472b6", "#a78bfa", "#155e75"),
    *("#92400e", "#86198f", "#94a3b8", "#1e3a8a"),
)


class Curve(NamedTuple):
    """As much of a metric as a chart can show."""

    #: Every point of a short curve. Of a long one, the mean of each stretch.
    line: Points
    #: Of a long one, each stretch's lowest and highest point, so that no spike is lost.
    extremes: Points | None = None


def of(history: History, metrics: Sequence[str] = ()) -> dict[str, Curve]:
    names = [name for name in history.metrics if not metrics or name in metrics]
    return {name: _thinned(*history.curve(name)) for name in names}


def _thinned(steps: NDArray[np.int64], values: NDArray[np.float64]) -> Curve:
    if len(steps) <= 2 * _STRETCHES:
        return Curve((steps, _drawable(values)))
    means, places = [], {0, len(steps) - 1}
    ends = np.linspace(0, len(steps), _STRETCHES + 1).astype(int)
    for start, end in itertools.pairwise(ends):
        finite = start + np.flatnonzero(np.isfinite(_drawable(values[start:end])))
        part = values[finite]
        means.append((steps[start:end].mean(), part.mean() if len(part) else math.nan))
        places |= {finite[part.argmin()], finite[part.argmax()]} if len(part) else {start}
    kept, (middles, levels) = sorted(places), np.array(means).T
    return Curve((middles, levels), (steps[kept], _drawable(values[kept])))


def _drawable(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Leave a gap for infinities, and for numbers so large that an axis would overflow."""
    return np.where(np.abs(values) < 1e100, values, math.nan)


def color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def draw(axes: Any, curves: Mapping[int, Curve]) -> None:
    """Draw a chart of the runs' curves, which are given by their index. Early runs lie on top."""
    faint = {"alpha": max(0.3 / math.sqrt(len(curves) or 1), 0.08), "linewidth": 0.7, "zorder": 2}
    for index, curve in curves.items():
        own = {"color": color(index), "gid": f"run-{index}"}
        if curve.extremes is not None:
            axes.plot(*curve.extremes, **own, **faint)
        count = np.isfinite(curve.line[1]).sum()
        dots = {"marker": "o", "markersize": 5 if count == 1 else 2.5} if count <= 30 else {}
        axes.plot(*curve.line, linewidth=1.4, zorder=3 + 1 / (index + 1), **own, **dots)
    _finish(axes)


def _finish(axes: Any) -> None:
    """Choose the scale, so that a run that has diverged does not flatten all others."""
    ticker = require("matplotlib.ticker", "plot")
    lines = [np.asarray(line.get_ydata(), float) for line in axes.get_lines()]
    lines = [finite for line in lines if len(finite := line[np.isfinite(line)])]
    low = min((line.min() for line in lines), default=0.0)
    high = max((line.max() for line in lines), default=0.0)
    if low > 0 and high > 8 * low:
        axes.set_yscale("log")
        usual = sorted(line.max() for line in lines)[(len(lines) - 1) // 2]
        if high > 100 * usual:
            axes.set_ylim(low / 1.2, high := 10 * usual)
        marks = (1, 2, 5) if high < 300 * low else (1,)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=marks, numticks=8))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color("#cbd5e1")
    axes.tick_params(length=0, pad=5, labelsize=9, labelcolor="#475569")
    axes.grid(axis="y", color="#e8ecf1")
    axes.set_axisbelow(True)
    axes.set_xlabel("step", color="#475569", fontsize=9)


def figure(curves: Mapping[str, Curve], metrics: Sequence[str]) -> Any:
    """Give each of a run's metrics a chart."""
    names = list(metrics) or sorted(curves, key=lambda name: (mode_of(name, {}) is None, name))
    if not metrics and len(names) > MOST_CHARTS:
        warn(f"Not drawn: {some_of(names[MOST_CHARTS:])}. Name the metrics to plot.")
        del names[MOST_CHARTS:]
    rows, columns = math.ceil(len(names) / 3), min(len(names), 3)
    size = (4.4 * columns, 3.1 * rows)
    drawn = require("matplotlib.pyplot", "plot").figure(figsize=size, layout="constrained")
    for place, name in enumerate(names, 1):
        axes = drawn.add_subplot(rows, columns, place)
        axes.set_title(name, loc="left", fontsize=11, parse_math=False)
        draw(axes, {0: curves[name]})
    return drawn


def check_logged(wanted: Iterable[str], logged: Sequence[str]) -> None:
    if not logged:
        raise ValueError(
            "No metrics were found. They are read from metrics.csv, which the default logger "
            'writes. Beside another logger, name it too: Fitter(logger=["csv", ...]).'
        )
    for name in wanted:
        if name not in logged:
            hint = did_you_mean(name, logged)
            raise ValueError(f'"{name}" was never logged.{hint} Logged: {some_of(logged, 20)}.')
