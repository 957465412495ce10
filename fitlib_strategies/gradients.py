"""Arithmetic on lists of gradients or weights, a few kernels for the whole list.

This is the one place that uses torch's `_foreach` operators (tried with torch 2.13).
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_HALF = (torch.float16, torch.bfloat16)
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


class HeldGradients:
    """Gradients that are kept away from their parameters for a while, and summed in fp32."""

    def __init__(self) -> None:
        self.sums: dict[Tensor, Tensor] = {}

    def take(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if (grad := parameter.grad) is None:
                continue
            if parameter in self.sums:
                self.sums[parameter].add_(grad)
            else:
                wide = torch.promote_types(grad.dtype, torch.float32)
                self.sums[parameter] = torch.empty_like(grad, dtype=wide).copy_(grad)
            parameter.grad = None

    def take_halves(self, parameters: Iterable[Tensor]) -> None:
        """Take those with so few digits that a long sum would stop growing."""
        self.take(each for each in parameters if each.dtype in _HALF and _is_narrow(each.grad))

    def put_back(self) -> None:
        while self.sums:
            parameter, total = self.sums.popitem()
            parameter.grad = total.to(parameter)


def _is_narrow(gradient: Any) -> bool:
    """A gradient that ZeRO has reduced is fp32 inside, whatever its parameter's type."""
    return not hasattr(gradient, "shard") or gradient.shard.values.dtype in _HALF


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
        if isinstance(factor, Tensor):  # the gradients may be offloaded
            factor = factor.to(gradients[0].device)
        torch._foreach_mul_(gradients, factor)


def clamp(parameters: Iterable[Tensor], limit: float) -> None:
    """Clip the gradients by value, in place."""
    if gradients := _values(parameters):
        with torch.no_grad():
            torch._foreach_clamp_min_(gradients, -limit)
            torch._foreach_clamp_max_(gradients, limit)


def flag_nonfinite(parameters: Sequence[Tensor], flag: Tensor) -> Tensor | None:
    """Set a `flag` on the CPU to 1 if any gradient is not finite, in one operator, and return it.

    Where that cannot be, as with sparse or complex gradients, return their norm.
    """
    if not (gradients := [grad for each in parameters if (grad := each.grad) is not None]):
        return None
    try:
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, flag, _ONE)
    except RuntimeError:
        return total_norm(parameters)
    return flag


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
