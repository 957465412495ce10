"""Build a module or a data module from a checkpoint."""

import argparse
import inspect
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from fitlib.checkpoint import base_weights
from fitlib.checkpoint.choosing import checkpoint_at
from fitlib.checkpoint.credentials import remember_from, revealed
from fitlib.checkpoint.opening import HYPERPARAMETERS, open_checkpoint, require_loaded
from fitlib.checkpoint.plain import Unloaded, host_copy
from fitlib.checkpoint.warm_start import WeightsReport
from fitlib.hparams import AttributeDict
from fitlib.process.console import say, some_of
from fitlib.recording.parameters import as_given
from fitlib.recording.secrets import is_hidden
from fitlib_strategies import CheckpointError, TorchCheckpointIO
from fitlib_strategies.advice import did_you_mean
from fitlib_strategies.io.storage import Location
from fitlib_strategies.parameters import load_state
from fitlib_strategies.secrets import scrubbed_errors

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")


@scrubbed_errors()
def build_module(
    kind: type[M], path: Location, strict: bool | None, weights_only: bool, given: dict[str, Any]
) -> M:
    """Do the work of `FitModule.load_from_checkpoint`."""
    path = checkpoint_at(path, weights_only=weights_only is not False)
    checkpoint = open_checkpoint(TorchCheckpointIO(), path, weights_only is not False)
    module: Any = _construct(kind, checkpoint, path, given)
    require_loaded(checkpoint["state_dict"], "state_dict", path)
    module.configure_model()
    remember_from(module)
    checkpoint |= {k: revealed(v) for k, v in checkpoint.items() if k not in HYPERPARAMETERS}
    module.on_load_checkpoint(checkpoint)
    checkpoint["state_dict"] = base_weights.completed(module, checkpoint, path)
    saved = [value for value in checkpoint["state_dict"].values() if isinstance(value, Tensor)]
    if {tensor.dtype for tensor in saved if tensor.is_floating_point()} == {torch.float64}:
        module.double()  # a "64-true" run: loading into float32 would round its weights
    try:
        strict = module.strict_loading if strict is None else strict
        missing, unexpected = load_state(module, checkpoint["state_dict"], strict)
    except RuntimeError as error:
        raise CheckpointError(f"{path} does not fit {kind.__name__}.\n{error}") from None
    if missing or unexpected:
        loaded = [key for key in checkpoint["state_dict"] if key not in unexpected]
        say(f"Loaded a part of {path}. {WeightsReport(loaded, missing, unexpected)}")
    built: M = module
    return built


@scrubbed_errors()
def build_datamodule(kind: type[T], path: Location, weights_only: bool, given: dict[str, Any]) -> T:
    """Do the work of `FitDataModule.load_from_checkpoint`."""
    path, key = checkpoint_at(path, weights_only=weights_only is not False), kind.__qualname__
    checkpoint = open_checkpoint(TorchCheckpointIO(mapped=True), path, weights_only is not False)
    datamodule = _construct(kind, checkpoint, path, given, prefix="datamodule_")
    if key in checkpoint:
        remember_from(datamodule)
        require_loaded(state := revealed(checkpoint[key]), f'checkpoint["{key}"]', path)
        cast("Any", datamodule).load_state_dict(host_copy(state))
    return datamodule


def device_for(map_location: Any) -> torch.device:
    """Return the one device that any of `torch.load`'s forms of `map_location` leads to."""
    if callable(map_location):
        return torch.device(getattr(map_location(torch.UntypedStorage(0), "cpu"), "device", "cpu"))
    targets = set(map_location.values()) if isinstance(map_location, Mapping) else {map_location}
    if len(targets) != 1:
        raise ValueError(f"map_location={map_location!r} must lead to one device.")
    return torch.device(targets.pop())


def _construct(
    kind: type[T], checkpoint: dict[str, Any], path: str, given: dict[str, Any], prefix: str = ""
) -> T:
    if given.pop("hparams_file", None) is not None:
        raise TypeError("load_from_checkpoint has no hparams_file. Pass its values as keywords.")
    saved = checkpoint.get(f"{prefix}hyper_parameters", {})
    if isinstance(saved, Unloaded):  # all of them, as one OmegaConf object is
        require_loaded(saved, f"{prefix}hyper_parameters", path)
    arguments = _arguments(kind, saved, checkpoint.get(f"{prefix}hparams_name"), path, given)
    for name, value in arguments.items():
        require_loaded(value, name, path, f" Or pass {name}=... to load_from_checkpoint.")
    try:
        inspect.signature(kind.__init__).bind(None, **arguments)
    except TypeError as error:
        raise TypeError(
            f"Cannot build {kind.__name__} from {path}: {error}. Pass it to load_from_checkpoint, "
            "or call self.save_hyperparameters() in __init__ so that checkpoints keep it."
        ) from None
    return kind(**arguments)


def _arguments(
    kind: type, saved: dict[str, Any], holder: Any, path: str, given: dict[str, Any]
) -> dict[str, Any]:
    _, *parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if holder in names and holder in given:
        return given
    if holder not in names and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for name in (name for name in given if name not in names):
            raise TypeError(f'{kind.__name__} has no argument "{name}".{did_you_mean(name, names)}')
        saved = {name: value for name, value in saved.items() if name in names}
    _require_credentials(saved, given, path)
    if holder not in names:
        return saved | given
    # They came as one dict or namespace.
    inner = saved | {name: value for name, value in given.items() if name not in names}
    require_loaded(inner, holder, path, " Or pass its value to load_from_checkpoint.")
    annotation = next(p.annotation for p in parameters if p.name == holder)
    build = getattr(saved, "as_one", lambda values: _config(annotation, values))
    return {holder: build(inner)} | {name: value for name, value in given.items() if name in names}


def _require_credentials(saved: dict[str, Any], given: dict[str, Any], path: str) -> None:
    texts = {name: value for name, value in saved.items() if isinstance(value, (str, list, dict))}
    keys = is_hidden(as_given(texts))
    if names := list(dict.fromkeys(key[0] for key in keys if key[0] not in given)):
        raise CheckpointError(
            f"Cannot load {path}: credentials are not saved, and there was one in "
            f"{some_of(names)}. Pass {'=..., '.join(names)}=... to load_from_checkpoint."
        )


def _config(annotation: Any, values: dict[str, Any]) -> Any:
    """Rebuild the one object that held all hyperparameters, as the class it is annotated with."""
    if annotation is argparse.Namespace:
        return argparse.Namespace(**values)
    if isinstance(annotation, type) and is_dataclass(annotation):
        derived = {each.name for each in fields(annotation) if not each.init}
        return annotation(**{name: v for name, v in values.items() if name not in derived})
    return AttributeDict(values)
