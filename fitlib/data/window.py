"""The batches of one update, and what the ranks agree about them beforehand."""

from collections.abc import Callable
from dataclasses import dataclass

from fitlib.console import warn
from fitlib.data.feed import Batch, Feed
from fitlib.data.streamed import StreamedFeed
from fitlib_strategies.nested import map_tensors

__all__ = ["Window", "next_window"]


@dataclass(slots=True)
class Window:
    #: This rank's batches.
    batches: list[Batch]
    #: The weight of each round, which is the first batch of every rank, then the second, ...
    round_weights: list[float]
    #: The number of ranks that have a batch of their own in each round.
    round_ranks: list[int]
    #: Whether the epoch is known to end here.
    last: bool

    @property
    def weight(self) -> float:
        return sum(self.round_weights)


def next_window(feed: Feed, size: int, weigh: Callable[[Batch], float], fill: bool) -> Window:
    """Fetch up to `size` batches. With `fill`, every rank gets as many as any rank has."""
    batches: list[Batch] = []
    while len(batches) < size and (batch := feed.take()) is not None:
        batch.weight = weigh(batch)
        batches.append(batch)
    weights = [batch.weight for batch in batches]
    group = feed.reading.group
    if group.size == 1:
        return Window(batches, weights, [1] * len(batches), feed.exhausted())

    padding = [0.0] * (size - len(batches))
    mine = [*weights, *padding, *[1.0] * len(batches), *padding, float(not feed.exhausted())]
    *sums, unfinished = group.sum(mine, f"the next batch of {feed.reading.name}")
    ranks = [int(count) for count in sums[size:] if count]
    if fill:
        for position, count in enumerate(ranks):
            if count < group.size:
                _lend(feed, batches, position)
    return Window(batches, sums[: len(ranks)], ranks, not unfinished)


def _lend(feed: Feed, batches: list[Batch], position: int) -> None:
    """Copy a batch of this round to the ranks that have none."""
    group, purpose = feed.reading.group, "a filler batch"
    has_one = position < len(batches) and not batches[position].filler
    lender = group.gather(has_one, purpose).index(True)
    offer = batches[position].data if group.rank == lender else None
    # A copy, or a slice would be sent with all the tensor that it is a part of.
    data = group.broadcast(map_tensors(offer, lambda t: t.to("cpu", copy=True)), purpose, lender)
    if not has_one:
        batches.append(Batch(data, weight=0.0, filler=True))


def warn_if_ranks_read_the_same(feed: Feed) -> None:
    """Compare the first batch of a stream across ranks, once that is read."""
    group = feed.reading.group
    if group.size > 1 and isinstance(feed, StreamedFeed) and not feed.shared:
        first = group.gather(feed.first_batch, "the first batch")
        if first[0] and len(set(first)) == 1:
            warn(
                f"All {group.size} ranks read the same first batch from {feed.reading.name}. "
                "An iterable is not sharded for you: give each rank its part, using "
                "fitter.global_rank and fitter.world_size."
            )
