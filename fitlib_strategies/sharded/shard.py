"""A rank's part of a tensor. Under FSDP and every ZeRO stage it is one range of the flat tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fitlib_strategies.distributed.process_group import ProcessGroup

__all__ = ["Shard", "StoredTensor", "even_shard", "gathered", "part_of"]


@dataclass(eq=False)
class Shard:
    """The elements of a tensor of `shape` that this rank has, from `start` on. It may be empty."""

    shape: torch.Size
    start: int
    values: Tensor

    @property
    def stop(self) -> int:
        return self.start + self.values.numel()

    def holding(self, values: Tensor) -> "Shard":
        """Return the same range of another tensor, such as the gradient."""
        return Shard(self.shape, self.start, values)


@dataclass(eq=False)
class StoredTensor:
    """A tensor in a sharded checkpoint. Only the files that hold a wanted range are opened."""

    shape: torch.Size
    dtype: torch.dtype
    #: Each writing rank's start and stop.
    ranges: Sequence[tuple[int, int]]
    values_of_rank: Callable[[int], Tensor]

    def read(self, start: int, stop: int) -> Tensor:
        flat = torch.empty(stop - start, dtype=self.dtype)
        for rank, (first, last) in enumerate(self.ranges):
            if (low := max(first, start)) < (high := min(last, stop)):
                flat[low - start : high - start] = self.values_of_rank(rank)[
                    low - first : high - first
                ]
        return flat

    def whole(self) -> Tensor:
        return self.read(0, math.prod(self.shape)).view(self.shape)


def part_of(source: Tensor | StoredTensor, like: Shard) -> Tensor:
    """Copy the range that a shard has out of a whole tensor."""
    if isinstance(source, StoredTensor):
        return source.read(like.start, like.stop)
    return source.detach().reshape(-1)[like.start : like.stop].clone()


def even_shard(tensor: Tensor, group: ProcessGroup) -> Shard:
    """Copy this rank's equal part of a whole tensor to the host."""
    length = -(-tensor.numel() // group.size)
    start = min(group.rank * length, tensor.numel())
    values = tensor.detach().reshape(-1)[start : start + length]
    return Shard(tensor.shape, start, values.to("cpu", copy=True))


def gathered(shard: Shard, group: ProcessGroup, device: torch.device | None = None) -> Tensor:
    """Return the whole tensor on every rank, bit for bit, however unevenly it is split."""
    with torch.inference_mode(False):
        flat = shard.values.new_zeros(math.prod(shard.shape), device=device)
    flat[shard.start : shard.stop] = shard.values.detach()
    if group.size > 1 and flat.numel():
        group.all_reduce(flat.view(torch.uint8), "the shards of a tensor")
    return flat.view(shard.shape)
