"""Bring a checkpoint's state back into a run, each part at the time when it can take it."""

from collections.abc import Callable, Container
from typing import Any

from fitlib.checkpoint.contents import param_group_settings
from fitlib.checkpoint.opening import HYPERPARAMETERS, require_loaded
from fitlib.checkpoint.plain import Unloaded, snapshot
from fitlib.process import seeds
from fitlib.process.console import say, warn
from fitlib.progress import Progress, Task
from fitlib.state import foreign
from fitlib.state.hooks import callback_keys
from fitlib.state.run import Run
from fitlib_strategies import CheckpointError
from fitlib_strategies.nested import map_tensors

__all__ = ["callbacks", "check_resumable", "loggers", "training", "weights_and_datamodule"]

Checkpoint = dict[str, Any]


def check_resumable(checkpoint: Checkpoint, path: str) -> None:
    """Raise now for whatever in the file would fail later. Hyperparameters are not needed."""
    for state in checkpoint["lr_schedulers"]:  # the new scheduler has its functions already
        for key in [k for k, v in state.items() if isinstance(v, Unloaded) and v.function]:
            del state[key]
    for key, value in checkpoint.items():
        if key not in HYPERPARAMETERS:
            require_loaded(value, f'checkpoint["{key}"]', path)
    if not checkpoint["fitlib"]["exact"]:
        warn(
            f"The resumed run may differ from the unbroken one: {path} was saved in the middle "
            "of a window or a validation, which never ended."
        )


def loggers(run: Run, state: dict[str, Any]) -> None:
    saved = list(state["loggers"])
    for logger in run.writing_loggers:
        match = next((each for each in saved if each[0] == type(logger).__qualname__), None)
        if match is not None:
            saved.remove(match)
            logger.load_state_dict(match[1])


def weights_and_datamodule(run: Run, checkpoint: Checkpoint) -> None:
    try:
        state, strict = checkpoint["state_dict"], run.module.strict_loading
        run.strategy.load_module_state(run.module, state, strict)
    except CheckpointError:
        raise
    except RuntimeError as error:
        raise CheckpointError(
            f"{run.ckpt_path} does not fit {type(run.module).__name__}. To start from the weights "
            f"that do, use module.load_weights(path, strict=False).\n{error}"
        ) from None
    if run.datamodule is not None and (key := type(run.datamodule).__qualname__) in checkpoint:
        require_loaded(checkpoint[key], f'checkpoint["{key}"]', str(run.ckpt_path))
        run.datamodule.load_state_dict(snapshot(checkpoint[key]))


def callbacks(run: Run, checkpoint: Checkpoint, only: Container[str] | None = None) -> None:
    named = callback_keys(run.callbacks)
    keys = [key for key in named if only is None or key in only]
    for key, hook in run.hooks.receivers["on_load_checkpoint"].items():
        if key in keys:
            hook(checkpoint)
    for key in keys:
        if key in checkpoint["callbacks"]:
            named[key].load_state_dict(snapshot(checkpoint["callbacks"][key]))


def copy_containers(checkpoint: Checkpoint | None) -> Any:
    return map_tensors(checkpoint, lambda tensor: tensor)


def training(
    run: Run, checkpoint: Checkpoint, as_loaded: Checkpoint, reload_loaders: Callable[[], None]
) -> None:
    """Restore the rest, just before the loop."""
    state, rank = checkpoint["fitlib"], run.strategy.data_group.rank
    if lost := sorted(checkpoint["callbacks"].keys() - callback_keys(run.callbacks).keys()):
        say(f"The saved state of these callbacks is unused, as none is here: {', '.join(lost)}.")
    foreign.adapter.finish_resume(checkpoint, run)
    agenda = [Task(*task) for task in state["progress"]["agenda"]]
    run.progress = progress = Progress(**state["progress"] | {"agenda": agenda})
    run.metrics.stamp = progress.windows - 1
    if progress.loaded_in_epoch and run.settings.reload_dataloaders_every_n_epochs:
        epoch, progress.epoch = progress.epoch, progress.loaded_in_epoch
        reload_loaders()
        progress.epoch = epoch
    _optimizers(run, checkpoint)

    # A rank that did not exist before keeps the stream that was split off for it.
    mine = state["ranks"][rank] if rank < len(state["ranks"]) else {}
    random = mine.get("random") or seeds.capture(run.strategy)
    run.training.random_at["epoch"] = mine.get("random_at_epoch") or random
    _repeat_opening_hooks(run, as_loaded)
    (feed,) = run.data.feeds["train"]
    if state["ranks"]:
        run.metrics.resume(run.module, [each["metrics"] for each in state["ranks"]])
        feed.resume([each["data"][0] for each in state["ranks"]])
    elif progress.in_epoch:  # a converted checkpoint knows only how many batches were done
        feed.begin(progress.epoch)
        feed.skip(progress.batches)
    reasons = run.strategy.group.gather(feed.options.resume_warnings, "the place in the data")
    if (reason := next((each for rank in reasons for each in rank), None)) is not None:
        warn(f"The resumed run may differ from the unbroken one: {reason}")
    seeds.restore(random, run.strategy)


def _repeat_opening_hooks(run: Run, checkpoint: Checkpoint) -> None:
    """Call `on_train_start`, and `on_train_epoch_start` if an epoch is under way.

    They may build what no checkpoint holds. What they do to the things that it does hold is in
    there already, and so is undone. The exception is a learning rate set in `on_train_start`.
    """
    receivers, progress = run.hooks.receivers, run.progress
    run.hooks.call("on_train_start")
    settings = snapshot([param_group_settings(optimizer) for optimizer in run.training.optimizers])
    schedulers = snapshot([config.scheduler.state_dict() for config in run.training.schedulers])

    called = set(receivers["on_train_start"])
    seeds.restore(run.training.random_at["epoch"], run.strategy)
    for key, hook in receivers["on_train_epoch_start"].items() if progress.in_epoch else ():
        if Task("on_train_epoch_start", key) not in progress.agenda:
            called.add(key)
            hook()
    if not called:
        return
    run.module.on_load_checkpoint(checkpoint)
    weights_and_datamodule(run, checkpoint)
    callbacks(run, checkpoint, only=called)
    for optimizer, groups in zip(run.training.optimizers, settings, strict=True):
        for group, values in zip(optimizer.param_groups, groups, strict=False):
            group.update(values)
    for config, saved in zip(run.training.schedulers, schedulers, strict=True):
        config.scheduler.load_state_dict(saved)


def _optimizers(run: Run, checkpoint: Checkpoint) -> None:
    optimizers, schedulers = checkpoint["optimizer_states"], checkpoint["lr_schedulers"]
    counts = len(run.training.optimizers), len(run.training.schedulers)
    if (len(optimizers), len(schedulers)) != counts:
        raise CheckpointError(
            f"{run.ckpt_path} has {len(optimizers)} optimizer(s) and {len(schedulers)} "
            f"scheduler(s), but configure_optimizers returned {counts[0]} and "
            f"{counts[1]}. To start anew from its weights, use module.load_weights(path)."
        )
    for config, state in zip(run.training.schedulers, schedulers, strict=True):
        config.scheduler.load_state_dict(state)
    for optimizer, state in zip(run.training.optimizers, optimizers, strict=True):
        try:
            run.strategy.load_optimizer_state(optimizer, state)
        except ValueError as error:
            raise CheckpointError(f"{run.ckpt_path} does not fit the optimizer: {error}") from None
        # Or a scheduler that is due next would warn that it steps before its optimizer.
        vars(optimizer)["_opt_called"] = run.progress.global_step > 0
    precision = run.strategy.precision_plugin
    precision.load_state_dict(checkpoint.get(type(precision).__qualname__, {}))
    run.strategy.load_gradient_state(run.module, checkpoint["fitlib"].get("gradients", {}))
