"""Data that can only be read from the front: iterables, iterators and foreign loaders."""

import contextlib
import copy
import math
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe
from tqdm import tqdm

from fitlib.data.feed import Batch, Feed, FeedOptions, has_state, layers, size_of
from fitlib.data.order import is_sharded, samplers_of, set_epoch
from fitlib.data.stand_ins import RandomStateInWorkers, Watched
from fitlib.data.workers import WorkerStart, has_workers, rebuild, stop_workers
from fitlib.process import seeds
from fitlib.process.seeds import PrivateGenerators, SideStream, derive
from fitlib_strategies.nested import tensors_in

__all__ = ["StreamedFeed"]

_BATCHING = ("batch_size", "drop_last", "collate_fn")


class StreamedFeed(Feed):
    """Reads an iterable on a random stream of its own, so that it can be read again.

    It is resumed through `state_dict` where there is one, and otherwise by replay. An iterable
    is the user's own shard. A foreign loader over a map-style data set is not: every rank reads
    all of it and keeps its turn.
    """

    kind = "StreamedFeed"

    def __init__(self, loader: Any, options: FeedOptions) -> None:
        super().__init__(options)
        self._loader: Any = loader
        self._source: Any = loader
        is_loader = isinstance(loader, DataLoader)
        dataset = loader.dataset if is_loader else loader
        self._workers = None
        if has_workers(loader):
            hooked = copy.copy(loader)
            if has_state(loader) and options.training:
                hooked.worker_init_fn = RandomStateInWorkers(loader.worker_init_fn)
            self._workers = WorkerStart(hooked, options.training)
        self._watched = None
        if type(loader) is DataLoader and _is_plain_iterable(dataset):
            self._watched = Watched(dataset)
            batching = {name: getattr(loader, name) for name in _BATCHING}
            self._source = rebuild(loader, self._watched, **batching)

        map_style = is_loader and not isinstance(dataset, IterableDataset)
        self.shared = map_style and options.shard and not is_sharded(loader)
        group = options.group
        self._rank, self._ranks = (group.rank, group.size) if self.shared else (0, 1)
        #: An iterator cannot start over: each epoch goes on where the last one stopped.
        self.one_shot = isinstance(loader, Iterator) and not isinstance(loader, IterableDataset)

        self._datasets = layers(dataset)
        here = [loader] if self._workers else [loader, *self._datasets]
        self._stateful = next(filter(has_state, here), None)
        self._generators = PrivateGenerators(*here, *samplers_of(loader))
        if self._ranks > 1:
            self._generators.restore(group.broadcast(self._generators.capture(), "the data order"))

        self._seed, self._stream = 0, SideStream(0)
        self._size: int | None = None
        self._iterator: Iterator[Any] | None = None
        self._generators_at_start: list[Any] = []
        self._ahead: tuple[Batch, dict[str, Any]] | None = None
        self._lap = self._read = self._taken = self._samples = 0
        self._ended = False
        #: A checksum of the epoch's first batch, once that is read.
        self.first_batch: int | None = None

    def full_length(self) -> int | None:
        length = size_of(self._loader)
        return None if length is None else math.ceil(length / self._ranks)

    def begin(self, epoch: int) -> None:
        goes_on = self.one_shot and self.epoch is not None
        self.epoch, self._taken, self._ended = epoch, 0, False
        if not goes_on:
            self._lap, self._ahead = 0, None
            self._generators_at_start = self._generators.capture()
            self._rewind()

    def take(self) -> Batch | None:
        if self._ahead is not None:
            batch: Batch | None = self._ahead[0]
            self._ahead = None
        else:
            batch = None if self.exhausted() else self._advance()
        if batch is not None:
            self._taken += 1
            if not self.options.cycle and self._size is not None and self._read >= self._size:
                self._end_at_stated_length()
        return batch

    def exhausted(self, peek: bool = False) -> bool:
        if self._ahead is None and peek and not self.exhausted():
            state = self.state_dict()
            if (batch := self._advance()) is not None:
                self._ahead = (batch, state)
        return self._ahead is None and (self._ended or self._taken == self.limit)

    def state_dict(self) -> dict[str, Any]:
        if self._ahead is not None:
            return self._ahead[1]
        state: dict[str, Any] = {
            "kind": self.kind,
            "epoch": self.epoch,
            "lap": self._lap,
            "read": self._read,
            "taken": self._taken,
            "samples": self._samples,
            "ended": self._ended,
            "drained": self._watched is not None and self._watched.drained,
            "shared": self.shared,
            "first_batch": self.first_batch,
            "generators_at_start": self._generators_at_start,
            "generators": self._generators.capture(),
        }
        if self._stateful is not None and self._iterator is not None:
            with self._stream:
                state["stream"] = seeds.capture()
                state["own"] = copy.deepcopy(self._stateful.state_dict())
        return state

    def resume(self, states: list[dict[str, Any]]) -> None:
        state, name = self._own_state(states), self.options.name
        if state is None:
            return
        if state["epoch"] is None:
            self._generators.restore(state["generators"])
            return
        resized = not state["shared"] and len(states) != self.options.group.size
        if resized:
            self._inexact(
                f"{name} does its own sharding, and the number of ranks has changed, so samples "
                "of this epoch may be skipped or repeated."
            )
        elif self._workers and self._stateful is None and any(map(has_state, self._datasets)):
            self._inexact(
                f"the state of {name}'s data set lives in its workers, so it is replayed instead. "
                "Use num_workers=0, or torchdata's StatefulDataLoader."
            )
        self._generators.restore(state["generators_at_start"])
        self.begin(state["epoch"])
        over = (state["ended"] or state["taken"] == self.limit) and not self.one_shot
        if "own" in state and self._stateful is not None and not resized:
            self._load_own_state(state, over)
        else:
            self._replay(state, over)
        self._taken, self._samples = state["taken"], state["samples"]
        self._ended, self.first_batch = state["ended"], state["first_batch"]

    def close(self) -> None:
        if self._workers is not None:
            self._workers.lift_shield()
            stop_workers(self._source, self._iterator)
        self._iterator = self._ahead = None

    def _load_own_state(self, state: dict[str, Any], over: bool) -> None:
        assert self._stateful is not None
        self._lap = state["lap"]
        self._rewind()
        self._read = state["read"]
        self._generators.restore(state["generators"])
        self._stateful.load_state_dict(state["own"])
        if not (over or state.get("drained")):
            self._start()
        else:  # its next `__iter__` belongs to the next pass
            self._iterator = iter(())
            if self._watched is not None:
                self._watched.drained = True
            if isinstance(self._stateful, DataLoader):
                # torchdata applies a state on first use, which must not be that next pass.
                if state["ended"]:
                    with self._starting():
                        self._loader.state_dict()
                else:
                    self._start()
                self._generators.restore(state["generators"])
        with self._stream:
            seeds.restore(state["stream"])

    def _replay(self, state: dict[str, Any], over: bool) -> None:
        # Of a finished epoch only the first batch is read again, to check it.
        goal = (0, min(state["read"], 1)) if over else (state["lap"], state["read"])
        with tqdm(
            desc=f"Replaying {self.options.name}",
            total=None if goal[0] else goal[1] // self._ranks,
            file=sys.stdout,
            disable=over or self.options.group.rank > 0,
            ncols=None if sys.stdout.isatty() else 0,
            mininterval=0.1 if sys.stdout.isatty() else 30,
        ) as bar:
            while (self._lap, self._read) < goal and self._advance() is not None:
                bar.update()
        if self.first_batch != state["first_batch"] or (self._lap, self._read) < goal:
            self._inexact(
                f"{self.options.name} gives other batches than it did before. Give it (or its "
                "data set) state_dict and load_state_dict."
            )
        if over:
            self._iterator = None
            self._generators.restore(state["generators"])

    def _rewind(self) -> None:
        epoch = 0 if self.one_shot or self.options.overfit else self.epoch or 0
        shard = 0 if self.shared else self.options.group.rank
        self._seed = derive(self.options.seed, "stream", epoch, self._lap, shard)
        self._stream, self._iterator = SideStream(self._seed), None
        self._size = size_of(self._loader)
        self._read = self._samples = 0
        set_epoch(samplers_of(self._loader), epoch)

    def _start(self) -> Iterator[Any]:
        source = self._source
        if self._watched is not None:
            self._watched.seed.fill_(self._seed)
            source.generator.manual_seed(self._seed)  # this gives `get_worker_info().seed`
        with self._starting():
            self._iterator = iter(source if isinstance(source, Iterable) else source())
        return self._iterator

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        workers = (
            self._workers.starting(self._source) if self._workers else contextlib.nullcontext()
        )
        with self._stream, workers:
            yield

    def _advance(self) -> Batch | None:
        """Read one batch for every rank that shares the loader, and return this rank's."""
        mine = None
        for taker in range(self._ranks):
            batch = self._next()
            if batch is None and self.options.cycle and self._read > 0:
                self._lap += 1
                self._rewind()
                batch = self._next()
            if batch is None:
                self._ended = True
                break
            if taker == self._rank:
                mine = batch
        return mine

    def _next(self) -> Batch | None:
        iterator = self._start() if self._iterator is None else self._iterator
        with self._stream:
            try:
                batch = Batch(next(iterator), lap=self._lap)
            except StopIteration:
                return None
        if self._read == self._lap == 0:
            self.first_batch = _checksum(batch.data)
        self._read += 1
        if self._workers is not None:
            self._samples += batch.samples()
        return batch

    def _end_at_stated_length(self) -> None:
        """End the epoch, also for an endless iterable whose `__len__` only marks its epochs."""
        assert self._size is not None
        loader = self._loader
        if self._workers is not None and loader.batch_size and not loader.drop_last:
            # Each worker may end on a short batch, which `len` does not allow for.
            more_to_come = self._samples < (size_of(loader.dataset) or 0)
            if more_to_come and self._read < self._size + loader.num_workers - 1:
                return
        if not self._ended and not self.one_shot:
            self._next()  # as a `for` loop would: an iterable may reset itself at its end
        self._ended = True


def _is_plain_iterable(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) and not isinstance(dataset, IterDataPipe)


def _checksum(data: Any) -> int:
    checksum = 0
    for tensor in tensors_in(data):
        if tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested:
            flat = tensor.detach().resolve_conj().reshape(-1)[:4096]
            packed = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
            checksum = zlib.crc32(packed.view(torch.uint8).numpy().tobytes(), checksum)
    return checksum
