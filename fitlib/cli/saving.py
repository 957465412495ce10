"""Save the resolved config with a run."""

import json
import os
import sys
import warnings
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from fitlib.callback import Callback
from fitlib.cli import yaml_values
from fitlib.fitter import Fitter
from fitlib.module import FitModule
from fitlib.recording import secrets
from fitlib.run_folder.files import free_name
from fitlib.run_folder.folder import Origin, RunFolder
from fitlib_strategies.io import storage

__all__ = ["SaveConfigCallback"]


class SaveConfigCallback(Callback):
    """Writes the config into `fitter.log_dir`, on rank 0, before the first step.

    No file is lost. A `fit` moves the run's earlier config to `config.1.yaml`, or with `overwrite`
    drops it. Any other config that finds the name taken is saved as `config.test.yaml` or the like.
    """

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
        if self.save_to_log_dir:
            with storage.explained(f"Cannot save the config in {fitter.log_dir}"):
                self._write(RunFolder(storage.absolute(fitter.log_dir)), stage)
        self.save_config(fitter, module, stage)
        self.already_saved = True

    def save_config(self, fitter: Fitter, module: FitModule, stage: str) -> None:
        """Override it to send `self.config` elsewhere too. It is called once, on rank 0."""

    def _write(self, folder: RunFolder, stage: str) -> None:
        values = secrets.hide(_for_saving(resolved_values(self.parser, self.config)), secrets.MARK)
        is_json = self.config_filename.endswith(".json")
        text = json.dumps(values, indent=2) + "\n" if is_json else yaml_values.dump(values)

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
            folder.set_origin(Origin(name, folder.path, os.getcwd(), sys.argv[0]))


def resolved_values(parser: ArgumentParser, config: Namespace) -> dict[str, Any]:
    """Return the config as plain values, with every default written out."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*Unable to serialize")
        text = parser.dump(config, "fitlib", skip_unset=False, skip_validation=True)
    return dict(yaml_values.load(text)[0])


def is_hidden(name: object, value: object) -> bool:
    """Whether this value of a saved config has lost a credential."""
    return isinstance(value, str) and bool(secrets.is_hidden({name: value}))


def _for_saving(value: Any) -> Any:
    """Leave out the defaults that are objects, which then apply again."""
    if isinstance(value, dict):
        return {key: _for_saving(item) for key, item in value.items() if not _is_object(item)}
    return list(map(_for_saving, value)) if isinstance(value, list) else value


def _is_object(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_object, value))
    return isinstance(value, str) and value.startswith("Unable to serialize instance")
