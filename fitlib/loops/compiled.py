"""`Fitter(compile=...)`. The user's module is left as it is, so checkpoints are too."""

import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fitlib.metrics import objects
from fitlib.state.run import Run
from fitlib_strategies.cuda_graphs.hazard import is_library

__all__ = ["compiled_step"]

_NUMBERS = itertools.count()


def compiled_step(run: Run, name: str) -> Callable[..., Any]:
    """Return a step method for this call of the Fitter, compiled if that was asked for."""
    if name not in run.steps:
        run.steps[name] = _build(run, name)
    return run.steps[name]


def _build(run: Run, name: str) -> Callable[..., Any]:
    step: Callable[..., Any] = getattr(run.module, name)
    if (given := run.fitter.compile) is False:
        return step
    options = {} if given is True else dict(given)
    if run.fitter.cuda_graph:  # a graph has one shape, and its kernels must not change under it
        options.setdefault("dynamic", False)
    # Gathering shards breaks the graph, and torch starts no new one inside its own layers.
    layers = run.module.modules() if run.strategy.reads_shards else ()
    units = [m for m in layers if m._forward_pre_hooks and is_library(type(m).forward.__module__)]
    if name == "training_step" and not run.module.automatic_optimization:
        # The whole would get one backward pass for everything up to the first `minimize`, which
        # a second loss could not go through again once an optimizer has stepped.
        return _with_compiled_layers([*_networks(run.module), *units], step, options)

    from torch.fx.experimental import sym_node

    compiled, metrics = _compile(step, options), run.metrics
    symbolic = getattr(sym_node, "DynamicInt", int)  # torch 2.9 compiles once more without it

    def run_compiled(batch: Any, *numbers: int) -> Any:
        logged: list[Any] = []
        metrics.postponed = logged
        try:
            outputs = compiled(batch, *map(symbolic, numbers[:1]), *numbers[1:])
        finally:
            metrics.postponed = None
        for arguments in logged:
            run.host.deliver(metrics.log, *arguments)
        return outputs

    return _with_compiled_layers(units, run_compiled, options) if units else run_compiled


def _with_compiled_layers(
    layers: list[nn.Module], step: Callable[..., Any], options: dict[str, Any]
) -> Callable[..., Any]:
    """Give some layers a compiled `forward` while the step runs."""
    networks = dict.fromkeys(each for each in layers if "forward" not in vars(each))
    forwards = [(vars(each), _compile(each.forward, options)) for each in networks]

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
