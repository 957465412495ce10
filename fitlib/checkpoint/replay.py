"""Call the opening hooks: `on_train_start`, and on a resume in mid-epoch `on_train_epoch_start`.

A resume repeats them since they may build what no checkpoint holds. They get the random state and
the numbers that they had. What they do to the things that a checkpoint does hold is in there
already, and so is undone.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fitlib.checkpoint import numbers, restore, settings
from fitlib.checkpoint.plain import ABSENT
from fitlib.checkpoint.settings import Values, comparable, differs
from fitlib.process import seeds
from fitlib.progress import Task
from fitlib.state.run import Run
from fitlib_strategies.nested import map_tensors

_AT_EVERY_START = ("on_fit_start", "on_train_start")


def start(run: Run) -> None:
    """Call `on_train_start`, and note what it starts from and leaves."""
    training = run.training
    training.random_at["start"] = seeds.capture(run.strategy)
    training.first["before"] = comparable(training.given)
    run.hooks.call("on_train_start")
    training.first["after"] = comparable(settings.capture(run))
    training.numbers_at["start"] = numbers.capture(run)


def note_epoch_start(run: Run) -> None:
    """Keep the numbers and groups that an epoch's loaders and opening hooks are about to see."""
    reloads = run.settings.reload_dataloaders_every_n_epochs
    if reloads or run.hooks.may_change_state("on_train_epoch_start"):
        run.training.numbers_at["epoch"] = numbers.capture(run)
        run.training.groups_at_epoch = [len(o.param_groups) for o in run.training.optimizers]


def resume(
    run: Run, checkpoint: dict[str, Any], as_loaded: dict[str, Any], reload: Callable[[], None]
) -> None:
    """Restore all that is left just before the loop. `as_loaded` is what no hook has edited."""
    restore.progress(run, checkpoint)
    state, mine = checkpoint["fitlib"], restore.own_entry(run, checkpoint)
    # A rank that did not exist before keeps the stream that was split off for it.
    random = mine.get("random") or seeds.capture(run.strategy)
    run.training.random_at["epoch"] = mine.get("random_at_epoch") or random
    seeds.restore(mine.get("random_at_start") or random, run.strategy)

    run.busy_with = "resume"
    with _started(run, checkpoint):
        with _numbers_at_epoch(run, state):
            called = _repeat_epoch_start(run, reload)
        if _must_undo(run):
            run.module.on_load_checkpoint(as_loaded)
            restore.weights_and_datamodule(run, as_loaded)
        called = called.union(*(run.hooks.receivers[name] for name in _AT_EVERY_START))
        restore.callbacks(run, as_loaded, only=called)
    run.busy_with = None
    restore.rest(run, checkpoint)
    seeds.restore(random, run.strategy)


def _must_undo(run: Run) -> bool:
    return run.hooks.may_change_state(*_AT_EVERY_START, "on_train_epoch_start")


@contextlib.contextmanager
def _started(run: Run, checkpoint: dict[str, Any]) -> Iterator[None]:
    """Load the optimizers and call `on_train_start`. In the end, undo what hooks did to them."""
    state, saved = checkpoint["fitlib"], checkpoint["optimizer_states"]
    if saved is None:  # they start anew
        start(run)
        yield
        return
    first, undoes = state.get("first") or _guess_first(run, checkpoint), _must_undo(run)
    copies = map_tensors(saved, torch.clone) if undoes else saved  # for the hooks to change
    restore.optimizers(run, checkpoint | {"optimizer_states": copies})
    del copies
    given, set_anew = _repeat_train_start(run, first)
    if undoes and run.progress.in_epoch:
        _limit_groups(run, dict(enumerate(state.get("groups_at_epoch", ()))))
    yield
    if undoes:
        restore.optimizers(run, checkpoint)
    changed = settings.apply_changes(run, first, given)
    settings.put(run, set_anew)
    after = comparable(given) | first["after"] | comparable(changed | set_anew)
    run.training.first["after"] = after


@contextlib.contextmanager
def _numbers_at_epoch(run: Run, state: dict[str, Any]) -> Iterator[None]:
    """Give the block the numbers from the epoch's start, and then set those of the checkpoint."""
    if "numbers" not in state:
        yield
        return
    given = run.training.numbers_at["start"]
    saved = numbers.merged(run, state["numbers"], given)
    deliberate = state["numbers"].keys() - saved.keys()
    at_epoch = {k: v for k, v in state["numbers_at_epoch"].items() if k not in deliberate}
    numbers.put(run, numbers.tensors_among(saved) | at_epoch)
    yield
    moved = numbers.since(given, numbers.capture(run))
    numbers.put(run, {key: given.get(key, ABSENT) for key in moved} | saved)


def _repeat_train_start(run: Run, first: dict[str, Any]) -> tuple[Values, Values]:
    """Return the settings as the user's code gives them, and those that the hook sets only now.

    It sees the saved settings, but for those that it has changed at the first start.
    """
    before, after, given = first["before"], first["after"], run.training.given
    its_own = {key for key in after if differs(after[key], before.get(key, ABSENT))}
    if (counts := _group_counts(before)) != _group_counts(after):
        _limit_groups(run, counts)
    settings.put(run, {key: given.get(key, ABSENT) for key in its_own})
    seen = comparable(settings.capture(run))
    start(run)
    left, made = settings.capture(run), run.training.first["after"]
    set_anew = {
        key: left[key]
        for key in made.keys() & after.keys() & seen.keys() - its_own
        if differs(made[key], seen[key]) and differs(made[key], after[key])
        if not isinstance(made[key], bool)  # a flag goes with the weights, which are loaded again
    }
    return given | {key: left[key] for key in its_own & left.keys()}, set_anew


def _repeat_epoch_start(run: Run, reload: Callable[[], None]) -> set[str]:
    """Ask for the loaders and call the hooks as this epoch did. Return who was called."""
    progress, training = run.progress, run.training
    note_epoch_start(run)
    if progress.loaded_in_epoch and run.settings.reload_dataloaders_every_n_epochs:
        epoch, progress.epoch = progress.epoch, progress.loaded_in_epoch
        reload()
        progress.epoch = epoch
    seeds.restore(training.random_at["epoch"], run.strategy)
    hooks = run.hooks.receivers["on_train_epoch_start"] if progress.in_epoch else {}
    called = [key for key in hooks if Task("on_train_epoch_start", key) not in progress.agenda]
    for key in called:
        hooks[key]()
    return set(called)


def _group_counts(found: Values) -> dict[int, int]:
    return {i: group + 1 for kind, i, group, _ in sorted(found) if kind == "group"}


def _limit_groups(run: Run, counts: dict[int, int]) -> None:
    """Take out the groups that a hook is about to add again."""
    for i, count in counts.items():
        del run.training.optimizers[i].param_groups[count:]


def _guess_first(run: Run, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """For a file that does not say how its run started, go by the settings that never move."""
    first, old = comparable(run.training.given), checkpoint.get("hyper_parameters")
    states = {("scheduler", i, 0): each for i, each in enumerate(checkpoint["lr_schedulers"])}
    for i, optimizer in enumerate(checkpoint["optimizer_states"]):
        states |= {("group", i, n): group for n, group in enumerate(optimizer["param_groups"])}
    rates = {
        new: old[name]
        for name, new in run.module.hparams.items()
        if type(new) is float and isinstance(old, dict) and type(old.get(name)) is float
    }
    for key, value in first.items():
        if key[3] in ("initial_lr", "max_lr", "total_steps", "T_max"):
            first[key] = comparable({key: states.get(key[:3], {}).get(key[3], value)})[key]
        elif key[3] == "lr":
            first[key] = rates.get(value, value)
    return run.training.first | {"before": first, "after": first}
