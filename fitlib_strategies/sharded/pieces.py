"""Run the user's own optimizer on the parts of its parameters that this rank has.

The optimizer keeps its parameters, groups and schedulers, and its state is sharded tensors. One
that treats each element alone sees flat pieces during its step, so that its fastest kernels work.
"""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fitlib_strategies.parameters import parameters_of
from fitlib_strategies.sharded.keeper import Keeper
from fitlib_strategies.sharded.shard import Shard, StoredTensor, part_of
from fitlib_strategies.sharded.tensors import Sharded, ShardedTensor, local_part

_ELEMENTWISE = {"SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad"}
_ELEMENTWISE |= {"Adadelta", "ASGD", "Rprop", "DeepSpeedCPUAdam", "FusedAdam"}
_COUNTERS = {"step", "eta", "mu", "mu_product"}  # one number, even for a parameter of one element


@contextlib.contextmanager
def on_pieces(optimizer: Optimizer, pieces: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Give an optimizer other tensors in the place of some parameters."""
    _replace_parameters(optimizer, pieces)
    try:
        yield
    finally:
        _replace_parameters(optimizer, {piece: each for each, piece in pieces.items()})


@contextlib.contextmanager
def flat(optimizer: Optimizer, keeper: Keeper) -> Iterator[None]:
    """Let an optimizer see flat pieces of its parameters, their gradients and its state."""
    shards, pieces, sharded = _shards_of(optimizer, keeper), {}, {}
    for parameter, shard in shards.items():
        pieces[parameter] = piece = _not_empty(shard.values.detach())
        piece.requires_grad = parameter.requires_grad
        if (gradient := parameter.grad) is not None:
            piece.grad = _not_empty(local_part(gradient, shard).to(piece.dtype))
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            if isinstance(value, Sharded):
                state[name] = _not_empty(value.shard.values)
                sharded[state[name]] = value
    try:
        with on_pieces(optimizer, pieces):
            yield
    finally:
        for parameter, shard in shards.items():
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if isinstance(value, Tensor) and value in sharded:
                    state[name] = sharded[value]
                elif isinstance(value, Tensor) and value.dim() == 1 and name not in _COUNTERS:
                    own = shard.holding(value[: shard.values.numel()])
                    state[name] = ShardedTensor.of(own, keeper)


def exact(optimizer: Optimizer, keeper: Keeper) -> contextlib.AbstractContextManager[None]:
    """Let an optimizer see the shards in the place of parameters that are whole or rounded."""
    pieces: dict[Tensor, Tensor] = {}
    for parameter, shard in _shards_of(optimizer, keeper).items():
        if not isinstance(parameter, Sharded) or parameter.dtype is not shard.values.dtype:
            pieces[parameter] = piece = ShardedTensor.of(shard, keeper)
            piece.requires_grad = parameter.requires_grad
            if (gradient := parameter.grad) is not None:
                values = local_part(gradient, shard).to(shard.values)
                piece.grad = ShardedTensor.of(shard.holding(values), keeper)
    return on_pieces(optimizer, pieces)


def shard_state(optimizer: Optimizer, keeper: Keeper) -> None:
    """Cut up the state that an optimizer has made before its first step, as Adagrad does."""
    for parameter, shard in _shards_of(optimizer, keeper).items():
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            if name not in _COUNTERS and getattr(value, "shape", None) == shard.shape:
                own = local_part(value, shard).to(shard.values, copy=True)
                state[name] = ShardedTensor.of(shard.holding(own), keeper)


def state_as_shards(optimizer: Optimizer) -> dict[str, Any]:
    state = optimizer.state_dict()
    entries = sorted(state["state"].items(), key=lambda entry: entry[0])
    return state | {
        "state": {
            number: {k: v.shard if isinstance(v, Sharded) else v for k, v in own.items()}
            for number, own in entries
        }
    }


def load_state(optimizer: Optimizer, state: dict[str, Any], keeper: Keeper) -> None:
    """Load this rank's parts of the state dict of a whole optimizer."""
    shards = _shards_of(optimizer, keeper)
    parameters, cut = dict(enumerate(parameters_of(optimizer))), []

    def part(number: int, name: str, value: Any) -> Any:
        shard = shards.get(parameters[number]) if number in parameters else None
        if shard and name not in _COUNTERS and getattr(value, "shape", None) == shard.shape:
            cut.append((parameters[number], name))
            return part_of(value, shard)
        return value.whole() if isinstance(value, StoredTensor) else value

    own = {i: {k: part(i, k, v) for k, v in each.items()} for i, each in state["state"].items()}
    with on_pieces(optimizer, {each: shard.values.detach() for each, shard in shards.items()}):
        optimizer.load_state_dict(state | {"state": own})
    for parameter, name in cut:
        shard = shards[parameter].holding(optimizer.state[parameter][name])
        optimizer.state[parameter][name] = ShardedTensor.of(shard, keeper)


def is_elementwise(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether the optimizer does to flat pieces what it does to a matrix, found by trying both."""
    kind = type(optimizer)
    if kind.__module__.startswith(("torch.optim", "deepspeed.")):
        return kind.__name__ in _ELEMENTWISE
    numbers = torch.randn(4, 24, 20, generator=torch.Generator().manual_seed(0)).to(device)
    try:
        for group in optimizer.param_groups:
            matrix = _trial(optimizer, group, [numbers])
            flat = _trial(optimizer, group, list(numbers.flatten(1).split([7, 473], dim=1)))
            torch.testing.assert_close(flat, matrix, rtol=1e-4, atol=1e-6)
    except Exception:  # whatever the optimizer's own code raises
        return False
    return not matrix.equal(numbers[0].flatten())  # one that has not moved has shown nothing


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


def _shards_of(optimizer: Optimizer, keeper: Keeper) -> dict[Tensor, Shard]:
    return {each: keeper.shards[each] for each in parameters_of(optimizer) if each in keeper.shards}


def _not_empty(piece: Tensor) -> Tensor:
    """DeepSpeed's FusedAdam leaves out other tensors if it gets an empty one."""
    return piece if piece.numel() else piece.new_zeros(1)


def _replace_parameters(optimizer: Optimizer, new: Mapping[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"] = [new.get(each, each) for each in group["params"]]
    state = {new.get(key, key): value for key, value in optimizer.state.items()}
    optimizer.state = collections.defaultdict(dict, state)
