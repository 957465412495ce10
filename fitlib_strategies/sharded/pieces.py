"""Run the user's own optimizer on flat pieces of its parameters.

The optimizer keeps its parameters, groups and schedulers. Only during a step, and while its state
is loaded, does it see the pieces in their place. Its state for a sharded parameter is flat.
"""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fitlib_strategies.sharded.shard import Shard, StoredTensor, part_of

__all__ = [
    "on_pieces",
    "replace_parameters",
    "require_elementwise",
    "state_as_pieces",
    "state_as_shards",
]

#: Where a rank's piece of a parameter lies: the whole shape and the start.
Place = tuple[torch.Size, int]

_ELEMENTWISE = {"SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad"}
_ELEMENTWISE |= {"Adadelta", "ASGD", "Rprop", "DeepSpeedCPUAdam", "FusedAdam"}
_COUNTERS = {"step", "eta", "mu", "mu_product"}  # one number, even for a parameter of one element


def replace_parameters(optimizer: Optimizer, new: Mapping[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"] = [new.get(each, each) for each in group["params"]]
    state = {new.get(key, key): value for key, value in optimizer.state.items()}
    optimizer.state = collections.defaultdict(dict, state)


@contextlib.contextmanager
def on_pieces(optimizer: Optimizer, pieces: Mapping[Tensor, Tensor]) -> Iterator[None]:
    replace_parameters(optimizer, pieces)
    try:
        yield
    finally:
        replace_parameters(optimizer, {piece: each for each, piece in pieces.items()})


def state_as_shards(state: dict[str, Any], places: list[Place | None]) -> dict[str, Any]:
    """Say in an optimizer's state dict where its flat tensors belong."""

    def describe(place: Place | None, name: str, value: Any) -> Any:
        flat = isinstance(value, Tensor) and value.dim() == 1 and name not in _COUNTERS
        return Shard(*place, value) if flat and place is not None else value

    entries = state["state"].items()
    return state | {
        "state": {
            i: {k: describe(places[i], k, v) for k, v in own.items()}
            for i, own in sorted(entries, key=lambda entry: entry[0])
        }
    }


def state_as_pieces(state: dict[str, Any], shards: list[Shard | None]) -> dict[str, Any]:
    """Cut this rank's pieces out of the state dict of a whole optimizer."""

    def cut(number: int, name: str, value: Any) -> Any:
        shard = shards[number] if number < len(shards) else None
        if shard is None or name in _COUNTERS or not isinstance(value, (Tensor, StoredTensor)):
            return value.whole() if isinstance(value, StoredTensor) else value
        if value.shape == shard.shape:
            return part_of(value, shard)
        if value.shape:
            raise ValueError(
                f'its "{name}" has the shape {tuple(value.shape)} for a parameter of the shape '
                f"{tuple(shard.shape)}."
            )
        return value

    entries = state["state"].items()
    return state | {"state": {i: {k: cut(i, k, v) for k, v in own.items()} for i, own in entries}}


def require_elementwise(optimizer: Optimizer, device: torch.device, strategy: str) -> None:
    """Raise unless the optimizer does to flat pieces what it does to a matrix, by trying both."""
    kind = type(optimizer)
    if kind.__name__ in _ELEMENTWISE and kind.__module__.startswith(("torch.", "deepspeed.")):
        return
    numbers = torch.randn(4, 24, 20, generator=torch.Generator().manual_seed(0)).to(device)
    cause = None
    try:
        for group in optimizer.param_groups:
            matrix = _trial(optimizer, group, [numbers])
            flat = _trial(optimizer, group, list(numbers.flatten(1).split([7, 473], dim=1)))
            torch.testing.assert_close(flat, matrix, rtol=1e-4, atol=1e-6)
        return
    except Exception as error:  # whatever the optimizer's own code raises
        cause = error
    raise ValueError(
        f"{strategy} gives each rank flat pieces of the parameters, and {kind.__name__} does not "
        "make the same update on those as on whole ones. Use an optimizer that treats each element "
        'alone, such as AdamW or SGD, or strategy="ddp".'
    ) from cause


def _trial(optimizer: Optimizer, group: dict[str, Any], parts: list[Tensor]) -> Tensor:
    """Step a twin of the optimizer. Each part stacks a weight and its gradients."""
    weights = [part[0].clone().requires_grad_() for part in parts]
    twin = object.__new__(type(optimizer))
    vars(twin).update({k: v for k, v in vars(optimizer).items() if k != "step"})
    vars(twin).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    twin.state = collections.defaultdict(dict)
    twin.param_groups = [group | {"params": weights, "lr": 0.05}]  # a warm-up starts at 0
    with torch.random.fork_rng(devices=[]):
        for step in range(1, len(parts[0])):
            for weight, part in zip(weights, parts, strict=True):
                weight.grad = part[step].clone()
            twin.step()
    return torch.cat([weight.detach().flatten() for weight in weights])
