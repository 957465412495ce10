"""`fitlib export`: a checkpoint's weights as safetensors, or its module as a program."""

import argparse
import os
import pkgutil
import sys
from typing import Any, cast

import torch

from fitlib import cli
from fitlib.bases.programs import write_onnx, write_program
from fitlib.checkpoint.base_weights import base_of
from fitlib.checkpoint.choosing import checkpoint_at
from fitlib.checkpoint.warm_start import below, load_weights
from fitlib.cli.mistakes import ConfigError
from fitlib.cli.stored import Stored, open_stored, whole
from fitlib.compat.hosting.private_names import lightnings
from fitlib.fitter import Fitter
from fitlib.module import FitModule
from fitlib.process.console import shorten
from fitlib_strategies.advice import require
from fitlib_strategies.io import storage

_PROGRAMS: dict[str, Any] = {".onnx": write_onnx, ".pt2": write_program}


def export(options: argparse.Namespace) -> str:
    """Write the format that the output's name asks for, and return what to tell."""
    source, target, is_safe = options.checkpoint, options.output, options.weights_only == "true"
    is_program = target.endswith(tuple(_PROGRAMS))
    if not (is_program or target.endswith(".safetensors")):
        raise ValueError(f"{target} must end in .safetensors, .onnx or .pt2, which is its format.")
    if storage.absolute(source) == storage.absolute(target):
        raise ValueError(f"{target} is the file to read. Choose another name.")
    if not options.overwrite and storage.exists(target):
        raise FileExistsError(f"{target} exists. Choose another name, or pass --overwrite.")
    if is_program and (options.prefix or options.dtype):
        raise ConfigError("--prefix and --dtype are for .safetensors only.")
    if options.module and not is_program:
        raise ConfigError("--module is for .onnx and .pt2 only.")
    if is_program:
        return _program(source, target, options.module, is_safe)
    dtype = options.dtype and getattr(torch, options.dtype)
    return _weights(open_stored(source, is_safe, best=True), target, options.prefix, dtype)


def _weights(stored: Stored, target: str, prefix: str, dtype: torch.dtype | None) -> str:
    """Write the tensors whose names begin with `prefix`, without it."""
    safetensors = require("safetensors.torch", "safetensors")
    part = Stored(stored.files, {"state_dict": below(stored.contents["state_dict"], prefix)})
    names, chosen = list(part.contents["state_dict"]), part.tensors
    if not chosen:
        raise ValueError(f"There is no tensor to export, but only {', '.join(names) or 'nothing'}.")

    tensors, used = {}, set()
    for name, each in chosen.items():
        tensor = _converted(name, whole(each), dtype).resolve_conj().contiguous()
        # The format cannot tie weights. With a copy under each name, any reader loads them all.
        if (memory := tensor.untyped_storage().data_ptr()) in used:
            tensor = tensor.clone()
        used.add(memory)
        tensors[name] = tensor
    facts = {"format": "pt"}
    facts |= {k: str(v) for k, v in stored.contents.items() if k in ("epoch", "global_step")}
    with storage.explained(f"Cannot write {target}"), storage.writing(target) as file:
        mode = os.fstat(file.fileno()).st_mode
        safetensors.save_file(tensors, file.name, facts)
        os.chmod(file.name, mode)  # it may have put a private file in the place of the open one
        with open(file.name, "r+b") as written:
            os.fsync(written.fileno())

    size = sum(tensor.nbytes for tensor in tensors.values())
    source = shorten(stored.files[0])
    lines = [f"Wrote {len(tensors)} tensors ({size:,} bytes) from {source} to {target}."]
    if left_out := [name for name in names if name not in chosen]:
        lines.append(f"Left out, as they are no tensors: {', '.join(left_out)}.")
    if base := base_of(stored.contents):
        lines.append(f"The checkpoint has left out {len(base)} frozen weights, so this lacks them.")
    return "\n".join(lines)


def _converted(name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype in (None, tensor.dtype) or not tensor.is_floating_point():
        return tensor
    result = tensor.to(dtype)
    if (result.isinf() & ~tensor.double().isinf()).any():
        raise ValueError(f"{name} has values too large for {dtype}. Choose a wider --dtype.")
    return result


def _program(source: str, target: str, builder: str | None, weights_only: bool) -> str:
    """Build the module from a class path or a config, and load and export it."""
    path = checkpoint_at(source, True, weights_only)
    if "" not in sys.path:  # so that class paths find local files
        sys.path.insert(0, "")
    if builder is None or builder.endswith((".yaml", ".yml", ".json")):
        saved = [f"--ckpt_path={path}", f"--weights_only={weights_only}"]
        module = _configured([builder or _run_of(source, path), *saved])
        module.configure_model()
        load_weights(module, path, weights_only=weights_only)
    else:
        module = _class_at(builder).load_from_checkpoint(path, weights_only=weights_only)
    _PROGRAMS[target[target.rindex(".") :]](module, target)
    return (
        f"Wrote {type(module).__name__} from {shorten(path)} to {target}. "
        "On the example it gives the module's outputs."
    )


def _run_of(source: str, path: str) -> str:
    for folder in (source, storage.parent(storage.parent(path))):
        if storage.exists(storage.join(folder, "config.yaml")):
            return folder
    raise ConfigError(
        f"{source}: A program needs the module's code, and no config.yaml names it. Give its "
        "class, as in --module project.Net, or a config, as in --module config.yaml."
    )


def _class_at(name: str) -> type[FitModule]:
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"--module {name}: It cannot be imported. {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, FitModule | lightnings("LightningModule"))):
        raise ConfigError(f"--module {name}: It is no subclass of FitModule.")
    return cast("type[FitModule]", kind)


def _configured(words: list[str]) -> FitModule:
    """Build the module as `validate` would, so that the checkpoint gives what the config lacks."""

    class Building(cli.FitCLI):  # type: ignore[misc, name-defined, unused-ignore]
        def instantiate_trainer(self, **kwargs: Any) -> Fitter:
            """The run's devices and loggers need not exist here."""
            return Fitter(accelerator="cpu", logger=False, enable_checkpointing=False)

        def _run(self, command: str) -> None:
            """The command serves only to read the config, whose keys may be a command's."""

    module: FitModule = Building(args=["validate", *words], parser_kwargs={"prog": "fitlib"}).model
    return module
