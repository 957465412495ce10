"""Recognise what the user passed as data, and build its feed."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from fitlib.data.combined import CombinedFeed
from fitlib.data.feed import Feed, FeedOptions
from fitlib.data.indexed import IndexedFeed
from fitlib.data.parts import is_plain
from fitlib.data.streamed import StreamedFeed
from fitlib.process.seeds import derive
from fitlib_strategies.nested import children, map_children

_BATCH_PARTS = (Tensor, np.ndarray, str, bytes, set)


def training_feed(source: Any, options: FeedOptions) -> Feed:
    """Build the feed of one loader, or of loaders nested in dicts and lists."""
    if not _holds_loaders(source):
        return feed_for(source, options)
    members = []
    for position, loader in enumerate(_leaves(source)):
        name, seed = f"loader {position} of {options.name}", derive(options.seed, position)
        member = dataclasses.replace(options, name=name, seed=seed, cycle=True)
        members.append(feed_for(loader, member))
    return CombinedFeed(members, lambda parts: _refill(source, iter(parts)), options)


def evaluation_loaders(source: Any, several: bool) -> list[Any]:
    """List the loaders in `source`. `several` says that the step requires a `dataloader_idx`."""
    if several and isinstance(source, list) and all(isinstance(item, list) for item in source):
        return source
    return _leaves(source)


def feed_for(loader: Any, options: FeedOptions) -> Feed:
    """Build the feed of one loader."""
    by_index = is_plain(loader) and not isinstance(loader.dataset, IterableDataset)
    if by_index or isinstance(loader, (list, tuple)):
        feed: Feed = IndexedFeed(loader, options)
    elif hasattr(loader, "__getitem__") and not isinstance(loader, Iterable):
        raise TypeError(
            f"{options.name} is a data set ({type(loader).__name__}), but batches are needed. "
            "Wrap it: DataLoader(dataset, batch_size=32)."
        )
    elif callable(loader) or (isinstance(loader, Iterable) and type(loader) not in (str, bytes)):
        feed = StreamedFeed(loader, options)
    else:
        hint = " Is a `return` missing?" if loader is None else ""
        raise TypeError(
            f"{options.name} is {loader!r}, but must be a DataLoader, an iterable of batches, "
            f"or a function that returns one.{hint}"
        )
    # One rank's own shard may be empty. That all are shows when the first batch is due.
    trusted = options.past_length is None or isinstance(feed, IndexedFeed)
    if trusted and feed.full_length() == 0 and options.group.size == 1:
        raise empty_loader(options.name, loader)
    return feed


def empty_loader(name: str, loader: Any = None) -> ValueError:
    if getattr(loader, "drop_last", False):
        cause = f"drop_last=True drops all samples if there are fewer than {loader.batch_size}."
    else:
        cause = (
            "Check that its data set has samples. An iterator or generator can be read only "
            "once: pass a function that returns a fresh one."
        )
    return ValueError(f"{name} is empty: it gave no batch. {cause}")


def apply_limit(feed: Feed, argument: str, limit: int | float) -> None:
    """Limit a feed to a count of batches, or to a fraction of them."""
    if isinstance(limit, int):
        feed.limit = limit
    elif limit < 1:
        feed.limit = batches_in_fraction(feed.full_length(), argument, limit, feed.options.name)


def batches_in_fraction(length: int | None, argument: str, fraction: float, name: str) -> int:
    if length is None:
        raise ValueError(
            f"{argument}={fraction} is a fraction, but {name} has no length. "
            "Give a number of batches as an integer."
        )
    count = int(length * fraction + 1e-9)  # 0.29 * 100 is just below 29
    if count == 0 < length:
        raise ValueError(
            f"{argument}={fraction} is less than one of the {length} batches in {name}. "
            f"Use at least {1 / length:.3g}, or a number of batches as an integer."
        )
    return count


def _contains_loader(item: Any) -> bool:
    """Whether an item of a list is or holds a loader, as opposed to a batch or a part of one."""
    if isinstance(item, (Mapping, list, tuple)):  # a list of batches may be long
        return any(map(_contains_loader, item.values() if isinstance(item, Mapping) else item[:16]))
    if isinstance(item, _BATCH_PARTS) or hasattr(item, "to") or dataclasses.is_dataclass(item):
        return False
    return isinstance(item, Iterable) or callable(item)


def _holds_loaders(source: Any) -> bool:
    if isinstance(source, Mapping):
        return len(source) > 0
    return isinstance(source, (list, tuple)) and _contains_loader(source)


def _leaves(source: Any) -> list[Any]:
    if not _holds_loaders(source):
        return [source]
    return [leaf for child in children(source) for leaf in _leaves(child)]


def _refill(source: Any, parts: Iterator[Any]) -> Any:
    """Return the nesting of `source` with a batch in the place of each loader."""
    if not _holds_loaders(source):
        return next(parts)
    return map_children(source, lambda child: _refill(child, parts))
