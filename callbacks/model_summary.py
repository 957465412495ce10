"""Print a table of the module's layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fitlib import seeds
from fitlib.callback import Callback
from fitlib.console import say, table
from fitlib.module import FitModule
from fitlib.settings import check_count
from fitlib_strategies.nested import tensors_in

if TYPE_CHECKING:
    from fitlib.fitter import Fitter

__all__ = ["ModelSummary"]


class ModelSummary(Callback):
    """Lists layers down to `max_depth` (-1 for all, 0 for no summary) when `fit` starts.

    With an `example_input_array` on the module, it shows each layer's input and output sizes.
    """

    def __init__(self, max_depth: int = 1) -> None:
        check_count("max_depth", max_depth, -1)
        self.max_depth = max_depth

    def on_fit_start(self, fitter: Fitter, module: FitModule) -> None:
        if self.max_depth == 0:
            return
        layers = {
            name: layer
            for name, layer in module.named_modules()
            if name and (self.max_depth == -1 or name.count(".") < self.max_depth)
        }
        sizes = _trace_sizes(fitter, module, layers)
        rows = [["Name", "Type", "Params", "Mode", *(["In", "Out"] if sizes else [])]]
        for name, layer in layers.items():
            mode, count = "train" if layer.training else "eval", _count(layer.parameters())
            shapes = sizes.get(name, ["?", "?"]) if sizes else []
            rows.append([name, type(layer).__name__, f"{count:,}", mode, *shapes])
        total = _count(module.parameters())
        trainable = _count(p for p in module.parameters() if p.requires_grad)
        size = sum(p.numel() * p.element_size() for p in module.parameters() if not is_lazy(p))
        ranks = f" and {fitter.world_size - 1} more rank(s)" if fitter.world_size > 1 else ""
        totals = (
            f"{total:,} parameters ({trainable:,} trainable, {size / 1e6:.1f} MB) on "
            f"{fitter.strategy.root_device}{ranks}, {fitter.precision}"
        )
        say(f"{table(rows, right=[2])}\n{totals}" if layers else totals)


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters if not is_lazy(parameter))


def _trace_sizes(
    fitter: Fitter, module: FitModule, layers: dict[str, nn.Module]
) -> dict[str, list[str]]:
    """Run the example through the module, in eval mode and without a trace in the run."""
    example = getattr(module, "example_input_array", None)
    if example is None:
        return {}
    strategy, sizes = fitter.strategy, {}
    names = {layer: name for name, layer in layers.items()}

    def record(layer: nn.Module, inputs: Any, outputs: Any) -> None:
        shapes = ([str(list(t.shape)) for t in tensors_in(side)] for side in (inputs, outputs))
        sizes[names[layer]] = [" ".join(side) or "?" for side in shapes]

    def forward(example: Any) -> None:
        if isinstance(example, Mapping):
            module(**example)
        else:
            module(*example if isinstance(example, (list, tuple)) else [example])

    modes = [(layer, layer.training) for layer in module.modules()]
    scripted = torch.jit.ScriptModule  # these take no hooks
    hooks = [
        layer.register_forward_hook(record) for layer in names if not isinstance(layer, scripted)
    ]
    try:
        for layer, _ in modes:
            layer.training = False
        with torch.no_grad(), seeds.preserved(strategy):
            example = strategy.precision_plugin.convert_input(strategy.batch_to_device(example))
            strategy.run_step(forward, example)
    finally:
        for hook in hooks:
            hook.remove()
        for layer, training in modes:
            layer.training = training
    return sizes
