"""A Group on torch.distributed."""

import contextlib
import dataclasses
import hashlib
import io
import math
import pickle
import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fitlib_strategies.distributed.tree import add_up
from fitlib_strategies.group import Group
from fitlib_strategies.launch.cluster import Placement
from fitlib_strategies.launch.world import RankError, World
from fitlib_strategies.nested import alone

T = TypeVar("T")

#: The numbers in a message: two digests of two words, a count of ranks, and a caller's own.
_OWN, _ROOM = 5, 27
#: The bytes of the first exchange between ranks whose objects differ, and of the length in it.
_SLOT, _HEAD = 512, 8


class ProcessGroup(Group):
    """Every call on the host starts with one message of 256 bytes, however many ranks there are.

    It adds up the caller's numbers, and a digest of the purpose and the object. Only if the digests
    differ do the ranks exchange those. So ranks that have taken different branches get an error
    that names both, where collectives of different sizes would abort the process.
    """

    same_calls = (
        "All ranks must make the same calls. If a step makes a collective call and ranks have "
        "different numbers of batches, use DDPStrategy(lockstep=True)."
    )

    def __init__(self, place: Placement) -> None:
        self.move_to(place)
        #: None while the other ranks do not exist, which is between calls in a notebook.
        self.world: World | None = None
        #: The world's ranks that a subgroup stands for.
        self._subset: tuple[int, ...] | None = None
        #: Numbers for the next message, which replaces them by their sums.
        self._riders: array[float] | None = None
        self._posted: threading.Thread | None = None

    def move_to(self, place: Placement) -> None:
        self.place, self.rank, self.size = place, place.rank, place.size
        self.local_rank, self.node_rank = place.local_rank, place.node_rank

    @property
    def connected(self) -> bool:
        return self.world is not None and self.world.cpu_group is not None

    @property
    def cpu_group(self) -> Any:
        """The torch group for tensors on the CPU. Do not keep it: a failure must close it."""
        return self._torch_groups()[0]

    @property
    def device_group(self) -> Any:
        """The torch group for tensors on the device."""
        return self._torch_groups()[1]

    def start_sum(self, tensor: Tensor) -> Any:
        """Begin to replace a tensor on the device by its sum, and return what to `wait` for."""
        own = self.world.bucket_group if self.world and self._subset is None else None
        return dist.all_reduce(tensor, group=own or self.device_group, async_op=True)

    def subgroup(self, ranks: Sequence[int]) -> "ProcessGroup":
        if self.world is None or self._subset is not None:
            raise RankError("Only the group of all ranks can be split, and only during a call.")
        mine = tuple(sorted(set(ranks)))
        wanted = dict(enumerate(self.gather(mine, "a subgroup")))
        for rank, subset in wanted.items():
            if rank not in subset or any(wanted.get(member) != subset for member in subset):
                raise ValueError(
                    f"The ranks ask for the subgroups {list(wanted.values())}. Each must name "
                    "itself, and the same ranks as the others in its subgroup."
                )
        with self.waiting("a subgroup"):
            for subset in wanted.values():
                self.world.split(subset)
        place = dataclasses.replace(self.place, rank=mine.index(self.rank), size=len(mine))
        group = ProcessGroup(place)
        group.world, group._subset = self.world, mine
        return group

    def waiting(self, purpose: str) -> AbstractContextManager[None]:
        """Surround a collective, and turn its failure into an error that gives the cause."""
        if self.world is None:
            raise RankError(f"The other ranks run only during a call, so {purpose} cannot work.")
        return self.world.waiting(purpose)

    def carrier_of(self, tensor: Tensor) -> Any:
        """Return the torch group for a tensor, which offloading or a call's end has on the CPU."""
        offloaded = tensor.is_cpu and dist.get_backend(self.device_group) != "gloo"
        return self.cpu_group if offloaded else self.device_group

    def all_reduce(self, tensor: Tensor, purpose: str) -> None:
        """Replace a tensor by its sum across the ranks."""
        with self.waiting(purpose):
            dist.all_reduce(tensor, group=self.carrier_of(tensor))

    def sum(self, numbers: Sequence[float], purpose: str) -> list[float]:
        return self.talk(None, purpose, numbers)[1]

    def sum_tensor(self, tensor: Tensor, purpose: str) -> Tensor:
        self.all_reduce(total := tensor.detach().clone(), purpose)
        return total

    def sum_with_next(
        self, numbers: Sequence[float], scalar: Tensor, purpose: str
    ) -> Callable[[], tuple[list[float], Tensor]]:
        riders = self._riders = array("d", [*numbers, 0])
        last = _as_tensor(riders)[-1]
        if scalar.is_cpu:
            last.copy_(scalar)

        def sums() -> tuple[list[float], Tensor]:
            if self._riders is riders:
                self.talk(None, purpose)
            total = last.to(scalar.dtype) if scalar.is_cpu else self.sum_tensor(scalar, purpose)
            return riders[:-1].tolist(), total

        return sums

    def distinct(self, obj: T, purpose: str) -> list[T]:
        return self.talk(obj, purpose)[0]

    def broadcast(self, obj: T, purpose: str, source: int = 0) -> T:
        if not 0 <= source < self.size:
            raise ValueError(f"Cannot broadcast from rank {source}: there are {self.size} ranks.")
        offered: Any = obj if self.rank == source else None
        return obj if self.world is None else self.gather(offered, purpose)[source]

    def gather(self, obj: T, purpose: str) -> list[T]:
        parts = self.distinct(obj, purpose)
        if self.world is None or len(parts) == self.size:
            return parts
        copy = _pickled(obj)
        return [obj if rank == self.rank else pickle.loads(copy) for rank in range(self.size)]

    def talk(
        self, obj: T, purpose: str, numbers: Sequence[float] = ()
    ) -> tuple[list[T], list[float]]:
        """Do `distinct` and `sum` in one message. If a rank has used `post`, both are empty."""
        if self.world is None:
            return [obj], list(numbers)
        own, riders, self._riders = len(numbers), self._riders or array("d"), None
        if len(numbers := [*numbers, *riders]) > _ROOM:  # a second message, whose sizes must agree
            purpose += f" ({len(numbers)} numbers)"
        mine, aside = _pickled((purpose, obj)), self.aside and self.aside()
        digests = _digest(mine) + _digest(_pickled(aside))
        sums = array("d", [*digests, 0, *numbers, *[0] * (_ROOM - len(numbers))])
        with self.waiting(purpose):
            self._await_posted()
            add_up(_as_tensor(sums, count=_OWN + _ROOM), self.cpu_group)
            if sums[_OWN - 1]:
                return [], []
            alike = [total == own * self.size for total, own in zip(sums, digests, strict=False)]
            self.agreed_aside = aside if all(alike[2:]) else None
            objects = [obj] if all(alike[:2]) else self._all_objects(mine, obj, purpose)
            if len(numbers) > _ROOM:
                add_up(_as_tensor(sums)[_OWN + _ROOM :], self.cpu_group)
        memoryview(riders)[:] = sums[_OWN + own : _OWN + len(numbers)]
        return objects, sums[_OWN : _OWN + own].tolist()

    def post(self, purpose: str) -> None:
        """Take part in a `talk` without waiting for it, or hearing what the others say."""
        message = _as_tensor(array("d", [*[0] * (_OWN - 1), 1, *[0] * _ROOM]))

        def pass_on(group: Any, earlier: threading.Thread | None) -> None:
            if earlier is not None:
                earlier.join()
            with contextlib.suppress(RuntimeError):  # the next `talk` meets the same failure
                add_up(message, group)

        with self.waiting(purpose):
            given = (self.cpu_group, self._posted)
            self._posted = threading.Thread(target=pass_on, args=given, daemon=True)
            self._posted.start()

    def gather_tensor(self, tensor: Tensor, sync_grads: bool = False) -> Tensor | list[Tensor]:
        shapes = self.gather(tuple(tensor.shape), "all_gather")
        sizes = [math.prod(shape) for shape in shapes]
        flat = (tensor if sync_grads else tensor.detach()).reshape(-1)
        padded = torch.cat([flat, flat.new_zeros(max(sizes) - len(flat))])
        with self.waiting("all_gather"):
            rows = self._stack_ranks(padded)
        if len(set(shapes)) == 1:
            return rows.reshape(self.size, *tensor.shape)
        return [row[:n].reshape(shape) for row, n, shape in zip(rows, sizes, shapes, strict=True)]

    def abandon(self, error: BaseException) -> None:
        if self.world is not None:
            self.world.fail(error)

    def _stack_ranks(self, mine: Tensor) -> Tensor:
        rows: Tensor = _AllGather.apply(mine, self)  # type: ignore[no-untyped-call]
        return rows

    def _torch_groups(self) -> tuple[Any, Any]:
        assert self.world is not None
        if self._subset is None:
            return self.world.cpu_group, dist.group.WORLD
        if (groups := self.world.subgroups.get(self._subset)) is None:
            raise RankError("This subgroup is from an earlier call. Make it anew in each call.")
        return groups

    def _await_posted(self) -> None:
        if self._posted is not None:
            self._posted.join()
            self._posted = None

    def _all_objects(self, mine: bytes, obj: T, purpose: str) -> list[T]:
        parts = [(purpose, obj) if m is mine else pickle.loads(m) for m in self._exchange(mine)]
        for rank, (theirs, _) in enumerate(parts):
            if theirs != purpose:
                raise RankError(
                    f"Rank {self.rank} waits for {purpose}, but rank {rank} for {theirs}. "
                    + self.same_calls
                )
        return [part for _, part in parts]

    def _exchange(self, mine: bytes) -> list[bytes]:
        room = _SLOT - _HEAD
        sent = bytearray(len(mine).to_bytes(_HEAD) + mine[:room].ljust(room))
        slots = [bytearray(_SLOT) for _ in range(self.size)]
        dist.all_gather(list(map(_as_tensor, slots)), _as_tensor(sent), group=self.cpu_group)
        messages = []
        for rank, slot in enumerate(slots):
            length = int.from_bytes(slot[:_HEAD])
            message = slot[_HEAD : _HEAD + length]
            if length > room:
                message = bytearray(mine if rank == self.rank else length)
                dist.broadcast(_as_tensor(message), group=self.cpu_group, group_src=rank)
            messages.append(mine if rank == self.rank else bytes(message))
        return messages


class _Pickler(pickle.Pickler):
    """Sends a view's own elements only, in whatever object it lies."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Tensor and obj.is_cpu:
            return alone(obj).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _pickled(obj: object) -> bytes:
    _Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(obj)
    return stream.getvalue()


def _digest(message: bytes) -> tuple[int, ...]:
    """Two words, whose sums over a million ranks are still exact as floats."""
    return struct.unpack("<2I", hashlib.blake2b(message, digest_size=8).digest())


def _as_tensor(memory: "bytearray | array[float]", count: int = -1) -> Tensor:
    dtype = torch.uint8 if isinstance(memory, bytearray) else torch.float64
    with torch.inference_mode(False):  # gloo's thread, which writes into it, is not in that mode
        return torch.frombuffer(memory, dtype=dtype, count=count)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, mine: Tensor, group: ProcessGroup) -> Tensor:
        context.group = group
        with torch.inference_mode(False):
            rows = [torch.empty_like(mine) for _ in range(group.size)]
        dist.all_gather(rows, mine, group=group.device_group)
        return torch.stack(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=context.group.device_group)
        return total[context.group.rank], None
