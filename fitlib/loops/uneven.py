"""Code of the user's that needs all ranks, in a window in which some of them have no batch."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fitlib.loops.side_effects import as_filler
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
            with as_filler(run):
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
            run.strategy.align_weights(module, 0)


def meet_again(run: Run, trained: int = 0) -> None:
    """Give all ranks the weights of the first that has missed nothing while they were apart.

    That is one that has left a `whole_weights` block, or else has `trained` on the most batches.
    """
    leads = run.strategy.group.gather(math.inf if run.unaligned else trained, "the weights")
    run.apart = run.unaligned = False
    if max(leads):
        run.strategy.align_weights(run.module, leads.index(max(leads)))
