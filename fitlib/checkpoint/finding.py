"""Find and open the checkpoint that `ckpt_path` stands for."""

import os
from typing import Any

from fitlib.callback import Checkpoint
from fitlib.checkpoint.opening import open_checkpoint
from fitlib.checkpoint.restore import check_resumable
from fitlib.process.console import say, shorten, warn
from fitlib.run_folder.files import checkpoints_in
from fitlib.state import foreign
from fitlib.state.run import Run
from fitlib_strategies import CheckpointError, DamagedCheckpointError
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location
from fitlib_strategies.launch.cluster import precompiling

__all__ = ["load_requested"]


def load_requested(
    run: Run, ckpt_path: Location | None, weights_only: bool
) -> dict[str, Any] | None:
    """Open a path, `"last"` or `"best"`, and set `run.ckpt_path`. Rank 0 makes the choice."""
    run.ckpt_path, group, fit = None, run.strategy.group, run.state.fn == "fit"
    if ckpt_path is None or (precompiling() and ckpt_path in ("last", "best")):
        return None  # such a run has saved none, and any weights give the same graphs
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

    io, lazy = run.strategy.checkpoint_io, run.strategy.reads_shards
    checkpoint = checkpoint or open_checkpoint(io, path, weights_only, lazy, check=False)
    if fit:
        if not _resumable(checkpoint):
            raise CheckpointError(
                f"Cannot resume from {path}: it holds weights only, and no training state. "
                "To start from them, call module.load_weights(path) and then fit(module)."
            )
        check_resumable(checkpoint, path)
        where = f"epoch {checkpoint['epoch']}, step {checkpoint['global_step']}"
        say(f"Resuming from {shorten(path)} ({where}).")
        foreign.adapter.begin_resume(checkpoint, run)
    else:
        say(f"Using the weights in {shorten(path)}.")
    run.ckpt_path = path
    return checkpoint


def _checkpoints_of(saver: Checkpoint, run: Run) -> dict[str, float]:
    """Map the checkpoints in the first of a saver's folders that has any to their times."""
    # Subfolders that the saver's template does not make belong to other runs.
    depth, extension = getattr(saver, "folder_depth", 0), getattr(saver, "FILE_EXTENSION", ".ckpt")
    for folder in saver.resume_folders(run.fitter):
        if found := checkpoints_in(folder, depth, extension):
            return found
    return {}


def _resumable(checkpoint: dict[str, Any]) -> bool:
    return "progress" in checkpoint.get("fitlib", ()) and "optimizer_states" in checkpoint


def _savers(run: Run) -> list[Checkpoint]:
    return [callback for callback in run.callbacks if isinstance(callback, Checkpoint)]


def _last(run: Run, weights_only: bool, resumable: bool) -> tuple[str | None, Any]:
    """Return the newest checkpoint that is whole."""
    if not _savers(run) and not run.settings.fast_dev_run:
        raise ValueError(
            'ckpt_path="last" asks the checkpoint callback where to look, but checkpointing is '
            "off. Turn it on, or give a path."
        )
    written = {p: t for saver in _savers(run) for p, t in _checkpoints_of(saver, run).items()}
    paths = sorted(written, key=written.__getitem__, reverse=True)
    problems: dict[str, str] = {}

    def attempt(path: str) -> dict[str, Any] | None:
        try:
            strategy = run.strategy
            return open_checkpoint(
                strategy.checkpoint_io, path, weights_only, strategy.reads_shards
            )
        except DamagedCheckpointError as error:
            problems[path] = str(error)
            return None

    for path in paths[1:]:
        if os.path.basename(path) == "last.ckpt":  # damage to its time may be why it seems old
            attempt(path)
    for path in paths:
        if (checkpoint := attempt(path)) and (_resumable(checkpoint) or not resumable):
            if problems:
                warn(f"{' '.join(problems.values())} Falling back to {path}.")
            return path, checkpoint
    if paths:  # starting fresh would hide that work was lost
        cause = " ".join(problems.values()) or f"{', '.join(paths)} hold(s) weights only."
        raise CheckpointError(
            f"There is no checkpoint with a whole run in it. {cause} "
            "Give a path, or to start fresh, leave out ckpt_path."
        )
    return None, None


def _best(run: Run, weights_only: bool) -> str:
    """Ask the first saver that monitors. In a new process, the last checkpoint knows its answer."""
    savers = _savers(run)
    saver = next((s for s in savers if getattr(s, "monitor", None)), next(iter(savers), None))
    if saver is not None and saver.best_model_path:
        return saver.best_model_path
    path, last = _last(run, weights_only, resumable=True) if savers else (None, {})
    if saver is not None and path is not None and (state := _state_for(saver, last["callbacks"])):
        relative = state["best_model_path"].removeprefix(state["dirpath"]).lstrip("/" + os.sep)
        folders = saver.resume_folders(run.fitter)  # they may have been moved since
        near = [each for each in folders if len(folders) == 1 or storage.is_inside(path, each)]
        places = [storage.join(folder, relative) for folder in near]
        return str(next(filter(storage.exists, places), state["best_model_path"]))
    raise ValueError(
        'ckpt_path="best" found no best checkpoint. Train with '
        'callbacks=[ModelCheckpoint(monitor="val_loss")] first, or give a path.'
    )


def _state_for(saver: Checkpoint, saved: dict[str, Any]) -> dict[str, Any] | None:
    """Pick the saved state that names a best file. A saver without a monitor takes any run's."""
    monitor = getattr(saver, "monitor", None)
    states = [saved.get(saver.state_key), *saved.values()]
    named = [each for each in states if isinstance(each, dict) and each.get("best_model_path")]
    if monitor is not None:
        return next((each for each in named if each.get("monitor") == monitor), None)
    return next((each for each in named if each.get("monitor")), next(iter(named), None))
