"""Read and write the folders of Transformers and peft, with few tensors in memory at a time."""

import contextlib
import copy
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fitlib.process.console import some_of
from fitlib_strategies import CheckpointError, DamagedCheckpointError
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location
from fitlib_strategies.nested import tensors_in
from fitlib_strategies.sharded.tensors import Sharded

_Whole = Callable[[Tensor], Tensor]
_INDEX = "model.safetensors.index.json"
_WEIGHTS = re.compile(r"model(-\d+-of-[\w-]+)?\.safetensors(\.index\.json)?")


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
    if lost := sorted(name for name in report["missing_keys"] if not _may_be_new(model, name)):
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
    _repeat_changes(empty, model)
    return model


def _repeat_changes(empty: Any, model: Any) -> None:
    """Do to the loaded model what the user did to the empty one, or refuse to lose it."""
    layers, is_quantized = dict(model.named_modules()), hasattr(model.config, "quantization_config")
    for name, layer in empty.named_modules():
        if not is_quantized and _outline(layer) != _outline(layers.get(name, nn.Module())):
            if layer.state_dict():
                raise ValueError(
                    f"The layer {name} was changed on the meta device, so there are no weights for "
                    "it. Change it in your own configure_model, after super().configure_model()."
                )
            model.set_submodule(name, layer)  # such as an activation
        for key, value in vars(layer).items():
            if "checkpointing" in key or (isinstance(value, (int, float)) and key[0] != "_"):
                vars(model.get_submodule(name))[key] = value
    for name, parameter in empty.named_parameters():
        model.get_parameter(name).requires_grad = parameter.requires_grad


def _outline(layer: nn.Module) -> object:
    shapes = {name: each.shape for name, each in layer.named_parameters(recurse=False)}
    return type(layer).__name__, shapes


def _may_be_new(model: Any, name: str) -> bool:
    """Another task's head starts at random. So may a pooler or a mask's token, which many lack."""
    parts = name.split(".")
    if model.base_model is not model and parts[0] != model.base_model_prefix:
        return type(model).__name__ not in (model.config.architectures or ())
    in_layer = parts[-1] in ("weight", "bias") or any(map(str.isdigit, parts))
    return "pooler" in parts or not in_layer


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
        for path in map(str, sorted(Path(source).glob("*.safetensors"))):
            try:
                safe_open(path, "pt")
            except SafetensorError:
                source = path
                break
        raise DamagedCheckpointError(f"Cannot load {source}: {error}") from error


def save(
    model: Any,
    tokenizer: Any,
    folder: Location,
    *,
    merge: bool,
    max_shard_size: int | str,
    whole: _Whole,
    writes: bool,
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
    sharded = not adapters and any(isinstance(each, Sharded) for each in wanted)
    with tempfile.TemporaryDirectory(prefix="fitlib-") as staged:
        state = _gathered(live, wanted, whole, writes)
        with _OnDisk() if sharded else contextlib.nullcontext():
            if merge and writes:
                _merged(model, live, state).save_pretrained(staged, max_shard_size=max_shard_size)
            elif writes or adapters:  # peft runs a prompt's encoder, which all ranks must join
                model.save_pretrained(
                    staged, state_dict=state, is_main_process=writes, max_shard_size=max_shard_size
                )
        if writes:
            if tokenizer is not None:
                tokenizer.save_pretrained(staged)
            with storage.explained(f"Cannot write the model to {folder}"):
                _publish(Path(staged), folder)


def _of_adapters(model: Any, live: dict[str, Tensor]) -> list[Tensor]:
    """Ask peft which tensors it will write. An embedding may be among them."""
    from peft import get_peft_model_state_dict

    states = (get_peft_model_state_dict(model, dict(live), name) for name in model.peft_config)
    chosen = [tensor for state in states for tensor in state.values()]
    return chosen + [tensor for tensor in live.values() if tensor.requires_grad]


def _gathered(
    live: dict[str, Tensor], wanted: Collection[Tensor], whole: _Whole, keeps: bool
) -> dict[str, Tensor]:
    """Bring the wanted tensors to the host, and sharded ones to files. Tied weights stay one."""
    ids = set(map(id, wanted))
    found: dict[Tensor, Tensor] = {}
    for tensor in dict.fromkeys(each for each in live.values() if id(each) in ids):
        full = whole(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach()
        if keeps:
            found[tensor] = _mapped(full.cpu()) if isinstance(tensor, Sharded) else full.cpu()
        del full  # before the next one arrives
    return {name: found.get(tensor, tensor) for name, tensor in live.items()}


def _mapped(tensor: Tensor) -> Tensor:
    """Copy it to a temporary file, which lasts as long as the copy does."""
    with tempfile.NamedTemporaryFile(prefix="fitlib-") as file:
        file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
        file.flush()
        flat = torch.from_file(file.name, True, tensor.numel(), dtype=tensor.dtype)
    return flat.view(tensor.shape)


class _OnDisk(TorchFunctionMode):
    """Keeps large new tensors in files.

    Merging adapters, or giving experts the layout that they have on disk, copies the whole model.
    """

    _SMALL = 1 << 20

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        plain = type(result) is Tensor and result.is_cpu and not result.requires_grad
        if not plain or result.nbytes < self._SMALL:
            return result
        given = (each for each in tensors_in([args, kwargs]) if not isinstance(each, Sharded))
        is_view = any(each.untyped_storage() is result.untyped_storage() for each in given)
        return result if is_view else _mapped(result)


def _merged(model: Any, live: dict[str, Tensor], state: dict[str, Tensor]) -> Any:
    """Merge a copy on the host, so that the model can go on training."""
    copies: dict[int, Any] = {}
    for name, tensor in live.items():
        if isinstance(tensor, nn.Parameter) and id(tensor) not in copies:
            values = state[name] if isinstance(tensor, Sharded) else state[name].clone()
            copies[id(tensor)] = nn.Parameter(values, requires_grad=False)
        del state[name]
    return copy.deepcopy(model, copies).cpu().merge_and_unload()


def _publish(staged: Path, folder: Location) -> None:
    """Wherever this is cut off, the folder has the weights of one export, and never a mixture."""
    earlier = set(filter(_WEIGHTS.fullmatch, storage.children(folder)))
    if (index := staged / _INDEX).exists():  # the earlier index keeps its files until it goes
        text, token = index.read_text(), uuid.uuid4().hex[:8]
        for part in [each for each in staged.glob("model-*") if each.name in earlier]:
            text = text.replace(part.name, part.rename(part.with_stem(f"{part.stem}-{token}")).name)
        index.write_text(text)
    paths = [each.relative_to(staged) for each in staged.rglob("*") if each.is_file()]
    last = (_INDEX, "config.json", "adapter_config.json")
    for path in sorted(paths, key=lambda path: last.index(path.name) if path.name in last else -1):
        storage.copy(staged / path, storage.join(folder, *path.parts))
    if written := set(filter(_WEIGHTS.fullmatch, map(str, paths))):
        for name in earlier - written:
            storage.remove(storage.join(folder, name))
