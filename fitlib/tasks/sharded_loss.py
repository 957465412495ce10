"""A loss that is computed a shard of tokens at a time, so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fitlib.loops.labels import IGNORED, as_mean_over, count_labels
from fitlib.process.arguments import check_count


def recomputed(function: Callable[..., Any], device: torch.device, *arguments: Any) -> Any:
    """Call a function, but let the backward pass compute its activations again."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    # torch cannot save XLA's generator here.
    replay = device.type != "xla"
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=replay)


def sharded_sum(function: Callable[..., Tensor], *tensors: Tensor, shards: int) -> Tensor:
    """Split the tensors along their first dimension, and add up `function` of each shard.

    Only one shard's activations exist at a time, in the forward and in the backward pass.
    There are always `shards` calls, as ranks that share sharded parameters need.

    Args:
        function: Takes one shard of each tensor, and returns a sum over its rows. The backward pass
            calls it again.
        *tensors: They must all have the same length.
        shards: The number of parts.
    """
    check_count("shards", shards, 1)
    if len({len(tensor) for tensor in tensors}) != 1:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise ValueError(f"The tensors to shard must share their first dimension: {shapes}.")
    if shards == 1:
        return function(*tensors)
    # `split` has one backward pass for all its parts, where slices would each fill a whole tensor.
    size, extra = divmod(len(tensors[0]), shards)
    sizes = [size + (shard < extra) for shard in range(shards)]
    parts = zip(*(tensor.split(sizes) for tensor in tensors), strict=True)
    return torch.stack([recomputed(function, part[0].device, *part) for part in parts]).sum(0)


def sharded_cross_entropy(
    hidden: Tensor,
    head: Callable[[Tensor], Tensor],
    targets: Tensor,
    shards: int = 8,
    ignore_index: int = IGNORED,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the mean cross entropy of `head(hidden)`, without ever holding all the logits.

    With a large vocabulary, those take more memory than the model. This applies the last layer to a
    shard of the tokens at a time, and again in the backward pass. The gradient is that of the
    whole, under autocast and a loss scale too. As with torch's, a batch weighs its real targets.

    Args:
        hidden: The last layer's inputs, with the features last.
        head: The last layer, which gives a logit for each class.
        targets: The classes, in the shape of `hidden` without its last dimension.
        shards: The number of parts.
        ignore_index: The target that is left out of the mean.
        label_smoothing: As in `torch.nn.functional.cross_entropy`.
    """
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(
            f"hidden has the shape {tuple(hidden.shape)}, so targets must have "
            f"{tuple(hidden.shape[:-1])}, not {tuple(targets.shape)}."
        )

    def summed(states: Tensor, labels: Tensor) -> Tensor:
        logits = head(states)
        return F.cross_entropy(
            logits.to(torch.promote_types(logits.dtype, torch.float32)),
            labels,
            ignore_index=ignore_index,
            reduction="sum",
            label_smoothing=label_smoothing,
        )

    total = sharded_sum(summed, hidden.flatten(0, -2), targets.flatten(), shards=shards)
    count = count_labels(targets, ignored=ignore_index).clamp(min=1)
    return as_mean_over(targets, ignore_index, total / count)
