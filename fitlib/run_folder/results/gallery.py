"""The media that runs have logged, as a part of the report."""

import base64
import contextlib
import csv
import io
import re
from collections.abc import Iterator, Sequence

import numpy as np

from fitlib.run_folder.results.history import as_logged
from fitlib.run_folder.results.markup import Markup, row, table, tag
from fitlib.run_folder.results.run import LoggedRun
from fitlib_strategies.io import storage

_TYPES = {"png": "image/png", "gif": "image/gif", "wav": "audio/wav", "txt": "text/plain"}
_TYPES |= {"csv": "text/csv"}
_NAME = re.compile(rf"(.+)/(-?\d+)[^/]*\.({'|'.join(_TYPES)})", re.DOTALL)
#: The steps that are shown of a key, shared among the runs, and the files of one step. Each run has
#: its last step at least.
_STEPS = 8
_LARGEST_FILE, _LARGEST_TOTAL, _LONGEST_TEXT = 10 * 2**20, 100 * 2**20, 4000


def galleries(runs: Sequence[LoggedRun]) -> Iterator[Markup]:
    """Give each key a heading and a row of figures. A run's class is `r` and its index."""
    keys: dict[str, dict[int, dict[int, list[str]]]] = {}
    for index, run in enumerate(runs):
        for key, step, path in _media_of(run):
            keys.setdefault(key, {}).setdefault(index, {}).setdefault(step, []).append(path)
    room = _LARGEST_TOTAL
    for key, by_run in sorted(keys.items()):
        figures = []
        for index, by_step in by_run.items():
            for step in _spread(sorted(by_step), max(_STEPS // len(by_run), 1)):
                items = []
                for path in by_step[step][:_STEPS]:
                    items.append(_item(path, f"{key} at step {step}", min(room, _LARGEST_FILE)))
                    room -= len(items[-1]) * 3 // 4
                name = [tag("i"), runs[index].name, ", "] if len(runs) > 1 else None
                caption = tag("figcaption", name, f"step {step:,}")
                if any(items):
                    figures.append(tag(f"figure.medium.r{index}", items, caption))
        if figures:
            yield tag("div.card", tag("h3", key), tag("div.gallery", figures))


def _media_of(run: LoggedRun) -> Iterator[tuple[str, int, str]]:
    folder, paths = storage.join(run.path, "media"), []
    with contextlib.suppress(OSError):
        paths = sorted(storage.files_below(folder, depth=20), key=lambda path: (len(path), path))
    for path in paths:
        if named := _NAME.fullmatch(path[len(folder) + 1 :].replace("\\", "/")):
            yield named[1], int(named[2]), path


def _spread(steps: list[int], count: int) -> list[int]:
    """Pick evenly, back from the last."""
    return sorted({steps[round(at)] for at in np.linspace(len(steps) - 1, 0, count)})


def _item(path: str, title: str, room: int) -> Markup:
    kind = _TYPES[path.rpartition(".")[2]]
    try:
        with storage.reading(path) as file:
            data = file.read(_LONGEST_TEXT + 1 if kind.startswith("text") else max(room, 0) + 1)
    except OSError:
        return tag("p.note", "The file cannot be read.")
    if kind.startswith("text"):
        text = data[:_LONGEST_TEXT].decode(errors="replace") + " ..." * (len(data) > _LONGEST_TEXT)
        return _table(text) if kind == "text/csv" else tag("pre", text)
    if len(data) > room:
        return tag("p.note", "Too large for this page. It is in the run's media folder.")
    source = f"data:{kind};base64,{base64.b64encode(data).decode()}"
    if kind.startswith("image"):
        return tag("img", src=source, alt=title)
    return tag("audio", src=source, controls="", title=title)


def _table(text: str) -> Markup:
    heading, *rows = list(csv.reader(io.StringIO(text, newline=""))) or [[]]
    if heading == ["from", "to", "count"]:  # a histogram, whose bins say little as a table
        return Markup()
    return tag("div.cells", table(map(as_logged, heading), (row(map(as_logged, r)) for r in rows)))
