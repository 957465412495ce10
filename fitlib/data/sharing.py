"""Whether the ranks read the same map-style data, or each its own part."""

import copy
import enum
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

from fitlib.data.checksums import checksum, checksums
from fitlib.data.feed import FeedOptions
from fitlib.data.order import Order, is_stock, set_epoch
from fitlib.data.parts import layers, left_as_found, samplers_of, size_of
from fitlib.data.stand_ins import Fetch
from fitlib.data.workers import Workers, has_workers, loader_for
from fitlib.process.seeds import PrivateGenerators, Scratch, SealedStream, derive

_PURPOSE = "a comparison of the ranks' data"
_SEARCH_SECONDS = 10


class Reading(enum.Enum):
    """How the ranks read a loader: each its own part, or all the same samples."""

    OWN = enum.auto()
    ALIKE = enum.auto()
    #: The samples are the same, but seeding does not make all their fields repeat.
    NOISY = enum.auto()


def compare_ranks(loader: Any, options: FeedOptions) -> Reading:
    """Seed the ranks alike, and compare their first indices and what those load.

    Samplers that turn out to read alike keep the generators of rank 0.
    """
    group, samplers = options.group, samplers_of(loader)
    generators = PrivateGenerators(*samplers, loader)
    if options.processes.size > group.size:  # those that work on the same batches draw alike
        offers = options.processes.gather((group.rank, generators.capture()), _PURPOSE)
        generators.restore(next(state for rank, state in offers if rank == group.rank))
    if not options.shard:
        return Reading.OWN
    if group.size == 1:
        return Reading.ALIKE
    if not _same(options, [each.rank for each in samplers if _is_distributed(each)]):
        return Reading.OWN
    own = generators.capture()
    generators.restore(group.broadcast(own, _PURPOSE))
    dataset = loader.dataset if isinstance(loader, DataLoader) else loader
    first, size = _indices(loader, options, 2), size_of(dataset)
    probes = first[:1] or ([[0]] if size else [])
    if probes and size and all(type(index) is int and index < size for index in probes[0]):
        probes.append([size // 2, size - 1][: len(probes[0])])

    subsets = [checksum(list(each.indices)) for each in layers(dataset) if type(each) is Subset]
    reading = Reading.OWN
    if _same(options, (size, subsets)):
        reading = _compare_contents(loader, options, group.broadcast(probes, _PURPOSE))
    length = size_of(samplers[0] if samplers else loader)
    if reading is Reading.OWN:
        _refuse_overlap(loader, options, size or 0)
    elif not _same(options, (length, checksum(first))):
        reading = Reading.OWN
        _refuse_other_order(loader, options, length)
    if reading is Reading.OWN:
        generators.restore(own)
    return reading


def _same(options: FeedOptions, value: Any) -> bool:
    return all(each == value for each in options.group.gather(value, _PURPOSE))


def _is_distributed(sampler: Any) -> bool:
    return hasattr(sampler, "num_replicas") and hasattr(sampler, "rank")


def _indices(loader: Any, options: FeedOptions, batches: int) -> list[list[Any]]:
    """Draw the first batches' indices from a copy of the sampler, or none if that fails."""
    options = replace(options, training=False, cycle=False, overfit=False)
    try:
        if isinstance(loader, DataLoader) and not is_stock(samplers := samplers_of(loader)):
            held = [v for each in samplers for v in getattr(each, "__dict__", {}).values()]
            large = [loader.dataset, *(v for v in held if isinstance(v, (Dataset, nn.Module)))]
            drawing = {name: vars(loader)[name] for name in ("sampler", "batch_sampler")}
            loader = copy.copy(loader)
            vars(loader).update(copy.deepcopy(drawing, {id(each): each for each in large}))
        return [indices for indices, _ in Order(loader, options).begin(options.epoch, batches)]
    except Exception:  # it cannot be copied, or needs what a later hook provides
        return []


def _compare_contents(loader: Any, options: FeedOptions, batches: list[list[Any]]) -> Reading:
    """Load the batches twice, and compare the fields that came out the same both times."""
    loaded = list(_load(loader, options, batches * 2))
    readings = [
        [field for batch in half for field in batch]
        for rank in options.group.gather(loaded, _PURPOSE)
        for half in (rank[: len(batches)], rank[len(batches) :])
    ]
    fields = list(itertools.zip_longest(*readings))
    steady = [field for field in fields if field[::2] == field[1::2]]
    if any(len(set(field)) > 1 for field in steady):
        return Reading.OWN
    return Reading.ALIKE if len(steady) == len(fields) else Reading.NOISY


def _refuse_overlap(loader: Any, options: FeedOptions, size: int) -> None:
    """Tell parts of the ranks' own from one data set that they list in different orders.

    Two draws of 6 * sqrt(n) from the same n samples have about 36 in common.
    """
    draw = random.Random(options.group.rank)
    picks = draw.sample(range(size), min(size, math.ceil(6 * math.sqrt(size))))
    found: list[tuple[int, ...]] = []
    deadline = time.monotonic() + _SEARCH_SECONDS
    with closing(_load(loader, options, [[index] for index in picks])) as samples:
        for sample in samples:
            found += [tuple(sample)] if sample else []
            if time.monotonic() > deadline:
                break
    (first, first_size), *others = options.group.gather((found, size), _PURPOSE)
    for other, other_size in others:
        common = len(set(first) & set(other))
        by_chance = len(first) + len(other) - len(set(first)) - len(set(other))
        if_same = len(first) * len(other) / max(first_size, other_size, 1)
        if common - 2 * by_chance >= max(if_same / 3, 3):
            raise ambiguous(options, "Sort what you list from a set or a folder, seed any split")


def _refuse_other_order(loader: Any, options: FeedOptions, length: int | None) -> None:
    drawn = Counter(str(i) for batch in _indices(loader, options, length or 0) for i in batch)
    if _same(options, checksum(sorted(drawn.items(), key=str))) and drawn:
        raise ambiguous(options, "Let its sampler draw from the global generators")


def ambiguous(options: FeedOptions, remedy: str) -> ValueError:
    return ValueError(
        f"The ranks have the same samples in {options.name}, but in an order that differs from "
        f"rank to rank, so sharding it would lose some and repeat others. {remedy}, and build the "
        "same loader on all ranks. If each rank is to read all that it has, pass "
        "Fitter(use_distributed_sampler=False)."
    )


class _Checksums(Fetch):
    """Loads a batch with all generators seeded alike, and keeps only its checksums."""

    salt = 0

    def __getitem__(self, indices: Any) -> Any:
        try:
            return checksums(self.load(indices, (0, 0))[0])
        except Exception:  # if it is real, it comes again in the batch that it belongs to
            return []


def _load(
    loader: Any, options: FeedOptions, batches: list[list[Any]]
) -> Generator[list[int], None, None]:
    """Give each batch's checksums, and leave the data set as it was."""
    if not isinstance(loader, DataLoader):
        yield from (checksums(loader[index]) for (index,) in batches)
    elif has_workers(loader):  # a file that this process opened, all later workers would share
        probe = loader_for(_Checksums(loader), loader, sampler=batches, pin_memory=False)
        iterator = (workers := Workers(probe, shielded=False)).start(1)
        try:
            yield from iterator
        finally:
            workers.close(iterator)
    else:
        with left_as_found(*layers(loader.dataset), loader.collate_fn), Scratch():
            yield from map(_Checksums(loader).__getitem__, batches)


def begin_evaluation(
    loaders: list[Any], options: FeedOptions, kept: PrivateGenerators, epoch: int, undo: ExitStack
) -> None:
    """Prepare a pass over these DataLoaders. At its end, `undo` leaves them as they were."""
    if options.traceless:
        undo.callback(kept.restore, kept.capture())
    for loader in loaders if options.group.size > 1 else ():
        for holder, sampler in itertools.pairwise([loader, *samplers_of(loader)]):
            if _is_distributed(sampler) and sampler is not loader.batch_sampler:
                if (mine := _each_once(loader, sampler, options, epoch)) is not None:
                    undo.callback(vars(holder).update, sampler=sampler)
                    vars(holder)["sampler"] = _Uneven(sampler, mine)
                break


def _each_once(loader: Any, sampler: Any, options: FeedOptions, epoch: int) -> list[Any] | None:
    """List this rank's indices anew, if its sampler repeats or drops some to even out the ranks."""
    group, size = options.group, size_of(getattr(sampler, "dataset", loader.dataset))
    shares = group.gather((sampler.rank, size, size_of(sampler)), _PURPOSE)
    ranks, sizes, lengths = zip(*shares, strict=True)
    if len(set(ranks)) < group.size or len(set(sizes)) > 1 or size is None or None in lengths:
        return None
    total = sum(lengths)
    if total == size or not size - group.size < total < size + max(size, group.size):
        return None  # any greater difference is what the sampler is for
    set_epoch([sampler], epoch)
    with SealedStream(derive(options.seed, "order", epoch, 0)):
        orders = group.gather(list(sampler), _PURPOSE)
    owners: dict[Any, int] = {}
    for indices in itertools.zip_longest(*orders):
        for rank, index in enumerate(indices):
            owners.setdefault(index, rank)
    owners.pop(None, None)
    if len(owners) == total:  # none is repeated, so some were dropped
        owners |= {i: rank for rank, i in enumerate(sorted(set(range(size)) - owners.keys()))}
    if len(owners) != size:
        return None
    kept = (isinstance(v, Iterator) for name, v in vars(loader).items() if name != "_iterator")
    if type(loader).__len__ is not DataLoader.__len__ and any(kept):
        raise ValueError(
            f"The sampler of {options.name} gives {total} samples in place of {size}, and its "
            "loader keeps one iterator for all passes, so fitlib cannot correct that. Leave the "
            "distributed sampler out, and every sample counts once."
        )
    return [index for index, rank in owners.items() if rank == group.rank]


@dataclass
class _Uneven:
    """Stands in for a distributed sampler, with other indices."""

    original: Any
    indices: list[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("original"), name)
