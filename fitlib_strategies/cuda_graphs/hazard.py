"""Why a step cannot be captured, and where in the user's code the reason is."""

import linecache
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

__all__ = ["CaptureError", "Hazard", "Line", "is_library", "line_of", "users_line"]

_LIBRARIES = frozenset({"torch", "numpy", "tqdm", "fitlib", "fitlib_strategies"})
#: These parts of the framework supply steps and hooks, as a user does.
_LIKE_USERS = ("fitlib.callbacks", "fitlib.tasks")


class CaptureError(RuntimeError):
    """A step cannot run as a CUDA graph."""


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + (f"\n    {text}" if text else "")


class Hazard(NamedTuple):
    #: Completes the sentence "The step cannot be captured, because it ...".
    cause: str
    fix: str
    line: Line | None = None

    def __str__(self) -> str:
        return f"it {self.cause}" + (f", at {self.line}\n" if self.line else ". ") + self.fix


def is_library(module: str | None) -> bool:
    """Whether a Python module's code is known to keep no state that a step's result depends on."""
    name = module or ""
    package = name.partition(".")[0]
    known = package in _LIBRARIES or package in sys.stdlib_module_names
    return known and not name.startswith(_LIKE_USERS)


def users_line() -> Line | None:
    """Find the innermost line of the running step that belongs to no library."""
    return _innermost(traceback.walk_stack(sys._getframe()))


def line_of(error: BaseException) -> Line | None:
    """Find the innermost line of a traceback that belongs to no library."""
    return _innermost(reversed(list(traceback.walk_tb(error.__traceback__))))


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    for frame, number in frames:
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if module == "fitlib_strategies.cuda_graphs.steps":  # where the step was called
            break
        generated = module is None or code.co_filename.startswith("<eval_with_key")
        if not (is_library(module) or generated or code.co_name == "__torch_dispatch__"):
            return Line(code.co_filename, number)
    return None
