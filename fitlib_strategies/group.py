"""The processes of a run, and how they talk."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Group:
    """A group of one process, and the base of larger ones.

    All ranks must make the same calls in the same order. `purpose` completes the sentence
    "waited for ..." in the error that a rank gives when they do not.

    Attributes:
        rank: This process's number in the group, from 0.
        local_rank: Its number among the processes of its machine.
        node_rank: The number of its machine.
        size: The number of processes.
    """

    rank = 0
    local_rank = 0
    node_rank = 0
    size = 1

    #: If set, its result goes along with each message on the host, which saves it one of its own.
    aside: Callable[[], object] | None = None
    #: That result at the latest message, if all ranks had the same, and otherwise None.
    agreed_aside: object = None
    #: If set, it calls in the ranks that have no batch. A sharded strategy runs it and unsets it
    #: when the user's code first needs their shards.
    summon: Callable[[], object] | None = None

    def sum(self, numbers: Sequence[float], purpose: str) -> list[float]:
        """Add `numbers` across ranks on the host, so that no rank waits for its device."""
        return list(numbers)

    def gather(self, obj: T, purpose: str) -> list[T]:
        """Return every rank's `obj`, by rank. Its tensors must be on the CPU."""
        return [obj]

    def distinct(self, obj: T, purpose: str) -> list[T]:
        """Like `gather`, but if all ranks have an equal `obj`, it may come back just once."""
        return self.gather(obj, purpose)

    def broadcast(self, obj: T, purpose: str, source: int = 0) -> T:
        """Return the `obj` of the rank `source`."""
        return obj

    def gather_tensor(self, tensor: Tensor, sync_grads: bool = False) -> Tensor | list[Tensor]:
        """Stack every rank's `tensor` on the device, or list them if their shapes differ.

        One process gets its tensor back as it is. With `sync_grads`, gradients flow back.
        """
        return tensor if sync_grads else tensor.detach()

    def sum_tensor(self, tensor: Tensor, purpose: str) -> Tensor:
        """Add each rank's `tensor`, of one shape, on the device, so that no host waits."""
        return tensor if self.size == 1 else torch.as_tensor(self.gather_tensor(tensor)).sum(0)

    def sum_with_next(
        self, numbers: Sequence[float], scalar: Tensor, purpose: str
    ) -> Callable[[], tuple[list[float], Tensor]]:
        """Return a function that gives the `sum` of `numbers` and the `sum_tensor` of `scalar`.

        They go along with the next message on the host if they can. All ranks or none call the
        function, which sends what has not gone by then.
        """
        return lambda: (self.sum(numbers, purpose), self.sum_tensor(scalar, purpose))

    def subgroup(self, ranks: Sequence[int]) -> "Group":
        """Return the group of these `ranks`, this one among them, numbered from 0 in rising order.

        Every rank calls it, each with its own subset, inside a call of the Fitter, as from
        `on_fit_start`. Call it again in each such call: that reuses the connections, unless a
        failure has closed them. For `torch.distributed`'s own functions, pass the result's
        `device_group` or `cpu_group`.
        """
        if list(ranks) != [0]:
            raise ValueError(f"ranks={list(ranks)} must be [0], as there is one process.")
        return self

    def abandon(self, error: BaseException) -> None:
        """Tell the other ranks that this one has failed with `error`, and makes no more calls."""
