"""Fit a module's layers to ZeRO: to its half weights, and to stage 3's gathering.

At stage 3 the module keeps the user's own parameters. The engine sees a double of each layer, and
its weights take the place of the user's only inside that layer's forward call.
"""

import contextlib
from collections.abc import Callable, Collection, Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fitlib_strategies.launch.world import work_clock
from fitlib_strategies.sharded.gathered import Gathered
from fitlib_strategies.sharded.shard import Shard
from fitlib_strategies.wide_buffers import wide_buffers


class Double(nn.Module):
    """Takes over a layer's `forward`, and runs it on the weights that the engine has gathered.

    `changed` hears of each parameter whose gathered weight the layer may have written to.
    """

    def __init__(
        self,
        layer: nn.Module,
        twins: Mapping[Tensor, Tensor],
        trained: Container[Tensor],
        changed: Callable[[Tensor], None],
    ) -> None:
        super().__init__()
        # torch's attention reads the weights of a layer inside it without calling that.
        inner = layer.modules() if isinstance(layer, nn.MultiheadAttention) else [layer]
        self._places = [
            (each._parameters, name, own, twins[own])
            for each in inner
            for name, own in each._parameters.items()
            if own is not None and own in twins
        ]
        for number, (*_, twin) in enumerate(self._places):
            self.register_parameter(str(number), twin)  # type: ignore[arg-type]
        self._work, self._trained, self._changed = layer.forward, trained, changed
        layer.forward = torch.compiler.disable(self.enter)

    def enter(self, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            for *_, own, twin in self._places:
                twin.requires_grad = own.requires_grad and own in self._trained
        self._stood_at = work_clock.read()
        return self(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        work_clock.set(self._stood_at)  # gathering has waited for the other ranks
        with contextlib.ExitStack() as undo:
            with torch._C.DisableTorchFunctionSubclass():
                for table, name, own, twin in self._places:
                    # The engine reduces no gradient of what an optimizer has gained in mid-run.
                    if twin.requires_grad or not (own.requires_grad and torch.is_grad_enabled()):
                        undo.callback(table.__setitem__, name, table[name])
                        undo.callback(self._take_back, own, twin, type(twin), twin._version)
                        table[name] = _lent(twin, own.dtype)
            return self._work(*args, **kwargs)

    def _take_back(self, own: Tensor, twin: Any, kind: type, version: int) -> None:
        written, twin.__class__ = Gathered.take_mark(twin) or twin._version != version, kind
        if written:
            self._changed(own)


def _lent(twin: Tensor, dtype: torch.dtype) -> Any:
    """Outside autocast, as in a hook, a half weight would not go with fp32 inputs."""
    twin.__class__ = Gathered
    return twin if torch.is_autocast_enabled(twin.device.type) else twin.to(dtype)


class HalfWeights:
    """Converts what must match true half weights. The engine converts the trained ones itself."""

    def __init__(self, module: nn.Module, trained: Collection[Tensor], half: torch.dtype) -> None:
        own, converted = set(trained), []
        for layer, name, buffer in wide_buffers(module.modules()):
            setattr(layer, name, buffer)
            converted.append((layer, name))
        for layer in module.modules():
            for name, tensor in layer.named_parameters(recurse=False):
                if tensor.dtype is torch.float32 and tensor not in own:
                    tensor.data = tensor.data.to(half)
                    converted.append((layer, name))
        self._converted = converted if trained else []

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
