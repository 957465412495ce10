"""Write a Transformers model, or its peft adapters, in the files that `from_pretrained` reads."""

import copy
import os
import tempfile
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location

__all__ = ["export"]

_Whole = Callable[[Tensor], Tensor]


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
    state = _gathered(live, _of_adapters(model, live) if adapters else live.values(), whole, writes)
    with tempfile.TemporaryDirectory(prefix="fitlib-") as staged:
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
    live: dict[str, Tensor], wanted: Collection[Tensor], whole: _Whole, keep: bool
) -> dict[str, Tensor]:
    """Bring the wanted tensors to the host. Tied weights stay one, and are written once."""
    ids = set(map(id, wanted))
    found: dict[Tensor, Tensor] = {}
    for tensor in dict.fromkeys(live.values()):
        if id(tensor) in ids:
            full = whole(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach()
            found |= {tensor: full.cpu()} if keep else {}
    return {name: found.get(tensor, tensor) for name, tensor in live.items()}


def _merged(model: Any, live: dict[str, Tensor], state: dict[str, Tensor]) -> Any:
    """Merge a copy on the host, so that the model can go on training."""
    copies: dict[int, Any] = {}
    for name, tensor in live.items():
        if isinstance(tensor, nn.Parameter) and id(tensor) not in copies:
            copies[id(tensor)] = nn.Parameter(state[name].clone(), requires_grad=False)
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
