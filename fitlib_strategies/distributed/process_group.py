"""A Group on torch.distributed."""

import math
import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fitlib_strategies.group import Group
from fitlib_strategies.launch.cluster import Placement
from fitlib_strategies.launch.world import RankError, World

__all__ = ["ProcessGroup"]

T = TypeVar("T")

_SLOT, _HEAD = 512, 8


class ProcessGroup(Group):
    """Every call on the host starts with one message of a fixed size, which names its purpose.

    So ranks that have taken different branches get an error that names both. Collectives of
    different sizes would abort the process, and those of the same size would mix their numbers.
    """

    same_calls = (
        "All ranks must make the same calls. If a step makes a collective call and ranks have "
        "different numbers of batches, use DDPStrategy(lockstep=True)."
    )

    def __init__(self, place: Placement) -> None:
        self.move_to(place)
        #: None while the other ranks do not exist, which is between calls in a notebook.
        self.world: World | None = None

    def move_to(self, place: Placement) -> None:
        self.rank, self.size = place.rank, place.size
        self.local_rank, self.node_rank = place.local_rank, place.node_rank

    def sum(self, numbers: Sequence[float], purpose: str) -> list[float]:
        return [math.fsum(each) for each in zip(*self.gather(list(numbers), purpose), strict=True)]

    def broadcast(self, obj: T, purpose: str, source: int = 0) -> T:
        if not 0 <= source < self.size:
            raise ValueError(f"Cannot broadcast from rank {source}: there are {self.size} ranks.")
        offered: Any = obj if self.rank == source else None
        return obj if self.world is None else self.gather(offered, purpose)[source]

    def gather(self, obj: T, purpose: str) -> list[T]:
        if self.world is None:
            return [obj]
        mine = pickle.dumps((purpose, obj), pickle.HIGHEST_PROTOCOL)
        with self.world.waiting(purpose):
            messages = self._exchange(mine)
        parts = [(purpose, obj) if m is mine else pickle.loads(m) for m in messages]
        for rank, (theirs, _) in enumerate(parts):
            if theirs != purpose:
                raise RankError(
                    f"Rank {self.rank} waits for {purpose}, but rank {rank} for {theirs}. "
                    + self.same_calls
                )
        return [part for _, part in parts]

    def gather_tensor(self, tensor: Tensor, sync_grads: bool = False) -> Tensor | list[Tensor]:
        if self.world is None:
            raise RankError("all_gather needs the other ranks, which run only during a call.")
        shapes = self.gather(tuple(tensor.shape), "all_gather")
        sizes = [math.prod(shape) for shape in shapes]
        flat = (tensor if sync_grads else tensor.detach()).reshape(-1)
        padded = torch.cat([flat, flat.new_zeros(max(sizes) - len(flat))])
        with self.world.waiting("all_gather"):
            rows = self._stack_ranks(padded)
        if len(set(shapes)) == 1:
            return rows.reshape(self.size, *tensor.shape)
        return [row[:n].reshape(shape) for row, n, shape in zip(rows, sizes, shapes, strict=True)]

    def abandon(self, error: BaseException) -> None:
        if self.world is not None:
            self.world.fail(error)

    def _stack_ranks(self, mine: Tensor) -> Tensor:
        rows: Tensor = _AllGather.apply(mine)  # type: ignore[no-untyped-call]
        return rows

    def _exchange(self, mine: bytes) -> list[bytes]:
        assert self.world is not None
        room = _SLOT - _HEAD
        sent = bytearray(len(mine).to_bytes(_HEAD) + mine[:room].ljust(room))
        slots = [bytearray(_SLOT) for _ in range(self.size)]
        dist.all_gather(list(map(_as_tensor, slots)), _as_tensor(sent), group=self.world.host)
        messages = []
        for rank, slot in enumerate(slots):
            length = int.from_bytes(slot[:_HEAD])
            message = slot[_HEAD : _HEAD + length]
            if length > room:
                message = bytearray(mine if rank == self.rank else length)
                dist.broadcast(_as_tensor(message), rank, group=self.world.host)
            messages.append(mine if rank == self.rank else bytes(message))
        return messages


def _as_tensor(memory: bytearray) -> Tensor:
    with torch.inference_mode(False):  # gloo's thread, which writes into it, is not in that mode
        return torch.frombuffer(memory, dtype=torch.uint8)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, mine: Tensor) -> Tensor:
        with torch.inference_mode(False):
            rows = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
        dist.all_gather(rows, mine)
        return torch.stack(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[dist.get_rank()]
