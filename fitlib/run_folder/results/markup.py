"""Build HTML in which all that is not marked as markup is text."""

import html
from collections.abc import Iterable
from typing import NamedTuple

from fitlib.recording.names import encodable


class Markup(str):
    """HTML that fitlib has built itself."""


class Cell(NamedTuple):
    """A table's cell, with its classes as in `number.best`, and a text to show on hovering."""

    content: object
    kind: str = ""
    hint: str | None = None


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Build an element. `name` may end in classes, as `td.number` does. None is left out."""
    name, *classes = name.split(".")
    given = {"class": " ".join(classes) or None} | attributes
    pairs = (f' {key}="{_escaped(value)}"' for key, value in given.items() if value is not None)
    end = "" if name in ("img", "input", "meta") else f"{_joined(children)}</{name}>"
    return Markup(f"<{name}{''.join(pairs)}>{end}")


def row(cells: Iterable[object], kind: str = "", cell: str = "td") -> Markup:
    """Each of `cells` is a `Cell`, or else just its content."""
    whole = (each if isinstance(each, Cell) else Cell(each) for each in cells)
    return tag(f"tr.{kind}", (tag(f"{cell}.{c.kind}", c.content, title=c.hint) for c in whole))


def table(heading: Iterable[object], rows: Iterable[Markup]) -> Markup:
    return tag("table", tag("thead", row(heading, cell="th")), tag("tbody", rows))


def _joined(thing: object) -> str:
    if isinstance(thing, Iterable) and not isinstance(thing, str):
        return "".join(map(_joined, thing))
    return "" if thing is None else thing if isinstance(thing, Markup) else _escaped(thing)


def _escaped(value: object) -> str:
    return html.escape(encodable(str(value)))
