"""Read a stream one pass at a time, in a way that can be repeated and taken up again."""

import contextlib
import copy
import math
import multiprocessing
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, default_collate

from fitlib.data import libraries, parts
from fitlib.data.checksums import checksum
from fitlib.data.counting import count_samples
from fitlib.data.feed import Batch, FeedOptions
from fitlib.data.order import set_epoch
from fitlib.data.parts import has_state, samplers_of, size_of, state_of
from fitlib.data.stand_ins import Batches
from fitlib.data.worker_streams import AT_PASS_START, AT_WORKER_START, NOW, UNDECIDED, WorkerStreams
from fitlib.data.workers import Workers, has_workers, loader_for, signals_held_back, will_start
from fitlib.process import seeds
from fitlib.process.seeds import PrivateGenerators, SealedStream, SideStream

_END = object()
#: What a stream's parts hold: their "generators" and "values" (see `Memory`). Within a pass of
#: training, also the state of the random "stream", and the loader's "own" `state_dict` or else
#: those of its "inner" data sets, with their "attributes".
Snapshot = dict[str, Any]


class Reader:
    """Runs the user's iterable on a random stream of its own, and counts what it gives."""

    def __init__(self, loader: Any, options: FeedOptions) -> None:
        self.loader, self._options = loader, options
        self._is_loader = isinstance(loader, DataLoader)
        dataset = loader.dataset if self._is_loader else loader
        self.map_style = self._is_loader and not isinstance(dataset, IterableDataset)
        #: An iterator cannot start over: each epoch goes on where the last one stopped.
        self.one_shot = isinstance(loader, Iterator) and not isinstance(loader, IterableDataset)
        self._source, self._batches = loader, None
        if parts.is_plain(loader) and not isinstance(dataset, IterDataPipe):
            self._source = self._batches = Batches(loader)
            if loader.num_workers or loader.pin_memory:
                self._source = loader_for(self._batches, loader)

        self._parts = parts.parts_of(loader)
        #: The loader itself if it is a DataLoader, and those that it wraps.
        self.loaders = [part for part in self._parts if isinstance(part, DataLoader)]
        self.pipelines = libraries.Pipelines(self._parts, options.shard)
        self._shards = libraries.Shards(self._parts)
        here = [loader] if has_workers(loader) else [loader, *parts.layers(dataset)]
        self.memory = parts.Memory([*here, *samplers_of(loader), *self._parts])
        self._built, self._passes = self.memory.values(), 0
        self._carry_over = parts.CarryOver(loader, self.memory)
        #: The values of `memory` that passes change, and that checkpoints therefore hold.
        self._changed: set[tuple[str, str]] = set()
        # The state of a part below these would lack what lies in between, such as a buffer.
        outermost = here[: 2 if self._batches is not None else 1]
        self._stateful = next(filter(has_state, outermost), None)
        self._datasets = [each for each in here if has_state(each) and each is not loader]
        self._datasets += [loader] if has_state(loader) and not self._is_loader else []

        self._workers: list[tuple[Workers, WorkerStreams]] = []
        for each in filter(has_workers, self.loaders):
            reseeds = each.persistent_workers or (each is loader and self._batches is not None)
            streams = WorkerStreams(reseeds, saved=each is self._stateful and options.training)
            started = self._source if each is loader else each
            self._workers.append((Workers(started, options.training, streams), streams))
        #: Whether the first batch comes while each worker waits after its own first one.
        self.workers_can_wait = self._batches is not None or libraries.is_torchdata(loader)
        self._children = set(multiprocessing.active_children())

        self._stream, self._own_seed, self._aligned = SealedStream(0), 0, PrivateGenerators()
        self._iterator: Iterator[Any] | None = None
        #: The item that `look` has fetched.
        self._next: list[Any] = []
        self._is_later_pass = False
        #: Whether it has gone on beyond its stated length.
        self.endless = False
        #: An epoch that began under a release which did not tell streams their epoch.
        self._untold: int | None = None
        #: The batches that are taken in a row.
        self.in_a_row = 1
        #: The pass's stated length, and its batches and samples so far.
        self.size: int | None = None
        self.read = self.samples = 0
        #: The batches that each worker has given, and those counts when the batch size changed.
        self._by_worker: list[int] = []
        self._earlier_sizes: list[tuple[int, list[int]]] = []

    # Reading

    def rewind(self, epoch: int, lap: int, seed: int, common_seed: int) -> None:
        """Prepare a pass. `common_seed` is for the shuffles of WebDataset."""
        self._stream, self._iterator, self._next = SealedStream(seed), None, []
        self.size, self.read, self.samples = size_of(self.loader), 0, 0
        self._by_worker = [0] * (self.loader.num_workers if has_workers(self.loader) else 1)
        self._earlier_sizes = []
        if self._batches is not None:
            self._batches.earlier = []
        self._passes += 1
        if self._passes > 1:
            libraries.forget_loaded_places(self._parts)
        for each in {id(each): each for each in (self.loader, *self.loaders)}.values():
            set_epoch(samplers_of(each), epoch)
        told = self._options.training and epoch != self._untold
        if told:
            streams = [part for part in self._parts if isinstance(part, IterableDataset)]
            inner = [stream for stream in reversed(streams) if stream is not self.loader]
            set_epoch([*inner, self.loader], epoch)
        self.pipelines.set_pass(common_seed, epoch + (lap << 16) if told else 0)
        self._is_later_pass = told and (epoch, lap) != (0, 0)
        for workers, in_workers in self._workers:
            in_workers.seed.fill_(seed)
            in_workers.renews.fill_(self._is_later_pass and workers.loader.persistent_workers)
        if self._batches is not None and self._source is not self._batches:
            self._source.generator.manual_seed(seed)  # this gives `get_worker_info().seed`

    def part_ways(self, seed: int, positions: list[int], in_workers: bool) -> None:
        """Draw from this seed after the pass's first batch, unless it is 0.

        That holds for the global generators, and for the private ones at these positions.
        """
        chosen = [each for i, each in enumerate(self.memory.generators.each) if i in positions]
        aligned = PrivateGenerators(*libraries.drawn_from(chosen, self._parts))
        self._own_seed, self._aligned = seed, aligned
        for _, streams in self._workers:
            streams.own_seed.fill_(seed if in_workers else 0)
            streams.aligned = aligned

    def look(self) -> list[Any]:
        """Return a pass's first batch in a list, or an empty one, and leave it to be read."""
        (item,) = self._next = self._next or [self._fetch()]
        return [] if item is _END else [item if self._batches is None else item[0]]

    def next(self) -> Batch | None:
        item = self._next.pop() if self._next else self._fetch()
        if item is _END:
            return None
        if self._batches is not None:
            data, count, given, worker = item
        else:
            data, (count, given), worker = item, self._count(item), 0
        if self.read == 0 and self._own_seed:
            self._stream = SealedStream(self._own_seed)
            self._aligned.seed(self._own_seed)
        self.read += 1
        self.samples += given
        self._by_worker[worker] += 1
        return Batch(data, count)

    def at_stated_end(self) -> bool:
        """Whether the pass has given all that the loader's `__len__` says."""
        if self.size is None or self.read < self.size:
            return False
        loader = self.loader
        if has_workers(loader) and loader.batch_size and not (loader.drop_last or self.map_style):
            # Each worker may end on a short batch, which `len` does not allow for.
            more_to_come = self.samples < (size_of(loader.dataset) or 0)
            return not (more_to_come and self.read < self.size + loader.num_workers - 1)
        return True

    def gave_all_samples(self) -> bool:
        """Whether this pass has given as many samples as a map-style data set has."""
        return self.map_style and self.samples >= (size_of(self.loader.dataset) or math.inf)

    def finish(self) -> None:
        """Ask once more, as a `for` loop would, since an iterable may reset itself at its end."""
        if not (self.one_shot or self.endless):
            before = self.memory.capture()
            self.endless = self._fetch() is not _END
            if self.endless:  # its next pass may go on from here
                self.memory.restore(before)

    def abandon(self, start: Snapshot) -> None:
        """Undo a pass of which only the first batch was looked at, but no edit since."""
        self._stop_workers()
        now, changes = self.memory.values(), self._carry_over.changes
        values = {key: old for key, (old, new) in changes.items() if now.get(key) == new}
        self.memory.restore((start["generators"], values))
        self._iterator, self._next, self._passes = None, [], 0

    def close(self) -> None:
        """Stop the workers. An iterator that needs none stays, for a second `fit` to go on with."""
        self._stop_workers(for_good=True)
        self.pipelines.remove()
        libraries.forget_loaded_places(self._parts if self._passes > 1 else [])
        hidden_workers = set(multiprocessing.active_children()) - self._children
        if self._workers or hidden_workers or not self._options.training:
            self._iterator, self._next = None, []
        self._children = set()

    @property
    def is_open(self) -> bool:
        return self._iterator is not None or self.one_shot

    @property
    def keeps_position(self) -> bool:
        return self._kept_in_workers or (self._carry_over.is_kept and not self.one_shot)

    @property
    def _kept_in_workers(self) -> bool:
        return any(w.loader.persistent_workers and s.keeps_position for w, s in self._workers)

    def _stop_workers(self, for_good: bool = False) -> None:
        for workers, streams in self._workers:
            if streams.own_seed == UNDECIDED:
                streams.own_seed.zero_()
            (workers.close if for_good else workers.stop)(self._iterator)

    def _fetch(self) -> Any:
        if self._iterator is not None:
            with self._stream:
                return next(self._iterator, _END)
        # A generator starts its workers only when it is read.
        with self._carry_over.first_read(), self._starting():
            if self._is_later_pass and self.map_style and will_start(self.loader):
                # That start draws a seed which later passes do not, ahead of the sampler's.
                with self.memory.preserved(), SideStream(0):
                    self._open()
            return next(self._open(), _END)

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        with self._stream, contextlib.ExitStack() as stack:
            for workers, _ in self._workers:
                stack.enter_context(workers.starting(self.in_a_row))
            yield

    def _open(self) -> Iterator[Any]:
        with signals_held_back(source := self._source):
            self._iterator = iter(source if isinstance(source, Iterable) else source())
        return self._iterator

    def _count(self, data: Any) -> tuple[int | None, int]:
        """Count the samples in a foreign loader's batch, and those that were read for it."""
        if not (self._is_loader and self.loader.batch_size):
            return None, 1
        given = self.loader.batch_size
        if (left := (self._total() or 0) - self.samples) > 0 and self.map_style:
            given = min(given, left)
        stacked = self.loader.collate_fn is default_collate and not self.map_style
        count = count_samples(data, None if stacked and count_samples(data) < given else given)
        return count, given if self.map_style else count

    def _total(self) -> int | None:
        return size_of(self.loader.sampler if self.map_style else self.loader.dataset)

    # Saving and restoring

    def outline(self) -> int:
        """Sum up the numbers and listings in the parts. Ranks that were built alike agree in it."""
        return checksum(list(self._built.values()))

    def shuffles(self) -> tuple[list[Any], list[Any]]:
        """Return what libraries drew when the stream was built, which may differ by process."""
        return self.pipelines.seeds, self._shards.order

    def adopt_shuffles(self, shuffles: tuple[list[Any], list[Any]]) -> None:
        if len(shuffles[0]) == len(self.pipelines.seeds):
            self.pipelines.seeds = list(shuffles[0])
        self._shards.rearrange(shuffles[1])

    def capture(self) -> Snapshot:
        """Describe what the parts hold now. It serves the pass under way, and the next one."""
        generators, values = self.memory.capture()
        snapshot: Snapshot = {"generators": generators, "values": values}
        if self._iterator is None or not self._options.training:
            return snapshot
        with self._stream:
            snapshot["stream"] = seeds.capture()
            own = None if self._stateful is None else state_of(self._stateful)
            if libraries.state_is_whole(self.loader, self._parts, own):
                if self._stateful is not None:
                    snapshot["own"] = own
                else:
                    snapshot["inner"] = [state_of(d) for d in self._datasets]
                snapshot["attributes"] = list(map(parts.plain_attributes, self._datasets))
        return snapshot

    def for_checkpoint(self, start: Snapshot) -> dict[str, Any]:
        """Describe the place, given the `capture` from the epoch's start."""
        now = self.capture()
        for values in (now["values"], start["values"]):
            self._changed |= parts.changed_by_passes(self._built, values, self._passes)
        now, start = (
            each | {"values": {k: v for k, v in each["values"].items() if k in self._changed}}
            for each in (now, start)
        )
        size = getattr(self.loader, "batch_size", None) if self._is_loader else None
        drained = self._batches is not None and self._batches.drained
        return now | {
            "start": start,
            "read": self.read,
            "samples": self.samples,
            "batch_sizes": [*self._earlier_sizes, (size, list(self._by_worker))],
            "drained": drained or libraries.has_drained(self.loader, now.get("own")),
            "endless": self.endless,
            "passes": self._passes,
            "untold": self._untold,
            "counters": [streams.counters.clone() for _, streams in self._workers],
            "kept_in_workers": self._kept_in_workers,
            "shuffles": self.shuffles(),
        }

    def take_over(self, state: dict[str, Any], over: bool, replays_all: bool) -> None:
        """Take from a checkpoint what lasts for the whole run."""
        self._untold = state.get("untold", state["epoch"])
        self._changed = set(state.get("values", ()))
        self._passes, self.endless = state.get("passes", 0) + 1, state.get("endless", False)
        saved = state.get("counters", ())
        moment = AT_WORKER_START if replays_all else NOW if over else AT_PASS_START
        for (workers, streams), counters in zip(self._workers, saved, strict=False):
            if workers.loader.persistent_workers:  # those that count passes, as in this process
                counts = counters[moment]
                streams.counters[AT_WORKER_START] = counts * (counts < self._passes)
        if "shuffles" in state:
            self.adopt_shuffles(state["shuffles"])
        libraries.forget_loaded_places(self._parts)
        if libraries.is_torchdata(self.loader):  # the data module may have loaded one
            self.loader.load_state_dict({})

    def can_load(self, snapshot: Snapshot) -> bool:
        """Whether the stream's own state in there holds the whole place, so no replay is needed."""
        has_own = "own" in snapshot and self._stateful is not None
        return has_own and libraries.state_is_whole(self.loader, self._parts, snapshot["own"])

    def restore_between_passes(self, snapshot: Snapshot, states: bool = True) -> None:
        """Bring the parts to where a pass left them, so that the next one is as it would be."""
        self.memory.restore((snapshot["generators"], snapshot.get("values", {})))
        if not states:
            return
        before = list(map(parts.attributes_of, self._datasets))
        for dataset, state in zip(self._datasets, snapshot.get("inner", ()), strict=False):
            dataset.load_state_dict(copy.deepcopy(state))
        if self._stateful is not None and self.can_load(snapshot):
            self._stateful.load_state_dict(copy.deepcopy(snapshot["own"]))
            self._iterator = iter(())
            if libraries.is_torchdata(self.loader):
                # It applies a state on first use, which must not be the next pass.
                with self._starting():
                    self.loader.state_dict() if snapshot.get("ended", True) else self._open()
        attributes = snapshot.get("attributes", ())
        for dataset, unloaded, saved in zip(self._datasets, before, attributes, strict=False):
            parts.cancel_pending_start(dataset, unloaded, saved)
        libraries.forget_loaded_places(self._parts)
        self.memory.generators.restore(snapshot["generators"])

    def load(self, state: dict[str, Any]) -> None:
        """Go to a place in the pass that `rewind` has prepared, through the stream's own state."""
        assert self._stateful is not None
        if state.get("drained") or state["ended"]:
            self.restore_between_passes(state)
            self._next = [_END]
            if self._batches is not None:
                self._batches.drained = True
        else:
            self._stateful.load_state_dict(copy.deepcopy(state["own"]))
            with self._starting():
                self._open()
        self.memory.generators.restore(state["generators"])
        with self._stream:
            seeds.restore(state["stream"])
        self.read, self.samples = state["read"], state["samples"]
        if sizes := state.get("batch_sizes"):
            self._by_worker = list(sizes[-1][1])

    def allow_for_batch_sizes(self, state: dict[str, Any], replays: bool) -> None:
        """Read up to the saved place in batches of the sizes that they had."""
        sizes = list(state.get("batch_sizes", ()))
        now = self.loader.batch_size if self._is_loader else None
        if sizes and sizes[-1][0] == now:
            sizes.pop()
        if not now or not sizes or any(not s or len(c) != len(self._by_worker) for s, c in sizes):
            return
        self._earlier_sizes = sizes
        if replays and self._batches is not None:
            self._batches.earlier = sizes
        if self.size is not None and (total := self._total()) is not None:
            rounding = math.floor if self.loader.drop_last else math.ceil
            self.size = state["read"] + rounding((total - state["samples"]) / now)
