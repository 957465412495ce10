"""Data that can only be read from the front: iterables, iterators and foreign loaders."""

import contextlib
import math
import shutil
import sys
from typing import Any

from tqdm import tqdm

from fitlib.data.checksums import checksum, checksum_of_tensors, checksums
from fitlib.data.feed import Batch, Feed, FeedOptions, Obstacle, State, other_parts
from fitlib.data.parts import Edits, size_of
from fitlib.data.reader import Reader
from fitlib.data.sharing import Reading, ambiguous, begin_evaluation, compare_ranks
from fitlib.data.worker_streams import UNDECIDED
from fitlib.data.workers import has_workers
from fitlib.process.seeds import derive

_PURPOSE = "a comparison of the ranks' first batches"
_WATCHED_BATCHES = 64


class StreamedFeed(Feed):
    """Shards a stream that all ranks read alike: each reads all of it, and keeps its turn.

    The ranks start a pass with the same seed. If their first batches differ, the stream is each
    rank's own, and goes on with that rank's seed. A resume goes through `state_dict` where that
    holds the whole place, and otherwise replays the epoch and checks what it gets.
    """

    kind = "StreamedFeed"

    def __init__(self, loader: Any, options: FeedOptions) -> None:
        super().__init__(options)
        self._reader = reader = Reader(loader, options)
        self.one_shot = reader.one_shot
        group = options.group
        reading = Reading.ALIKE if options.shard and not reader.pipelines.splits else Reading.OWN
        if reader.map_style:
            reading = compare_ranks(loader, options)
        #: Whether a pass starts with one seed on all ranks.
        self._alike = reading is not Reading.OWN
        #: Whether the ranks' batches may differ, though the stream is shared.
        self._noisy = reading is Reading.NOISY
        self._edits: Edits | None = None
        #: Whether `shared` is settled. If not, the ranks' first batches will settle it.
        self._decided = group.size == 1 or reading is not Reading.ALIKE
        self.shared = self._alike and (self._decided or reader.map_style)
        #: By position, the generators that the ranks took from rank 0.
        self._aligned: list[int] = []
        #: Whether the workers keep the common seed in this epoch, as they could not wait.
        self._blind = False

        self._pass = contextlib.ExitStack()
        #: What the stream's parts held when this epoch began.
        self._start: State = {}
        #: The generators before the first epoch, and each earlier epoch's number, batches and end.
        self._origin: list[Any] = []
        self._history: list[tuple[int, int, bool]] = []
        #: A `state_dict` that stands for the place until the next epoch begins.
        self._restored: State | None = None
        #: The epoch whose pass is open. Looking at the first batch opens one before `begin`.
        self._opened: int | None = None
        #: A batch that a peek has read, and the `state_dict` from before it.
        self._ahead: tuple[Batch | None, State] | None = None
        self._dealt = self._checksum = 0
        #: The batches of this epoch that were dealt before a resume, and so before its windows.
        self._dealt_before = 0
        self._before_window: Any = None
        self._first_batch: int | None = None
        self._ended = False
        self._mark: object = None

        if group.size > 1 and self._alike:
            self._align()
            sized = all(group.gather(size_of(loader) is not None, _PURPOSE))
            if sized and not reader.map_style:  # schedules need this rank's length now
                self._open(options.epoch, early=not self.one_shot)
                if options.traceless or not self._decided:
                    self._abandon()
            self._edits = Edits(loader) if options.training or sized else None

    def full_length(self) -> int | None:
        return self._counted(size_of(self._reader.loader))

    def begin(self, epoch: int) -> None:
        goes_on = self.one_shot and self._opened is not None
        in_hand = self.epoch is None and self._opened == epoch
        if not goes_on and (not in_hand or (self._edits is not None and self._edits.any())):
            self._abandon()
            earlier = self.earlier
            if isinstance(earlier, StreamedFeed) and earlier.epoch == epoch and not self.one_shot:
                self._reader.restore_between_passes(earlier._start)
            self._open(epoch)
        self.epoch, self._ended, self._restored = epoch, False, None
        self._dealt, self._dealt_before, self._before_window = 0, 0, None

    def take(self) -> Batch | None:
        # A stream that the steps add to, as to a replay buffer, holds no samples to lose.
        is_early = self._dealt < _WATCHED_BATCHES * self._ranks
        watched = self._edits if self.shared and is_early else None
        if watched is not None and self._dealt and watched.any():
            self._noisy = True
        if self._ahead is not None:
            (batch, _), self._ahead = self._ahead, None
        else:
            batch = None if self.exhausted() else self._advance()
        self._mark = (self._reader.read, self._checksum)
        if watched is not None:
            watched.forget()
        if self.exhausted():
            self._pass.close()
            if self._alike and not self.shared and self._reader.gave_all_samples():
                raise ambiguous(self.options, "Let it draw only from the global generators")
        return batch

    def exhausted(self, peek: bool = False) -> bool:
        if self._ahead is None and peek and not self.exhausted():
            state, dealt = self.state_dict(), self._dealt
            batch = self._advance()
            if self._dealt > dealt:
                self._ahead = (batch, state)
        if self._ahead is not None:
            return False
        return self._ended or ((limit := self._own_limit) is not None and self._dealt >= limit)

    def begin_window(self, size: int) -> None:
        place = (self.lap, self._reader.read, self._reader.samples, self._dealt, self._checksum)
        self.window, self._before_window = size, (self._ahead, place)

    def give_up_window(self) -> None:
        self._ahead, place = self._before_window or (self._ahead, None)
        if self._ahead is None and place is not None:
            state = self.state_dict()
            # The stream's own state has moved on, unless workers have given nothing since.
            if place[:2] != (self.lap, self._reader.read) or not has_workers(self._reader.loader):
                state = _without(state, "own", "inner", "drained")
            keys = ("lap", "read", "samples", "dealt", "checksum")
            self._restored = state | dict(zip(keys, place, strict=True)) | {"ended": False}

    def skip(self, batches: int) -> None:
        if not (self.one_shot and self.earlier is not None):  # or it is past them already
            super().skip(batches)
        self.earlier = None

    def mark(self) -> object:
        return self._mark if self.shared and not self._noisy else None

    def state_dict(self) -> State:
        if self._ahead is not None:
            return self._ahead[1]
        if self._restored is not None:
            return self._restored
        state = self._reader.for_checkpoint(self._start or self._reader.capture())
        at_start = state["start"] if self.epoch is None else {}
        return (state | at_start) | {
            "kind": self.kind,
            "epoch": self.epoch,
            "lap": self.lap,
            "dealt": self._dealt,
            "taken": math.ceil(self._dealt / self._ranks),
            "start": _without(state["start"], "generators"),
            "generators_at_start": state["start"]["generators"],
            "ended": self._ended,
            "shared": self.shared,
            "decided": self._decided,
            "alike": self._alike,
            "noisy": self._noisy,
            "aligned": self._aligned,
            "blind": self._blind,
            "first_batch": self._first_batch,
            "checksum": self._checksum,
            "history": self._history_to_replay(state),
        }

    def seek(self, state: State, states: list[State], over: bool, anew: bool) -> None:
        before, reader = len(states), self._reader
        if (over or self.one_shot or not anew) and self._take_over_earlier(state, over):
            return
        self._abandon()
        ranks = self.options.group.size
        whole = state["shared"] or before == 1  # whether one rank's place is that of all
        state = states[0] if whole and before != ranks else state
        # An iterator, or a stream whose epochs go on from each other, is read up to its place even
        # if that is an epoch's end.
        is_there = over and self.earlier is not None and not state.get("kept_in_workers")
        history = None if is_there else state.get("history")
        goes_back = self.one_shot or history is not None
        needs_place = state["epoch"] is not None and not anew and (goes_back or not over)
        if before == ranks and state.get("decided", needs_place) and self._alike:
            self.shared, self._decided = state["shared"], True
            self._alike = bool(state.get("alike", self.shared or ranks == 1))
            self._aligned, self._noisy = list(state.get("aligned", ())), state.get("noisy", False)
        # Whether these ranks have the same parts of the stream as those that saved the place.
        fits = (self._alike or ranks == 1) if whole else before == ranks
        # A stream that was cut short may go on from there in the next epoch.
        goes_on = over and not anew and not state["ended"] and reader.can_load(state)
        if not fits and (needs_place or goes_on):
            raise other_parts(self.options, before)
        reader.take_over(state, over, replays_all=needs_place and history is not None)
        start = state.get("start", {}) | {"generators": state["generators_at_start"]}
        if needs_place:
            if before != ranks:
                self.shared, self._decided = self._alike, True
            reader.endless &= history is None  # or it reads past a stated length once again
            self._replay_history(*history or (start["generators"], []))
            self._go_to(state, start, before)
            return
        # What is left is a place between two passes: the saved epoch's end, or its start.
        if not fits:
            state, start = (_without(each, "own", "inner") for each in (state, start))
        snapshot = state if over or state["epoch"] is None else start
        if not (over and self.earlier is not None):  # or the parts are there already
            reader.restore_between_passes(snapshot)
        self._start = {"values": {}} | _without(snapshot, "start", "counters")
        verdict = {"shared": self.shared, "decided": self._decided, "alike": self._alike}
        if over:
            self._restored, self.epoch, self._ended = state | verdict, state["epoch"], True

    def close(self) -> None:
        self._pass.close()
        self._reader.close()

    # Opening a pass

    def _align(self) -> None:
        """Give all ranks the generators of rank 0, unless their parts were built to differ."""
        group, reader = self.options.group, self._reader
        generators = reader.memory.generators
        mine = (generators.capture(), reader.shuffles(), reader.outline())
        ranks = group.gather(mine, _PURPOSE)
        reader.adopt_shuffles(ranks[0][1])
        if reader.map_style or len({outline for *_, outline in ranks}) == 1:
            each_generator = zip(*(map(checksum, states) for states, *_ in ranks), strict=False)
            self._aligned = [i for i, sums in enumerate(each_generator) if len(set(sums)) > 1]
            generators.restore(ranks[0][0])

    def _open(self, epoch: int, early: bool = False) -> None:
        """Start an epoch's first pass, and find out whose the stream is, if that is still open."""
        reader = self._reader
        self._pass.close()
        if not self.options.training:
            generators = reader.memory.generators
            begin_evaluation(reader.loaders, self.options, generators, epoch, self._pass)
        if self._opened is not None or not self._start:  # or a resume has just put it there
            self._start = reader.capture() | {"ended": self._ended}
        if self._opened is None:
            self._origin, self._history = self._start["generators"], []
        elif self.options.training and not self.options.cycle:
            self._history.append((self._opened, reader.read, self._ended))
        self._opened, self._ahead = epoch, None
        self.lap = self._checksum = 0
        self._blind = not self._decided and not reader.workers_can_wait
        self._rewind()
        if self._decided:
            return
        try:
            first = list(map(checksums, reader.look()))
        except Exception:
            if not early:
                raise
            first = []  # it may need what a hook provides
        ranks = self.options.group.gather((first, reader.size), _PURPOSE)
        if all(batch for batch, _ in ranks) or not early:
            self.shared, self._decided = all(each == ranks[0] for each in ranks), True
            self._part_ways()

    def _abandon(self) -> None:
        """Undo the look at the first batch that building the feed took."""
        if self._opened is not None and self.epoch is None and not self.one_shot:
            self._pass.close()
            self._reader.abandon(self._start)
            self._opened, self._start = None, {}

    def _seed(self, rank: int) -> tuple[int, int]:
        epoch = 0 if self.one_shot or self.options.overfit else self._opened or 0
        return epoch, derive(self.options.seed, "stream", epoch, self.lap, rank)

    def _rewind(self) -> None:
        reader = self._reader
        reader.in_a_row = self.window * (self._ranks if self._decided else self.options.group.size)
        epoch, seed = self._seed(0 if self._alike else self.options.group.rank)
        reader.rewind(epoch, self.lap, seed, self._seed(0)[1] if reader.pipelines.splits else seed)
        self._part_ways()

    def _part_ways(self) -> None:
        """Give a rank whose stream is its own another seed for all after the first batch."""
        rank, seed = self.options.group.rank, 0
        if rank and self._alike and not (self._decided and self.shared):
            seed = self._seed(rank)[1] if self._decided else UNDECIDED
        self._reader.part_ways(seed, self._aligned, in_workers=not self._blind)

    # Reading

    def _advance(self) -> Batch | None:
        """Read one batch for every rank that shares the stream, and return this rank's."""
        mine, reader, options = None, self._reader, self.options
        reader.in_a_row = self.window * self._ranks
        for taker in range(self._takers(self._dealt - self._dealt_before)):
            if self.exhausted():
                break
            if (batch := self._next()) is None:
                self._ended = True
                break
            self._dealt += 1
            if not self.shared or taker == options.group.rank:
                mine = batch
            if options.past_length is not None:
                self._require_an_end(options.past_length)
            elif not options.cycle and reader.at_stated_end():
                reader.finish()
                self._ended = True
        return mine

    def _next(self) -> Batch | None:
        reader = self._reader
        batch = reader.next()
        if batch is None and self.options.cycle and reader.read > 0:
            self.lap += 1
            self._rewind()
            batch = reader.next()
        if batch is not None:
            batch.lap = self.lap
            if self.options.training and (self.lap, reader.read) == (0, 1):
                self._first_batch = checksum_of_tensors(batch.data)
            if self.options.training or self._ranks > 1:
                self._checksum = checksum(batch.data, self._checksum)
        return batch

    def _require_an_end(self, argument: str) -> None:
        size, read = self._reader.size, self._reader.read
        if size is not None and self.limit is None and read > max(10 * size, size + 100):
            raise ValueError(
                f"{self.options.name} states a length of {size} batches, but has given {read} and "
                f"may never end. Set Fitter({argument}=...) to a number of batches, or correct "
                "its __len__."
            )

    # Resuming

    def _take_over_earlier(self, state: State, over: bool) -> bool:
        """Go on with the very iterator of the last `fit`, if that is still at the saved place."""
        earlier = self.earlier
        if not isinstance(earlier, StreamedFeed) or not earlier._reader.is_open:
            return False
        keys, there = ("epoch", "lap", "read"), earlier.state_dict()
        goes_on = self.one_shot or earlier._reader.keeps_position or not over
        if any(there[key] != state[key] for key in keys) or not goes_on:
            return False
        self._reader.close()
        kept = {name: vars(self)[name] for name in ("options", "limit", "window")}
        vars(self).update(vars(earlier) | kept)
        self._dealt_before = there["dealt"]
        return True

    def _go_to(self, state: State, start: State, before: int) -> None:
        """Load or replay up to a place within an epoch, which `before` ranks have saved."""
        reader, loads = self._reader, self._reader.can_load(state) and not self.one_shot
        reader.restore_between_passes(start, states=not loads)
        self._start, self._blind = {"values": {}} | start, state.get("blind", False)
        in_hand = self._opened is not None  # an iterator's first batch
        self._opened = self.epoch = state["epoch"]
        self.lap = state["lap"] if loads else 0
        if not in_hand:
            self._rewind()
        reader.allow_for_batch_sizes(state, replays=not loads and state["lap"] == 0)
        resized = before != self.options.group.size
        if loads:
            reader.load(state)
        elif not self._replay(state):
            hint = " If it gives each rank its own part, resume on as many ranks as before."
            raise Obstacle(
                self.options,
                "gives other batches than it did before. Give it (or its data set) state_dict and "
                f"load_state_dict, or let it draw only from the global generators.{hint * resized}",
            )
        elif state["ended"]:
            reader.finish()
        self._checksum = state.get("checksum", self._checksum)
        self._first_batch = state["first_batch"]
        self._ended, self._mark = state["ended"], None
        self._dealt = state.get("dealt", state["taken"] * (before if self.shared else 1))
        self._dealt_before = self._dealt
        if resized and loads and self._ranks > 1 and not self._noisy:
            self.exhausted(peek=True)
            if len(set(self.options.group.gather(self._checksum, _PURPOSE))) > 1:
                raise other_parts(self.options, before)

    def _history_to_replay(self, state: State) -> tuple[Any, Any] | None:
        """Return the earlier epochs if only reading them again leads to this place."""
        ends = [ended for *_, ended in self._history] + [self._ended or not self.exhausted()]
        goes_on = (self._reader.endless or not all(ends)) and self._reader.keeps_position
        needed = goes_on and not ("own" in state or state.get("inner") or self.options.cycle)
        return (self._origin, list(self._history)) if needed else None

    def _replay_history(self, origin: list[Any], history: list[tuple[int, int, bool]]) -> None:
        reader = self._reader
        self._origin, self._history = origin, list(history)
        reader.memory.generators.restore(origin)
        for epoch, batches, ended in history:
            self._opened = epoch
            self._rewind()
            for _ in range(batches):
                reader.next()
            if ended:
                reader.finish()
            self._opened = None

    def _replay(self, state: State) -> bool:
        """Read up to the saved place, and say whether the batches were the same."""
        reader, goal = self._reader, (state["lap"], state["read"])
        with tqdm(
            desc=f"Replaying {self.options.name}",
            total=None if goal[0] else goal[1],
            file=sys.stdout,
            disable=self.options.group.rank > 0,
            nrows=2,  # a terminal may report a size of 0
            ncols=shutil.get_terminal_size().columns - 1 if sys.stdout.isatty() else 0,
            mininterval=0.1 if sys.stdout.isatty() else 30,
        ) as bar:
            while (self.lap, reader.read) < goal:
                if self._next() is None or self._first_batch != state["first_batch"]:
                    return False
                bar.update()
        return bool(state.get("checksum", self._checksum) == self._checksum)


def _without(state: State, *keys: str) -> State:
    return {key: value for key, value in state.items() if key not in keys}
