"""Tensors that raise where DeepSpeed's would be silently empty or missing."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fitlib_strategies.sharded.set_aside import reads_no_values
from fitlib_strategies.sharded.shard import Shard

__all__ = ["Partitioned", "ShardedGradient"]


class ShardedGradient(Tensor):
    """A parameter's `grad` under ZeRO. It owns this rank's part, so `zero_grad` frees that."""

    shard: Shard
    #: Whether the values lie in a buffer of the engine, which the next backward pass overwrites.
    borrowed: bool

    @classmethod
    def like(cls, tensor: Tensor, shard: Shard, borrowed: bool) -> Tensor:
        gradient = Tensor._make_wrapper_subclass(
            cls, tensor.shape, dtype=tensor.dtype, device=tensor.device
        )
        gradient.shard, gradient.borrowed = shard, borrowed
        return gradient

    @classmethod
    def attach(cls, parameter: Tensor, shard: Shard, borrowed: bool) -> None:
        parameter.grad = cls.like(parameter, shard, borrowed)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("zero_", "_foreach_zero_"):
            for each in args[0] if name == "_foreach_zero_" else args[:1]:
                (each.shard.values if isinstance(each, cls) else each).zero_()
            return args[0]
        # `HeldGradients` keeps a copy, adds to it, and fits it to its parameter again.
        if name == "to" and isinstance(args[-1], (torch.dtype, nn.Parameter)):
            shard, model = args[0].shard, args[isinstance(args[1], Tensor)]
            return cls.like(model, shard.holding(shard.values.clone()), borrowed=False)
        if name == "add_" and not kwargs and all(isinstance(each, cls) for each in args):
            args[0].shard.values.add_(args[1].shard.values)
            return args[0]
        if not reads_no_values(function):
            raise cls._misuse()
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise cls._misuse()

    @staticmethod
    def _misuse() -> RuntimeError:
        return RuntimeError(
            "Under DeepSpeed each rank has only a part of a gradient. Read one with "
            "fitter.strategy.whole(parameter.grad), clip with self.clip_gradients, and add to "
            "them with self.manual_backward or self.minimize."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded gradient of shape {tuple(self.shard.shape)}"


class Partitioned(nn.Parameter):
    """A parameter at stage 3, which is empty between calls, so that a change would be lost."""

    def _require_gathered(self) -> None:
        caller = sys._getframe(2).f_globals.get("__name__", "")
        ours = caller.startswith(("deepspeed.", "fitlib_strategies.", "torch.nn.modules."))
        if not ours and self.numel() != getattr(self, "ds_numel", self.numel()):
            raise RuntimeError(
                "At ZeRO stage 3 a parameter has values only inside its layer's forward call. Read "
                "it with fitter.strategy.whole(parameter), and change it on all ranks inside "
                "deepspeed.zero.GatheredParameters([parameter], modifier_rank=0)."
            )

    @property
    def data(self) -> Tensor:
        self._require_gathered()
        values: Tensor = _DATA.__get__(self)
        return values

    @data.setter
    def data(self, values: Tensor) -> None:
        _DATA.__set__(self, values)


def _guarded(name: str) -> Callable[..., Any]:
    plain = getattr(Tensor, name)

    def method(self: Partitioned, *args: Any, **kwargs: Any) -> Any:
        self._require_gathered()
        return plain(self, *args, **kwargs)

    return method


_DATA: Any = vars(torch._C.TensorBase)["data"]
for _name in dir(Tensor):
    if _name.endswith("_") and not _name.startswith("_") and _name != "requires_grad_":
        setattr(Partitioned, _name, _guarded(_name))
