"""Find and open the checkpoint that `ckpt_path` stands for.

`"last"` and `"best"` mean the newest earlier run of the same experiment.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from fitlib.checkpoint import choosing, folders
from fitlib.checkpoint.choosing import Opener
from fitlib.checkpoint.opening import HYPERPARAMETERS, open_checkpoint
from fitlib.checkpoint.plain import unloaded_in
from fitlib.checkpoint.restore import check_resumable
from fitlib.process.console import say, shorten, warn
from fitlib.run_folder.files import Shelf, checkpoints_on, relocated
from fitlib.run_folder.folder import RunFolder
from fitlib.run_folder.identity import DATA, Difference, Distance, Identity, Job, comparable
from fitlib.state import foreign
from fitlib.state.run import Run
from fitlib_strategies import CheckpointError, DamagedCheckpointError
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location
from fitlib_strategies.launch.cluster import precompiling

Choice = tuple[str | None, dict[str, Any] | None]


def load_requested(
    run: Run, ckpt_path: Location | None, weights_only: bool
) -> dict[str, Any] | None:
    """Open a path, a folder, `"last"` or `"best"`, and set `run.ckpt_path`. Rank 0 chooses."""
    run.ckpt_path, fit = None, run.state.fn == "fit"
    if fit:
        folders.hold_given(run)
    if precompiling() and ckpt_path in ("last", "best"):
        return None  # such a run has saved none, and any weights give the same graphs
    if ckpt_path is None and not (run.call and (run.call.shelves or run.call.end)):
        return None
    path, checkpoint = _open_together(run, ckpt_path, weights_only)
    if path is None or checkpoint is None:
        return None

    if fit:
        if not choosing.is_resumable(checkpoint):
            raise CheckpointError(
                f"Cannot resume from {path}: it holds weights only, and no training state. "
                "To start from them, call module.load_weights(path) and then fit(module)."
            )
        check_resumable(checkpoint, path)
        where = f"epoch {checkpoint['epoch']}, step {checkpoint['global_step']}"
        say(f"Resuming from {shorten(path)} ({where}).")
        folders.hold_source(run, checkpoint)
        foreign.adapter.begin_resume(checkpoint, run)
    else:
        say(f"Using the weights in {shorten(path)}.")
    run.ckpt_path = path
    return checkpoint


def _open_together(run: Run, ckpt_path: Location | None, weights_only: bool) -> Choice:
    """Each rank checks its share of the shards. If one is damaged, rank 0 chooses again."""
    strategy, group = run.strategy, run.strategy.group
    damaged: dict[str, str] = {}

    def opener(path: str) -> dict[str, Any]:
        if path in damaged:
            raise DamagedCheckpointError(damaged[path])
        share = slice(group.rank, None, group.size)
        return open_checkpoint(
            strategy.checkpoint_io, path, weights_only, strategy.reads_shards, check=share
        )

    while True:
        path, checkpoint, damage = None, None, None
        if group.rank == 0:
            path, checkpoint = _choose(run, ckpt_path, functools.lru_cache(maxsize=1)(opener))
        if (path := group.broadcast(path, "the choice of a checkpoint")) is None:
            return None, None
        try:
            checkpoint = checkpoint or opener(path)
        except DamagedCheckpointError as error:
            if group.size == 1 or path in damaged:
                raise
            damage = str(error)
        if not (found := [each for each in group.gather(damage, "a checkpoint's shards") if each]):
            return path, checkpoint
        damaged[path] = found[0]


def _choose(run: Run, ckpt_path: Location | None, opener: Opener) -> Choice:
    """Return the path, and the checkpoint too if choosing it has opened it."""
    if run.call is not None and (paths := run.call.checkpoints()):
        try:
            return choosing.to_resume(paths, opener)
        except CheckpointError as error:
            warn(f"The restart cannot use the job's checkpoints, so it starts over. {error}")
    if ckpt_path is None:
        return None, None
    if ckpt_path == "last":
        return _last(run, opener)
    if ckpt_path == "best":
        return _best(run, opener), None
    if not choosing.is_folder(path := storage.absolute(ckpt_path)):
        return path, None
    known = [s._shelf(f) for s in folders.savers(run) for f in s.resume_folders(run.fitter)]
    paths = choosing.files_of(path, opener, known)
    if run.state.fn == "fit":
        return choosing.to_resume(paths, opener)
    return choosing.best_in(paths, opener), None


def _last(run: Run, opener: Opener) -> Choice:
    if not folders.savers(run) and not run.settings.fast_dev_run:
        raise ValueError(
            'ckpt_path="last" asks the checkpoint callback where to look, but checkpointing is '
            "off. Turn it on, or give a path."
        )
    fit = run.state.fn == "fit"
    search = _Search(run, opener, Distance.SAME if fit else Distance.OTHER_USE)
    if paths := search.checkpoints():
        path, checkpoint = (choosing.to_resume if fit else choosing.newest)(paths, opener)
        search.check(path, checkpoint)
        return path, checkpoint
    if not fit:
        raise FileNotFoundError(
            f'ckpt_path="last" found no checkpoint to {run.state.fn} with.{search.passed_over()}'
        )
    cause = "no run to continue" if search.passed_over() else "no checkpoint yet"
    say(f'ckpt_path="last": there is {cause}, so training starts fresh.{search.passed_over()}')
    if search.passed_over() and folders.run_folder(run) is None and not run.settings.dry_run:
        folders.plain_folder(run, apart=True)
    return None, None


def _best(run: Run, opener: Opener) -> str:
    """Ask the first saver that monitors. In a new process, the last checkpoint knows its answer."""
    savers = sorted(folders.savers(run), key=lambda each: not getattr(each, "monitor", None))
    search = _Search(run, opener, Distance.OTHER_SETTINGS)
    for saver in savers[:1]:
        if saver.best_model_path:
            return saver.best_model_path
        paths, monitor = search.checkpoints(), getattr(saver, "monitor", None)
        saved = choosing.rankings(paths, opener)
        # A saver without a monitor takes any run's, but first one that has ranked by a score.
        for key in sorted(saved, key=lambda k: (not saved[k]["monitor"], k != saver.state_key)):
            if monitor in (None, saved[key]["monitor"]):
                best: str = saved[key]["best_model_path"]
                return relocated(best, paths) or best
    raise ValueError(
        f'ckpt_path="best" found no best checkpoint.{search.passed_over()} Train with '
        'callbacks=[ModelCheckpoint(monitor="val_loss")] first, or give a path.'
    )


class _Earlier(NamedTuple):
    """A run that could be meant."""

    #: Its run folder, or without a logger its checkpoint folder.
    path: str
    shelves: list[Shelf]
    differences: list[Difference]
    #: What the run folder says of it.
    recorded: Identity | None


class _Search:
    """One look for checkpoints, on rank 0. It takes runs that are at most `within` away."""

    def __init__(self, run: Run, opener: Opener, within: Distance) -> None:
        self._run, self._opener, self._within = run, opener, within
        #: The savers that name no folder of their own.
        self._homeless = [each for each in folders.savers(run) if each._needs_folder]
        self._wanted, self._job = folders.identity_of(run), Job.here()
        #: Whether the run that is found will be written to.
        self._continues = within is Distance.SAME
        self._chosen: list[Shelf] = []
        self._passed: list[str] = []

    def checkpoints(self) -> list[str]:
        """List those in the savers' own folders and in the run that matches, newest first."""
        run, given = self._run, []
        for saver in folders.savers(run):
            shelves = map(saver._shelf, saver.resume_folders(run.fitter))
            given += [next(filter(Shelf.files, shelves), None)]
        if self._homeless:
            if (own := folders.run_folder(run)) is None or not run.loggers[0].folder_is_fixed:
                self._chosen = self._match()
            elif getattr(run.loggers[0], "run_id", None):  # a tracker's id names one run
                self._chosen = self._shelves(own.checkpoint_folder)
            else:
                given += self._shelves(own.checkpoint_folder)
        return checkpoints_on([*filter(None, given), *self._chosen])

    def check(self, path: str, checkpoint: dict[str, Any]) -> None:
        """Refuse another experiment's checkpoint in a folder that the user has named."""
        chosen = any(storage.is_inside(path, shelf.folder) for shelf in self._chosen)
        if not chosen and _distance(found := self._compare(checkpoint)) > self._within:
            raise ValueError(
                f'ckpt_path="last" found another experiment: {shorten(path)} has {_words(found)}. '
                f'To go on from it with the new settings, pass ckpt_path="{shorten(path)}". '
                "For a new run, choose another folder."
            )

    def passed_over(self) -> str:
        """Say why the newest few runs were not taken."""
        more = len(self._passed) - 3
        rest = f" {more} older run(s) do not match either." if more > 0 else ""
        return "".join(f" {each}." for each in self._passed[:3]) + rest

    def _match(self) -> list[Shelf]:
        """A requeued job takes back its own run, though a setting such as a date has changed."""
        runs: Iterator[_Earlier] | list[_Earlier] = self._earlier()
        if self._continues and self._job.restarts:
            runs = list(runs)
            own = sorted(filter(self._was_this_job, runs), key=lambda each: len(each.differences))
            same = [each for each in runs if not each.differences]
            for each in own if own and not (same and own[0].differences) else ():
                if self._hold(each):
                    return each.shelves
        near: list[_Earlier] = []
        for each in runs:
            if not each.differences and self._hold(each):
                return each.shelves
            cause = f"has {_words(each.differences)}" if each.differences else "is live"
            self._passed.append(f"{shorten(each.path)} {cause}")
            near += [each] if Distance.SAME < _distance(each.differences) <= self._within else []
        return min(near, key=lambda each: _distance(each.differences)).shelves if near else []

    def _was_this_job(self, earlier: _Earlier) -> bool:
        if (then := earlier.recorded) is None or then.job is None:
            return False
        return then.classes[0] == self._wanted.classes[0] and self._job.is_requeue_of(then.job)

    def _hold(self, earlier: _Earlier) -> bool:
        if not self._continues:
            return True
        if not folders.hold(self._run, earlier.path):
            return False
        if earlier.recorded and self._was_this_job(earlier) and not self._run.settings.dry_run:
            # Even if it has nothing left to train, the job's next `fit` is not to take it too.
            taken = dataclasses.replace(earlier.recorded, job=self._job)
            folder = RunFolder(earlier.path)
            folder.set_identity(taken, folder.shelves())
        return True

    def _earlier(self) -> Iterator[_Earlier]:
        """Go through the runs that have checkpoints, newest first."""
        runs = self._run.loggers[0].run_folders() if self._run.loggers else []
        for path in runs or folders.plain_folders(self._run):
            folder = RunFolder(path) if runs else None
            shelves = self._shelves(folder.checkpoint_folder if folder else path)
            recorded = folder.identity() if folder else None
            found = None if recorded is None else self._wanted.differences(recorded)
            if found and _distance(found) > self._within and not self._job.restarts:
                yield _Earlier(path, shelves, found, recorded)  # its files are of no interest
            elif any(map(Shelf.files, shelves)):
                if found is None:
                    found = self._compare_files(checkpoints_on(shelves), folder)
                yield _Earlier(path, shelves, found, recorded)

    def _shelves(self, folder: str) -> list[Shelf]:
        return [each._shelf(folder) for each in self._homeless]

    def _compare_files(self, paths: list[str], folder: RunFolder | None) -> list[Difference]:
        """If all are damaged the run may be the one, and so it is taken and the damage reported."""
        named = folder.first_module() if folder else None
        for path in paths:
            with contextlib.suppress(DamagedCheckpointError):
                return self._compare(self._opener(path), named)
        return []

    def _compare(self, checkpoint: dict[str, Any], named: str | None = None) -> list[Difference]:
        """Hooks may change hyperparameters, so those at its start count, and those at the save."""
        saved = Identity([named] if named else [], _saved_hparams(checkpoint))
        if (recorded := checkpoint.get("fitlib", {}).get("identity")) is None:
            return self._wanted.differences(saved)
        start = Identity.read(recorded)
        both = start, dataclasses.replace(start, hparams=saved.hparams)
        return min(map(self._wanted.differences, both), key=_distance)


def _saved_hparams(checkpoint: dict[str, Any]) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for key, prefix in zip(HYPERPARAMETERS, ("", DATA), strict=True):
        saved = checkpoint.get(key, {})
        if not isinstance(saved, dict):  # one object that was not loaded
            found[prefix] = None
            continue
        unknown = {name for name, value in saved.items() if any(unloaded_in(value, ""))}
        found |= comparable({k: v for k, v in saved.items() if k not in unknown}, prefix)
        found |= dict.fromkeys(f"{prefix}{name}" for name in unknown)
    return found


def _distance(differences: list[Difference]) -> Distance:
    return differences[0].distance if differences else Distance.SAME


def _words(differences: list[Difference]) -> str:
    more = f", and {len(differences) - 4} more difference(s)" if len(differences) > 4 else ""
    return " and ".join(each.words for each in differences[:4]) + more
