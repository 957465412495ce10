"""Map-style data: DataLoaders over data sets with indices, and lists of batches."""

import contextlib
import copy
import dataclasses
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, DistributedSampler

from fitlib.data.checksums import checksum
from fitlib.data.counting import count_samples
from fitlib.data.feed import Batch, Feed, FeedOptions, Obstacle, State, other_parts
from fitlib.data.order import Listings, Order, Place, is_stock
from fitlib.data.parts import has_state, layers, parts_of, samplers_of, size_of, state_of
from fitlib.data.sharing import Reading, begin_evaluation, compare_ranks
from fitlib.data.stand_ins import Fetch, Ticket
from fitlib.data.workers import Workers, has_workers, loader_for
from fitlib.process.console import warn
from fitlib.process.seeds import PrivateGenerators, Scratch, derive


class _Round(NamedTuple):
    """One batch for every rank."""

    #: This rank's. The last round of an epoch, or of a window, may not reach every rank.
    ticket: Ticket | None
    lap: int
    end: Place
    #: The indices of all the ranks that get a batch.
    dealt: list[list[Any]]
    last_lap: int


class _Loaded(NamedTuple):
    """What this rank's workers have done, up to the last batch that was taken."""

    #: In this epoch. The workers take turns, so this tells whose turn it is.
    batches: int
    #: By worker, its pickled copy of the data sets' states, once loading has changed those.
    states: dict[int, bytes]


class _Tickets:
    """The sampler of a rebuilt loader. Persistent workers keep it, so its contents are replaced."""

    rounds: Iterator[_Round] = iter(())
    #: The workers that leave out their first turn, as they had it before a resume.
    idle = 0

    def __iter__(self) -> Iterator[Ticket | None]:
        return itertools.chain([None] * self.idle, (r.ticket for r in self.rounds if r.ticket))


class IndexedFeed(Feed):
    """Rank r of W takes batches r, r + W, ... of one order, and can start anywhere in it."""

    kind = "IndexedFeed"

    def __init__(self, loader: Any, options: FeedOptions) -> None:
        strided = options.per_update is not None and _strided_order(loader) is not None
        if strided and samplers_of(loader)[-1].num_replicas == options.group.size:
            # Its batches would hold other samples on another number of ranks.
            loader, options = _unstrided(loader), dataclasses.replace(options, shard=True)
        super().__init__(options)
        self._loader = loader
        self.shared = compare_ranks(loader, options) is not Reading.OWN
        self._order = Order(loader, options)
        self._place, self._loaded = Place(), _Loaded(0, {})
        self._before_window: tuple[Place, _Loaded, list[Any]] = (self._place, self._loaded, [])
        self._rounds: Iterator[_Round] = iter(())
        self._next: _Round | None = None
        self._pass = contextlib.ExitStack()

        self._fetch = fetch = Fetch(loader) if isinstance(loader, DataLoader) else None
        datasets = [] if fetch is None else layers(loader.dataset)
        self._listings, self._stateful = Listings(datasets), list(filter(has_state, datasets))
        draws = fetch is not None and fetch.random
        parts = parts_of(loader.dataset, loader.collate_fn) if draws else []
        self._generators = PrivateGenerators(*parts)
        self._scratch = Scratch() if draws else contextlib.nullcontext()
        self._tickets = _Tickets()
        self._workers: Workers | None = None
        self._iterator: Iterator[Any] | None = None
        if fetch is not None and (loader.num_workers or loader.pin_memory):
            rebuilt = loader_for(fetch, loader, sampler=self._tickets)
            self._workers = Workers(rebuilt, options.training)
            if has_workers(loader) and options.training:
                # A checkpoint holds the workers' states, but not what their generators have drawn.
                fetch.in_workers, fetch.salt = self._stateful, checksum(self._generators.capture())

    def full_length(self) -> int | None:
        return self._counted(self._order.length())

    def begin(self, epoch: int) -> None:
        self._pass.close()
        if (used := self._used_order(epoch)) is not None:
            self._order.resume(used.state_dict(), epoch, self._own_limit, used)
        self.earlier = None
        if not self.options.training:
            loaders = [] if self._fetch is None else [self._loader]
            begin_evaluation(loaders, self.options, self._generators, epoch, self._pass)
        persistent = self._workers is not None and self._loader.persistent_workers
        self._loaded = _Loaded(0, self._loaded.states if persistent else {})
        self._open(epoch, 0)

    def take(self) -> Batch | None:
        current, batch = self._next, None
        if current is not None:
            if current.ticket is not None:
                data, count = self._load(current.ticket)
                batch = Batch(data, count, current.lap, current.ticket[0])
            self._place, self.lap = current.end, current.last_lap
            self._next = next(self._rounds, None)
        if self._next is None:
            self._iterator = None
            self._pass.close()
        return batch

    def begin_window(self, size: int) -> None:
        drawn = self._generators.each and self._generators.capture()
        self.window, self._before_window = size, (self._place, self._loaded, drawn)

    def give_up_window(self) -> None:
        self._place, self._loaded, drawn = self._before_window
        self._generators.restore(drawn)

    def skip(self, batches: int) -> None:
        for _ in range(batches):
            if self._next is not None:
                self._place, self._next = self._next.end, next(self._rounds, None)
                next(self._tickets.rounds, None)

    def exhausted(self, peek: bool = False) -> bool:
        return self._next is None

    def next_round(self) -> tuple[int, int] | None:
        if not self.shared or (self._fetch is not None and not self._fetch.keeps_all):
            return None
        dealt = [] if self._next is None else self._next.dealt
        if self._fetch is None:
            return sum(count_samples(self._loader[index]) for (index,) in dealt), len(dealt)
        return sum(map(len, dealt)), len(dealt)

    def mark(self) -> object:
        return (self._place, self.next_round()) if self.shared else None

    def state_dict(self) -> State:
        return {
            "kind": self.kind,
            "epoch": self.epoch,
            "shared": self.shared,
            **self._place._asdict(),
            "order": self._order.state_dict(),
            "strided": _strided_order(self._loader),
            "listings": self._listings.state_dict(),
            "datasets": list(map(state_of, self._stateful)),
            "generators": self._generators.capture(),
            "salt": None if self._fetch is None else self._fetch.salt,
            "loaded": self._loaded.batches,
            "in_workers": {i: pickle.loads(each) for i, each in self._loaded.states.items()},
        }

    def seek(self, state: State, states: list[State], over: bool, anew: bool) -> None:
        in_workers = {i: pickle.dumps(each) for i, each in state.get("in_workers", {}).items()}
        self._loaded = _Loaded(state.get("loaded", 0), in_workers)
        if over and self.earlier is not None:  # its parts are there already, or were edited since
            self._order.count_from(state["order"])
            return
        for dataset, saved in zip(self._stateful, state["datasets"], strict=False):
            dataset.load_state_dict(saved)
        self._generators.restore(state.get("generators", []))
        if self._fetch is not None and None not in (self._fetch.salt, state.get("salt")):
            self._fetch.salt = state["salt"]
        epoch = state["epoch"]
        self._order.resume(state["order"], epoch, self._own_limit, self._used_order(epoch))
        if epoch is None or (anew and not over):
            return
        before, group = len(states), self.options.group
        was_whole, is_whole = state["shared"] or before == 1, self.shared or group.size == 1
        if was_whole == is_whole and (is_whole or before == group.size):
            self._open(epoch, state["samples"])
            self._check_order(state, over)
        elif state.get("strided") and state["strided"] == _strided_order(self._loader):
            # The ranks had, and have, every n-th sample of one order.
            done = sum(each["samples"] for each in ([state] if was_whole else states))
            self._open(epoch, done if is_whole else len(range(group.rank, done, group.size)))
        elif over:
            self._open(epoch, state["samples"])
        else:
            raise other_parts(self.options, before)

    def close(self) -> None:
        self._pass.close()
        if self._workers is not None:
            self._workers.close(self._iterator)
        self._iterator = self._next = None
        self._rounds = self._tickets.rounds = iter(())

    def _used_order(self, epoch: int | None) -> Order | None:
        """Return the order by which an earlier `fit` has begun this epoch on the same samplers."""
        feed = self.earlier
        return feed._order if isinstance(feed, IndexedFeed) and feed.epoch == epoch else None

    def _check_order(self, state: State, over: bool) -> None:
        """Make sure that the samples which a resume has skipped are those that were used."""
        if not over and self._listings.reordered_since(state.get("listings", {})):
            raise Obstacle(
                self.options,
                "has a data set that lists its samples in another order than before. Sort what "
                "you list from a set or a folder, or give it state_dict and load_state_dict.",
            )
        if self._place != (state["samples"], state["checksum"]):
            obstacle = Obstacle(
                self.options,
                "gives another order of samples than it did before. If its data is the same, its "
                "sampler needs state_dict and load_state_dict.",
            )
            if not over:
                raise obstacle
            if self._place.samples == state["samples"]:
                warn(f"This resume skips and repeats no sample, but {obstacle}")

    def _open(self, epoch: int, samples: int) -> None:
        """Begin an epoch's order, and skip so many samples of it."""
        self.epoch, self._place, self._iterator = epoch, Place(), None
        order = self._order.begin(epoch, self._own_limit)
        for indices, lap in order if samples else ():
            missing = samples - self._place.samples
            self._place = self._place.after(indices[:missing])
            if len(indices) > missing:  # the batch size has changed
                order = itertools.chain([(indices[missing:], lap)], order)
            if len(indices) >= missing:
                break
        self._before_window = self._place, self._loaded, []
        shard = 0 if self.shared else self.options.group.rank
        seed = derive(self.options.seed, "batch", epoch, shard)
        self._rounds = self._deal(order, self._place, seed)
        if self._workers is not None:
            self._rounds, self._tickets.rounds = itertools.tee(self._rounds)
        self._next = next(self._rounds, None)

    def _deal(
        self, order: Iterator[tuple[list[Any], int]], place: Place, seed: int
    ) -> Iterator[_Round]:
        """Deal out an order. A batch's seed depends on its place alone, not on who loads it."""
        if self._ranks == 1:
            for indices, lap in order:
                start, place = place.samples, place.after(indices)
                yield _Round((indices, (seed, start)), lap, place, [indices], lap)
            return
        done = 0
        while dealt := list(itertools.islice(order, self._takers(done))):
            done += len(dealt)
            mine: tuple[Ticket | None, int] = (None, 0)
            for taker, (indices, lap) in enumerate(dealt):
                if taker == self.options.group.rank:
                    mine = ((indices, (seed, place.samples)), lap)
                place = place.after(indices)
            yield _Round(*mine, place, [indices for indices, _ in dealt], lap)

    def _load(self, ticket: Ticket) -> tuple[Any, int | None]:
        if self._fetch is None:
            return self._loader[ticket[0][0]], None
        if self._workers is None and not self._fetch.random:  # the quickest way, for tensors
            return self._fetch.load(*ticket)
        with self._scratch:
            if self._workers is None:
                return self._fetch.load(*ticket)
            return self._receive(self._workers, self._fetch)

    def _receive(self, workers: Workers, fetch: Fetch) -> tuple[Any, int | None]:
        """Take the next batch from the workers, which go on from where `_loaded` says they were."""
        batches, states = self._loaded
        turn = batches % max(self._loader.num_workers, 1)
        if self._iterator is None:
            seed = derive(self.options.seed, "workers", self.epoch or 0, self.options.group.rank)
            fetch.states, self._tickets.idle = dict(states), turn
            workers.loader.generator.manual_seed(seed)  # this gives `get_worker_info().seed`
            self._iterator = workers.start(self.window)
            for _ in range(turn):
                next(self._iterator)
        data, count, state = next(self._iterator)
        self._loaded = _Loaded(batches + 1, states if state is None else states | {turn: state})
        return data, count


def _strided_order(loader: Any) -> tuple[Any, ...] | None:
    """Name the order that torch's DistributedSampler takes every n-th sample from."""
    sampler = (samplers_of(loader) or [None])[-1]
    if type(sampler) is not DistributedSampler or not is_stock(samplers_of(loader)):
        return None
    return size_of(sampler.dataset), sampler.shuffle, sampler.seed


def _unstrided(loader: "DataLoader[Any]") -> "DataLoader[Any]":
    """Copy a loader, with the whole order of its DistributedSampler in that one's place."""
    loader, old = copy.copy(loader), samplers_of(loader)[-1]
    whole = DistributedSampler[Any](old.dataset, 1, 0, old.shuffle, old.seed)
    if (batches := copy.copy(loader.batch_sampler)) is not None:
        vars(batches)["sampler"] = whole
    vars(loader).update(sampler=whole, batch_sampler=batches)
    return loader
