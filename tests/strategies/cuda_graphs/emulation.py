"""Graphs for the CPU that have the faults of CUDA's, so that a bad capture gives bad weights.

A graph holds operators with their numbers and memory. Capturing changes no tensor, a replay runs
no Python, and what a graph has computed is overwritten by its next replay.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fitlib_strategies import DDPStrategy, SingleDeviceStrategy
from fitlib_strategies.cuda_graphs.recorder import Recorder
from fitlib_strategies.nested import tensors_in

UNDECLARED_WRITES = {"native_batch_norm": (3, 4)}


def alias(value):
    """The same memory, whatever becomes of the tensor's shape or version."""
    if isinstance(value, torch.Tensor):
        with torch._C._DisableTorchDispatch():
            return value.new_empty(0).set_(value.detach())
    return type(value)(map(alias, value)) if type(value) in (list, tuple) else value


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.made = [], [], []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        if name == "logit":  # the tests' example of a kernel that only CUDA itself objects to
            raise RuntimeError("operation not permitted when stream is capturing")
        if func.namespace == "profiler" or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        for place, argument in enumerate(func._schema.arguments):
            writes = argument.alias_info is not None and argument.alias_info.is_write
            if writes or place in UNDECLARED_WRITES.get(name, ()):
                value = args[place] if place < len(args) else kwargs.get(argument.name)
                with torch._C._DisableTorchDispatch():
                    self.overwritten += [(t, t.clone()) for t in tensors_in(alias(value))]
        result = func(*args, **kwargs)
        outputs = [] if func._schema.is_mutable else list(tensors_in(alias(result)))
        self.calls.append((func, alias(args), {k: alias(v) for k, v in kwargs.items()}, outputs))
        self.made += outputs
        return result

    def take_back(self):
        with torch._C._DisableTorchDispatch():
            for tensor, before in reversed(self.overwritten):
                tensor.copy_(before)
            for tensor in self.made:
                tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        self.overwritten = []

    def replay(self):
        with torch._C._DisableTorchDispatch(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, outputs in self.calls:
                for kept, new in zip(outputs, tensors_in(func(*args, **kwargs)), strict=False):
                    kept.copy_(new)


class EmulatedRecorder(Recorder):
    def begin(self):
        self.random, self.graph = torch.get_rng_state(), Graph().__enter__()

    def end(self):
        self.graph.__exit__(None, None, None)
        self.graph.take_back()
        torch.set_rng_state(self.random)
        return self.graph if self.graph.calls else None

    abort = end


class Emulated(SingleDeviceStrategy):
    def __init__(self):
        super().__init__("cpu")

    def graph_recorder(self):
        return EmulatedRecorder


class EmulatedDDP(DDPStrategy):
    def graph_recorder(self):
        return EmulatedRecorder
