"""Fit a module to ZeRO's half precision, whose trained weights are half, with fp32 twins."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fitlib_strategies.precision import HalfPrecision, Precision
from fitlib_strategies.sharded.shard import Shard
from fitlib_strategies.wide_buffers import wide_buffers

__all__ = ["HalfWeights"]

_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class HalfWeights:
    """Converts what must match the weights. The engine converts the trained weights themselves."""

    def __init__(self, module: nn.Module, trained: Sequence[Tensor], precision: Precision) -> None:
        self._converted: list[tuple[nn.Module, str]] = []
        half, own = getattr(precision, "dtype", None), set(trained)
        if half is None:
            return
        true = isinstance(precision, HalfPrecision)
        for layer in module.modules():
            # Autocast leaves these alone, and their kernels want one type.
            norm = isinstance(layer, _NORMS) and layer.weight in own
            if norm:
                layer.register_forward_pre_hook(functools.partial(_cast_input, half))
            if not (norm or true):
                continue
            for _, name, buffer in wide_buffers([layer]):
                setattr(layer, name, buffer)
                self._converted += [(layer, name)] if trained else []
            for name, tensor in layer.named_parameters(recurse=False):
                if tensor.dtype is torch.float32 and tensor not in own:
                    tensor.data = tensor.data.to(half)
                    self._converted += [(layer, name)] if trained else []

    def restore(self, shards: Mapping[Tensor, Shard]) -> None:
        """Go back to fp32, in which the trained weights are handed back."""
        for layer, name in self._converted:
            tensor = getattr(layer, name)
            if tensor in shards:
                shards[tensor].values = shards[tensor].values.float()
            elif isinstance(tensor, nn.Parameter):
                tensor.data = tensor.data.float()
            else:
                setattr(layer, name, tensor.float())


def _cast_input(half: torch.dtype, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (inputs[0].to(half), *inputs[1:]) if inputs else inputs
