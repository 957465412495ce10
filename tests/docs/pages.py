"""Read a page of the manual: its code, its sections, and the names that it documents."""

import inspect
import re

from tests.paths import ROOT

_BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
_SPAN = re.compile(r"`([^`]+)`")
_SIGNATURE = re.compile(r"(\w+)\(((?:[^()]|\([^()]*\))*)\)")


def read(page):
    return (ROOT / "docs" / page).read_text("utf-8")


def run_code(page):
    """Run a page's Python blocks as one program, and return its variables."""
    code = "\n".join(body for language, body in _BLOCK.findall(read(page)) if language == "python")
    assert code, f"{page} has no code"
    exec(code, names := {"__name__": "example"})
    return names


def arguments(function):
    """Name what a caller can pass, without `*args` and `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} - {
        "self"
    }


def section(text, title):
    """Return the first heading that has this word or these words, with all that is under it."""
    text = _BLOCK.sub(lambda block: re.sub(r"(?m)^#", " #", block[0]), text)
    heading = re.search(rf"(?m)^(#+) .*\b{re.escape(title)}\b.*", text)
    assert heading, f'No heading has "{title}".'
    rest = re.split(rf"(?m)^#{{1,{len(heading[1])}}} ", text[heading.end() :])[0]
    return heading[0] + rest


def documented(text):
    """Collect the names that have an entry. A mention in a sentence or in an example is none.

    An entry is code font in a heading, in a table's first column or in its column of arguments; or
    a signature, in code font or in an outline, which is a block of plain text.
    """
    signatures = [body for language, body in _BLOCK.findall(text) if language == "text"]
    text = _BLOCK.sub("", text)
    signatures += _SPAN.findall(text)
    places = re.findall(r"(?m)^#+ .*", text)
    for table in re.findall(r"(?m)(?:^\|.*\n?)+", text):
        rows = [re.split(r"(?<!\\)\|", row)[1:-1] for row in table.splitlines()]
        columns = {0, *(n for n, title in enumerate(rows[0]) if title.strip() == "argument")}
        places += [row[column] for row in rows for column in columns]

    names = {span for place in places for span in _SPAN.findall(place) if span.isidentifier()}
    for name, inside in _SIGNATURE.findall("\n".join(signatures)):
        names |= {name, *re.findall(r"(?:^|,) *(\w+) *(?=[,=]|$)", inside)}
    return names
