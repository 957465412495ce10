"""`Fitter(compile=...)`. The user's module is left as it is, so checkpoints are too."""

import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fitlib.loops.labels import LabelTracker
from fitlib.metrics import objects
from fitlib.metrics.logged import Metrics
from fitlib.state.hooks import overrides
from fitlib.state.run import Run
from fitlib_strategies.cuda_graphs.hazard import is_library
from fitlib_strategies.nested import tensors_in

_NUMBERS = itertools.count()
#: So many shapes of batches get kernels of their own. Each costs a compilation.
_STATIC_SHAPES = 3


def compiled_step(run: Run, name: str) -> Callable[..., Any]:
    """Return a step method for this call of the Fitter, compiled if that was asked for."""
    step: Callable[..., Any] = getattr(run.module, name)
    if (given := run.settings.compile) is False:
        return step
    options = {} if given is True else dict(given)
    if run.settings.cuda_graph:  # a graph has one shape, and its kernels must not change under it
        options.setdefault("dynamic", False)
    if run.strategy.root_device.type == "neuron":
        options.setdefault("backend", "neuron")
    tracker = LabelTracker()
    counts_labels = name == "training_step" and not overrides(run.module, "loss_weight")

    def compile_(function: Callable[..., Any]) -> Callable[..., Any]:
        by_shape = "dynamic" not in options and not run.strategy.reads_shards
        compiled = (_compile_by_shape if by_shape else _compile)(function, options)

        def tracked(*args: Any, **kwargs: Any) -> Any:
            alone = run.strategy.data_group.size == run.rounds_per_window == 1
            alone = alone and run.settings.on_out_of_memory != "split"
            return compiled(*args, **kwargs) if alone else tracker.run(compiled, *args, **kwargs)

        return tracked if counts_labels else compiled

    # Gathering shards breaks the graph, and torch starts no new one inside its own layers.
    layers = run.module.modules() if run.strategy.reads_shards else ()
    units = [m for m in layers if m._forward_pre_hooks and is_library(type(m).forward.__module__)]
    if name == "training_step" and not run.module.automatic_optimization:
        # The whole would get one backward pass for everything up to the first `minimize`, which
        # a second loss could not go through again once an optimizer has stepped.
        networks = {each: compile_(each.forward) for each in [*_networks(run.module), *units]}
        return _with_forwards(networks, step)
    whole = _logging_afterwards(run.metrics, compile_(step))
    return (
        _with_forwards({m: _compile(m.forward, options) for m in units}, whole) if units else whole
    )


def _logging_afterwards(metrics: Metrics, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `self.log` and a changing `batch_idx` from breaking the graph or compiling it again."""
    from torch.fx.experimental import sym_node

    symbolic = getattr(sym_node, "DynamicInt", int)  # torch 2.9 compiles once more without it
    logged: list[Any] = []

    def postpone(name: str, value: Any, *options: Any) -> None:
        kept = value.detach().clone() if isinstance(value, torch.Tensor) else value
        logged.append((name, kept, *options))

    def run_compiled(batch: Any, *numbers: int) -> Any:
        logged.clear()
        log, vars(metrics)["log"] = metrics.log, postpone
        try:
            outputs = compiled(batch, *map(symbolic, numbers[:1]), *numbers[1:])
        finally:
            vars(metrics)["log"] = log
        for arguments in logged:
            metrics.log(*arguments)
        return outputs

    return run_compiled


def _with_forwards(layers: dict[nn.Module, Any], step: Callable[..., Any]) -> Callable[..., Any]:
    """Give some layers a compiled `forward` while the step runs."""
    forwards = [(vars(each), new) for each, new in layers.items() if "forward" not in vars(each)]

    def run_compiled(*arguments: Any) -> Any:
        for attributes, forward in forwards:
            attributes["forward"] = forward
        try:
            return step(*arguments)
        finally:
            for attributes, _ in forwards:
                del attributes["forward"]

    return run_compiled


def _networks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).forward is nn.Module.forward:  # a mere container
            yield from _networks(child)
        elif not objects.is_metric(child):
            yield child


def _compile_by_shape(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Give a shape the same kernels whatever came before it, so that a resume is exact.

    At a second shape, such as an epoch's short last batch, torch would change the kernels of the
    first too. Now it does so only in the last of these copies, which takes all further shapes.
    """
    copies = [_compile(function, options) for _ in range(_STATIC_SHAPES)]
    chosen: dict[Any, Callable[..., Any]] = {}

    def compiled(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # one network calls another
            return function(*args, **kwargs)
        shapes = tuple(each.is_nested or each.shape for each in tensors_in((args, kwargs)))
        if shapes not in chosen and len(copies) > 1:
            chosen[shapes] = copies.pop()
        return chosen.get(shapes, copies[0])(*args, **kwargs)

    return compiled


def _compile(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    def step(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # torch keeps a few compilations for each code object, and what it has learned of shapes for
    # each name. With its own, a step is compiled alike however many others came before.
    name = f"{getattr(function, '__name__', 'step')}_{next(_NUMBERS)}"
    own = types.FunctionType(
        step.__code__.replace(co_name=name), step.__globals__, name, closure=step.__closure__
    )
    compiled: Callable[..., Any] = torch.compile(own, **options)
    return compiled
