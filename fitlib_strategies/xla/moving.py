"""Move a module to XLA and back, and keep its parameters the same objects.

`Module.to` replaces them, which unties weights and leaves other references behind. This is the
one place that uses torch's `_swap_tensor_impl` (tried with torch 2.9). The public `swap_tensors`
refuses a parameter that an RNN or a graph refers to.
"""

import torch
from torch import Tensor, nn

from fitlib_strategies.xla import runtime

__all__ = ["move_module"]


def move_module(module: nn.Module, device: torch.device) -> None:
    for parameter in module.parameters():
        if parameter.device != device:
            _move_parameter(parameter, device)
    module.to(device)  # the buffers, and whatever a layer does about its own state


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device.type == "xla" and not nn.parameter.is_lazy(tensor):
        tensor = runtime.to_host([tensor])[0]
    return tensor.data.to(device)


def _move_parameter(parameter: Tensor, device: torch.device) -> None:
    grad = parameter.grad
    with torch.inference_mode(False):
        moved = _copy(parameter, device).requires_grad_(parameter.requires_grad)
    torch._C._swap_tensor_impl(parameter, moved)
    if grad is not None:
        parameter.grad = _copy(grad, device)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(parameter, name):
            setattr(parameter, name, hooks)  # this registers them with the new contents
