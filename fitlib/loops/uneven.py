"""Code of the user's that needs all ranks, in a window in which some of them have no batch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fitlib.loops.batches import discarding_side_effects
from fitlib.state.run import Run


def bind_batch_hooks(run: Run) -> Callable[..., Any]:
    """Return what calls the hooks at a batch's start and end, as `Hooks.call` does."""
    alone = run.strategy.data_group.size == 1
    return run.hooks.call if alone else functools.partial(_call_batch_hook, run)


def _call_batch_hook(run: Run, name: str, *args: Any) -> Any:
    """A filler gets no hooks, but for one that turns out to use the shards that its rank has."""
    filler, group = run.metrics.on_filler, run.strategy.group
    if not (run.apart and run.strategy.lockstep):
        return None if filler else run.hooks.call(name, *args)
    hooks, purpose, results = run.hooks.receivers[name], f"the end of {name}", {}
    for key, hook in () if filler else hooks.items():
        group.summon = functools.partial(group.gather, key, purpose)
        try:
            results[key] = hook(*args)
        finally:
            group.summon = None
    while summoned := next(filter(None, group.gather(None, purpose)), None):
        if filler and summoned in hooks:
            with discarding_side_effects(run):
                hooks[summoned](*args)
    return results.get("module")


@contextlib.contextmanager
def whole_weights(run: Run, module: nn.Module) -> Iterator[None]:
    """Give all ranks rank 0's weights after the block, or else as soon as they meet again."""
    with run.strategy.whole_weights(module):
        apart, run.apart = run.apart, True
        try:
            yield
        finally:
            run.apart = apart
        run.unaligned = apart
        if not apart:
            run.strategy.align_weights(module)


def align_if_owed(run: Run) -> None:
    """Make up for a `whole_weights` block that only the ranks with a batch have entered."""
    owed, run.apart, run.unaligned = run.unaligned, False, False
    if run.strategy.group.sum([owed], "the weights")[0]:
        run.strategy.align_weights(run.module)
