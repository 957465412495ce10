"""Find and open the checkpoint that `ckpt_path` stands for."""

import os
from typing import Any

from fitlib.callback import Checkpoint
from fitlib.checkpoint.opening import open_checkpoint
from fitlib.checkpoint.restore import check_resumable
from fitlib.console import say, shorten, warn
from fitlib.run import Run
from fitlib_strategies import CheckpointError, DamagedCheckpointError, archive, storage
from fitlib_strategies.storage import Location

__all__ = ["checkpoints_in", "load_requested"]


def load_requested(
    run: Run, ckpt_path: Location | None, weights_only: bool
) -> dict[str, Any] | None:
    """Open a path, `"last"` or `"best"`, and set `run.ckpt_path`. Rank 0 makes the choice."""
    run.ckpt_path, group, fit = None, run.strategy.group, run.state.fn == "fit"
    if ckpt_path is None:
        return None
    path, checkpoint = None, None
    if ckpt_path not in ("last", "best"):
        path = storage.absolute(ckpt_path)
    elif group.rank == 0 and ckpt_path == "best":
        path = _best(run, weights_only)
    elif group.rank == 0:
        path, checkpoint = _last(run, weights_only, resumable=fit)
    path = group.broadcast(path, "the choice of a checkpoint")
    if path is None:
        if not fit:
            raise FileNotFoundError(f'ckpt_path="last" found no checkpoint to {run.state.fn} with.')
        say('ckpt_path="last": there is no checkpoint yet, so training starts fresh.')
        return None

    checkpoint = checkpoint or open_checkpoint(run.strategy.checkpoint_io, path, weights_only)
    if fit:
        if not _resumable(checkpoint):
            raise CheckpointError(
                f"Cannot resume from {path}: it holds weights only, and no fitlib training state. "
                "To start from them, call module.load_weights(path) and then fit(module)."
            )
        check_resumable(checkpoint, path)
        where = f"epoch {checkpoint['epoch']}, step {checkpoint['global_step']}"
        say(f"Resuming from {shorten(path)} ({where}).")
    else:
        say(f"Using the weights in {shorten(path)}.")
    run.ckpt_path = path
    return checkpoint


def checkpoints_in(folder: str) -> dict[str, float]:
    """Map the checkpoints in a folder and below it to the time when they were written."""
    files = storage.files_below(folder)
    return {path: _written(path, time) for path, time in files.items() if path.endswith(".ckpt")}


def _written(path: str, modified: float) -> float:
    """Prefer the time in the file's seal, which survives copying and is finer than a second."""
    found, name = storage.filesystem(path)
    try:
        start = max(found.size(name) - archive.SEAL_SIZE, 0)
        sealed = archive.sealed_at(found.cat_file(name, start=start))
    except OSError:
        sealed = None
    if sealed is None and os.path.basename(path) == "last.ckpt":
        return modified + 1  # it is written right after its twin, and damage to it must be told
    return modified if sealed is None else sealed


def _resumable(checkpoint: dict[str, Any]) -> bool:
    return "progress" in checkpoint.get("fitlib", ()) and "optimizer_states" in checkpoint


def _savers(run: Run) -> list[Checkpoint]:
    return [callback for callback in run.callbacks if isinstance(callback, Checkpoint)]


def _last(run: Run, weights_only: bool, resumable: bool) -> tuple[str | None, Any]:
    """Return the newest checkpoint that is whole."""
    if not _savers(run) and not run.fitter.fast_dev_run:
        raise ValueError(
            'ckpt_path="last" asks the checkpoint callback where to look, but checkpointing is '
            "off. Turn it on, or give a path."
        )
    written: dict[str, float] = {}
    for saver in _savers(run):
        folders = map(checkpoints_in, saver.resume_folders(run.fitter))
        written |= next(filter(None, folders), {})
    problems = []
    for path in sorted(written, key=written.__getitem__, reverse=True):
        try:
            checkpoint = open_checkpoint(run.strategy.checkpoint_io, path, weights_only)
        except DamagedCheckpointError as error:
            problems.append(str(error))
            continue
        if resumable and not _resumable(checkpoint):
            continue
        if problems:
            warn(f"{' '.join(problems)} Falling back to {path}.")
        return path, checkpoint
    if written:  # starting fresh would hide that work was lost
        cause = " ".join(problems) or f"{', '.join(sorted(written))} hold(s) weights only."
        raise CheckpointError(
            f'ckpt_path="last" found no checkpoint to use. {cause} '
            "To start fresh, leave out ckpt_path."
        )
    return None, None


def _best(run: Run, weights_only: bool) -> str:
    """Ask the first saver that monitors. In a new process, the last checkpoint knows its answer."""
    savers = _savers(run)
    saver = next((s for s in savers if getattr(s, "monitor", None)), next(iter(savers), None))
    if saver is not None and saver.best_model_path:
        return saver.best_model_path
    if saver is not None:
        path, last = _last(run, weights_only, resumable=False)
        state = (last or {}).get("callbacks", {}).get(saver.state_key, {})
        if path is not None and state.get("best_model_path"):
            relative = state["best_model_path"].removeprefix(state["dirpath"]).lstrip("/" + os.sep)
            for folder in saver.resume_folders(run.fitter):  # it may have been moved since
                if storage.is_inside(path, folder):
                    return storage.join(folder, relative)
    raise ValueError(
        'ckpt_path="best" found no best checkpoint. Train with '
        'callbacks=[ModelCheckpoint(monitor="val_loss")] first, or give a path.'
    )
