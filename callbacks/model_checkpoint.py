"""Save checkpoints as training goes, and keep the best and the last."""

import contextlib
import errno
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch import Tensor

from fitlib.bases.view import FitterView
from fitlib.callbacks import uploads
from fitlib.callbacks.checkpoint_files import CheckpointFiles
from fitlib.callbacks.file_names import check_template, fill_template
from fitlib.callbacks.monitoring import decides_at_epoch_end, validates_in_training
from fitlib.module import FitModule
from fitlib.process.arguments import check_count, check_flag, duration
from fitlib.process.console import say, shorten, some_of, warn
from fitlib_strategies import Group
from fitlib_strategies.io.storage import Location
from fitlib_strategies.nested import tensors_in

#: How file systems refuse a name.
_BAD_NAME = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ, errno.ENOTDIR, errno.EEXIST)


@dataclass
class _Call:
    """What holds for one `fit` only, and so is no part of a run's state."""

    saved_at: float = 0.0
    last_is_current: bool = False
    io_is_prepared: bool = False
    has_recorded: bool = False
    lacked_monitor: bool = False


class ModelCheckpoint(CheckpointFiles):
    """Saves checkpoints as training goes, and keeps the best and the last.

    A Fitter that is given none uses `ModelCheckpoint(save_last=True)`. A file is deleted only after
    its successor is safe. After a signal, and if training ends between two saves, `last.ckpt` is
    written even without `save_last`. The final weights are left out only if a monitor has ranked
    them below the kept files, or with `save_top_k=0`.

    A score from validation ranks only the weights that were validated. So a save that falls due by
    step or by time waits for the next validation, though `last.ckpt` does not.

    Several of these callbacks may share a folder. None deletes a file that another keeps, and each
    brings `last.ckpt` up to date when it writes a full checkpoint. Files of other runs stay. A
    `last.ckpt` that another run left, or that is newer than the file you resume from, is renamed
    `last-v1.ckpt`.

    A resumed run goes on ranking its files if the folder is the same, or has been moved whole. It
    never deletes the file that it started from, nor any outside its folder. A file that you delete
    leaves the ranking. A kill between a write and the deletion that follows it leaves one old file
    behind.

    With `trainable_only`, the checkpoint of a LoRA run holds the adapter, its optimizer state and
    the buffers. A frozen weight that has changed, such as a momentum teacher's, stays in. Keep the
    base, load it in `__init__`, `setup` or `configure_model`, and seed any frozen weights that
    start at random. The start of `fit` and each save read the base once, for the checksums.

    Args:
        dirpath: A folder or URL. The default is `checkpoints/` in the first logger's run folder, or
            without one in the Fitter's `default_root_dir`. If it is not writable, or another live
            run writes to it, `fit` raises before the first step.
        filename: A template of `epoch`, `step` and logged names with Python's format specs, such as
            `"{epoch}-{val_loss:.2f}"`. The default is `"{epoch}-{step}"`, and `.ckpt` is added. A
            slash in the template makes a folder, but one in a metric's name becomes `_`. A name of
            over 230 bytes is shortened.
        monitor: The logged value that ranks the files. Without one, newer is better. An unknown
            name here or in `filename` raises at the first save that needs it, after `last.ckpt` is
            written.
        verbose: Print the path of each ranked file.
        save_last: Also write `last.ckpt` whenever a save is due, whatever the score, and when
            training ends. `"link"` means `True`. Under the Fitter's `max_restarts` that is the
            default, unless a callback keeps the newest full checkpoint anyway.
        save_top_k: How many ranked files to keep: 0 for none, and -1 for all.
        save_on_exception: After an error in a run of one process, save under `filename` too. That
            file is never deleted.
        save_weights_only: Leave the training state out of the ranked files. `last.ckpt` always has
            it.
        trainable_only: Keep only a checksum of each frozen parameter that still has the values that
            your code built it with, also in `last.ckpt`. Such a file resumes exactly on the same
            base, and refuses any other.
        mode: `"min"` or `"max"`, whichever is better. The default follows `higher_is_better` of a
            metric object that you log. For a plain value it is `"min"`. NaN is the worst score,
            and a tie keeps the older file.
        auto_insert_metric_name: Write `{epoch}` as `epoch=3`, and not as `3`.
        every_n_train_steps: Save after every Nth update.
        train_time_interval: Save after the first window that ends this long after the previous
            save.
        every_n_epochs: Save after every Nth epoch. The default is 1, unless one of the two
            arguments before is given. The three can be combined.
        save_on_train_epoch_end: `True` ranks when an epoch ends, by the latest score however old,
            and `False` after each validation. The default is the epoch's end, unless validation
            runs more or less often than once an epoch.
        enable_version_counter: Add `-v1`, `-v2` and so on to a name that is taken. `False` replaces
            the file.

    Attributes:
        last_model_path: The path of `last.ckpt`, or `""` while there is none.
    """

    def __init__(
        self,
        dirpath: Location | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | str | None = None,
        save_top_k: int = 1,
        *,
        save_on_exception: bool = False,
        save_weights_only: bool = False,
        trainable_only: bool = False,
        mode: str | None = None,
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
    ) -> None:
        check_template(filename or "")
        save_last = True if save_last == "link" else save_last  # a link could fall behind
        check_flag("save_last", save_last)
        check_flag("trainable_only", trainable_only)
        check_count("save_top_k", save_top_k, -1)
        check_count("every_n_train_steps", every_n_train_steps or 0, 0)
        check_count("every_n_epochs", every_n_epochs or 0, 0)
        if train_time_interval is not None:
            train_time_interval = duration("train_time_interval", train_time_interval)
        if every_n_epochs is None:
            every_n_epochs = int(every_n_train_steps is None and train_time_interval is None)
        self.dirpath = dirpath
        self.filename = filename
        self.monitor = monitor
        self.verbose = verbose
        self.save_last = save_last
        self.save_top_k = save_top_k
        self.save_on_exception = save_on_exception
        self.save_weights_only = save_weights_only
        self.trainable_only = trainable_only
        self.mode = mode
        self.auto_insert_metric_name = auto_insert_metric_name
        self.every_n_train_steps = every_n_train_steps or 0
        self.train_time_interval = train_time_interval
        self.every_n_epochs = every_n_epochs
        self.save_on_train_epoch_end = save_on_train_epoch_end
        self.enable_version_counter = enable_version_counter

        self._forget_files()
        self._call = _Call()

    def _leave_run(self) -> None:
        self._forget_files()
        self._run_checkpoints = self._place = self._resumed_from = None
        self._group = Group()

    def _forget_files(self) -> None:
        self.last_model_path, self._kept, self._keeps_last = "", {}, False
        self._arrived = set()
        #: The steps at which a score was last ranked, and last asked for by step or by time.
        self._ranked_at_step = self._due_at_step = 0
        #: The step of the last validation, if the monitor comes from validation.
        self._scored_at_step: int | None = None

    @property
    def state_key(self) -> str:
        return self._key("every_n_train_steps", "every_n_epochs", "train_time_interval")

    def state_dict(self) -> dict[str, Any]:
        return {
            "dirpath": self.dirpath,
            "monitor": self.monitor,
            "mode": self._metric_mode,
            "best_model_path": self.best_model_path,
            "best_model_score": self.best_model_score,
            "last_model_path": self.last_model_path,
            "kept": dict(self._kept),
            "ranked_at_step": self._ranked_at_step,
            "due_at_step": self._due_at_step,
            "scored_at_step": self._scored_at_step,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over the files in this folder, even if it has moved. Others are never touched."""
        self._ranked_at_step = state_dict["ranked_at_step"]
        self._due_at_step = state_dict["due_at_step"]
        self._scored_at_step = state_dict["scored_at_step"]
        self._metric_mode = state_dict.get("mode", "min")
        then, now = state_dict["dirpath"], self.dirpath
        if then and now and (then == now or self._continues_folder()):
            self._take_over({now + p.removeprefix(then): v for p, v in state_dict["kept"].items()})
            self._keeps_last |= bool(state_dict["last_model_path"])

    # When to save

    def setup(self, fitter: FitterView, module: FitModule, stage: str) -> None:
        if stage != "fit" or fitter.dry_run:
            return
        if "{" in self.CHECKPOINT_NAME_LAST:
            raise ValueError("CHECKPOINT_NAME_LAST is one fixed name, so it takes no fields.")
        if self.save_on_exception and fitter.world_size > 1:
            warn("save_on_exception saves only at a signal here: an error puts ranks out of step.")
        if self.dirpath is None and self._place is not None:
            self._run_checkpoints = self._place.checkpoint_folder
        if fitter.global_step == 0:  # a new run, or a resumed one whose state comes next
            self._forget_files()
        self._resumed_from, self._group = fitter.ckpt_path, fitter.strategy.group
        self._call = _Call(saved_at=time.monotonic())
        if fitter.max_restarts and not any(each._follows_run() for each in _savers(fitter)):
            self._keeps_last |= self.save_last is None  # a restart needs the newest state
        if fitter.is_global_zero:
            self._prepare_folder(str(self.dirpath))
        if self._continues_folder() and self._exists(self._last_path()):
            self._keeps_last = True
            if self._on_rank_zero(self._supersedes_last):
                self.last_model_path = self._last_path()

    def on_window_end(self, fitter: FitterView, module: FitModule) -> None:
        self._call.last_is_current = False
        step, every = fitter.global_step, self.every_n_train_steps
        due = bool(every) and step % every == 0 and step != self._due_at_step
        if self.train_time_interval is not None:
            waited = time.monotonic() - self._call.saved_at
            is_late = waited >= self.train_time_interval.total_seconds()
            (late,) = fitter.strategy.group.sum([is_late and fitter.is_global_zero], "the time")
            due = bool(late) or due
        if due:
            self._due_at_step = step
            self._save(fitter, rank=True)
        elif not self._call.io_is_prepared and fitter.is_global_zero and not fitter.dry_run:
            fitter.strategy.checkpoint_io.prepare(self._large_tensors(fitter, module))
        self._call.io_is_prepared = True

    def on_validation_start(self, fitter: FitterView, module: FitModule) -> None:
        if self.monitor and self._scored_at_step is None and validates_in_training(fitter):
            self._call.lacked_monitor = self.monitor not in fitter.reduced_metrics()

    def on_validation_end(self, fitter: FitterView, module: FitModule) -> None:
        if not validates_in_training(fitter):
            return
        lacked, self._call.lacked_monitor = self._call.lacked_monitor, False
        known = self._scored_at_step is not None
        if known or (lacked and self.monitor in fitter.reduced_metrics()):
            self._scored_at_step = fitter.global_step
        awaited = self.monitor and self.save_top_k and self._due_at_step > self._ranked_at_step
        if awaited or (self._epoch_is_due(fitter) and not self._saves_at_epoch_end(fitter)):
            self._save(fitter, rank=True)

    def on_train_epoch_end(self, fitter: FitterView, module: FitModule) -> None:
        if self._epoch_is_due(fitter):
            self._save(fitter, rank=self._saves_at_epoch_end(fitter))
            self._call.last_is_current = True

    def on_train_end(self, fitter: FitterView, module: FitModule) -> None:
        if fitter.dry_run:
            return
        self._drop_lost_files()
        is_seen_to = any(each._sees_to(fitter.global_step) for each in _savers(fitter))
        if self.save_top_k and not is_seen_to:
            self._save(fitter, rank=False, force_last=True)
        elif not self._call.last_is_current:
            self._save(fitter, rank=False)
        best = self.best_model_path if self.monitor else None
        for path in self._kept:
            uploads.offer(fitter, path, True, *["best"] * (path == best))
        if self.last_model_path:
            uploads.offer(fitter, self.last_model_path, True, "last")
            uploads.offer(fitter, self.last_model_path, "all", "last")
        if self.monitor and self.save_top_k and not (self._kept or self._ranked_at_step):
            warn(
                f'No best checkpoint was saved: training ended before "{self.monitor}" was checked.'
            )

    def on_exception(self, fitter: FitterView, module: FitModule, exception: BaseException) -> None:
        if fitter.received_signal is not None and not fitter.dry_run:
            self._save(fitter, rank=False, force_last=True)
            fitter.strategy.checkpoint_io.teardown()  # a write in the background may yet fail
            say(f"Saved {shorten(self.last_model_path)}.")
        elif self.save_on_exception and fitter.world_size == 1 and not fitter.dry_run:
            self._save_after_error(fitter)

    def _save_after_error(self, fitter: FitterView) -> None:
        """Write a file that is not ranked, and so is never removed."""
        trained = fitter.state.fn == "fit" and fitter.global_step > 0
        if trained and fitter.global_step != self._ranked_at_step:
            path = self._free_name(_values(fitter), self._in_use(fitter))
            self._saver(fitter)(path, weights_only=self.save_weights_only)
            self._save(fitter, rank=False)
            say(f"Saved {shorten(path)}.")

    def _sees_to(self, step: int) -> bool:
        """Whether the weights of this step get a file, or have lost to better ones that have."""
        ranked = self._ranked_at_step == step and self._kept
        return bool(ranked or self.save_last or self._keeps_last)

    def _follows_run(self) -> bool:
        """Whether each save that falls due leaves a file that a run can resume from."""
        keeps_newest = self.save_top_k and not (self.monitor or self.save_weights_only)
        return bool(keeps_newest or self.save_last or self._keeps_last)

    def _epoch_is_due(self, fitter: FitterView) -> bool:
        return bool(self.every_n_epochs) and (fitter.current_epoch + 1) % self.every_n_epochs == 0

    def _saves_at_epoch_end(self, fitter: FitterView) -> bool:
        return decides_at_epoch_end(fitter, self.save_on_train_epoch_end)

    # What to save

    def _saver(self, fitter: FitterView) -> Callable[..., None]:
        return functools.partial(fitter.save_checkpoint, trainable_only=self.trainable_only)

    def _large_tensors(self, fitter: FitterView, module: FitModule) -> Iterator[Tensor]:
        if self.save_last or self.save_top_k:
            saved = (p for p in module.parameters() if p.requires_grad or not self.trainable_only)
            yield from itertools.chain(saved, module.buffers())
        if self.save_last or (self.save_top_k and not self.save_weights_only):
            yield from tensors_in([optimizer.state for optimizer in fitter.optimizers])

    def _save(self, fitter: FitterView, rank: bool, force_last: bool = False) -> None:
        """Write the new files, and only then remove those that they displace."""
        if rank and self.monitor and self._kept:
            self._drop_lost_files()
        before = (self._kept, self._ranked_at_step, self.last_model_path)
        try:
            path = self._admit(fitter) if rank else None
        except ValueError:  # an unknown name: keep the work that is done
            self._save(fitter, rank=False, force_last=True)
            raise
        if fitter.dry_run:
            return
        try:
            self._write(fitter, path, force_last)
        except BaseException as error:
            self._kept, self._ranked_at_step, self.last_model_path = before
            if getattr(error, "errno", None) in _BAD_NAME and path and fitter.world_size == 1:
                with contextlib.suppress(OSError):  # keep the work that is done
                    self._save(fitter, rank=False, force_last=True)
            raise
        self._call.saved_at = time.monotonic()
        uploads.announce(fitter, self)
        if path is not None:
            is_best = self.monitor is not None and path == self.best_model_path
            uploads.offer(fitter, path, "all", *["best"] * is_best)
            if self.verbose:
                say(f"Saved {shorten(path)}.")
        spared = {self._place and self._place.source, self._last_path()}
        displaced = before[0].keys() - self._in_use(fitter) - spared
        for old in sorted(displaced) if fitter.is_global_zero else ():
            fitter.strategy.checkpoint_io.remove_checkpoint(old)
            self._arrived.discard(old)

    def _write(self, fitter: FitterView, path: str | None, force_last: bool) -> None:
        full = [] if path is None or self.save_weights_only else [path]
        # Of callbacks that share a folder, each brings the others' `last.ckpt` up to date.
        owners = self._neighbours(fitter) if full else [self]
        with_last = force_last or any(each.save_last or each._keeps_last for each in owners)
        if (path or with_last) and not self._call.has_recorded:
            self._record_identity(fitter)
            self._call.has_recorded = True
        if path is not None and not full:
            self._saver(fitter)(path, weights_only=True, background=True)
        full += [self._claim_last(fitter)] if with_last else []
        if full:
            self._saver(fitter)(list(dict.fromkeys(full)), background=True)
        self._keeps_last |= force_last
        for each in filter(None, {path, *full}) if fitter.is_global_zero else ():
            fitter.strategy.checkpoint_io.then(functools.partial(self._note_arrival, each))

    def _drop_lost_files(self) -> None:
        """Take files that somebody has deleted out of the ranking."""
        lost = self._lost_files()
        self._call.last_is_current &= self._last_path() not in lost
        if gone := sorted(lost & self._kept.keys()):
            self._kept = {path: score for path, score in self._kept.items() if path not in lost}
            say(f"These are gone, and leave the ranking: {some_of([*map(shorten, gone)], 3)}.")

    def _admit(self, fitter: FitterView) -> str | None:
        """Give the present state its place among the kept files, and return its path, if any."""
        if self.save_top_k == 0 or fitter.global_step == self._ranked_at_step:
            return None
        is_of_earlier_weights = self._scored_at_step not in (None, fitter.global_step)
        if is_of_earlier_weights and not self.save_on_train_epoch_end:
            return None
        values, score = _values(fitter), None
        if self.monitor is not None and (score := self._score(fitter, values)) is None:
            return None
        fill_template(self.filename or "", values, False, not fitter.awaits_first_validation)
        if fitter.dry_run:
            return None

        self._ranked_at_step = fitter.global_step
        ranked = self._best_first(self._kept | {"": score})
        staying = set(ranked if self.save_top_k == -1 else ranked[: self.save_top_k])
        if "" not in staying:
            return None
        path = self._free_name(values, (self._in_use(fitter) - self._kept.keys()).union(staying))
        self._kept = {old: v for old, v in self._kept.items() if old in staying} | {path: score}
        return path


def _savers(fitter: FitterView) -> list[ModelCheckpoint]:
    return [each for each in fitter.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]


def _values(fitter: FitterView) -> dict[str, float]:
    """A monitor or a file's name may use the counters too, unless their names are logged."""
    return {"epoch": fitter.current_epoch, "step": fitter.global_step} | fitter.reduced_metrics()
