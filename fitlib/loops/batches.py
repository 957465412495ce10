"""What training and evaluation both do with a batch."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from fitlib.data.feed import Batch
from fitlib.loops.gathering import Gathered, names_used
from fitlib.metrics import objects
from fitlib.process import seeds
from fitlib.process.snapshot import Snapshot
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


def copy_buffers(run: Run) -> Callable[[], None]:
    """Copy the module's buffers, and return the function that puts them back."""
    buffers = dict(run.module.named_buffers())
    saved = {name: buffer.clone() for name, buffer in buffers.items() if not is_lazy(buffer)}
    owners = {name.rpartition(".")[0] for name in buffers.keys() - saved.keys()}

    def put_back() -> None:
        with torch.no_grad():
            for name, buffer in run.module.named_buffers():
                if name in saved and saved[name].shape == buffer.shape:
                    buffer.copy_(saved[name])
        for layer in map(run.module.get_submodule, owners):  # they had no values yet
            if not any(map(is_lazy, layer.buffers())):
                getattr(layer, "reset_running_stats", lambda: None)()

    return put_back


def copy_state(run: Run) -> Callable[[], None]:
    """Copy all that a step may change but gradients, and return the function that puts it back."""
    snapshots = [Snapshot(each) for each in (run.module, *objects.find(run.module).values())]
    put_back_buffers, private = copy_buffers(run), seeds.PrivateGenerators(*snapshots[0].reached)
    states, shared = private.capture(), seeds.capture(run.strategy)
    lazy = [each for each in snapshots[0].reached if isinstance(each, LazyModuleMixin)]

    def put_back() -> None:
        built = [dict(vars(layer)) for layer in lazy]  # their weights stay, and so must their sizes
        for snapshot in snapshots:
            snapshot.restore()
        for layer, attributes in zip(lazy, built, strict=True):
            vars(layer).update(attributes)
        put_back_buffers()
        private.restore(states)
        seeds.restore(shared, run.strategy)

    return put_back


@contextlib.contextmanager
def preserved_generators(run: Run, holders: Iterable[object]) -> Iterator[None]:
    """Undo what the block draws, from the global generators and from those of some objects."""
    private = seeds.PrivateGenerators(*holders)
    states = private.capture()
    with seeds.preserved(run.strategy):
        yield
    private.restore(states)


@contextlib.contextmanager
def discarding_side_effects(run: Run, keep_buffers: bool = False) -> Iterator[None]:
    """Run a step whose samples must not count.

    Nothing remains of a filler's. One that an optimizer repeats has `keep_buffers`, and leaves
    all that it would in a plain loop, except in metrics.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, run.metrics, "muted", run.metrics.muted)
        run.metrics.muted = True
        for metric in objects.find(run.module).values():
            undo.callback(Snapshot(metric).restore)
        if not keep_buffers:
            undo.callback(copy_buffers(run))
            snapshot = Snapshot(run.module)
            gathered = Gathered(snapshot.reached)
            undo.callback(gathered.keeping, snapshot.restore)
            for name in ("on_before_zero_grad", "on_before_optimizer_step"):  # the update is real
                hooks = run.hooks.receivers[name]
                undo.callback(hooks.update, dict(hooks))
                hooks |= {key: snapshot.keeping()(hook) for key, hook in hooks.items()}
            evaluating = run.state.stage != "train" and run.settings.compile is False
            if evaluating and run.step_name in run.progress.gathering_steps:
                undo.enter_context(gathered.following())
            undo.enter_context(preserved_generators(run, snapshot.reached))
        yield
