"""Continue or evaluate a run from its folder."""

import contextlib
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace

from fitlib.callbacks import ModelCheckpoint
from fitlib.checkpoint.choosing import files_of, light_opener
from fitlib.cli.config_file import ConfigFile, read_config
from fitlib.cli.left_out import LeftOut
from fitlib.cli.mistakes import ConfigError
from fitlib.fitter import Fitter
from fitlib.loggers import Tracker
from fitlib.process.console import say, shorten
from fitlib.recording.secrets import with_login
from fitlib.run_folder.folder import Origin, RunFolder
from fitlib_strategies.io import storage

__all__ = ["SavedRun"]


class SavedRun:
    """The folder may have been moved or renamed, and newer runs may lie beside it."""

    def __init__(self, folder: str) -> None:
        self.folder = storage.absolute(folder)
        self._run = RunFolder.at(self.folder)
        origin = self._run.origin() or Origin()
        self.origin = replace(origin, folder=with_login(origin.folder, self.folder))
        self.left_out = LeftOut(self._run)
        self.config = self._run.file(self.origin.config)
        if not storage.exists(self.config):
            runs = [name for name in storage.children(self.folder) if name.startswith("version_")]
            hint = f" Name one run, such as {shorten(self._run.file(runs[-1]))}." if runs else ""
            raise ConfigError(f"{folder}: It has no {self.origin.config}, so it is no run.{hint}")

    def read_config(self) -> ConfigFile:
        file = read_config(self.config)
        return replace(file, values=with_login(file.values, self.folder))

    def check_objects(self, at_hand: Collection[str], training: bool) -> None:
        """Raise for a key that would fall back to its default. Only training needs the Fitter's."""
        lost = [key for key in self.left_out.read() or () if key not in at_hand]
        if lost := [key for key in lost if training or not key.startswith("fitter.")]:
            mistake = (
                f"{shorten(self.config)}: This run had objects that a config cannot hold. "
                f"Give them again, with --{' and --'.join(lost)}."
            )
            raise ConfigError(mistake + self.advice(mistake))

    def advice(self, mistake: str) -> str:
        """Say how to go on if the config needs the classes of the script that saved it."""
        script = self.origin.script
        name = os.path.basename(script)
        is_other = name.endswith(".py") and name not in (
            "__main__.py",
            os.path.basename(sys.argv[0]),
        )
        if not (is_other and mistake.startswith(shorten(self.config))):
            return ""
        return f"\nThis run was started by {script}. Give its folder to that script."

    @contextlib.contextmanager
    def in_its_directory(self) -> Iterator[None]:
        """Let relative paths mean what they did, unless the project may have moved with the run."""
        then = self.origin.working_directory
        if self.folder != self.origin.folder or then == os.getcwd() or not os.path.isdir(then):
            yield
            return
        say(f"Working in {then}, as this run did.")
        with contextlib.chdir(then):
            yield

    def attach(self, fitter: Fitter, training: bool) -> None:
        """Point the Fitter at this run's checkpoints, and for training its logs too."""
        for saver in _savers(fitter):
            then = self.origin.folder
            if saver.dirpath is None:
                saver.dirpath = self._run.checkpoint_folder
            elif then and storage.is_inside(storage.join(saver.dirpath, "x"), then):
                saver.dirpath = self.folder + saver.dirpath.removeprefix(then)
        if training and isinstance(fitter.logger, Tracker):
            fitter.logger.continue_in(self.folder)
        elif training and not (fitter.logger and fitter.logger.log_dir):
            fitter.default_root_dir = self.folder

    def checkpoint(self, fitter: Fitter, training: bool) -> str:
        """Return the `ckpt_path` to use if the user gives none."""
        savers = _savers(fitter)
        monitored = [] if training else [each for each in savers if each.monitor]
        if len(savers) < len(fitter.checkpoint_callbacks):  # only they know where their files are
            return "best" if monitored else "last"
        known = [each._shelf(str(each.dirpath)) for each in savers]
        # Without an id, nothing but the config says that a `dirpath` elsewhere is this run's.
        for folder in [
            self.folder,
            *(str(s.dirpath) for s in monitored + savers if not self._run.id),
        ]:
            with contextlib.suppress(FileNotFoundError):
                files_of(folder, light_opener(), known)
                return folder
        raise ConfigError(
            f"{shorten(self.folder)}: This run has no checkpoint. To start it anew, use "
            f"fit --config {shorten(self.config)}"
        )


def _savers(fitter: Fitter) -> list[ModelCheckpoint]:
    return [each for each in fitter.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
