"""How many samples a batch holds."""

from collections import Counter, UserList, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fitlib_strategies.nested import children, is_flat

_SEQUENCES = (list, tuple, UserList, deque)
_Shape = tuple[int, ...]


def count_samples(data: Any, given: int | None = None, samples: Sequence[Any] = ()) -> int:
    """Count the samples in a batch: its graphs, its sequences, or else its rows.

    `given` is how many went into the `collate_fn`, and `samples` are those, as far as either is
    known. The batch has the last word, since a `collate_fn` may drop or unwrap samples.
    """
    if is_flat(data) and data and not data[0].is_nested and (shape := data[0].shape):
        rows, others = shape[0], data[1:] if given is None else ()
        if given in (rows, None) and all(each.ndim and each.size(0) == rows for each in others):
            return int(rows)
    if data is None:
        return 0
    if len(samples) == 1 and data is samples[0]:
        return count_samples(data)
    if isinstance(data, list) and data and any(data[0] is sample for sample in samples):
        return len(data)

    nodes = list(_nodes(data))
    if stated := [count for node in nodes if (count := _stated(node)) is not None]:
        return stated[0]
    shapes = _shapes(nodes)
    lists = [len(node) for node in nodes if isinstance(node, _SEQUENCES)]
    if given is None:
        return _without_a_hint(data, nodes, shapes)

    kept = given - sum(map(_is_hole, samples))
    has_fields = samples and isinstance(samples[0], (tuple, Mapping))
    if has_fields and isinstance(data, _SEQUENCES) and len(data) == len(samples[0]):
        del lists[0]  # it holds the fields
    for count in (kept, given):
        if any(shape[0] == count for shape in shapes):
            return count
    for count in (kept, given):
        if count in lists or _is_time_major(shapes, count, samples):
            return count
    if not shapes:
        return min(kept, _without_a_hint(data, nodes, shapes)) if lists else kept
    rows, sizes = _rows(shapes), {shape[0] for shape in shapes}
    return rows if len(sizes) == 1 or (rows < given and not _is_graph(nodes)) else kept


def _without_a_hint(data: Any, nodes: list[Any], shapes: list[_Shape]) -> int:
    if shapes:
        return 1 if _is_graph(nodes) else _rows(shapes)
    # A list has an item for each sample. A tuple of lists, like a dict of them, has fields.
    columns = (
        node
        for node in nodes
        if isinstance(node, _SEQUENCES)
        and not (isinstance(node, tuple) and any(isinstance(item, _SEQUENCES) for item in node))
    )
    return len(next(columns, [data]))


def _rows(shapes: list[_Shape]) -> int:
    """Return the length of labels that fit all arrays, or else the commonest leading size."""
    for shape in shapes:
        if len(shape) == 1 and all(shape[0] in other[:2] for other in shapes):
            return shape[0]
    return Counter(shape[0] for shape in shapes).most_common(1)[0][0]


def _is_time_major(shapes: list[_Shape], count: int, samples: Sequence[Any]) -> bool:
    """Whether the samples lie along the second axis, or end to end in one row."""
    fields = list(zip(*filter(None, (_sample_shapes(each) for each in samples)), strict=False))
    packed = {(1, sum(shape[0] for shape in field)) for field in fields}
    # An axis that the samples have themselves may be as long as the batch by chance.
    own = {tail for longest in map(max, fields) for tail in (longest, longest[1:])}
    return any(s[:2] in packed or (s[1:2] == (count,) and s[1:] not in own) for s in shapes)


def _sample_shapes(sample: Any) -> list[_Shape]:
    nodes = list(_nodes(sample))
    return _shapes(nodes) or [(len(node),) for node in nodes if isinstance(node, list)]


def _shapes(nodes: list[Any]) -> list[_Shape]:
    arrays = (node for node in nodes if isinstance(node, (Tensor, np.ndarray)) and node.ndim)
    return [
        (a.size(0),) if isinstance(a, Tensor) and a.is_nested else tuple(a.shape) for a in arrays
    ]


def _nodes(value: Any, depth: int = 4) -> Iterator[Any]:
    """Yield a batch and all that it holds, outermost first."""
    yield value
    many = isinstance(value, _SEQUENCES) and len(value) > 8 and isinstance(value[0], (int, float))
    if depth and not many and not isinstance(value, (Tensor, np.ndarray, str, type)):
        for child in children(value) or getattr(value, "__dict__", {}).values():
            yield from _nodes(child, depth - 1)


def _stated(node: Any) -> int | None:
    """Read the count of an object that knows it, as a batch of graphs does."""
    if isinstance(node, PackedSequence):
        return int(node.batch_sizes[0])
    if isinstance(node, (Tensor, Mapping, *_SEQUENCES)):
        return None
    counts = (getattr(node, name, None) for name in ("num_graphs", "batch_size"))
    return next((count for count in counts if type(count) is int), None)


def _is_graph(nodes: list[Any]) -> bool:
    return any(isinstance(node, Mapping) and "edge_index" in node for node in nodes)


def _is_hole(sample: Any) -> bool:
    """Whether it is what a data set returns for a sample that it could not read."""
    if isinstance(sample, (tuple, list)) and sample:
        return sample[0] is None
    return sample is None or isinstance(sample, Exception)
