"""Find parameters, and tell their shapes, whatever strategy holds them."""

from collections.abc import Sequence

from torch import Size, Tensor, nn
from torch.optim import Optimizer

from fitlib_strategies.group import Group

__all__ = ["parameters_of", "sparse_weights", "whole_shape", "with_gradient_on_any_rank"]


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def sparse_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return the weights that get sparse gradients, by their layer's name."""
    return {
        name: layer.weight
        for name, layer in module.named_modules()
        if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.sparse
    }


def whole_shape(parameter: Tensor) -> Size:
    """A parameter that ZeRO-3 has sharded is empty, and keeps its shape elsewhere."""
    return Size(getattr(parameter, "ds_shape", parameter.shape))


def with_gradient_on_any_rank(parameters: Sequence[Tensor], group: Group) -> list[Tensor]:
    """Every rank must call it. As bits, the flags of a few thousand fit one small message."""
    mine, used = sum(1 << i for i, p in enumerate(parameters) if p.grad is not None), 0
    for theirs in group.gather(mine, "the gradients of an optimizer"):
        used |= theirs
    return [p for i, p in enumerate(parameters) if used >> i & 1]
