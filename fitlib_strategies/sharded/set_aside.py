"""Parameters that hold a shard while no engine runs them: before a call of the Fitter, or after."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fitlib_strategies.sharded.shard import Shard

__all__ = ["ShardedPlaceholder", "reads_no_values", "set_aside", "take_back"]

_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_ABOUT = {"dim", "ndimension", "size", "numel", "nelement", "element_size", "stride", "__len__"}
_ABOUT |= {"is_floating_point", "is_complex", "is_contiguous", "requires_grad_", "__hash__"}
_ABOUT |= {"empty_like", "zeros_like", "ones_like", "full_like"}


def reads_no_values(function: Callable[..., Any]) -> bool:
    """Whether a torch function only asks for a tensor's shape, type or flags."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(getattr(function, "__self__", None), "__name__", "") not in _VIEWS
    return name in _ABOUT


class ShardedPlaceholder(nn.Parameter):
    """Has its true shape and type, and raises if its values are asked for."""

    shard: Shard

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not reads_no_values(function):
            raise RuntimeError(
                "This module's weights are sharded across the ranks, so only a Fitter with a "
                "sharded strategy can run it. For a whole module, use fitter.save_checkpoint and "
                "load_from_checkpoint. For one weight, use fitter.strategy.whole(parameter)."
            )
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded parameter of shape {tuple(self.shard.shape)}"


def set_aside(parameter: Tensor, shard: Shard) -> None:
    """Turn this very object into a placeholder, so that tied weights and optimizers follow."""
    parameter.grad = None
    parameter.data = shard.values.new_zeros((), device="cpu").expand(shard.shape)
    vars(parameter).update(shard=shard, _own_class=type(parameter))
    parameter.__class__ = ShardedPlaceholder


def take_back(parameter: Tensor) -> Shard | None:
    """Undo `set_aside`, and return the shard. The caller gives the parameter its values."""
    if not isinstance(parameter, ShardedPlaceholder):
        return None
    parameter.__class__ = vars(parameter).pop("_own_class")
    shard: Shard = vars(parameter).pop("shard")
    return shard
