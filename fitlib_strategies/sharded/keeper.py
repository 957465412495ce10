"""Gather sharded tensors for the user's code, and tell the engine what that code has changed."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fitlib_strategies.distributed import replicas
from fitlib_strategies.sharded.lockstep import LockstepGroup
from fitlib_strategies.sharded.shard import Shard, gathered, take_changes


class Engine:
    """FSDP or DeepSpeed, as the rest sees them. An engine fills the keeper's `shards`."""

    def __init__(self, keeper: "Keeper") -> None:
        self.keeper, self.shards, self.device = keeper, keeper.shards, keeper.device
        #: For each parameter, the engine's tensor that stands for it inside its layer.
        self.leaves: dict[Tensor, Tensor] = {}
        #: Closing it takes the engine out of the module.
        self.undo = contextlib.ExitStack()

    def settle(self) -> None:
        """Take into the shards what the user has changed in the weights that the module runs on."""

    def refresh(self, parameter: Tensor) -> None:
        """Let the module run on one shard's new values."""
        raise NotImplementedError

    def publish(self, changed: Sequence[Tensor]) -> None:
        """Let the module run on the shards' new values. A graph on the old ones must now fail."""
        torch.autograd.graph.increment_version([self.leaves.get(each, each) for each in changed])


@dataclass(eq=False)
class Keeper:
    """Serves the sharded tensors of one call of the Fitter, or of the time between two."""

    group: LockstepGroup
    device: torch.device
    engine: Engine | None = None
    #: This rank's part of each parameter that the engine has. An optimizer steps on these.
    shards: dict[Tensor, Shard] = field(default_factory=dict)
    #: The parameters that are whole for now, with their values.
    lent: dict[Tensor, Tensor] = field(default_factory=dict)
    #: While a step runs, the weights that it has used outside their layers.
    in_step: dict[Tensor, Tensor] | None = None

    def gather(self, shard: Shard) -> Tensor:
        self.group.need_all()
        self.group.distinct(None, f"the whole of a tensor of shape {tuple(shard.shape)}")
        return gathered(shard, self.group, self.device)

    def tracked(self, parameter: Tensor, shard: Shard) -> Tensor:
        """Return the whole weight, as a tensor whose gradient reaches the parameter."""
        known = {} if self.in_step is None else self.in_step
        if (whole := self.lent.get(parameter)) is None:
            if parameter not in known:
                known[parameter] = self.gather(shard).to(parameter.dtype)
            whole = known[parameter]
        tracked: Tensor = _Tracked.apply(parameter, [whole])  # type: ignore[no-untyped-call]
        return tracked

    def changed(self, shard: Shard, parameter: Tensor | None) -> None:
        self.group.changing(shard.shape)
        if parameter is not None and self.engine is not None and self.group.connected:
            (self.in_step or {}).pop(parameter, None)
            self.engine.refresh(parameter)

    @contextlib.contextmanager
    def lending(self, shards: Mapping[Tensor, Shard]) -> Iterator[None]:
        """Make parameters whole. Afterwards their shards take the values that rank 0 has."""
        self.group.need_all()
        self.group.distinct(None, "the start of whole_weights")
        with torch.inference_mode(False):
            self.lent = lent = {
                each: gathered(shard, self.group, self.device).to(each.dtype)
                for each, shard in shards.items()
            }
        try:
            yield
        finally:
            self.lent = {}
        self.group.distinct(None, "the end of whole_weights")
        # Through `data`, since a graph that has used them stays valid if they have not changed.
        replicas.broadcast([each.data for each in lent.values()], self.group, "the whole weights")
        for parameter, shard in shards.items():
            take_changes(shard, lent.pop(parameter))
            self.changed(shard, parameter)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: Tensor, whole: list[Tensor]) -> Tensor:
        return whole[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
