"""What the loops know about data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fitlib_strategies import Group
from fitlib_strategies.nested import tensors_in

__all__ = ["Batch", "Feed", "FeedOptions", "count_samples"]


@dataclass(slots=True)
class Batch:
    data: Any
    #: The number of samples, once it is known.
    count: int | None = None
    #: How often the loader had ended before this batch. Only combined loaders start over.
    lap: int = 0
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


def count_samples(data: Any) -> int:
    """Return the leading dimension that all tensors share, or else 1."""
    sizes = {shape[0] for tensor in tensors_in(data) if (shape := tensor.shape)}
    return sizes.pop() if len(sizes) == 1 else 1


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
    #: Why a resume may not be exact, as feeds find out.
    resume_warnings: list[str] = field(default_factory=list)


class Feed(ABC):
    """This rank's share of one loader, an epoch at a time."""

    #: Checkpoints tell feeds apart by it, so it stays as it is when a class is renamed.
    kind: ClassVar[str]

    def __init__(self, options: FeedOptions) -> None:
        self.options = options
        #: The most batches that a rank takes in an epoch.
        self.limit: int | None = None
        #: The epoch that was last begun.
        self.epoch: int | None = None
        #: Whether all ranks deal from one order, as opposed to each having data of its own.
        self.shared = False

    @abstractmethod
    def full_length(self) -> int | None:
        """Count an epoch's batches on the rank that has most, without `limit`, if that is known."""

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
    def state_dict(self) -> dict[str, Any]:
        """Describe the place after the last batch taken. This must not change what comes next."""

    @abstractmethod
    def resume(self, states: list[dict[str, Any]]) -> None:
        """Go to a saved place, given the `state_dict` of every rank that there was."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers."""

    def skip(self, batches: int) -> None:
        """Pass over an epoch's first batches, right after `begin`."""
        for _ in range(batches):
            self.take()

    def next_round(self) -> tuple[int, int] | None:
        """Count the samples of all ranks' next batches, and those ranks, if no talk is needed."""
        return None

    def mark(self) -> object:
        """Return what must be equal on all ranks if they really share one order."""
        return None

    def length(self) -> int | None:
        """Count an epoch's batches. A stream with a limit may turn out to have fewer."""
        known = [count for count in (self.full_length(), self.limit) if count is not None]
        return min(known, default=None)

    def _inexact(self, reason: str) -> None:
        self.options.resume_warnings.append(reason)

    def _own_state(self, states: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Pick this rank's state, if the data is of the same kind as it was."""
        state = states[self.options.group.rank % len(states)]
        if state["kind"] == self.kind:
            return state
        self._inexact(f"{self.options.name} is another kind of loader now, and starts anew.")
        return None


def require_one_order(options: FeedOptions, marks: list[Any]) -> None:
    if any(mark != marks[0] for mark in marks):
        raise ValueError(
            f"{options.name} differs from rank to rank, so sharding it would lose samples. Build "
            "the same loader on all ranks. If each rank has its own shard already, pass "
            "Fitter(use_distributed_sampler=False)."
        )


def has_state(thing: object) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


def size_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def layers(dataset: Any) -> list[Any]:
    """List a data set and those that it wraps, as `Subset` and `ConcatDataset` do."""
    attributes = getattr(dataset, "__dict__", {})
    inner = [attributes["dataset"]] if attributes.get("dataset") is not None else []
    if isinstance(attributes.get("datasets"), (list, tuple)):
        inner += attributes["datasets"]
    return [dataset, *(layer for child in inner if child is not dataset for layer in layers(child))]
