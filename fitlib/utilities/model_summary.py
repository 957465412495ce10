"""A table of a module's layers."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fitlib.module import FitModule
from fitlib.process import seeds
from fitlib.process.arguments import check_count
from fitlib.process.console import table
from fitlib_strategies import Strategy
from fitlib_strategies.nested import tensors_in

__all__ = ["ModelSummary", "summarize"]


class ModelSummary:
    """A table of a module's layers, to print.

    Args:
        model: The module. With an `example_input_array`, the table has each layer's sizes.
        max_depth: How many levels of layers to show, or -1 for all.
    """

    def __init__(self, model: FitModule, max_depth: int = 1) -> None:
        check_count("max_depth", max_depth, -1)
        layers = {
            name: layer
            for name, layer in model.named_modules()
            if name and (max_depth == -1 or name.count(".") < max_depth)
        }
        strategy = _strategy_of(model)
        sizes = _trace_sizes(strategy, model, layers)
        #: The heading, and a row for each layer.
        self.rows = [["Name", "Type", "Params", "Mode", *(["In", "Out"] if sizes else [])]]
        for name, layer in layers.items():
            mode, count = "train" if layer.training else "eval", _count(layer.parameters())
            shapes = sizes.get(name, ["?", "?"]) if sizes else []
            self.rows.append([name, type(layer).__name__, f"{count:,}", mode, *shapes])
        built = [parameter for parameter in model.parameters() if not is_lazy(parameter)]
        self.total_parameters = _count(built)
        self.trainable_parameters = _count(p for p in built if p.requires_grad)
        #: In megabytes.
        self.model_size = sum(_count([p]) * p.element_size() for p in built) / 1e6
        ranks = f" and {strategy.group.size - 1} more rank(s)" if strategy.group.size > 1 else ""
        self.totals = (
            f"{self.total_parameters:,} parameters ({self.trainable_parameters:,} trainable, "
            f"{self.model_size:.1f} MB) on {strategy.root_device}{ranks}, "
            f"{strategy.precision_plugin.precision}"
        )

    def __repr__(self) -> str:
        return f"{table(self.rows, right=[2])}\n{self.totals}" if self.rows[1:] else self.totals


def summarize(lightning_module: FitModule, max_depth: int = 1) -> ModelSummary:
    """Return a table of a module's layers, to print. It needs no Fitter.

    Args:
        lightning_module: The module.
        max_depth: How many levels of layers to show, or -1 for all.
    """
    return ModelSummary(lightning_module, max_depth)


def _strategy_of(module: FitModule) -> Strategy:
    """Outside a Fitter's call, the module runs where it is."""
    if module._run is not None and module._run.state.status == "running":
        return module._run.strategy
    strategy = Strategy()
    strategy.root_device = module.device
    return strategy


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(p.numel() for p in parameters if not is_lazy(p))


def _trace_sizes(
    strategy: Strategy, module: FitModule, layers: dict[str, nn.Module]
) -> dict[str, list[str]]:
    """Run the example through the module, in eval mode and without a trace in the run."""
    example = getattr(module, "example_input_array", None)
    if example is None:
        return {}
    sizes = {}
    names = {layer: name for name, layer in layers.items()}

    def record(layer: nn.Module, inputs: Any, outputs: Any) -> None:
        shapes = ([str(list(t.shape)) for t in tensors_in(side)] for side in (inputs, outputs))
        sizes[names[layer]] = [" ".join(side) or "?" for side in shapes]

    def forward(example: Any) -> None:
        if isinstance(example, Mapping):
            module(**example)
        else:
            module(*example if isinstance(example, (list, tuple)) else [example])

    with contextlib.ExitStack() as undo, torch.no_grad(), seeds.preserved(strategy):
        for layer in module.modules():
            undo.callback(setattr, layer, "training", layer.training)
            layer.training = False
            if layer in names and not isinstance(layer, torch.jit.ScriptModule):  # takes no hooks
                undo.enter_context(layer.register_forward_hook(record))
        example = strategy.precision_plugin.convert_input(strategy.batch_to_device(example))
        strategy.run_step(forward, example)
    return sizes
