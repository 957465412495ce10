"""What training and evaluation both do with a batch."""

import math
from collections.abc import Callable
from typing import Any

from fitlib.data.feed import Batch
from fitlib.loops.gathering import names_used
from fitlib.state.hooks import fit_arguments, overrides
from fitlib.state.run import Run


def bind_step(run: Run, name: str, offered: list[str], optional: int = 0) -> int:
    """Count the arguments that a step method gets, and note whether all ranks must run it."""
    gathering = run.progress.gathering_steps  # a rank may lack even the first batch
    undecided = run.strategy.data_group.size > 1 and name not in gathering
    if undecided and "all_gather" in names_used(run.module, getattr(run.module, name)):
        gathering.append(name)
    taken = fit_arguments(getattr(run.module, name), len(offered), optional)
    if not 1 <= taken <= len(offered):
        raise TypeError(
            f"{type(run.module).__name__}.{name} takes the wrong arguments. Define it as "
            f"{name}(self, {', '.join(offered)}); those after the batch may be left out."
        )
    return taken


def bind_transfer(run: Run) -> Callable[[Any, int], Any]:
    """Return the function that brings a batch of some loader to the device."""
    strategy = run.strategy

    def hook(name: str) -> Any:
        owner = next((o for o in (run.datamodule, run.module) if overrides(o, name)), None)
        return getattr(owner, name, None)

    before, after = hook("on_before_batch_transfer"), hook("on_after_batch_transfer")
    move = hook("transfer_batch_to_device")

    def transfer(data: Any, loader_idx: int) -> Any:
        if before is not None:
            data = before(data, loader_idx)
        if move is None:
            data = strategy.batch_to_device(data)
        else:
            data = move(data, strategy.root_device, loader_idx)
        data = strategy.precision_plugin.convert_input(data)
        return data if after is None else after(data, loader_idx)

    return transfer


def changes_batches(run: Run) -> bool:
    """Whether a transfer does more than move, so that a second one might give something else."""
    names = ("on_before_batch_transfer", "on_after_batch_transfer")
    return any(overrides(owner, name) for owner in (run.datamodule, run.module) for name in names)


def bind_weigh(run: Run) -> Callable[[Batch], float]:
    """Return the function that gives a training batch's `loss_weight`."""
    if not overrides(run.module, "loss_weight"):
        return Batch.samples

    def weigh(batch: Batch) -> float:
        batch.samples()  # count them before a hook changes the batch
        run.data.being_weighed = batch
        weight = run.module.loss_weight(batch.data)
        run.data.being_weighed = None
        try:
            if math.isfinite(weight) and weight >= 0:
                return float(weight)
        except (TypeError, ValueError, RuntimeError):
            pass
        raise ValueError(
            f"loss_weight returned {weight!r}, but must return one number of 0 or more."
        )

    return weigh
