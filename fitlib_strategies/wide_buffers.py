"""Buffers that keep fp32 in a module of half weights.

Rotary frequencies, noise schedules and running statistics are spoiled by rounding. Yet a plain fp32
buffer would make half activations fp32 when added to them, and fail in a product with them.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import get_default_nowrap_functions
from torch.utils._pytree import tree_leaves, tree_map

_HALF = (torch.float16, torch.bfloat16)
_UNTOUCHED = {*get_default_nowrap_functions(), torch.autograd.grad, Tensor.backward}
_WRITING = re.compile(r".*[^_]_|__(setitem|set|iadd|isub|imul|itruediv)__")


class WideBuffer(Tensor):
    """An fp32 tensor that is rounded only for an operation with a half one, as a number would be.

    What is computed from it in fp32 is of this class too, unless fp32 was asked for by name or
    comes from an operand that needs a gradient. It is saved as a plain tensor.
    """

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(cls, each) for each in types):  # a sharded weight must come first
            return NotImplemented
        kind, kwargs = _kind(function), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if kind == "untouched":
                return function(*args, **kwargs)
            given = tree_leaves((args, kwargs))
            others = [x for x in given if isinstance(x, Tensor) and not isinstance(x, cls)]
            target = args[0] if kind == "writing" and args else kwargs.get("out")
            if halves := [x.dtype for x in others if x.dtype in _HALF]:
                if kind == "norm":  # it writes into its statistics
                    rest, kwargs = tree_map(_widened, (args[1:], kwargs))
                    return function(args[0], *rest, **kwargs)
                if isinstance(target, cls):
                    args, kwargs = tree_map(_widened, (args, kwargs))
                else:
                    args, kwargs = tree_map(lambda x: _rounded(x, halves[0]), (args, kwargs))
            if kind == "wrapped" and torch.compiler.is_compiling():
                function = function.__wrapped__  # type: ignore[attr-defined]
            result = function(*args, **kwargs)
            if kind == "float" or any(x is torch.float32 for x in given):
                return plain(result)
            if kind == "detach" and result.dim() == 0:  # a value for a log
                return result
            if target is not None or any(x.requires_grad for x in others):
                return result
            return tree_map(lambda x: _marked(x, others), result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return _wide_copy(self.detach())


def wide_buffers(layers: Iterable[nn.Module]) -> list[tuple[nn.Module, str, Tensor]]:
    """Return a `WideBuffer` to assign for each of the layers' own buffers of over 16 bits."""
    from torch._functorch import config

    if hasattr(config, "check_custom_op_aliasing"):  # torch.compile's check fails on any subclass
        config.check_custom_op_aliasing = False
    return [
        (layer, name, _lazy_twin(buffer) if is_lazy(buffer) else _wide_copy(buffer))
        for layer in layers
        if not isinstance(layer, torch.jit.ScriptModule)  # its code would see plain tensors
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False)
        if buffer.dtype in (torch.float32, torch.float64)
    ]


def keeping_assigned_buffers() -> contextlib.AbstractContextManager[Any]:
    """Let `self.mean = ...` keep the buffer's type, which other ranks and a resumed run have."""

    def keep(layer: nn.Module, name: str, new: Any) -> Any:
        narrows = isinstance(layer._buffers.get(name), WideBuffer) and type(new) is Tensor
        return _wide_copy(new) if narrows and new.is_floating_point() else new

    return register_module_buffer_registration_hook(keep)


def plain(value: Any) -> Any:
    return value.as_subclass(Tensor) if isinstance(value, WideBuffer) else value


def _kind(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__name__", "")
    # A dispatch mode passes on torch's own operators, whose operands are as they must be.
    if function in _UNTOUCHED or isinstance(function, torch._ops.OpOverload):
        return "untouched"
    if "batch_norm" in name or "instance_norm" in name:
        return "norm"
    if _WRITING.fullmatch(name):
        return "writing"
    # Some operators have a wrapper in Python, which torch.compile cannot trace for a subclass.
    return "wrapped" if getattr(function, "__code__", None) is Tensor.__rsub__.__code__ else name


# What `torch.compiler.assume_constant_result` does, without its slow import (tried: 2.13).
vars(_kind)["_dynamo_marked_constant"] = True


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALF else value


def _rounded(value: Any, half: torch.dtype) -> Any:
    return value.to(half) if isinstance(value, WideBuffer) else value


def _marked(value: Any, operands: Sequence[Any] = ()) -> Any:
    """Make a `WideBuffer` of a new fp32 tensor."""
    fits = type(value) is Tensor and value.dtype is torch.float32 and value.layout is torch.strided
    if not fits or any(value is each for each in operands):
        return value
    if torch.compiler.is_compiling():  # it can give another class only to a view
        return value[...].as_subclass(WideBuffer)
    value.__class__ = WideBuffer  # no view, as XLA would free its base after a write
    return value


def _wide_copy(tensor: Tensor) -> Tensor:
    copied: Tensor = _marked(tensor.to(torch.float32, copy=True))
    return copied


def _lazy_twin(buffer: Tensor) -> Tensor:
    twin = nn.UninitializedBuffer(device=buffer.device, dtype=torch.float32)  # type: ignore[call-arg]
    vars(twin)["cls_to_become"] = WideBuffer
    return twin
