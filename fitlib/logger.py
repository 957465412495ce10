"""The interface that all loggers share."""

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from fitlib.recording.conversion import as_number
from fitlib.recording.media_logging import MediaLogging
from fitlib.recording.names import encodable, file_name
from fitlib.recording.records import Artifact, Media, Record, Scalars
from fitlib_strategies.io import shard_folder, storage

__all__ = ["DummyLogger", "Logger", "Loggers"]


class Logger(MediaLogging):
    """The base of all loggers. A subclass needs only `log_metrics` and `log_hyperparams`.

    The Fitter calls the methods that write on rank 0, and passes plain Python numbers. They run in
    the training thread, so subclass `fitlib.loggers.Tracker` for anything that may be slow or fail.
    """

    #: Which checkpoints to keep as artifacts: none, those that are left in the end, or "all".
    log_model: bool | str = False

    @property
    def name(self) -> str | None:
        """The experiment's name."""
        return None

    @property
    def version(self) -> int | str | None:
        """Which run of the experiment this is."""
        return None

    @property
    def save_dir(self) -> str | None:
        """The folder that holds all experiments, if the logger writes files."""
        return None

    @property
    def log_dir(self) -> str | None:
        """This run's own folder, if it has one. Checkpoints go below the first logger's."""
        return None

    @property
    def folder_is_fixed(self) -> bool:
        """Whether `log_dir` is certain before `start`, and no guess that a resume may change."""
        return True

    def run_folders(self) -> list[str]:
        """List the `log_dir` of each run that this one could continue, newest first."""
        return [self.log_dir] if self.log_dir else []

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Record values at one step.

        Args:
            metrics: A number for each name.
            step: The step that they belong to.
        """

    @abstractmethod
    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        """Record `params`, a dict of hyperparameters, before training starts."""

    def record(self, record: Record) -> None:
        """Keep a `record` of media or an artifact in `log_dir`, or else the working directory."""
        folder = self.log_dir or os.getcwd()
        if isinstance(record, Scalars):
            self.log_metrics(record.values, record.step)
        elif isinstance(record, Media):
            storage.write(storage.join(folder, record.path), record.encode())
        elif isinstance(record, Artifact):
            with record.files() as files:
                for name, path in files.items():
                    storage.copy(path, storage.join(folder, "artifacts", name))

    def log_checkpoint(self, path: str, aliases: Sequence[str] = (), step: int = 0) -> None:
        """Keep a checkpoint as `checkpoints/NAME`, with its shards if it has any.

        Args:
            path: The checkpoint, which has been written by now.
            aliases: What it is to the run: `"best"`, `"last"` or nothing.
            step: The step that it belongs to.
        """
        name = f"checkpoints/{file_name(encodable(os.path.basename(path)))}"
        sources = {name: path}
        if storage.exists(shards := path + shard_folder.SUFFIX):
            sources[name + shard_folder.SUFFIX] = shards
        self.record(Artifact(name, sources, aliases=list(aliases), step=step))

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        """Hear that a `ModelCheckpoint` has saved. `checkpoint_callback` has the files' paths."""

    def log_graph(self, model: Any) -> None:
        """Look at the `model` after it is set up, and before the first step of a call."""

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        """Hear the Fitter's `settings` for this call, after `start`."""

    def new_run(self) -> None:
        """Hear of a `fit` that continues no run. Called on every rank, before `start`."""

    def start(self) -> None:
        """Open the run, or raise. Called before each `fit`, `validate` and `test`."""

    def save(self) -> None:
        """Write out whatever is buffered. Called after each epoch and before each checkpoint."""

    def finalize(self, status: str) -> None:
        """End a call of the Fitter with a `status`: `"success"`, `"failed"` or `"interrupted"`."""
        self.save()

    def state_dict(self) -> dict[str, Any]:
        """Return what identifies the run, and how far it has come."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue the run of a `state_dict`.

        On a resume it is called before `start`, and on other ranks than 0 after it.
        """


class Loggers(MediaLogging, list[Logger]):
    """The list of a Fitter's loggers, which is `self.loggers` in a module.

    What you log here goes to each of them, and nowhere if there is none.
    """

    @property
    def is_recording(self) -> bool:
        return any(logger.is_recording for logger in self)

    def record(self, record: Record) -> None:
        for logger in self:
            logger.record(record)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log numbers at once, as they are on rank 0. To reduce them over ranks, use `self.log`.

        Args:
            metrics: A number for each name.
            step: The default is the step of `self.log`.
        """
        if self._wants("", step):
            self._add(Scalars({name: as_number(name, v) for name, v in metrics.items()}), step)

    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        """Add `params`, a dict of hyperparameters, to those logged so far."""
        for logger in self if self.is_recording else ():
            logger.log_hyperparams(params)


class DummyLogger(Logger):
    """Records nothing. Under `fast_dev_run` it stands in, so that `self.logger` can be used."""

    @property
    def is_recording(self) -> bool:
        return False

    @property
    def experiment(self) -> Any:
        """Takes any call that a tracker's client would."""
        return _Anything()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        pass

    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("log_"):  # a call that only some other logger has
            return _Anything()
        raise AttributeError(name)


class _Anything:
    def __getattr__(self, name: str) -> "_Anything":
        return self

    def __call__(self, *args: object, **kwargs: object) -> "_Anything":
        return self
