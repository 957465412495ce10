"""The batches of one update, and what the ranks agree about them beforehand."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fitlib.data.feed import Batch, Feed
from fitlib_strategies.nested import map_tensors

T = TypeVar("T")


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


def next_window(
    feed: Feed, size: int, weigh: Callable[[Batch], float], fill: bool, mine: int | None = None
) -> Window:
    """Fetch up to `size` rounds, of which only the first `mine` may reach this rank.

    With `fill`, every rank gets as many batches as any rank has.
    """
    group = feed.options.group
    feed.begin_window(size)
    batches: list[Batch] = []
    foreseen, foresees = [], group.size > 1 and weigh is Batch.samples
    while len(batches) < (size if mine is None else mine):
        if foresees:
            foreseen.append(feed.next_round())
        if (batch := feed.take()) is None:
            break
        batch.weight, batch.position = weigh(batch), len(batches)
        batches.append(batch)

    if group.size == 1:
        return Window(batches, [b.weight for b in batches], [1] * len(batches), feed.exhausted())
    if not foreseen or foreseen[0] is None:
        window = _ask_other_ranks(feed, batches, size)
    else:
        rounds = [each for each in foreseen if each is not None and each[1]]
        window = Window(batches, [r[0] for r in rounds], [r[1] for r in rounds], feed.exhausted())
    for position, count in enumerate(window.round_ranks if fill else ()):
        if count < group.size:
            _lend(feed, batches, position)
    return window


def next_fixed_window(feed: Feed, done: int, weigh: Callable[[Batch], float], fill: bool) -> Window:
    """Fetch the `per_update` batches of all ranks that follow the epoch's first `done` rounds.

    A shared feed ends a round where the window ends. Ranks that each have data of their own take
    turns at leaving a round out, so that they run out together.
    """
    total, group = feed.options.per_update or 0, feed.options.group
    size = math.ceil(total / group.size)
    for number in itertools.count(done // size):
        mine = len(range((group.rank - number * total) % group.size, total, group.size))
        window = next_window(feed, size, weigh, fill, None if feed.shared else mine)
        if window.round_weights or window.last or feed.shared:
            break  # or else only ranks that have run out had their turn
    return window


def in_loader_order(ranks: Sequence[Sequence[T]]) -> list[T]:
    """Undo the dealing, given each rank's results by batch: rank r of W had r, r + W, ..."""
    rounds = range(max(map(len, ranks)))
    return [results[i] for i in rounds for results in ranks if i < len(results)]


def _ask_other_ranks(feed: Feed, batches: list[Batch], size: int) -> Window:
    padding = [0.0] * (size - len(batches))
    weights, present = [batch.weight for batch in batches], [1.0] * len(batches)
    mine = [*weights, *padding, *present, *padding, float(not feed.exhausted())]
    *sums, unfinished = feed.options.group.sum(mine, f"the next batch of {feed.options.name}")
    ranks = [int(count) for count in sums[size:] if count]
    return Window(batches, sums[: len(ranks)], ranks, not unfinished)


def _lend(feed: Feed, batches: list[Batch], position: int) -> None:
    """Copy a batch of this round to the ranks that have none."""
    group, purpose = feed.options.group, "a filler batch"
    has_one = position < len(batches) and not batches[position].filler
    lender = group.gather(has_one, purpose).index(True)
    offer = batches[position].data if group.rank == lender else None
    # A copy, or a slice would be sent with all the tensor that it is a part of.
    data = group.broadcast(map_tensors(offer, lambda t: t.to("cpu", copy=True)), purpose, lender)
    if not has_one:
        batches.append(Batch(data, weight=0.0, filler=True, position=position))
