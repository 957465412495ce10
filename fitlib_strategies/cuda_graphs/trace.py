"""Watch one step as it runs: its operators with their numbers, and what it does on the host.

This is the one place that uses torch's dispatch modes (tried with torch 2.11 and 2.13).
"""

import contextlib
import itertools
import logging
import pickle
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from fitlib_strategies.cuda_graphs.hazard import CaptureError, Hazard, Line, users_line
from fitlib_strategies.cuda_graphs.recorder import Recorder
from fitlib_strategies.nested import tensors_in

__all__ = ["HOST_RANDOM", "Trace"]

_IN_A_HOOK = "Move that to a hook outside the step, such as on_train_batch_end."
_READS = Hazard(
    "reads a tensor's value on the host",
    "Keep it a tensor: self.log takes one, and torch.where replaces an `if`. Update and log "
    "torchmetrics objects in a batch hook, such as on_train_batch_end.",
)
_SHAPE = Hazard(
    "makes a tensor whose shape depends on values",
    "Keep the shape fixed: multiply by the mask, or use torch.where or ignore_index.",
)
_COPIES = Hazard(
    "copies a tensor from the host",
    "Make it a buffer of the module, or build it there, as with torch.full(..., device=...).",
)
HOST_RANDOM = Hazard(
    "draws random numbers on the host",
    "Draw them on the device, as with torch.rand(..., device=self.device), or in the data set.",
)
_GENERATOR = Hazard("draws from a generator of its own", "Leave out the `generator` argument.")
_COLLECTIVE = Hazard("talks to other ranks", _IN_A_HOOK)
_WRITES = Hazard("prints or writes to a log", _IN_A_HOOK)
_RAW_STEP = Hazard("steps an optimizer unseen", "Take the optimizer from self.optimizers().")
_DIFFERS = Hazard(
    "depends on a Python value that changes from step to step",
    "Keep that value in a buffer, and set it with .fill_() in a hook such as on_train_batch_start.",
)


class Trace(TorchDispatchMode):
    """Two runs of a step have equal traces if the graph of one can stand in for the other."""

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder, self._device = recorder, recorder.device
        self._events: list[tuple[Any, Line | None]] = []
        self._thread = threading.get_ident()
        #: The first thing that the step did which a graph cannot repeat.
        self.hazard: Hazard | None = None
        #: What runs while this is set will run on the host at every replay, too.
        self.paused = False
        #: While this is set, an operator that would break the capture is stopped in time.
        self.capturing = False
        #: Whether an optimizer's step that begins now is one that the framework knows of.
        self.expects_step = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled code would run uncompiled while it is watched

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__.partition(".")[0]
        if not (self.paused or name == "detach" or func.namespace == "profiler"):
            if (hazard := self._judge(func, name, args, kwargs)) is not None:
                self.found(hazard)
                if self.capturing:
                    raise CaptureError(str(self.hazard))
            # Attention keeps its seeds on the host, except when it is captured.
            arguments = self.describe((args, kwargs), scalars="attention" not in name)
            self.add((func, arguments))
        return func(*args, **kwargs)

    def add(self, event: Any) -> None:
        self._events.append((event, users_line()))

    def found(self, hazard: Hazard) -> None:
        if self.hazard is None and not self.paused:
            self.hazard = hazard._replace(line=users_line())

    def difference(self, earlier: "Trace") -> Hazard | None:
        pairs = itertools.zip_longest(self._events, earlier._events, fillvalue=(None, None))
        for (mine, line), (theirs, their_line) in pairs:
            if mine != theirs:
                return _DIFFERS._replace(line=line or their_line)
        return None

    def describe(self, value: Any, scalars: bool = True) -> Any:
        """Reduce arguments to what a graph would freeze of them."""
        if isinstance(value, Tensor):
            if value.is_nested or not (value.dim() or scalars):
                return None
            if self._on_host(value) and value.dim() == 0:
                return repr(value.item())
            return value.shape, value.dtype
        if isinstance(value, (list, tuple)):
            return [self.describe(each, scalars) for each in value]
        if isinstance(value, dict):
            return {k: self.describe(v, scalars) for k, v in value.items() if v is not None}
        numbers = (int, float, complex, str, torch.dtype, np.generic, np.ndarray)
        return repr(value) if isinstance(value, numbers) else type(value)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = self._random_state()
        with (
            self._recorder.noting_waits(lambda: self.found(_READS)),
            register_optimizer_step_pre_hook(self._on_optimizer_step),
            self._noting_output(),
            self,
        ):
            yield
        if self.hazard is None and self._random_state() != before:
            self.hazard = HOST_RANDOM

    def _on_host(self, tensor: Tensor) -> bool:
        return tensor.device.type != self._device.type

    def _judge(self, func: Any, name: str, args: Any, kwargs: Any) -> Hazard | None:
        if "c10d" in func.namespace:
            return _COLLECTIVE
        tensors, tags = list(tensors_in((args, kwargs))), getattr(func, "tags", ())
        here = [tensor for tensor in tensors if not self._on_host(tensor)]
        target = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        lands_here = target.type == self._device.type
        if torch.Tag.nondeterministic_seeded in tags:
            if not (here or lands_here):
                return HOST_RANDOM
            if kwargs.get("generator") is not None:
                return _GENERATOR
        if name in ("_to_copy", "copy_") and any(self._on_host(t) == lands_here for t in tensors):
            return _COPIES if lands_here else _READS
        if not here:
            return None
        if name == "lift_fresh" and self._device.type != "cpu" and here[0].numel():
            return _COPIES
        if any(self._on_host(tensor) and tensor.numel() > 1 for tensor in tensors):
            return _COPIES
        if torch.Tag.data_dependent_output in tags:
            return _READS
        if name == "index":
            return _SHAPE if any(t.dtype == torch.bool for t in tensors[1:]) else None
        fixed = name == "one_hot" or kwargs.get("output_size") is not None
        return _SHAPE if torch.Tag.dynamic_output_shape in tags and not fixed else None

    def _on_optimizer_step(self, *_: Any) -> None:
        if not self.expects_step:
            self.found(_RAW_STEP)

    def _random_state(self) -> Any:
        on_cpu = None if self._device.type == "cpu" else torch.get_rng_state().numpy().tobytes()
        return random.getstate(), pickle.dumps(np.random.get_state(legacy=False)), on_cpu

    def _wrote(self) -> None:
        if threading.get_ident() == self._thread:
            self.found(_WRITES)

    @contextlib.contextmanager
    def _noting_output(self) -> Iterator[None]:
        make_record = logging.getLogRecordFactory()

        def noting(name: str, *args: Any, **kwargs: Any) -> logging.LogRecord:
            if not (name or "").startswith("torch"):
                self._wrote()
            return make_record(name, *args, **kwargs)

        streams = sys.stdout, sys.stderr
        sys.stdout, sys.stderr = (_Overheard(stream, self._wrote) for stream in streams)
        logging.setLogRecordFactory(noting)
        try:
            yield
        finally:
            logging.setLogRecordFactory(make_record)
            sys.stdout, sys.stderr = streams


class _Overheard:
    def __init__(self, stream: Any, wrote: Any) -> None:
        self._stream, self._wrote = stream, wrote

    def write(self, text: str) -> Any:
        self._wrote()
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
