"""A process for each XLA device: connecting them, and their collectives."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from fitlib_strategies.distributed.process_group import ProcessGroup
from fitlib_strategies.distributed.reducer import in_buckets
from fitlib_strategies.launch.cluster import Placement, precompiling
from fitlib_strategies.launch.world import World
from fitlib_strategies.xla import runtime
from fitlib_strategies.xla.placement import not_connected

_BUCKET_MB = "ALLREDUCE_GRADIENTS_BUCKET_SIZE_MB"


class Replicas(ProcessGroup):
    """Ranks talk on the host through gloo, and add tensors inside the step's graph.

    Every collective on tensors is such a sum. A rank picks its part by a mask that is data, so
    that all ranks compile the same program. With `through_host`, gloo makes the sums as well.
    """

    device = torch.device("xla", 0)

    def __init__(self, place: Placement, through_host: bool) -> None:
        super().__init__(place)
        self._through_host = through_host

    def join_devices(self) -> None:
        """This waits for the other ranks, with no time limit of fitlib's."""
        if not self._through_host:
            runtime.join_replicas(self.place.local_rank, self.place.local_size)
            if (count := runtime.replica_count()) != self.size:
                raise not_connected(self.size, f"torch_xla counts {count} replica(s)")

    @contextlib.contextmanager
    def joined(self, world: World, timeout: timedelta) -> Iterator[None]:
        world.join(torch.device("cpu"), "gloo", timeout)
        self.world = world
        self.move_to(world.place)
        with world.watched():
            self.join_devices()
            self._is_me = (torch.arange(self.size) == self.rank).to(self.device)
            self._index = torch.tensor([self.rank]).to(self.device)
            self._prove_connection()
            yield

    def add(self, tensors: Sequence[Tensor], purpose: str) -> None:
        """Replace each tensor by its sum across the ranks."""
        megabytes = float(os.environ.get(_BUCKET_MB) or 0) or 2**20  # Neuron sets a limit
        with torch.no_grad():
            for bucket in in_buckets(tensors, int(megabytes * 2**20)):
                if self._through_host:
                    self._add_on_host(bucket, purpose)
                else:
                    runtime.all_reduce(bucket)

    def sum_tensor(self, tensor: Tensor, purpose: str) -> Tensor:
        self.add([total := tensor.detach().clone()], purpose)
        return total

    def copy_from(self, source: int, tensors: Sequence[Tensor], purpose: str) -> None:
        """Give each tensor the value that it has on the rank `source`."""
        gives = self._is_me[source]
        with torch.no_grad():
            parts = [torch.where(gives, _summable(tensor), 0) for tensor in tensors]
            self.add(parts, purpose)
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part)

    def stack(self, tensors: Sequence[Tensor], purpose: str) -> list[Tensor]:
        """Return a row for each rank of each flat tensor."""
        rows = [torch.where(self._is_me[:, None], _summable(tensor), 0) for tensor in tensors]
        self.add(rows, purpose)
        return [row.to(tensor.dtype) for row, tensor in zip(rows, tensors, strict=True)]

    def own_row(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._index)[0]

    def gather_through_host(self, tensor: Tensor, group: object = None) -> list[Tensor]:
        """Serve as the `dist_sync_fn` of a torchmetrics object."""
        parts = self.gather(runtime.to_host([tensor])[0], "a metric's state")
        return [part.to(tensor.device) for part in parts]

    def _stack_ranks(self, mine: Tensor) -> Tensor:
        rows: Tensor = _Stack.apply(mine, self)  # type: ignore[no-untyped-call]
        return rows

    def _prove_connection(self) -> None:
        """A collective between devices that are not connected may return its input."""
        self.gather(None, "the start of the call")  # this wait has a time limit, and XLA's has none
        ones = torch.ones(2).to(self.device)
        self.add([ones], "a test of the connection")
        total = runtime.to_host([ones])[0][0].item()
        if total != self.size and not precompiling():
            raise not_connected(self.size, f"a sum of ones across them gives {total:g}")

    def _add_on_host(self, tensors: list[Tensor], purpose: str) -> None:
        flat = torch.cat([tensor.reshape(-1) for tensor in runtime.to_host(tensors)])
        self.all_reduce(flat, purpose)
        for tensor, piece in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(piece.view(tensor.shape).to(self.device))


def _summable(tensor: Tensor) -> Tensor:
    return tensor.detach().int() if tensor.dtype is torch.bool else tensor.detach()


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, mine: Tensor, replicas: Replicas) -> Tensor:
        context.replicas = replicas
        return replicas.stack([mine], "all_gather")[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone()
        context.replicas.add([total], "the gradient of all_gather")
        return context.replicas.own_row(total), None
