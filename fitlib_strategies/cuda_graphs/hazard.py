"""Why a step cannot be captured, and where in the user's code the reason is."""

import linecache
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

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


IN_A_HOOK = "Move that to a hook outside the step, such as on_train_batch_end."
IN_A_BUFFER = (
    "Work out what you need in on_train_batch_start, and pass that on in a buffer, set with "
    ".fill_(). Anything that happens only in some steps belongs in such a hook."
)
STORE_IN_A_HOOK = (
    "Return what you need from the step, and store it in a hook such as on_train_batch_end. "
    "A buffer may be changed in place."
)
ONLY_TENSORS = "Build batches from plain tensors on the device, in lists, dicts or dataclasses."

READS = Hazard(
    "reads a tensor's value on the host",
    "Keep it a tensor: self.log takes one, and torch.where replaces an `if`. Or read it in a "
    "batch hook, such as on_train_batch_end.",
)
USES_METRIC = Hazard(
    "computes with what a metric object returns",
    "Log that value as it is, or use the metric's function from torchmetrics.functional.",
)
SHAPE = Hazard(
    "makes a tensor whose shape depends on values",
    "Keep the shape fixed: multiply by the mask, or use torch.where or ignore_index.",
)
COPIES = Hazard(
    "copies a tensor from the host",
    "Make it a buffer of the module, or build it there, as with torch.full(..., device=...).",
)
HOST_RANDOM = Hazard(
    "draws random numbers on the host",
    "Draw them on the device, as with torch.rand(..., device=self.device), or in the data set.",
)
GENERATOR = Hazard("draws from a generator of its own", "Leave out the `generator` argument.")
COLLECTIVE = Hazard("talks to other ranks", IN_A_HOOK)
WRITES = Hazard("prints or writes to a log", IN_A_HOOK)
OTHER_OPTIMIZER = Hazard(
    "steps an optimizer that a graph cannot hold",
    "Use torch's Adam, AdamW or SGD from configure_optimizers, and change only its rate.",
)
CLOSURE = Hazard("gives the optimizer a closure", "Call the closure yourself, and then step().")
SETS_RATE = Hazard(
    "sets a learning rate before the optimizer's step",
    "Set it in on_train_batch_start, or step the scheduler after its optimizer.",
)
DIFFERS = Hazard("depends on a Python value that changes from step to step", IN_A_BUFFER)
OUTSIDE = Hazard("uses a file or the clock", IN_A_HOOK)
SPARSE = Hazard("has sparse gradients", "Build the embedding with sparse=False.")
TOO_MUCH = Hazard(
    "can reach more Python objects than can be watched",
    "Keep data sets and other large structures out of the attributes that the step uses.",
)
NO_REPEATS = Hazard(
    "got hundreds of kinds of batches or of optimizer settings, and none often enough",
    "Pad batches to a few shapes, and keep text and Python numbers out of them. Let a scheduler "
    "change only the rate.",
)


def is_library(module: str | None) -> bool:
    """Whether a Python module's code is known to keep no state that a step's result depends on."""
    name = module or ""
    package = name.partition(".")[0]
    known = package in _LIBRARIES or package in sys.stdlib_module_names
    return known and not name.startswith(_LIKE_USERS)


def users_line() -> Line | None:
    """Find the innermost line of the running step that belongs to no library."""
    return _innermost(traceback.walk_stack(sys._getframe()))


def from_error(error: BaseException) -> Hazard:
    """Describe a capture that CUDA itself has broken off."""
    while isinstance(error.__context__, RuntimeError):
        error = error.__context__
    reason, frames = str(error).partition("\n")[0], list(traceback.walk_tb(error.__traceback__))
    fix = "Move that out of the step, or leave out cuda_graph."
    return Hazard(
        f"does something that CUDA cannot capture ({reason})", fix, _innermost(frames[::-1])
    )


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    for frame, number in frames:
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if module == "fitlib_strategies.cuda_graphs.steps":  # where the step was called
            break
        generated = module is None or code.co_filename.startswith("<eval_with_key")
        if not (is_library(module) or generated or code.co_name == "__torch_dispatch__"):
            return Line(code.co_filename, number)
    return None
