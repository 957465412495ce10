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

from fitlib_strategies.cuda_graphs import hazard as hazards
from fitlib_strategies.cuda_graphs.hazard import CaptureError, Hazard, Line, users_line
from fitlib_strategies.cuda_graphs.recorder import Graph, Recorder
from fitlib_strategies.nested import tensors_in


class Trace(TorchDispatchMode):
    """Two runs of a step have equal traces if the graph of one can stand in for the other."""

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder, capturing: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder, self._device = recorder, recorder.device
        self._events: list[tuple[Any, Line | None]] = []
        self._thread = threading.get_ident()
        #: The first thing that the step did which a graph cannot repeat.
        self.hazard: Hazard | None = None
        #: If so, nothing runs, and an operator that would break the capture is stopped in time.
        self.capturing = capturing
        self.graph: Graph | None = None
        #: Whether an optimizer's step that begins now is one that the framework knows of.
        self.expects_step = False
        self.paused = False
        #: The ids of tensors that a graph will not have, since the host makes them after a replay.
        self.off_limits: set[int] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled code would run uncompiled while it is watched

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__.partition(".")[0]
        harmless = name == "detach" and id(args[0]) not in self.off_limits
        if not (self.paused or harmless or func.namespace == "profiler"):
            if (hazard := self._judge(func, name, args, kwargs)) is not None:
                self.found(hazard)
                if self.capturing:
                    raise CaptureError(str(self.hazard))
            # Attention keeps its seeds on the host, except when it is captured.
            arguments = self._describe((args, kwargs), scalars="attention" not in name)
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
                return hazards.DIFFERS._replace(line=line or their_line)
        return None

    def _describe(self, value: Any, scalars: bool = True) -> Any:
        """Reduce arguments to what a graph would freeze of them."""
        if isinstance(value, Tensor):
            if value.is_nested or not (value.dim() or scalars):
                return None
            if self._on_host(value) and value.dim() == 0:
                return repr(value.item())
            return value.shape, value.dtype
        if isinstance(value, (list, tuple)):
            return [self._describe(each, scalars) for each in value]
        if isinstance(value, dict):
            return {k: self._describe(v, scalars) for k, v in value.items() if v is not None}
        numbers = (int, float, complex, str, torch.dtype, np.generic, np.ndarray)
        return repr(value) if isinstance(value, numbers) else type(value)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """If it is capturing, turn what runs inside into `graph`."""
        if not self.capturing:
            yield
            return
        self._recorder.begin()
        try:
            yield
            self.graph = self._recorder.end()
        except BaseException:
            self._recorder.abort()
            raise

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        self.paused = True
        try:
            yield
        finally:
            self.paused = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = self._random_state()
        with (
            self._recorder.noting_waits(lambda: self.found(hazards.READS)),
            register_optimizer_step_pre_hook(self._on_optimizer_step),
            self._noting_output(),
            self,
        ):
            yield
        if self.hazard is None and self._random_state() != before:
            self.hazard = hazards.HOST_RANDOM

    def _on_host(self, tensor: Tensor) -> bool:
        return tensor.device.type != self._device.type

    def _judge(self, func: Any, name: str, args: Any, kwargs: Any) -> Hazard | None:
        if "c10d" in func.namespace:
            return hazards.COLLECTIVE
        tensors, tags = list(tensors_in((args, kwargs))), getattr(func, "tags", ())
        if not self.off_limits.isdisjoint(map(id, tensors)):
            return hazards.USES_METRIC
        here = [tensor for tensor in tensors if not self._on_host(tensor)]
        target = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        lands_here = target.type == self._device.type
        if torch.Tag.nondeterministic_seeded in tags:
            if not (here or lands_here):
                return hazards.HOST_RANDOM
            if kwargs.get("generator") is not None:
                return hazards.GENERATOR
        if name in ("_to_copy", "copy_") and any(self._on_host(t) == lands_here for t in tensors):
            return hazards.COPIES if lands_here else hazards.READS
        if not here:
            return None
        if name == "lift_fresh" and self._device.type != "cpu" and here[0].numel():
            return hazards.COPIES
        if any(self._on_host(tensor) and tensor.numel() > 1 for tensor in tensors):
            return hazards.COPIES
        if torch.Tag.data_dependent_output in tags:
            return hazards.READS
        if name == "index":
            return hazards.SHAPE if any(t.dtype == torch.bool for t in tensors[1:]) else None
        fixed = name == "one_hot" or kwargs.get("output_size") is not None
        return hazards.SHAPE if torch.Tag.dynamic_output_shape in tags and not fixed else None

    def _on_optimizer_step(self, *_: Any) -> None:
        if not self.expects_step:
            self.found(hazards.OTHER_OPTIMIZER)
        self.expects_step = False

    def _random_state(self) -> Any:
        on_cpu = None if self._device.type == "cpu" else torch.get_rng_state().numpy().tobytes()
        return random.getstate(), pickle.dumps(np.random.get_state(legacy=False)), on_cpu

    def _wrote(self) -> None:
        if threading.get_ident() == self._thread:
            self.found(hazards.WRITES)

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
