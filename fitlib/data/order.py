"""The order of a map-style loader's batches: one for all ranks, and the same after a restart."""

import array
import itertools
import zlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch.utils import data

from fitlib.data.feed import FeedOptions
from fitlib.data.parts import Memory, has_state, samplers_of, size_of, state_of
from fitlib.process.seeds import PrivateGenerators, SealedStream, SideStream, derive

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


def is_stock(samplers: list[Any]) -> bool:
    """Whether they are all torch's own, which remember nothing but in their generators."""
    return all(type(sampler) in _STOCK for sampler in samplers)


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
        self._loader, self._options = loader, options
        self.batched = getattr(loader, "batch_sampler", None) is not None
        self._samplers = samplers_of(loader) or [range(len(loader))]
        self.stock = is_stock(self._samplers)
        if options.overfit and self.stock and type(self._samplers[-1]) is data.RandomSampler:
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
        self._memory = Memory([] if self.stock else self._samplers)
        self._at_start: tuple[list[Any], Any] | None = None

    def length(self) -> int | None:
        return size_of(self._samplers[0])

    def begin(self, epoch: int, limit: int | None) -> Iterator[tuple[list[Any], int]]:
        """Give the indices and the lap of each batch in an epoch, up to `limit` batches."""
        self._at_start = (self._generators.capture(), self._memory.values())
        self._first = self._first or {"epoch": epoch, "generators": self._at_start[0]}
        if self._stateful is not None:
            self._sampler_state = state_of(self._stateful)
        if self._options.cycle:
            return itertools.islice(self._laps(epoch), limit)
        if self._options.overfit:
            self._fixed = self._fixed or list(self._draw(0, 0, limit))
            return zip(self._fixed, itertools.repeat(0))
        return zip(self._draw(epoch, 0, limit), itertools.repeat(0))

    def state_dict(self) -> dict[str, Any]:
        first = self._first or {"epoch": None, "generators": self._generators.capture()}
        return {"first": first, "sampler": self._sampler_state}

    def count_from(self, state: dict[str, Any]) -> None:
        """Take over the samplers' first epoch, from which a later restart runs them again."""
        self._first = state["first"] if state["first"]["epoch"] is not None else None

    def resume(
        self, state: dict[str, Any], epoch: int | None, limit: int | None, earlier: "Order | None"
    ) -> None:
        """Bring the samplers to where they were when `epoch` began.

        `earlier` has run these very samplers, last in that epoch.
        """
        first = state["first"]
        self._generators.restore(first["generators"])
        if epoch is None:  # none has begun
            return
        self._first = first
        if self._stateful is not None and state["sampler"] is not None:
            self._stateful.load_state_dict(state["sampler"])
            return
        if earlier is not None and earlier._at_start is not None:
            self._generators.restore(earlier._at_start[0])
            self._memory.put_back(earlier._at_start[1])
            return
        remembers = self._generators or not self.stock
        ends = limit is not None or (self.length() is not None and not self._options.cycle)
        if remembers and ends:
            for past in range(first["epoch"], epoch):
                for _ in self.begin(past, limit):
                    pass

    def _laps(self, epoch: int) -> Iterator[tuple[list[Any], int]]:
        for lap in itertools.count():
            batches = zip(self._draw(epoch, lap, None), itertools.repeat(lap))
            if (first := next(batches, None)) is None:
                return
            yield from itertools.chain([first], batches)

    def _draw(self, epoch: int, lap: int, limit: int | None) -> Iterator[list[Any]]:
        seed = derive(self._options.seed, "order", epoch, lap)
        stream = SideStream(seed, torch_only=True) if self.stock else SealedStream(seed)
        before = self._generators.capture()
        try:
            with stream:
                set_epoch(self._samplers, epoch)
                # Evaluation may have put a sampler without padding in its place.
                now = [] if self._options.training else samplers_of(self._loader)
                source = iter((now or self._samplers)[0])
                if own := getattr(self._loader, "generator", None):  # as DataLoader would
                    torch.empty((), dtype=torch.int64).random_(generator=own)
            # A sampler of the user's may follow the model, so it is not asked before it is needed.
            chunk_size = 256 if self.stock else 1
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


class Listings:
    """The lists by which data sets name their samples. A restart may list them in another order."""

    def __init__(self, datasets: list[Any]) -> None:
        self._datasets = datasets
        self._contents: dict[str, int] = {}

    def state_dict(self) -> dict[str, tuple[int, int]]:
        """Give each list a checksum that ignores its order, and one of some items in order."""
        lists = self._lists()
        for name in lists.keys() - self._contents.keys():  # once, as it reads every item
            self._contents[name] = sum(zlib.crc32(repr(item).encode()) for item in lists[name])
        return {
            name: (self._contents[name], zlib.crc32(repr(items[:: len(items) // 256 + 1]).encode()))
            for name, items in lists.items()
        }

    def reordered_since(self, state: dict[str, tuple[int, int]]) -> bool:
        now = self.state_dict() if state else {}
        pairs = ((state[name], now[name]) for name in state.keys() & now.keys())
        return any(old[0] == new[0] and old[1] != new[1] for old, new in pairs)

    def _lists(self) -> dict[str, list[Any]]:
        found = {}
        for position, dataset in enumerate(self._datasets):
            for name, items in ({"": dataset} | getattr(dataset, "__dict__", {})).items():
                if type(items) is list and items and len(items) == size_of(dataset):
                    fields = items[0] if type(items[0]) is tuple else items[:1]
                    if all(isinstance(field, (str, int, PurePath)) for field in fields):
                        found[id(items)] = (f"{position} {name}", items)
        return dict(found.values())
