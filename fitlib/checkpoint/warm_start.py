"""Give a module weights from elsewhere, and say which of them it took."""

import collections
import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fitlib.checkpoint import base_weights
from fitlib.checkpoint.choosing import checkpoint_at
from fitlib.checkpoint.opening import open_file, require_loaded
from fitlib.checkpoint.plain import host_copy
from fitlib.process.console import say, some_of
from fitlib_strategies import CheckpointError, DamagedCheckpointError, TorchCheckpointIO
from fitlib_strategies.advice import did_you_mean, require
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location
from fitlib_strategies.parameters import saved_state
from fitlib_strategies.secrets import scrubbed_errors


@dataclass
class WeightsReport:
    """What a warm start loaded and what it left out, by name.

    Attributes:
        loaded: The tensors that were loaded.
        missing: Those in the module only, which keep their values.
        unexpected: Those in the source only.
        mismatched: Those in both, with the shape in the source and the shape in the module.
    """

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        """Whether the source and the module have just the same tensors."""
        return not (self.missing or self.unexpected or self.mismatched)

    def __str__(self) -> str:
        shapes = [f"{name} {old} for {new}" for name, (old, new) in self.mismatched.items()]
        lines = [f"{len(self.loaded)} tensor(s) match."]
        for title, names in (
            ("Not in the source", self.missing),
            ("Not in the module", self.unexpected),
            ("Of another shape", shapes),
        ):
            if names:
                lines.append(f"{title}: {some_of(names)}.")
        return "\n".join(lines)


@scrubbed_errors()
def load_weights(
    module: nn.Module,
    source: Location | Mapping[str, Any],
    strict: bool = True,
    weights_only: bool = True,
    *,
    prefix: str = "",
) -> WeightsReport:
    """Load weights alone into any module. If it raises, the weights are unchanged.

    Names and shapes are compared after the module's `load_state_dict` hooks, which may rename or
    resize. No match at all is always an error.

    Args:
        module: Any `torch.nn.Module`.
        source: A checkpoint, a run's folder, a state dict, or a file of one, which may be
            `.safetensors`.
        strict: `False` loads the tensors whose name and shape match, and prints the rest.
        weights_only: With `False`, the file may run code as it is loaded.
        prefix: The submodule of the source to take. With `"encoder"`, the source's
            `encoder.0.weight` becomes `0.weight`.
    """
    name = "the state dict"
    if isinstance(source, Mapping):
        state = source
    else:
        name = checkpoint_at(source, weights_only=weights_only)
        is_bare = name.partition("?")[0].endswith(".safetensors")
        io = TorchCheckpointIO()
        state = read_safetensors(name) if is_bare else open_file(io, name, weights_only)
    if isinstance(state.get("state_dict"), Mapping):
        state = base_weights.completed(module, state, name, prefix, strict)
    state, own = below(state, prefix), module.state_dict(keep_vars=True)
    require_loaded({key: value for key, value in state.items() if key in own}, "state_dict", name)

    # Only the module's hooks know what it takes, so loading comes first and is undone if need be.
    # The copy for that is spared where the names and shapes fit as they are.
    alike = sum(key in own and _fits(value, own[key]) for key, value in state.items())
    certain = alike == len(state) == len(own) if strict else alike > 0
    with contextlib.ExitStack() as undo:
        if not certain:
            undo.callback(_put_back, module, host_copy(saved_state(module)))
        report = _load(module, state, own)
        if not report.loaded or (strict and not report.complete):
            advice = _advice(report, own)
            raise CheckpointError(f"{name} does not fit {type(module).__name__}. {report}{advice}")
        undo.pop_all()
    if not report.complete:
        say(f"Loaded a part of {name}. {report}")
    return report


def below(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the state dict of the submodule that `prefix` names, with or without its last dot."""
    prefix = f"{prefix.removesuffix('.')}." if prefix else ""
    named = {str(key): value for key, value in state.items()}
    part: Any = collections.OrderedDict(
        (key.removeprefix(prefix), value) for key, value in named.items() if key.startswith(prefix)
    )
    if prefix and not part:
        parts = sorted({key.partition(".")[0] for key in named})
        raise ValueError(
            f'No tensor\'s name begins with "{prefix}".{did_you_mean(prefix, parts)} '
            f"They begin with: {', '.join(parts[:20])}."
        )
    versions = {f"{k}.": v for k, v in (getattr(state, "_metadata", None) or {}).items()}
    part._metadata = {k[len(prefix) : -1]: v for k, v in versions.items() if k.startswith(prefix)}
    return part  # type: ignore[no-any-return]


def _load(module: nn.Module, state: Mapping[str, Any], own: Mapping[str, Any]) -> WeightsReport:
    """Go through `load_state_dict`, and see what each layer is offered after its own hooks."""
    report, taken = WeightsReport(), set()

    def watch(layer: nn.Module, offered: dict[str, Any], prefix: str, *_: object) -> None:
        listings = layer.named_parameters, layer.named_buffers
        for name, target in (p for f in listings for p in f(recurse=False, remove_duplicate=False)):
            value = offered.get(key := prefix + name, target)
            if value is target:  # a layer may fill a gap with what it has
                continue
            if _fits(value, target):
                taken.add(id(target))
            else:
                report.mismatched[key] = (tuple(getattr(value, "shape", ())), tuple(target.shape))
                offered[key] = target

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():  # the public form of this call refuses scripted layers
            hooks.enter_context(nn.Module._register_load_state_dict_pre_hook(layer, watch, True))
        missing, unexpected = module.load_state_dict(state, strict=False) or ([], [])
    order = {key: position for position, key in enumerate(state)}
    report.unexpected = sorted(unexpected, key=lambda key: order.get(key, len(order)))
    # safetensors keeps one name of a tied weight, and loading that loads them all.
    report.missing = [key for key in missing if id(own.get(key)) not in taken]
    left_out = {*report.missing, *report.mismatched}
    report.loaded = [k for k in own if k not in left_out and (k in state or id(own[k]) in taken)]
    return report


def _fits(value: Any, target: Any) -> bool:
    sized = isinstance(target, Tensor) and not is_lazy(target)
    return not sized or getattr(value, "shape", None) == target.shape


@torch.no_grad()
def _put_back(module: nn.Module, state: Mapping[str, Any]) -> None:
    module.load_state_dict(state, strict=False)
    for key, tensor in saved_state(module).items():  # a hook may have changed them on the way
        if isinstance(tensor, Tensor) and key in state:
            tensor.copy_(state[key])


def _advice(report: WeightsReport, own: Mapping[str, Any]) -> str:
    if report.loaded:
        return "\nPass strict=False to load just those that match."
    first = next(iter(own), "")
    longer = [
        key.removesuffix(f".{first}") for key in report.unexpected if key.endswith(f".{first}")
    ]
    return f'\nTo take a part of the source, pass prefix="{longer[0]}".' if longer else ""


def read_safetensors(path: str) -> dict[str, Tensor]:
    safetensors = require("safetensors.torch", "safetensors")
    with storage.reading(path) as file:
        try:
            tensors: dict[str, Tensor] = safetensors.load_file(os.fspath(file.name))
        except Exception as error:
            raise DamagedCheckpointError(f"Cannot load {path}: {error}") from error
        return tensors
