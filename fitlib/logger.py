"""The interface that all loggers share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

__all__ = ["DummyLogger", "Logger"]


class Logger(ABC):
    """Records a run's numbers. A subclass needs `log_metrics` and `log_hyperparams` only.

    The Fitter calls the methods that write on rank 0, and passes plain Python numbers.
    """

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

    def run_folders(self) -> list[str]:
        """List the `log_dir` of each run that this one could continue, newest first."""
        return [self.log_dir] if self.log_dir else []

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Record values at one step."""

    @abstractmethod
    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        """Record the hyperparameters, before training starts."""

    def start(self) -> None:  # noqa: B027
        """Open the run, or raise. Called before each `fit`, `validate` and `test`."""

    def save(self) -> None:  # noqa: B027
        """Write out whatever is buffered. Called after each epoch and before each checkpoint."""

    def finalize(self, status: str) -> None:
        """End a call of the Fitter, as `"success"`, `"failed"` or `"interrupted"`."""
        self.save()

    def state_dict(self) -> dict[str, Any]:
        """Return what identifies the run, and how far it has come."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:  # noqa: B027
        """Continue that run: from a checkpoint before `start`, or on other ranks after it."""


class DummyLogger(Logger):
    """Records nothing. Under `fast_dev_run` it stands in, so that `self.logger` can be used."""

    @property
    def experiment(self) -> Any:
        """Takes any call that a tracker's client would."""
        return _Anything()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        pass

    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("log_"):  # such as another logger's `log_image`
            return _Anything()
        raise AttributeError(name)


class _Anything:
    def __getattr__(self, name: str) -> "_Anything":
        return self

    def __call__(self, *args: object, **kwargs: object) -> "_Anything":
        return self
