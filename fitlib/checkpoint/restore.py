"""Bring a checkpoint's state back into a run, each part at the time when it can take it."""

import copy
import itertools
import math
from collections.abc import Container
from typing import Any

from torch.optim import Optimizer

from fitlib.checkpoint import base_weights, settings
from fitlib.checkpoint.opening import BUILT_AGAIN, HYPERPARAMETERS, require_loaded
from fitlib.checkpoint.plain import Unloaded, copy_containers, host_copy, overlay
from fitlib.metrics.epoch import EpochMetrics
from fitlib.process.console import say, warn
from fitlib.progress import Progress, Task
from fitlib.state import foreign
from fitlib.state.hooks import callback_keys
from fitlib.state.run import Run
from fitlib_strategies import CheckpointError
from fitlib_strategies.sharded.held import as_stored

Contents = dict[str, Any]

_WAY_ON = "To start anew from its weights, call module.load_weights(path) and then fit(module)."


def check_resumable(checkpoint: Contents, path: str) -> None:
    """Raise now for whatever in the file would fail later. Hyperparameters are not needed."""

    def without_functions(value: Any) -> Any:
        return None if isinstance(value, Unloaded) and value.function else value

    for key, value in checkpoint.items():
        if key in BUILT_AGAIN:
            value = copy_containers(value, without_functions)
        if key not in HYPERPARAMETERS:
            require_loaded(value, f'checkpoint["{key}"]', path)
    if not checkpoint["fitlib"]["exact"]:
        warn(
            f"The resumed run may differ from the unbroken one: {path} was saved in the middle "
            "of a window or a validation, which never ended."
        )


def as_opened(run: Run, memory: Contents) -> Contents:
    """Give a checkpoint that was kept in memory the form of one that is read from a file."""
    opened: Contents = copy_containers(memory, lambda part: as_stored(part, run.strategy.group))
    return opened


def own_entry(run: Run, checkpoint: Contents) -> dict[str, Any]:
    """Return what this rank has saved of itself, which is nothing if it did not exist then."""
    ranks, rank = checkpoint["fitlib"]["ranks"], run.strategy.data_group.rank
    return dict(ranks[rank]) if rank < len(ranks) else {}


def for_this_rank(run: Run, checkpoint: Contents) -> Contents:
    """Put in the state that is this rank's own. On another number of ranks, all get rank 0's."""
    checkpoint = {**checkpoint, **checkpoint["fitlib"].get("hooked", {})}
    if len(checkpoint["fitlib"]["ranks"]) == run.strategy.data_group.size:
        for path, part in own_entry(run, checkpoint).get("own", ()):
            checkpoint = overlay(checkpoint, path, part)
    return checkpoint


def loggers(run: Run, state: dict[str, Any]) -> None:
    """Give each logger the first saved state of its class that no other has taken."""
    saved = list(state["loggers"])
    for logger in run.writing_loggers:
        match = next((each for each in saved if each[0] == type(logger).__qualname__), None)
        if match is not None:
            saved.remove(match)
            logger.load_state_dict(match[1])


def weights_and_datamodule(run: Run, checkpoint: Contents) -> None:
    state = checkpoint["state_dict"]
    if run.state.fn == "fit":  # it goes on from the trained weights, not from their average
        state = copy.copy(state)
        state.update(checkpoint.get("current_model_state", {}))
        state.update(checkpoint["fitlib"].get("weights", {}))
    try:
        strict, base = run.module.strict_loading, base_weights.base_of(checkpoint)
        if strict and base:
            base_weights.require_names(run.module, state, base)
        run.strategy.load_module_state(run.module, state, strict and not base)
    except CheckpointError:
        raise
    except RuntimeError as error:
        if run.ckpt_path is None:  # a second fit's setup has built other layers, which start anew
            return
        raise CheckpointError(
            f"{run.ckpt_path} does not fit {type(run.module).__name__}. To start from the weights "
            f"that do, use module.load_weights(path, strict=False).\n{error}"
        ) from None
    if run.datamodule is not None and (key := type(run.datamodule).__qualname__) in checkpoint:
        require_loaded(checkpoint[key], f'checkpoint["{key}"]', str(run.ckpt_path))
        run.datamodule.load_state_dict(host_copy(checkpoint[key]))


def callbacks(run: Run, checkpoint: Contents, only: Container[str] | None = None) -> None:
    """Call the loading hook and `load_state_dict` of all callbacks, or of those with these keys."""
    named = callback_keys(run.callbacks)
    keys = [key for key in named if only is None or key in only]
    for key, hook in run.hooks.receivers["on_load_checkpoint"].items():
        if key in keys:
            hook(checkpoint)
    for key in keys:
        if key in checkpoint["callbacks"]:
            named[key].load_state_dict(host_copy(checkpoint["callbacks"][key]))


def progress(run: Run, checkpoint: Contents) -> None:
    """Restore the counters, the agenda and the scale of the loss."""
    if lost := sorted(checkpoint["callbacks"].keys() - callback_keys(run.callbacks).keys()):
        say(f"The saved state of these callbacks is unused, as none is here: {', '.join(lost)}.")
    foreign.adapter.finish_resume(checkpoint, run)
    saved = host_copy(checkpoint["fitlib"]["progress"])
    run.progress = Progress(**saved | {"agenda": [Task(*task) for task in saved["agenda"]]})
    run.metrics.stamp = run.progress.windows - 1
    precision = run.strategy.precision_plugin
    precision.load_state_dict(checkpoint.get(type(precision).__qualname__, {}))


def rest(run: Run, checkpoint: Contents) -> None:
    """Restore the metrics so far and the place in the data, once no hook is left to run."""
    state, (feed,) = checkpoint["fitlib"], run.data.feeds["train"]
    run.requests.end_epoch |= any(each.get("end_epoch") for each in state["ranks"])
    run.training.sizes_that_fit |= own_entry(run, checkpoint).get("sizes_that_fit", {})
    if state["ranks"]:
        run.metrics.resume(run.module, [each["metrics"] for each in state["ranks"]])
    progress, anew = run.progress, run.settings.restart_epoch_on_resume
    under_way = progress.epoch if progress.in_epoch and not progress.data_ended else None
    if anew and under_way is not None and progress.batches:
        say(f"Epoch {under_way} starts again from its first batch.")
        assert run.metrics.epoch is not None
        run.metrics.epoch.reset_objects()
        run.metrics.epoch, progress.batches = EpochMetrics(), 0
    if (total := run.settings.batches_per_update) and state["ranks"] and under_way is not None:
        windows = math.ceil(progress.batches / math.ceil(total / len(state["ranks"])))
        progress.batches = windows * run.rounds_per_window  # the ranks may be more or fewer now
    from_memory = run.ckpt_path is None
    if from_memory and not state["exact"]:
        say(
            "The last fit broke off in a window or validation, so this one may not be exact. "
            'For an exact one, go back to the last checkpoint with ckpt_path="last".'
        )
    if not state["ranks"] or (from_memory and state["lost_window"]):  # go by the batches done
        if progress.in_epoch:
            feed.begin(progress.epoch)
            feed.skip(progress.batches)
    # A second `fit` may begin an epoch with other data.
    elif not from_memory or under_way is not None or state["length"] == feed.length():
        feed.resume([each["data"][0] for each in state["ranks"]], under_way, anew)


# Optimizers and schedulers


def has_like_optimizers(run: Run, memory: Contents) -> bool:
    """Whether a second `fit` has optimizers of the same kind as the first, for the same weights."""
    state, shapes = memory["fitlib"], settings.shapes(run)
    trained = {name for groups in state["layout"] for names in groups for name in names}
    return (
        memory["optimizer_states"] is not None
        and _mismatch(run, memory) is None
        and settings.layout(run) in (state["first"]["layout"], state["layout"])
        and all(shapes.get(name) == state["shapes"].get(name) for name in trained)
    )


def _mismatch(run: Run, checkpoint: Contents) -> str | None:
    """Say how the optimizers differ in kind from the checkpoint's."""
    optimizers, schedulers = checkpoint["optimizer_states"], checkpoint["lr_schedulers"]
    counts = len(present := run.training.optimizers), len(run.training.schedulers)
    if (len(optimizers), len(schedulers)) != counts:
        return (
            f"has {len(optimizers)} optimizer(s) and {len(schedulers)} scheduler(s), but "
            f"configure_optimizers returned {counts[0]} and {counts[1]}"
        )
    now = settings.describe(run)["optimizers"]
    then = (checkpoint["fitlib"].get("first") or {}).get("optimizers", [None] * counts[0])
    for optimizer, state, old, new in zip(present, optimizers, then, now, strict=True):
        if (old != new) if old and new else _lacks_settings(optimizer, state):
            return (
                f"holds the state of {old or 'another kind of optimizer'}, but "
                f"configure_optimizers returned {type(optimizer).__name__}"
            )
    return None


def optimizers(run: Run, checkpoint: Contents) -> None:
    """Load the optimizers, the schedulers that are of the same kind, and any pending gradients."""
    state, saved_states = checkpoint["fitlib"], checkpoint["optimizer_states"]
    now = run.training.first
    if (reason := _mismatch(run, checkpoint)) is not None:
        raise CheckpointError(f"{run.ckpt_path} {reason}. {_WAY_ON}")
    then = state.get("first") or now
    if then["layout"] == now["layout"] and "layout" in state:
        _regroup(run, state["layout"])
    for i, config in enumerate(run.training.schedulers):
        if then["schedulers"][i] == now["schedulers"][i]:
            saved = checkpoint["lr_schedulers"][i]
            config.scheduler.load_state_dict(_with_functions(saved, config.scheduler.state_dict()))
    for optimizer, saved in zip(run.training.optimizers, saved_states, strict=True):
        groups = _with_functions(saved["param_groups"], optimizer.param_groups)
        try:
            run.strategy.load_optimizer_state(optimizer, saved | {"param_groups": groups})
        except (ValueError, KeyError) as error:
            raise CheckpointError(
                f"{run.ckpt_path} does not fit the optimizer: {error}. {_WAY_ON}"
            ) from None
        # Or a scheduler that is due next would warn that it steps before its optimizer.
        vars(optimizer)["_opt_called"] = run.progress.global_step > 0
    run.strategy.load_gradient_state(run.module, state.get("gradients", {}))


def _with_functions(saved: Any, fresh: Any) -> Any:
    """Copy a state, and take the functions that no file could hold from the new object."""
    if isinstance(saved, Unloaded):
        return fresh
    if type(saved) is dict and isinstance(fresh, dict):
        return {key: _with_functions(value, fresh.get(key)) for key, value in saved.items()}
    if type(saved) in (list, tuple) and isinstance(fresh, (list, tuple)) and fresh:
        pairs = zip(saved, itertools.chain(fresh, itertools.repeat(fresh[0])), strict=False)
        return type(saved)(_with_functions(*pair) for pair in pairs)
    return saved


def _lacks_settings(optimizer: Optimizer, state: dict[str, Any]) -> bool:
    """A flag may be missing because a later release has added it. An amount may not."""
    defaults = getattr(optimizer, "defaults", {}).items()
    needed = {key for key, value in defaults if type(value) in (int, float, tuple)}
    return any(needed - group.keys() for group in state["param_groups"])


def _regroup(run: Run, layout: list[list[list[str]]]) -> None:
    """Build the groups that training has added, as when a hook thaws layers."""
    known, optimizers = dict(run.module.named_parameters()), run.training.optimizers
    for optimizer, now, then in zip(optimizers, settings.layout(run), layout, strict=True):
        present = dict(zip(map(tuple, now), optimizer.param_groups, strict=True))
        new = [names for names in then if tuple(names) not in present]
        if now != then and all(name in known for names in new for name in names):
            optimizer.param_groups[:] = [
                present.get(tuple(names))
                or optimizer.defaults | {"params": [known[n] for n in names]}
                for names in then
            ]
