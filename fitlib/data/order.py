"""The order of a map-style loader's batches: one for all ranks, and the same after a restart."""

import array
import copy
import itertools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from fitlib.data.feed import FeedOptions, has_state, size_of
from fitlib.process.seeds import PrivateGenerators, SideStream, derive

__all__ = ["Order", "Place", "samplers_of"]

_STOCK = (
    range,
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


class Place(NamedTuple):
    """How much of an epoch's order has been used, by all ranks together."""

    samples: int = 0
    #: Of the indices so far. It shows whether a restart found the same order.
    checksum: int = 0

    def after(self, indices: list[Any]) -> "Place":
        try:
            marks = array.array("q", indices).tobytes()
        except (TypeError, OverflowError):
            marks = "".join(map(repr, indices)).encode()
        return Place(self.samples + len(indices), zlib.crc32(marks, self.checksum))


def samplers_of(loader: Any) -> list[Any]:
    """List the sampler that a loader draws from, and those inside it."""
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    found: list[Any] = []
    while sampler is not None and not any(sampler is other for other in found):
        found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


def is_sharded(loader: Any) -> bool:
    """Whether the loader has a distributed sampler: torch's, or one with the same attributes."""
    return any(
        hasattr(sampler, "num_replicas") and hasattr(sampler, "rank")
        for sampler in samplers_of(loader)
    )


def set_epoch(samplers: list[Any], epoch: int) -> None:
    for sampler in samplers:
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)


class Order:
    """Runs the user's sampler on a random stream that depends on the seed and the epoch alone.

    A sampler may also remember earlier epochs: in its own generator, a counter or a list that it
    shuffles in place. `state_dict` covers that where there is one. Otherwise `resume` draws the
    earlier epochs again, which loads no sample.
    """

    def __init__(self, loader: Any, options: FeedOptions) -> None:
        self._options = options
        if isinstance(loader, DataLoader):
            self.batched = loader.batch_sampler is not None
            self._samplers, self._generator = samplers_of(loader), loader.generator
        else:
            self.batched, self._samplers, self._generator = False, [range(len(loader))], None
        self._stock = all(type(sampler) in _STOCK for sampler in self._samplers)
        if options.overfit and self._stock and type(self._samplers[-1]) is data.RandomSampler:
            self._samplers = [range(len(self._samplers[-1]))]
            if self.batched:
                outer: Any = loader.batch_sampler
                unshuffled = data.BatchSampler(self._samplers[0], outer.batch_size, outer.drop_last)
                self._samplers.insert(0, unshuffled)
        self._stateful = next(filter(has_state, self._samplers), None)
        self._generators = PrivateGenerators(*self._samplers, loader)
        self._fixed: list[list[Any]] | None = None
        self._first: dict[str, Any] | None = None
        self._sampler_state = None

    def agree(self) -> None:
        """Give the samplers of all ranks the generators of rank 0."""
        group = self._options.group
        self._generators.restore(group.broadcast(self._generators.capture(), "the data order"))

    def length(self) -> int | None:
        return size_of(self._samplers[0])

    def begin(self, epoch: int, limit: int | None) -> Iterator[tuple[list[Any], int]]:
        """Give the indices and the lap of each batch in an epoch, up to `limit` batches."""
        if self._first is None:
            self._first = {"epoch": epoch, "generators": self._generators.capture()}
        if self._stateful is not None:
            self._sampler_state = copy.deepcopy(self._stateful.state_dict())
        if self._options.cycle:
            return itertools.islice(self._laps(epoch), limit)
        if self._options.overfit:
            self._fixed = self._fixed or list(self._draw(0, 0, limit))
            return zip(self._fixed, itertools.repeat(0))
        return zip(self._draw(epoch, 0, limit), itertools.repeat(0))

    def state_dict(self) -> dict[str, Any]:
        first = self._first or {"epoch": None, "generators": self._generators.capture()}
        return {"first": first, "sampler": self._sampler_state}

    def resume(self, state: dict[str, Any], epoch: int | None, limit: int | None) -> None:
        """Bring the samplers to where they were when `epoch` began."""
        first = state["first"]
        self._generators.restore(first["generators"])
        if epoch is None:  # none has begun
            return
        self._first = first
        if self._stateful is not None and state["sampler"] is not None:
            self._stateful.load_state_dict(state["sampler"])
            return
        remembers = self._generators or not self._stock
        ends = limit is not None or (self.length() is not None and not self._options.cycle)
        if remembers and ends:
            for earlier in range(first["epoch"], epoch):
                for _ in self.begin(earlier, limit):
                    pass

    def _laps(self, epoch: int) -> Iterator[tuple[list[Any], int]]:
        for lap in itertools.count():
            empty = True
            for indices in self._draw(epoch, lap, None):
                empty = False
                yield indices, lap
            if empty:
                return

    def _draw(self, epoch: int, lap: int, limit: int | None) -> Iterator[list[Any]]:
        stream = SideStream(derive(self._options.seed, "order", epoch, lap), self._stock)
        before = self._generators.capture()
        try:
            with stream:
                set_epoch(self._samplers, epoch)
                source = iter(self._samplers[0])
                if self._generator is not None:  # DataLoader draws this too, and so orders agree
                    torch.empty((), dtype=torch.int64).random_(generator=self._generator)
            # A sampler of the user's may follow the model, so it is not asked before it is needed.
            chunk_size = 256 if self._stock else 1
            source = itertools.islice(source, limit)
            while True:
                with stream:
                    chunk = [
                        list(item) if self.batched else [item]
                        for item in itertools.islice(source, chunk_size)
                    ]
                yield from chunk
                if len(chunk) < chunk_size:
                    return
        finally:
            if not self._options.training:  # the training loader may share these generators
                self._generators.restore(before)
