"""A process for each XLA device: finding the ranks, and their collectives."""

import contextlib
import dataclasses
import os
import socket
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from fitlib_strategies.distributed.process_group import ProcessGroup
from fitlib_strategies.distributed.reducer import in_buckets
from fitlib_strategies.launch import start
from fitlib_strategies.launch.cluster import LOOPBACK, Placement, precompiling
from fitlib_strategies.xla import runtime

__all__ = ["Replicas", "find_placement"]

_ADDRESS_BYTES = 272  # a host's name and a port
_BUCKET_MB = "ALLREDUCE_GRADIENTS_BUCKET_SIZE_MB"


def find_placement() -> Placement | None:
    """Return this process's place among several that torchrun or `torch_xla.launch` started."""
    place = start.script_placement()
    if place is None and "PJRT_LOCAL_PROCESS_RANK" in os.environ and runtime.replica_count() > 1:
        place = _launched_by_xla()
        os.environ.update(place.as_variables())  # from here on, it is like any other launch
    return place if place is not None and place.size > 1 else None


def _launched_by_xla() -> Placement:
    """`torch_xla.launch` names no host or port, so rank 0 sends its own through the devices."""
    import torch_xla

    xr = torch_xla.runtime
    if xr.addressable_device_count() > 1:
        raise RuntimeError(
            "torch_xla.launch runs a thread for each device here, and threads share their random "
            'generators and signal handlers. Use strategy="xla_spmd", without a launcher.'
        )
    rank, size, local_size = xr.global_ordinal(), runtime.replica_count(), xr.local_process_count()
    place = Placement(rank, size, xr.local_ordinal(), local_size, rank // local_size, "", 0)
    host = LOOPBACK if place.one_machine else os.environ.get("MASTER_ADDR") or socket.gethostname()
    if precompiling():
        raise RuntimeError("A precompilation run cannot use torch_xla.launch. Use torchrun.")
    mine = f"{host} {os.environ.get('MASTER_PORT') or _free_port()}" if rank == 0 else ""
    letters = torch.tensor(list(mine.encode().ljust(_ADDRESS_BYTES, b"\0"))).float()
    letters = letters.to(torch_xla.device())
    runtime.all_reduce([letters])
    address = bytes(runtime.to_host([letters])[0].byte().tolist()).rstrip(b"\0").decode()
    host, _, port = address.partition(" ")
    if not port:
        raise _not_connected(size, "rank 0's address did not arrive")
    return dataclasses.replace(place, address=host, port=int(port))


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])


def _not_connected(size: int, finding: str) -> RuntimeError:
    return RuntimeError(
        f"This job has {size} processes, but their XLA devices are not connected: {finding}. Each "
        "would train a model of its own. Make sure that nothing uses the device before the Fitter "
        "is built. XLA cannot connect CPU devices: for those, use "
        'XLAStrategy(process_group_backend="gloo").'
    )


class Replicas(ProcessGroup):
    """Ranks talk on the host through gloo, and add tensors inside the step's graph.

    Every collective on tensors is such a sum. A rank picks its part by a mask that is data, so
    that all ranks compile the same program. With `through_host`, gloo makes the sums as well.
    """

    def __init__(self, place: Placement, through_host: bool) -> None:
        import torch_xla

        super().__init__(place)
        self._through_host = through_host
        if not through_host:
            runtime.join_replicas(place.local_rank, place.local_size)
            if (count := runtime.replica_count()) != place.size:
                raise _not_connected(place.size, f"torch_xla counts {count} replica(s)")
        self.device = torch_xla.device()
        self._is_me = (torch.arange(self.size) == self.rank).to(self.device)
        self._index = torch.tensor([self.rank]).to(self.device)

    @contextlib.contextmanager
    def joined(self, timeout: timedelta) -> Iterator[None]:
        self.world = start.script_world(self.place, starts_others=False)
        self.world.join(torch.device("cpu"), "gloo", timeout)
        with self.world.watched(may_exit=True):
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

    def copy_first(self, tensors: Sequence[Tensor], purpose: str) -> None:
        """Give each tensor the value that it has on rank 0."""
        first = self._is_me[0]
        with torch.no_grad():
            parts = [torch.where(first, _summable(tensor), 0) for tensor in tensors]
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
            raise _not_connected(self.size, f"a sum of ones across them gives {total:g}")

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
