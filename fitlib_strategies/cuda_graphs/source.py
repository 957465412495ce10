"""What a function's code says about it, whichever of its branches will run."""

import ast
import dis
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from fitlib_strategies.cuda_graphs.hazard import Line, is_library

__all__ = ["Mentions", "argument_use", "mentions"]

_BY_NAME = frozenset({"getattr", "setattr", "hasattr"})
_Functions = Mapping[str, Collection[CodeType]]


class Mentions(NamedTuple):
    """Names, each with a line that sets it, or else the first that reads it."""

    attributes: dict[str, Line]
    variables: dict[str, Line]
    #: Whether it reaches attributes by names that it computes.
    computes_names: bool


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    attributes: dict[str, Line] = {}
    variables: dict[str, Line] = {}
    for each, line in _instructions(code):
        if each.opname.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")):
            names = attributes
        elif each.opname.endswith(("_GLOBAL", "_DEREF", "_NAME")):
            names = variables
        else:
            continue
        if each.opname.startswith("STORE") or each.argval not in names:
            names[each.argval] = line
    computes = "vars" in variables or "__dict__" in attributes
    if _BY_NAME & variables.keys():
        tree = _tree(code)
        computes |= tree is None
        for call in ast.walk(tree) if tree else ():
            if isinstance(call, ast.Call) and _callee(call) in _BY_NAME and len(call.args) > 1:
                if isinstance(name := call.args[1], ast.Constant):
                    attributes.setdefault(str(name.value), _line(code, name))
                else:
                    computes = True
    return Mentions(attributes, variables, computes)


def argument_use(function: Any, position: int, known: _Functions) -> Line | None:
    """Find a line that uses a positional argument of a method, other than to pass it on unused."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or is_library(getattr(function, "__module__", None)):
        return None
    position += inspect.ismethod(function)
    if position >= code.co_argcount:
        if not code.co_flags & inspect.CO_VARARGS:
            return None
        rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
        return _use(code, rest, known, set(), position - code.co_argcount)
    return _use(code, code.co_varnames[position], known, set())


def _use(
    code: CodeType,
    name: str,
    known: _Functions,
    seen: set[tuple[CodeType, str]],
    index: int | None = None,
) -> Line | None:
    if (code, name) in seen:
        return None
    seen.add((code, name))
    if (tree := _tree(code)) is None:
        for each, line in _instructions(code):
            loaded = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            if ("LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF") and name in loaded:
                return line
        return None

    def unused_by(call: ast.Call, parameter: Callable[[CodeType], str | None]) -> bool:
        callees = known.get(_callee(call), [])
        names = list(map(parameter, callees))
        return bool(callees) and all(
            inner is not None and _use(callee, inner, known, seen) is None
            for callee, inner in zip(callees, names, strict=True)
        )

    harmless: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            if index is not None and node.slice.value != index:
                harmless.add(node.value)
        elif isinstance(node, ast.Call) and not any(isinstance(a, ast.Starred) for a in node.args):
            places: list[tuple[int | str | None, ast.expr]] = list(enumerate(node.args))
            for place, value in places + [(each.arg, each.value) for each in node.keywords]:
                passes_it = isinstance(value, ast.Name) and value.id == name
                if passes_it and unused_by(node, functools.partial(_parameter, node, place)):
                    harmless.add(value)
    for node in ast.walk(tree):
        reads = isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)
        if reads and node not in harmless:
            return _line(code, node)
    return None


def _parameter(call: ast.Call, place: int | str | None, callee: CodeType) -> str | None:
    names = callee.co_varnames[: callee.co_argcount + callee.co_kwonlyargcount]
    if not isinstance(place, int):
        return place if place in names else None
    place += isinstance(call.func, ast.Attribute) and names[:1] in (("self",), ("cls",))
    return names[place] if place < callee.co_argcount else None


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _line(code: CodeType, node: Any) -> Line:
    return Line(code.co_filename, code.co_firstlineno + node.lineno - 1)


def _tree(code: CodeType) -> ast.AST | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError, TypeError):
        return None


def _instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, Line]]:
    for each in dis.get_instructions(code):
        number = each.positions.lineno if each.positions else None
        yield each, Line(code.co_filename, number or code.co_firstlineno)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
