"""The files of a `ModelCheckpoint`: their names, their ranking and `last.ckpt`."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fitlib.bases.view import FitterView
from fitlib.callback import Checkpoint
from fitlib.callbacks import monitoring
from fitlib.callbacks.file_names import fill_template, folder_depth
from fitlib.run_folder.files import free_name, written_at
from fitlib.run_folder.folder import RunFolder
from fitlib_strategies import Group
from fitlib_strategies.io import shard_folder, storage

__all__ = ["CheckpointFiles"]


class CheckpointFiles(Checkpoint):
    """Knows a folder and the files that are kept in it. `ModelCheckpoint` decides when to save."""

    CHECKPOINT_NAME_LAST = "last"
    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    STARTING_VERSION = 1
    FILE_EXTENSION = ".ckpt"

    dirpath: str | None
    filename: str | None
    monitor: str | None
    mode: str
    save_last: bool | str | None
    auto_insert_metric_name: bool
    enable_version_counter: bool

    last_model_path: str
    #: The files that are kept and their scores, oldest first.
    _kept: dict[str, float | None]
    #: Whether this run has had a `last.ckpt`, which must then not fall behind its other files.
    _keeps_last: bool
    _resumed_from: str | None
    _group: Group

    @property
    def folder_depth(self) -> int:
        """The levels of folders that `filename` makes below `dirpath`."""
        return folder_depth(self.filename or "")

    @property
    def best_k_models(self) -> dict[str, Tensor]:
        return {path: torch.tensor(v) for path, v in self._kept.items() if v is not None}

    @property
    def best_model_path(self) -> str:  # type: ignore[override]
        return next(iter(self._best_first(self._kept)), "")

    @property
    def best_model_score(self) -> Tensor | None:
        return self.best_k_models.get(self.best_model_path)

    @property
    def kth_best_model_path(self) -> str:
        return next(reversed(self._best_first(self._kept)), "")

    def resume_folders(self, fitter: FitterView) -> list[str]:
        if self.dirpath is not None:
            return [self.dirpath]
        runs = fitter.logger.run_folders() if fitter.logger else []
        return [RunFolder(run).checkpoint_folder for run in runs or [fitter.default_root_dir]]

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None
    ) -> str:
        """Return the path for some values, which include `epoch` and `step`."""
        join, equals = self.CHECKPOINT_JOIN_CHAR, self.CHECKPOINT_EQUALS_CHAR
        template = filename or self.filename or "{epoch}" + join + "{step}"
        name = fill_template(template, metrics, self.auto_insert_metric_name, False, equals)
        name += ("" if ver is None else f"{join}v{ver}") + self.FILE_EXTENSION
        return storage.join(self.dirpath, name) if self.dirpath else name

    def _best_first(self, scores: dict[str, float | None]) -> list[str]:
        if self.monitor is None:
            return list(reversed(scores))
        return sorted(scores, key=lambda path: monitoring.badness(scores[path] or 0.0, self.mode))

    def _aliases(self, path: str) -> list[str]:
        return ["best"] if self.monitor and path == self.best_model_path else []

    def _free_name(self, values: Mapping[str, float], taken: set[str]) -> str:
        versions = itertools.chain([None], itertools.count(self.STARTING_VERSION))
        names = (self.format_checkpoint_name(values, ver=version) for version in versions)
        return next(name for name in names if self._is_free(name, taken))

    def _is_free(self, path: str, taken: set[str]) -> bool:
        """The folder alone cannot tell, as a file may still be on its way in the background."""
        if not self.enable_version_counter:
            return True
        return path not in taken and (path in self._kept or not self._exists(path))

    def _neighbours(self, fitter: FitterView) -> list["CheckpointFiles"]:
        """List the callbacks that write to this folder, this one included."""
        savers = (each for each in fitter.checkpoint_callbacks if isinstance(each, CheckpointFiles))
        return [each for each in savers if each.dirpath == self.dirpath]

    def _in_use(self, fitter: FitterView) -> set[str]:
        return {path for each in self._neighbours(fitter) for path in each._kept}

    def _claim_last(self, fitter: FitterView) -> str:
        """Return the path of `last.ckpt`, after moving aside one that this run did not follow."""
        path = self._last_path()
        ours = (getattr(each, "last_model_path", "") for each in fitter.checkpoint_callbacks)
        moves_aside = path not in ours and self.enable_version_counter and fitter.is_global_zero
        if moves_aside and storage.exists(path):
            shard_folder.rename(path, free_name(path, "-v", first=1))
        self.last_model_path = path
        return path

    def _last_path(self) -> str:
        return storage.join(self.dirpath or "", self.CHECKPOINT_NAME_LAST + self.FILE_EXTENSION)

    def _continues_folder(self) -> bool:
        source, folder = self._resumed_from, self.dirpath
        return bool(source and folder and storage.is_inside(source, folder, self.folder_depth))

    def _supersedes_last(self) -> bool:
        """Whether `last.ckpt` holds no work beyond the checkpoint that this run started from."""
        if self._resumed_from == self._last_path():
            return True
        last, source = written_at(self._last_path()), written_at(str(self._resumed_from))
        return last is not None and source is not None and last <= source

    def _exists(self, path: str) -> bool:
        return self._on_rank_zero(lambda: storage.exists(path))

    def _on_rank_zero(self, question: Callable[[], bool]) -> bool:
        """Ask rank 0, as other machines may not see its disk."""
        answer = self._group.rank == 0 and question()
        return self._group.broadcast(answer, "a look into the checkpoint folder")
