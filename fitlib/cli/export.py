"""`fitlib export`: the weights of a checkpoint as a safetensors file."""

import os

import torch

from fitlib.checkpoint.base_weights import base_of
from fitlib.checkpoint.warm_start import below
from fitlib.cli.stored import Stored, whole
from fitlib.process.console import shorten
from fitlib_strategies.advice import require
from fitlib_strategies.io import storage

__all__ = ["check_target", "export"]


def check_target(source: str, target: str, overwrite: bool) -> None:
    if not target.endswith((".safetensors", ".onnx", ".pt2")):
        raise ValueError(f"{target} must end in .safetensors, .onnx or .pt2, which is its format.")
    if storage.absolute(source) == storage.absolute(target):
        raise ValueError(f"{target} is the file to read. Choose another name.")
    if not overwrite and storage.exists(target):
        raise FileExistsError(f"{target} exists. Choose another name, or pass --overwrite.")


def export(stored: Stored, target: str, prefix: str = "", dtype: torch.dtype | None = None) -> str:
    """Write the tensors whose names begin with `prefix`, without it. Return what to tell."""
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
