"""Read and write the folders of Transformers and peft, with few tensors whole at a time."""

import contextlib
import copy
import glob
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fitlib.process.console import some_of
from fitlib_strategies import CheckpointError, DamagedCheckpointError
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location
from fitlib_strategies.sharded.tensors import Sharded

__all__ = ["export", "loaded"]

_Whole = Callable[[Tensor], Tensor]


def loaded(empty: Any, source: str) -> Any:
    """Build a model like one on the meta device, with the weights of a folder or a hub's name.

    Transformers' own loader renames and ties the weights, and computes the unsaved buffers. In
    `configure_model`, a sharded strategy keeps only its part of each weight that arrives.
    """
    base = empty.get_base_model() if hasattr(empty, "get_base_model") else empty
    with _one_by_one(), _naming_damage(source):
        model, report = type(base).from_pretrained(
            source, config=base.config, dtype=base.dtype, output_loading_info=True
        )
    # A new head starts at random, but a numbered layer must not.
    if lost := sorted(k for k in report["missing_keys"] if any(map(str.isdigit, k.split(".")))):
        raise CheckpointError(f"{source} lacks weights of {type(base).__name__}: {some_of(lost)}.")
    for parameter in model.parameters():
        with torch._C.DisableTorchFunction():
            mapped = not parameter.untyped_storage().resizable()
        if mapped:  # a part of the file could not be freed
            parameter.data = parameter.data.clone()
    if base is not empty:
        from peft import get_peft_model

        (name, config), *others = empty.peft_config.items()
        model = get_peft_model(model, config, name)
        for name, config in others:
            model.add_adapter(name, config)
        model.set_adapter(empty.active_adapter)
    for name, parameter in empty.named_parameters():
        model.get_parameter(name).requires_grad = parameter.requires_grad
    for name, layer in empty.named_modules():
        modes = {k: v for k, v in vars(layer).items() if k == "training" or "checkpointing" in k}
        vars(model.get_submodule(name)).update(modes)
    return model


@contextlib.contextmanager
def _one_by_one() -> Iterator[None]:
    """Transformers' threads would read ahead without limit."""
    with contextlib.ExitStack() as undo:
        if (switch := "HF_DEACTIVATE_ASYNC_LOAD") not in os.environ:
            os.environ[switch] = "1"
            undo.callback(os.environ.pop, switch)
        yield


@contextlib.contextmanager
def _naming_damage(source: str) -> Iterator[None]:
    from safetensors import SafetensorError, safe_open

    try:
        yield
    except SafetensorError as error:
        for path in sorted(glob.glob(os.path.join(glob.escape(source), "*.safetensors"))):
            try:
                safe_open(path, "pt")
            except SafetensorError:
                source = path
                break
        raise DamagedCheckpointError(f"Cannot load {source}: {error}") from error


def export(
    model: Any, tokenizer: Any, folder: Location, merge: bool, whole: _Whole, writes: bool
) -> None:
    """Every rank calls it, and the one that `writes` keeps what `whole` gathers."""
    if merge and not hasattr(model, "merge_and_unload"):
        raise ValueError(
            f"merge=True needs an adapter that changes weights, such as LoRA from "
            f"peft.get_peft_model, and this {type(model).__name__} has none."
        )
    live = model.state_dict(keep_vars=True)
    adapters = hasattr(model, "peft_config") and not merge
    wanted = _of_adapters(model, live) if adapters else live.values()
    with tempfile.TemporaryDirectory(prefix="fitlib-") as scratch:
        state = _gathered(live, wanted, whole, scratch if writes else None)
        os.mkdir(staged := os.path.join(scratch, "model"))
        if merge and writes:
            _merged(model, live, state).save_pretrained(staged)
        elif writes or adapters:  # peft runs a prompt's encoder, which all ranks may have to join
            model.save_pretrained(staged, state_dict=state, is_main_process=writes)
        if writes:
            if tokenizer is not None:
                tokenizer.save_pretrained(staged)
            _publish(staged, folder)


def _of_adapters(model: Any, live: dict[str, Tensor]) -> list[Tensor]:
    """Ask peft which tensors it will write. An embedding may be among them."""
    from peft import get_peft_model_state_dict

    states = (get_peft_model_state_dict(model, dict(live), name) for name in model.peft_config)
    chosen = [tensor for state in states for tensor in state.values()]
    return chosen + [tensor for tensor in live.values() if tensor.requires_grad]


def _gathered(
    live: dict[str, Tensor], wanted: Collection[Tensor], whole: _Whole, scratch: str | None
) -> dict[str, Tensor]:
    """Bring the wanted tensors to the host, and sharded ones to files. Tied weights stay one."""
    ids = set(map(id, wanted))
    found: dict[Tensor, Tensor] = {}
    for tensor in dict.fromkeys(each for each in live.values() if id(each) in ids):
        full = whole(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach()
        if scratch is not None:
            path, full = os.path.join(scratch, str(len(found))), full.cpu()
            found[tensor] = _mapped(full, path) if isinstance(tensor, Sharded) else full
    return {name: found.get(tensor, tensor) for name, tensor in live.items()}


def _mapped(tensor: Tensor, path: str) -> Tensor:
    tensor.reshape(-1).view(torch.uint8).numpy().tofile(path)
    return torch.from_file(path, True, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def _merged(model: Any, live: dict[str, Tensor], state: dict[str, Tensor]) -> Any:
    """Merge a copy on the host, so that the model can go on training."""
    copies: dict[int, Any] = {}
    for name, tensor in live.items():
        if isinstance(tensor, nn.Parameter) and id(tensor) not in copies:
            values = state[name] if isinstance(tensor, Sharded) else state[name].clone()
            copies[id(tensor)] = nn.Parameter(values, requires_grad=False)
        del state[name]
    return copy.deepcopy(model, copies).cpu().merge_and_unload()


def _publish(staged: str, folder: Location) -> None:
    """Copy each file all or nothing, and the configuration that makes them a model last."""
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(staged) for name in names]
    last = ("config.json", "adapter_config.json")
    with storage.explained(f"Cannot write the model to {folder}"):
        for path in sorted(paths, key=lambda path: os.path.basename(path) in last):
            target = storage.join(folder, *os.path.relpath(path, staged).split(os.sep))
            storage.copy(path, target)
