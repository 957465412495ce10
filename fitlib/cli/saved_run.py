"""Save the resolved config with a run, and continue or evaluate a run from its folder."""

import contextlib
import json
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace

from jsonargparse import ArgumentParser, Namespace

from fitlib.callback import Callback
from fitlib.callbacks import ModelCheckpoint
from fitlib.checkpoint.choosing import files_of, light_opener
from fitlib.cli.arguments import Resolved
from fitlib.cli.config_file import ConfigFile, dump, read_config
from fitlib.cli.mistakes import ConfigError
from fitlib.fitter import Fitter
from fitlib.loggers import Tracker
from fitlib.module import FitModule
from fitlib.process.console import say, shorten
from fitlib.recording.secrets import with_login
from fitlib.run_folder.files import free_name
from fitlib.run_folder.folder import Origin, RunFolder
from fitlib_strategies.io import storage
from fitlib_strategies.secrets import scrub

#: Lists the keys that had objects, which no config can hold.
_OBJECTS = ".left_out.json"


class SaveConfigCallback(Callback):
    """Writes the resolved config into the run's folder, on rank 0, before the first step.

    Every default and the seed are written out, and credentials are left out. A `fit` that changes
    the run's config keeps the earlier one as `config.1.yaml`. Any other config that finds the name
    taken is saved as `config.test.yaml` or the like.

    Args:
        parser: The parser that has read the config.
        config: The parsed values.
        config_filename: The file's name. One that ends in `.json` gets JSON.
        overwrite: Replace an earlier config instead of keeping it.
        save_to_log_dir: With `False` no file is written, and only `save_config` is called.
    """

    #: The keys that have got objects past the config, as from `trainer_defaults`.
    objects_beside: Collection[str] = ()

    def __init__(
        self,
        parser: ArgumentParser,
        config: Namespace,
        config_filename: str = "config.yaml",
        overwrite: bool = False,
        *,
        save_to_log_dir: bool = True,
    ) -> None:
        if not save_to_log_dir and type(self).save_config is SaveConfigCallback.save_config:
            raise ValueError("save_to_log_dir=False saves nothing, unless save_config is defined.")
        self.parser, self.config, self.config_filename = parser, config, config_filename
        self.overwrite, self.save_to_log_dir = overwrite, save_to_log_dir
        self.already_saved = False

    def setup(self, fitter: Fitter, module: FitModule, stage: str) -> None:
        if self.already_saved or not fitter.is_global_zero or fitter.dry_run:
            return
        self.already_saved = True
        # A resume that is refused or trains nothing leaves the config that was really used.
        fitter._run.once_logs_open(lambda: self._save(fitter, module, stage))

    def _save(self, fitter: Fitter, module: FitModule, stage: str) -> None:
        if self.save_to_log_dir:
            with storage.explained(f"Cannot save the config in {fitter.log_dir}"):
                self._write(RunFolder(storage.absolute(fitter.log_dir)), stage)
        self.save_config(fitter, module, stage)

    def save_config(self, fitter: Fitter, module: FitModule, stage: str) -> None:
        """Override it to send `self.config` elsewhere too. It is called once, on rank 0."""

    def _write(self, folder: RunFolder, stage: str) -> None:
        resolved = Resolved(self.parser, self.config)
        objects, values = {*self.objects_beside, *resolved.objects()}, resolved.for_saving()
        is_json = self.config_filename.endswith(".json")
        text = json.dumps(values, indent=2) + "\n" if is_json else dump(values)

        def holds_other(name: str) -> bool:
            return folder.read(name) not in (None, text)

        name, origin = self.config_filename, folder.origin()
        if origin is not None and stage == "fit":
            name = origin.config
            if holds_other(name) and not self.overwrite:
                storage.copy(folder.file(name), folder.file(folder.free_name(name)))
        elif holds_other(name) and not (self.overwrite and origin is None):
            # With no logger, the folder may be the one that holds the user's own config.
            stem, extension = os.path.splitext(name)
            name = free_name(f"{stem}.{stage}{extension}", is_taken=holds_other)
        folder.write(name, text)
        if stage == "fit":
            folder.write(_OBJECTS, json.dumps(sorted(objects)))
            place = folder.path if storage.is_local(folder.path) else scrub(folder.path)
            folder.set_origin(Origin(name, place, os.getcwd(), sys.argv[0]))


class SavedRun:
    """A run that a command names. Its folder may have been moved or renamed."""

    def __init__(self, folder: str) -> None:
        self.folder = storage.absolute(folder)
        self._run = RunFolder.at(self.folder)
        origin = self._run.origin() or Origin()
        self.origin = replace(origin, folder=with_login(origin.folder, self.folder))
        #: An older folder may have no such list.
        self.objects: list[str] | None = json.loads(self._run.read(_OBJECTS) or "null")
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
        lost = [key for key in self.objects or () if key not in at_hand]
        if lost := [key for key in lost if training or not key.startswith("fitter.")]:
            mistake = (
                f"{shorten(self.config)}: This run had objects that a config cannot hold. "
                f"Give them again, with --{' and --'.join(lost)}."
            )
            raise ConfigError(mistake + self.advice(mistake))

    def advice(self, mistake: str) -> str:
        """Say how to go on if the config needs the classes of the script that saved it."""
        script = self.origin.script
        name, ours = os.path.basename(script), ("__main__.py", os.path.basename(sys.argv[0]))
        is_other = name.endswith(".py") and name not in ours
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
        elsewhere = [] if self._run.id else [str(each.dirpath) for each in monitored + savers]
        for folder in [self.folder, *elsewhere]:
            with contextlib.suppress(FileNotFoundError):
                files_of(folder, light_opener(), known)
                return folder
        raise ConfigError(
            f"{shorten(self.folder)}: This run has no checkpoint. To start it anew, use "
            f"fit --config {shorten(self.config)}"
        )


def _savers(fitter: Fitter) -> list[ModelCheckpoint]:
    return [each for each in fitter.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
