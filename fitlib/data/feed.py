"""What the loops know about data."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fitlib.data.counting import count_samples
from fitlib_strategies import Group

#: A place in the data, as a checkpoint holds it.
State = dict[str, Any]


@dataclass(slots=True)
class Batch:
    data: Any
    #: The number of samples, once it is known.
    count: int | None = None
    #: How often the loader had ended before this batch. Only combined loaders start over.
    lap: int = 0
    #: Its samples' places in the data set, if that is read by index.
    indices: Any = None
    #: What the batch's mean loss is a mean of.
    weight: float = 1.0
    #: Whether it only keeps this rank in step with the others.
    filler: bool = False
    #: Its place in its window.
    position: int = 0

    def samples(self) -> int:
        if self.count is None:
            self.count = count_samples(self.data)
        return self.count


@dataclass(frozen=True)
class FeedOptions:
    """How to read a loader."""

    #: The loader's name in messages.
    name: str
    seed: int
    group: Group
    #: Training data is resumed, and its workers outlast signals.
    training: bool = False
    #: Whether fitlib shards the data that is not sharded already.
    shard: bool = True
    #: Whether every epoch holds the same batches.
    overfit: bool = False
    #: Whether the loader starts over when it ends.
    cycle: bool = False
    #: The epoch that is expected first, and the batches in a window.
    epoch: int = 0
    window: int = 1
    #: The batches of all ranks in a window, if that is fixed. Lengths and limits then count the
    #: batches of all ranks too, so that they mean the same on any number of ranks.
    per_update: int | None = None
    #: Outside `fit` a stream is read past its stated length. This names the argument to limit it.
    past_length: str | None = None
    #: Whether a pass puts the loader's own generators back, which training may share.
    traceless: bool = False
    #: All processes. Several of them may be one rank of `group`, and must then read alike.
    processes: Group = field(default_factory=Group)


class Obstacle(Exception):
    """Why a resume would skip or repeat samples. `Feed.resume` tells the other ranks of it."""

    def __init__(self, options: FeedOptions, reason: str) -> None:
        super().__init__(f"{options.name} {reason}")


def other_parts(options: FeedOptions, before: int) -> Obstacle:
    return Obstacle(
        options,
        f"gives each rank its own part, and the checkpoint's {before} rank(s) had other parts than "
        f"these {options.group.size}. Resume on as many ranks as before, or from an epoch's end.",
    )


class Feed(ABC):
    """This rank's share of one loader, an epoch at a time.

    All ranks build it, and call `begin` and `resume`, together.
    """

    #: Checkpoints tell feeds apart by it, so it stays as it is when a class is renamed.
    kind: ClassVar[str]

    def __init__(self, options: FeedOptions) -> None:
        self.options = options
        #: The most batches that an epoch has.
        self.limit: int | None = None
        #: The epoch that was last begun.
        self.epoch: int | None = None
        #: The `lap` of the latest batch that was dealt to any rank.
        self.lap = 0
        #: Whether it reads an iterator, which cannot start again.
        self.one_shot = False
        #: Whether all ranks deal from one order, as opposed to each having data of its own.
        self.shared = False
        #: The batches that are taken in a row. Workers load so many more during the steps.
        self.window = options.window
        #: The closed feed of the same loader object, if a second `fit` goes on from it.
        self.earlier: Feed | None = None

    @abstractmethod
    def full_length(self) -> int | None:
        """Count an epoch's batches without `limit`, if that is known."""

    @abstractmethod
    def begin(self, epoch: int) -> None:
        """Go to the start of an epoch."""

    @abstractmethod
    def take(self) -> Batch | None:
        """Return the next batch, or None if this rank has no more in this epoch."""

    @abstractmethod
    def exhausted(self, peek: bool = False) -> bool:
        """Say whether the epoch is known to be over. Only `peek` allows a read to find out."""

    @abstractmethod
    def mark(self) -> object:
        """Return what must be equal on all ranks if they really share one order."""

    @abstractmethod
    def state_dict(self) -> State:
        """Describe the place after the last batch taken. This must not change what comes next."""

    @abstractmethod
    def seek(self, state: State, states: list[State], over: bool, anew: bool) -> None:
        """Go to this rank's saved place, given those of all ranks too, or raise an `Obstacle`.

        `over` says that no more is taken from that epoch. `anew` asks for the epoch's start, and
        that no batch is read to get there.
        """

    @abstractmethod
    def close(self) -> None:
        """Stop the workers."""

    @abstractmethod
    def begin_window(self, size: int) -> None:
        """Note the place before so many batches are taken in a row."""

    @abstractmethod
    def give_up_window(self) -> None:
        """Have `state_dict` describe that place, as an error has come. No more may be taken."""

    def resume(self, states: list[State], under_way: int | None, anew: bool) -> None:
        """Bring all ranks to the saved place, or refuse. `under_way` is an epoch with data left."""
        reason = ""
        try:
            self.go_to(states, under_way is None or states[0]["epoch"] != under_way, anew)
        except Obstacle as obstacle:
            reason = str(obstacle)
        if reason := max(self.options.group.gather(reason, "the place in the data")):
            raise ValueError(
                f"This resume would skip or repeat samples: {reason} To read the interrupted "
                "epoch again from its start, pass Fitter(restart_epoch_on_resume=True)."
            )

    def go_to(self, states: list[State], over: bool, anew: bool) -> None:
        """Seek this rank's place, if the data is of the same kind as it was."""
        state = states[self.options.group.rank % len(states)]
        if state["kind"] == self.kind:
            self.seek(state, states, over, anew)
        elif not (over or anew):
            raise Obstacle(self.options, "is another kind of loader than the checkpoint's.")
        self.earlier = None

    def skip(self, batches: int) -> None:
        """Pass over an epoch's first batches, right after `begin`."""
        for _ in range(batches):
            self.take()

    def next_round(self) -> tuple[int, int] | None:
        """Count the samples of all ranks' next batches, and those ranks, if no talk is needed."""
        return None

    def length(self) -> int | None:
        """Count an epoch's batches. A stream with a limit may turn out to have fewer."""
        known = [count for count in (self.full_length(), self.limit) if count is not None]
        return min(known, default=None)

    def rounds(self) -> int | None:
        """Count an epoch's batches on the rank that has most, however `length` counts them."""
        length, per_update, ranks = self.length(), self.options.per_update, self.options.group.size
        if length is None or per_update is None:
            return length
        windows, rest = divmod(length, per_update)  # no round reaches beyond its window
        return windows * math.ceil(per_update / ranks) + math.ceil(rest / ranks)

    def _counted(self, batches: int | None) -> int | None:
        """Turn a number of the loader's own batches into a length."""
        if batches is None:
            return None
        if self.options.per_update is None:
            return math.ceil(batches / self._ranks)
        return batches * self.options.group.size // self._ranks

    @property
    def _own_limit(self) -> int | None:
        """`limit` as a number of the loader's own batches."""
        if self.limit is None or self.options.per_update is None:
            return self.limit and self.limit * self._ranks
        group = self.options.group
        return self.limit if self.shared else len(range(group.rank, self.limit, group.size))

    def _takers(self, dealt: int) -> int:
        """Count the ranks that the next round reaches, so many batches after a window's start."""
        if (per_update := self.options.per_update) is None:
            return self._ranks
        return min(self._ranks, per_update - dealt % per_update)

    @property
    def _ranks(self) -> int:
        """The number of ranks that the batches are dealt to."""
        return self.options.group.size if self.shared else 1


def require_one_order(options: FeedOptions, marks: list[Any]) -> None:
    if any(mark != marks[0] for mark in marks):
        raise ValueError(
            f"{options.name} began alike on all ranks but now differs from rank to rank, so "
            "sharding it would lose samples. Let it draw only from the global generators. If each "
            "rank has its own shard already, pass Fitter(use_distributed_sampler=False)."
        )
