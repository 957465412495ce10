"""Arithmetic on lists of gradients or weights, a few kernels for the whole list.

This is the one place that uses torch's `_foreach` operators (tried with torch 2.13).
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

__all__ = ["add", "clamp", "copy", "lerp", "multiply", "quick_norm", "total_norm"]

_HALF = (torch.float16, torch.bfloat16)
_FEW_NUMBERS = 1 << 15


def copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def add(targets: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_add_(list(targets), list(terms))


def lerp(targets: Sequence[Tensor], ends: Sequence[Tensor], share: float) -> None:
    torch._foreach_lerp_(list(targets), list(ends), share)


def multiply(parameters: Iterable[Tensor], factor: float | Tensor) -> None:
    """Multiply the gradients in place."""
    changes = isinstance(factor, Tensor) or factor != 1
    if changes and (gradients := [p.grad for p in parameters if p.grad is not None]):
        torch._foreach_mul_(gradients, factor)


def clamp(parameters: Iterable[Tensor], limit: float) -> None:
    """Clip the gradients by value, in place."""
    if gradients := _values(parameters):
        with torch.no_grad():
            torch._foreach_clamp_min_(gradients, -limit)
            torch._foreach_clamp_max_(gradients, limit)


def quick_norm(parameters: Sequence[Tensor]) -> Tensor | None:
    """Return `total_norm` up to rounding. For a tiny model on the CPU it takes half the time."""
    gradients, numbers = [], 0
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            numbers += grad.numel()
            if numbers > _FEW_NUMBERS or grad.dtype is not torch.float32 or grad.is_sparse:
                return total_norm(parameters)
            gradients.append(grad)
    if not gradients:
        return None
    flat = torch._C._nn.flatten_dense_tensors(gradients)
    total: Tensor = torch.linalg.vector_norm(flat)
    return total


def total_norm(parameters: Iterable[Tensor]) -> Tensor | None:
    """Return the 2-norm of all gradients together, on their device, or None without any."""
    if not (gradients := _values(parameters)):
        return None
    if all(grad.dtype in _HALF for grad in gradients):  # their squares would overflow
        norms = torch._foreach_norm(gradients, 2, dtype=torch.float32)
    else:
        norms = torch._foreach_norm(gradients)
    try:
        stacked = torch.stack(norms)
    except RuntimeError:  # the module is spread over several devices
        stacked = torch.stack([norm.to(norms[0].device) for norm in norms])
    total: Tensor = torch.linalg.vector_norm(stacked)
    return total


def _values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the gradients' own numbers. A sparse one first sums those of a repeated index."""
    values = []
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            if grad.is_sparse:
                parameter.grad = grad.coalesce()
                grad = parameter.grad.values()
            values.append(grad)
    return values
