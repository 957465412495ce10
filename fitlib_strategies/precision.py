"""Precision plugins: conversion, autocast and loss scaling."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fitlib_strategies import cast_cache, float8, gradients
from fitlib_strategies.advice import unknown_choice
from fitlib_strategies.nested import map_tensors
from fitlib_strategies.wide_buffers import keeping_assigned_buffers, wide_buffers

_UNCHANGED = contextlib.nullcontext()
#: Multiplies some parameters' gradients, wherever a strategy keeps them.
_Multiply = Callable[[Sequence[Tensor], float], None]


class Precision:
    """`"32-true"`, which leaves the module and its inputs alone, and the base of every plugin.

    Its methods get the user's `module`, the `device` that it runs on, a `batch`, a `loss`, or the
    `parameters` of an update together with a function to `multiply` their gradients.

    Attributes:
        precision: The name that `Fitter.precision` shows.
        loss_scale: The factor on the loss, or None if this plugin never scales.
    """

    precision = "32-true"

    loss_scale: float | None = None

    def convert_module(self, module: nn.Module) -> None:
        """Convert the module in place, before its optimizers are built."""

    def adapt(self, module: nn.Module, device: torch.device) -> None:
        """Change how layers compute, for one call of the Fitter and before they are placed."""

    def release(self) -> None:
        """Undo `adapt`, once the module has been handed back."""

    def convert_input(self, batch: Any) -> Any:
        """Convert a batch that is already on the device."""
        return batch

    def forward_context(self, device: torch.device) -> AbstractContextManager[Any]:
        """Surround a step method."""
        return _UNCHANGED

    def update_context(self, device: torch.device) -> AbstractContextManager[Any]:
        """Surround a backward pass or optimizer step that a step method makes itself."""
        return _UNCHANGED

    def scale(self, loss: Tensor) -> Tensor:
        """Return the loss to call backward on."""
        return loss if self.loss_scale is None else loss * self.loss_scale

    def unscale(
        self, parameters: Sequence[Tensor], multiply: _Multiply = gradients.multiply
    ) -> None:
        """Turn the gradients of a scaled loss into those of the loss."""
        if self.loss_scale is not None:
            multiply(parameters, 1 / self.loss_scale)

    def rescale(
        self, parameters: Sequence[Tensor], multiply: _Multiply = gradients.multiply
    ) -> None:
        """Undo `unscale`, so that another scaled backward pass can add to the gradients."""
        if self.loss_scale is not None:
            multiply(parameters, self.loss_scale)

    def update_scale(self, overflow: bool) -> None:
        """Adapt a loss scale after each window that tried a step, with or without an `overflow`."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint keeps, such as the loss scale."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back the result of `state_dict`."""


class _TruePrecision(Precision):
    """Weights, inputs and the tensors that a step creates all have one type."""

    dtype: torch.dtype

    def convert_input(self, batch: Any) -> Any:
        return map_tensors(batch, lambda t: t.to(self.dtype) if t.is_floating_point() else t)

    @contextlib.contextmanager
    def forward_context(self, device: torch.device) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(before)


class DoublePrecision(_TruePrecision):
    """`"64-true"`: weights, floating-point inputs and the tensors that a step makes are float64."""

    precision = "64-true"
    dtype = torch.float64

    def convert_module(self, module: nn.Module) -> None:
        module.double()  # `to` would drop the imaginary part of complex weights


class HalfPrecision(_TruePrecision):
    """Weights, floating-point inputs and the tensors that a step makes are in half precision.

    The loss is not scaled. Buffers keep fp32, since rounding would spoil rotary frequencies, noise
    schedules and running statistics. A buffer is rounded only in an operation with a half tensor,
    so you can add one to activations without a cast. Those of a TorchScript layer are converted.

    A window's gradients are summed in fp32 from batch to batch. Within a window, `p.grad` therefore
    has only the latest batch's gradient, and only in `on_after_backward`.

    Args:
        precision: `"16-true"` or `"bf16-true"`.
    """

    def __init__(self, precision: str = "16-true") -> None:
        self.precision = precision
        self.dtype = _half_type(precision, "true")

    def convert_module(self, module: nn.Module) -> None:
        kept = wide_buffers(module.modules())
        tensors = (*module.parameters(), *module.buffers())
        lazy: dict[Tensor, Any] = {each: type(each) for each in tensors if is_lazy(each)}
        for tensor in lazy:  # torch's list of what works on these lacks `bfloat16`
            tensor.__class__ = nn.Parameter
        module.half() if self.dtype is torch.float16 else module.bfloat16()
        for tensor, kind in lazy.items():
            tensor.__class__ = kind
        for layer, name, buffer in kept:
            if getattr(layer, name).dtype is self.dtype:  # a metric's layers stay as they are
                setattr(layer, name, buffer)

    @contextlib.contextmanager
    def forward_context(self, device: torch.device) -> Iterator[None]:
        with super().forward_context(device), keeping_assigned_buffers():
            yield


@dataclasses.dataclass
class _Growth:
    """How the loss scale adapts. The names are those in a `GradScaler`'s state dict."""

    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    _growth_tracker: int = 0


@dataclasses.dataclass
class _Patience:
    """What a DeepSpeed config can add to that, under its own names."""

    #: The scale falls from this overflow on. The count starts over when the scale grows,
    hysteresis: int = 1
    #: or with this, after each update.
    consecutive_hysteresis: bool = False
    min_loss_scale: float = 2.0**-14
    _overflows: int = 0


class MixedPrecision(Precision):
    """Steps run under autocast, and fp16 has a loss scale that adapts.

    An fp16 overflow skips the update and its schedulers, and halves the scale. A gradient that is
    not finite even at a scale of 2**-14 is an error. fp16 refuses LBFGS, which cannot skip in
    mid-step.

    A layer that a step calls many times casts its weight once, as with plain autocast. If the step
    changes the weight between two calls, the second sees the change. Where weights are sharded
    there is no such cache, as it would hold a half copy of the whole model.

    Args:
        precision: `"16-mixed"` or `"bf16-mixed"`.
        device: The kind of device to autocast on. The default is the strategy's.
        scaler: A `torch.amp.GradScaler` to take the settings from. fitlib follows its rule but does
            not call it, as it allows only one unscale and step per optimizer and update.
    """

    def __init__(
        self,
        precision: str = "16-mixed",
        device: str | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.precision = precision
        self.device = device
        self.dtype = _half_type(precision, "mixed")
        self._growth, self._patience = _Growth(), _Patience()
        if self.dtype is torch.float16:
            self.loss_scale = 2.0**16 if scaler is None or scaler.is_enabled() else None
            if scaler is not None:
                self.load_state_dict(scaler.state_dict())
        elif scaler is not None:
            raise ValueError('"bf16-mixed" needs no loss scaling. Leave out `scaler`.')

    @contextlib.contextmanager
    def forward_context(self, device: torch.device) -> Iterator[None]:
        with torch.autocast(self.device or device.type, self.dtype), cast_cache.caching():
            yield

    @contextlib.contextmanager
    def update_context(self, device: torch.device) -> Iterator[None]:
        with torch.autocast(self.device or device.type, enabled=False), cast_cache.uncached():
            yield
        torch.clear_autocast_cache()  # a closure or a recomputed layer may have filled it

    def update_scale(self, overflow: bool) -> None:
        assert self.loss_scale is not None
        growth, patience = self._growth, self._patience
        growth._growth_tracker = 0 if overflow else growth._growth_tracker + 1
        if overflow and patience._overflows + 1 < patience.hysteresis:
            patience._overflows += 1
        elif overflow:
            if self.loss_scale <= patience.min_loss_scale:
                raise FloatingPointError(
                    f"Gradients are not finite even at a loss scale of {self.loss_scale:g}, so no "
                    "fp16 overflow is the cause, unless a min_loss_scale is too high. Find it with "
                    "Fitter(detect_anomaly=True)."
                )
            self.loss_scale = max(self.loss_scale * growth.backoff_factor, patience.min_loss_scale)
        elif growth._growth_tracker >= growth.growth_interval:
            self.loss_scale *= growth.growth_factor
            growth._growth_tracker = patience._overflows = 0
        elif patience.consecutive_hysteresis:
            patience._overflows = 0

    def state_dict(self) -> dict[str, Any]:
        if self.loss_scale is None:
            return {}
        patience = {} if self._patience == _Patience() else vars(self._patience)
        return {"scale": self.loss_scale, **vars(self._growth), **patience}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.loss_scale is not None and state_dict:
            self.loss_scale = state_dict["scale"]
            for rule in (vars(self._growth), vars(self._patience)):
                rule.update({name: state_dict[name] for name in rule.keys() & state_dict.keys()})


class Float8Precision(MixedPrecision):
    """`"float8"`: `"bf16-mixed"`, in which linear layers multiply in float8.

    It needs the `float8` extra, which brings torchao. Layers are converted for the length of a
    call, so weights and checkpoints keep their types. Each batch has its own scales, and so an
    update depends a little on how its samples are split. Without a CUDA GPU of capability 8.9 or
    more, float8 is emulated.

    Args:
        config: A `torchao.float8.Float8LinearConfig`.
        layers: Takes a layer's name and the layer, and says whether to convert it. The default
            takes each `nn.Linear` whose sizes are multiples of 16, except the module's last.
    """

    def __init__(
        self, config: Any = None, layers: Callable[[str, nn.Linear], bool] | None = None
    ) -> None:
        super().__init__("bf16-mixed")
        self.precision, self.config, self.layers = "float8", config, layers
        self._undo: contextlib.ExitStack | None = None

    def adapt(self, module: nn.Module, device: torch.device) -> None:
        chooses = self.layers or float8.is_inner(module)
        self._undo = float8.convert_layers(module, chooses, self.config, device)

    def release(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()


def _half_type(precision: str, kind: str) -> torch.dtype:
    types = {f"16-{kind}": torch.float16, f"bf16-{kind}": torch.bfloat16}
    if precision not in types:
        raise unknown_choice("precision", precision, types)
    return types[precision]


def precision_for(name: str | int) -> Precision:
    """Build the plugin for a `Fitter(precision=...)` value."""
    short = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
    match full := short.get(str(name), str(name)):
        case "32-true":
            return Precision()
        case "64-true":
            return DoublePrecision()
        case "16-true" | "bf16-true":
            return HalfPrecision(full)
        case "16-mixed" | "bf16-mixed":
            return MixedPrecision(full)
        case "float8":
            return Float8Precision()
    raise unknown_choice("precision", name, [*short.values(), "16-true", "bf16-true", "float8"])
