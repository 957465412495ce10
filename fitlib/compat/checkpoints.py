"""Resume from a checkpoint that Lightning wrote.

It has the same keys as ours for weights, optimizers and schedulers, and counters under `loops`.
It has no data order, random state or running metrics. Tried with Lightning 2.6.6.
"""

import contextlib
import dataclasses
import pickle
from typing import Any

import torch

from fitlib.checkpoint.opening import HYPERPARAMETERS
from fitlib.compat.hyperparameters import VERSION_KEY, restore_types
from fitlib.compat.stand_ins import load_with_stand_ins
from fitlib.process import seeds
from fitlib.process.console import say
from fitlib.progress import Progress
from fitlib.state.run import Run
from fitlib_strategies import CheckpointIO

Checkpoint = dict[str, Any]

#: What LightningCLI adds to the hyperparameters.
_OF_ITS_CLI = ("_instantiator", "_class_path")


def load(io: CheckpointIO, path: str) -> Checkpoint | None:
    with contextlib.suppress(RuntimeError, ValueError, OSError, pickle.UnpicklingError):
        if VERSION_KEY in (checkpoint := load_with_stand_ins(io, path)):
            return checkpoint
    return None


def convert(checkpoint: Checkpoint) -> None:
    """Clean the hyperparameters, and mark a file that holds a whole run as one to resume from."""
    for key in ("hparams_type", "datamodule_hparams_type") if VERSION_KEY in checkpoint else ():
        checkpoint.pop(key, None)  # a class, which only Lightning's loader needs
    if not _is_lightnings(checkpoint):
        restore_types(checkpoint)
        return
    for key in HYPERPARAMETERS:
        if isinstance(saved := checkpoint.get(key), dict):
            checkpoint[key] = {k: value for k, value in saved.items() if k not in _OF_ITS_CLI}
    if "epoch_loop.batch_progress" in checkpoint.get("loops", {}).get("fit_loop", {}):
        checkpoint["fitlib"] = {"progress": None, "exact": True, "loggers": [], "ranks": []}


def begin_resume(checkpoint: Checkpoint, run: Run) -> None:
    """Add a seed, and translate the callbacks' states."""
    if not _is_lightnings(checkpoint):
        return
    say("Lightning wrote it, so shuffling and random numbers start anew.")
    seed, random = run.strategy.group.broadcast((torch.initial_seed(), seeds.capture()), "the seed")
    saved = checkpoint.get("callbacks", {})
    unfreezing = {k: state for k, state in saved.items() if "internal_optimizer_metadata" in state}
    timer = saved.get("Timer", {})  # Lightning adds one for `max_time`
    checkpoint["fitlib"] |= {
        "seed": seed,
        "random_at_setup": random,
        "seconds": timer.get("time_elapsed", {}).get("train", 0.0),
        "unfreezing": unfreezing,
    }
    step = _steps(checkpoint)
    checkpoint["callbacks"] = {
        key: state | _saver_state(state, step) if "best_k_models" in state else state
        for key, state in saved.items()
        if key not in unfreezing and (key != "Timer" or _has_timer(run))
    }
    if "MixedPrecisionPlugin" in checkpoint:  # its name in Lightning 2.0
        checkpoint["MixedPrecision"] = checkpoint.pop("MixedPrecisionPlugin")


def finish_resume(checkpoint: Checkpoint, run: Run) -> None:
    if _is_lightnings(checkpoint):
        run.progress = _progress(run, checkpoint)
        _repeat_unfreezing(run, checkpoint)
        checkpoint["fitlib"]["progress"] = dataclasses.asdict(run.progress)


def _is_lightnings(checkpoint: Checkpoint) -> bool:
    ours = "format_version" in checkpoint.get("fitlib", ())
    return VERSION_KEY in checkpoint and not ours


def _progress(run: Run, checkpoint: Checkpoint) -> Progress:
    """Go on with the next window. After an epoch's last batch, that is in the next epoch."""
    loop = checkpoint["loops"]["fit_loop"]
    counts = loop["epoch_loop.batch_progress"]
    batches, total = counts["current"]["processed"], counts["total"]["processed"]
    length = batches if counts["is_last_batch"] else run.data.feeds["train"][0].length()

    # `epoch` is one too high if the file was saved after the closing hooks of these batches' epoch.
    # The epoch counters tell that only until Lightning's first resume, so the batches are asked.
    epoch = checkpoint["epoch"]
    if length and total - batches in (epoch * length, (epoch - 1) * length):
        epoch = (total - batches) // length
    elif epoch >= max(loop["epoch_progress"]["current"]["started"], 1):
        epoch -= 1

    every, step = run.settings.reload_dataloaders_every_n_epochs, _steps(checkpoint)
    found = Progress(epoch, step, step, total_batches=total, updated_in_epoch=epoch)
    if not run.module.automatic_optimization:
        found.windows = total
    if counts["is_last_batch"]:
        found.epoch += 1
    elif batches:
        # The gradients of these were not saved.
        unfinished = batches % run.rounds_per_window
        found.batches, found.total_batches = batches - unfinished, total - unfinished
        found.in_epoch = True
    found.loaded_in_epoch = found.epoch - found.epoch % every if every else 0
    found.seconds = checkpoint["fitlib"]["seconds"]
    return found


def _repeat_unfreezing(run: Run, checkpoint: Checkpoint) -> None:
    """Take the finetuning callbacks through the past epochs: the file lacks what they unfroze."""
    hooks, now = run.hooks.receivers["on_train_epoch_start"], run.progress.epoch
    for key, state in checkpoint["fitlib"]["unfreezing"].items():
        for callback in (each for each in run.callbacks if each.state_key == key):
            for epoch in range(now + run.progress.in_epoch):
                run.progress.epoch = epoch
                hooks[key]()
            if "previous_backbone_lr" in state:
                vars(callback)["previous_backbone_lr"] = state["previous_backbone_lr"]
    run.progress.epoch = now


def _steps(checkpoint: Checkpoint) -> int:
    """Lightning counts a step for each optimizer, and fitlib at most one for a batch."""
    counts = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    return int(min(checkpoint["global_step"], counts["total"]["processed"]))


def _has_timer(run: Run) -> bool:
    return any(callback.state_key == "Timer" for callback in run.callbacks)


def _saver_state(state: dict[str, Any], step: int) -> dict[str, Any]:
    kept: dict[str, Any] = {path: float(score) for path, score in state["best_k_models"].items()}
    if state["monitor"] is None and state["best_model_path"]:
        kept = {state["best_model_path"]: None}
    return {"kept": kept, "ranked_at_step": step, "due_at_step": step, "scored_at_step": None}
