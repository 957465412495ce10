"""Map-style data: DataLoaders over data sets with indices, and lists of batches."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data import DataLoader

from fitlib.data.feed import (
    Batch,
    Feed,
    FeedOptions,
    count_samples,
    has_state,
    layers,
    require_one_order,
)
from fitlib.data.order import Order, Place, is_sharded, samplers_of
from fitlib.data.workers import WorkerStart, Wrapper, has_workers, rebuild, stop_workers
from fitlib.process.console import warn
from fitlib.process.seeds import PrivateGenerators, SideStream, derive, seed_host

__all__ = ["IndexedFeed"]

_DRAW_NOTHING = (list, data.TensorDataset, data.Subset, data.ConcatDataset)
_Ticket = tuple[list[Any], tuple[int, int]]


class _Round(NamedTuple):
    """One batch for every rank."""

    #: This rank's. The last round of an epoch may not reach every rank.
    indices: list[Any] | None
    #: The epoch's seed and the batch's place in it, from which the batch's own seed is derived.
    seed: tuple[int, int]
    lap: int
    end: Place
    #: The indices of all the ranks that get a batch.
    dealt: list[list[Any]]


def _deal(
    order: Iterator[tuple[list[Any], int]], place: Place, seed: int, rank: int, ranks: int
) -> Iterator[_Round]:
    """Deal out an order. A batch's seed depends on its place alone, not on who loads it."""
    if ranks == 1:
        for indices, lap in order:
            start, place = place.samples, place.after(indices)
            yield _Round(indices, (seed, start), lap, place, [indices])
    while dealt := list(itertools.islice(order, ranks)):
        mine: tuple[list[Any] | None, tuple[int, int], int] = (None, (0, 0), 0)
        for taker, (indices, lap) in enumerate(dealt):
            if taker == rank:
                mine = (indices, (seed, place.samples), lap)
            place = place.after(indices)
        yield _Round(*mine, place, [indices for indices, _ in dealt])


class _Fetch(Wrapper, data.Dataset[Any]):
    """Loads one batch with the generators seeded for it, in whichever process that happens."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self.dataset: Any = loader.dataset
        self.collate: Callable[[Any], Any] = loader.collate_fn
        self.batched = loader.batch_sampler is not None
        self.random = not (
            self.collate in (data.default_collate, data.default_convert)
            and all(type(layer) in _DRAW_NOTHING for layer in layers(self.dataset))
        )

    def __getitem__(self, ticket: _Ticket) -> Any:
        indices, seed = ticket
        if self.random:
            seed_host(derive(*seed))
        try:
            if not self.batched:
                return self.collate(self.dataset[indices[0]])
            if fetch_many := getattr(self.dataset, "__getitems__", None):
                return self.collate(fetch_many(indices))
            return self.collate([self.dataset[index] for index in indices])
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(f"The data set raised StopIteration for {indices}.") from error


class _Tickets:
    """The sampler of a rebuilt loader. Persistent workers keep it, so its contents are replaced."""

    rounds: Iterator[_Round] = iter(())

    def __iter__(self) -> Iterator[_Ticket]:
        return ((each.indices, each.seed) for each in self.rounds if each.indices is not None)


def _warn_of_padding(loader: Any, name: str) -> None:
    for sampler in samplers_of(loader):
        if isinstance(sampler, data.DistributedSampler) and sampler.total_size != len(
            loader.dataset
        ):
            warn(
                f"The DistributedSampler of {name} gives {sampler.total_size} samples in place of "
                f"{len(loader.dataset)}, so results will be off. Leave the sampler out, "
                "and every sample counts once."
            )


def _unchanged(batch: Any) -> Any:
    return batch


class IndexedFeed(Feed):
    """Rank r of W takes batches r, r + W, ... of one order, and can start anywhere in it."""

    kind = "IndexedFeed"

    def __init__(self, loader: Any, options: FeedOptions) -> None:
        super().__init__(options)
        self._loader = loader
        self._order = Order(loader, options)
        group = options.group
        self.shared = options.shard and not is_sharded(loader)
        self._rank, self._ranks = (group.rank, group.size) if self.shared else (0, 1)
        if self._ranks > 1:
            require_one_order(options, group.gather(self._order.length(), "the data's length"))
            self._order.agree()
        elif not options.training:
            _warn_of_padding(loader, options.name)
        self._place = Place()
        self._rounds: Iterator[_Round] = iter(())
        self._next: _Round | None = None

        is_loader = isinstance(loader, DataLoader)
        self._fetch = _Fetch(loader) if is_loader else None
        self._datasets = layers(loader.dataset) if is_loader else []
        self._workers = WorkerStart(loader, options.training) if has_workers(loader) else None
        draws = self._fetch is not None and self._fetch.random
        self._stream = SideStream(0) if draws else contextlib.nullcontext()
        self._direct = is_loader and not (draws or self._workers or loader.pin_memory)
        self._tickets = _Tickets()
        self._rebuilt: DataLoader[Any] | None = None
        self._loaded: Iterator[Any] | None = None

    def full_length(self) -> int | None:
        length = self._order.length()
        return None if length is None else math.ceil(length / self._ranks)

    def begin(self, epoch: int) -> None:
        self._open(epoch, Place())

    def take(self) -> Batch | None:
        current = self._next
        if current is None:
            return None
        batch = None
        if current.indices is not None:
            count = len(current.indices) if self._order.batched else None
            batch = Batch(self._load(current.indices, current.seed), count, current.lap)
        self._place, self._next = current.end, next(self._rounds, None)
        if self._next is None:
            self._loaded = None
        return batch

    def skip(self, batches: int) -> None:
        for _ in range(batches):
            if self._next is not None:
                self._place, self._next = self._next.end, next(self._rounds, None)
                next(self._tickets.rounds, None)

    def exhausted(self, peek: bool = False) -> bool:
        return self._next is None

    def next_round(self) -> tuple[int, int] | None:
        if not self.shared or (self._fetch is not None and not self._order.batched):
            return None
        dealt = [] if self._next is None else self._next.dealt
        if self._fetch is None:
            return sum(count_samples(self._loader[index]) for (index,) in dealt), len(dealt)
        return sum(map(len, dealt)), len(dealt)

    def mark(self) -> object:
        return (self._place, self.next_round()) if self.shared else None

    def state_dict(self) -> dict[str, Any]:
        stateful = self._stateful_datasets()
        return {
            "kind": self.kind,
            "epoch": self.epoch,
            "shared": self.shared,
            **self._place._asdict(),
            "order": self._order.state_dict(),
            "datasets": [copy.deepcopy(dataset.state_dict()) for dataset in stateful],
        }

    def resume(self, states: list[dict[str, Any]]) -> None:
        state, name = self._own_state(states), self.options.name
        if state is None:
            return
        for dataset, saved in zip(self._stateful_datasets(), state["datasets"], strict=False):
            dataset.load_state_dict(saved)
        if self._workers is not None and any(map(has_state, self._datasets)):
            self._inexact(
                f"the state of {name}'s data set lives in its workers. "
                "Use num_workers=0, or torchdata's StatefulDataLoader."
            )
        elif not self._stateful_datasets() and PrivateGenerators(*self._datasets):
            self._inexact(
                f"{name}'s data set has a random generator of its own. Draw from the global "
                "generators, or give the data set state_dict and load_state_dict."
            )
        place = Place(state["samples"], state["checksum"])
        if not state["shared"] and len(states) != self.options.group.size:
            self._inexact(f"{name} does its own sharding, and the number of ranks has changed.")
            place = Place(sum(each["samples"] for each in states) // self.options.group.size)
        self._order.resume(state["order"], state["epoch"], self._total_limit())
        if state["epoch"] is not None:
            self._open(state["epoch"], place)
        if self._place != place:
            self._inexact(
                f"{name} gives another order of samples than it did before, so some may be "
                "skipped or repeated in this epoch. If its data is the same, its sampler needs "
                "state_dict and load_state_dict."
            )

    def close(self) -> None:
        if self._workers is not None:
            self._workers.lift_shield()
        if self._rebuilt is not None:
            stop_workers(self._rebuilt, self._loaded)
        self._loaded = self._rebuilt = self._next = None
        self._rounds = self._tickets.rounds = iter(())

    def _stateful_datasets(self) -> list[Any]:
        return [] if self._workers else list(filter(has_state, self._datasets))

    def _total_limit(self) -> int | None:
        return None if self.limit is None else self.limit * self._ranks

    def _open(self, epoch: int, start: Place) -> None:
        self.epoch, self._place, self._loaded = epoch, Place(), None
        order = self._order.begin(epoch, self._total_limit())
        while (missing := start.samples - self._place.samples) > 0:
            indices, lap = next(order, (None, 0))
            if indices is None:
                break
            self._place = self._place.after(indices[:missing])
            if len(indices) > missing:  # the batch size has changed
                order = itertools.chain([(indices[missing:], lap)], order)
        shard = 0 if self.shared else self.options.group.rank
        seed = derive(self.options.seed, "batch", epoch, shard)
        self._rounds = _deal(order, self._place, seed, self._rank, self._ranks)
        if self._workers is not None or getattr(self._loader, "pin_memory", False):
            self._rounds, self._tickets.rounds = itertools.tee(self._rounds)
        self._next = next(self._rounds, None)

    def _load(self, indices: list[Any], seed: tuple[int, int]) -> Any:
        if self._fetch is None:
            return self._loader[indices[0]]
        if self._direct:
            return self._fetch[indices, seed]
        with self._stream:
            if self._workers is None and not self._loader.pin_memory:
                return self._fetch[indices, seed]
            if self._loaded is None:
                self._loaded = self._start_loader()
            return next(self._loaded)

    def _start_loader(self) -> Iterator[Any]:
        if self._rebuilt is None:
            self._rebuilt = rebuild(
                self._loader,
                self._fetch,
                sampler=self._tickets,
                batch_size=None,
                collate_fn=_unchanged,
            )
        # This gives `get_worker_info().seed`.
        seed = derive(self.options.seed, "workers", self.epoch or 0, self.options.group.rank)
        self._rebuilt.generator.manual_seed(seed)
        if self._workers is None:
            return iter(self._rebuilt)
        with self._workers.starting(self._rebuilt):
            return iter(self._rebuilt)
