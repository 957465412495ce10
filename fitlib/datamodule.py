"""FitDataModule: a data set's preparation and loaders in one object."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fitlib.hparams import HasHyperparameters
from fitlib.module_hooks import DataHooks

if TYPE_CHECKING:
    from fitlib.fitter import Fitter

__all__ = ["FitDataModule"]


class FitDataModule(DataHooks, HasHyperparameters):
    """Override the loader methods that you need, and pass the object as `datamodule`."""

    #: The Fitter that last used this data module.
    fitter: Fitter | None = None

    @property
    def trainer(self) -> Fitter | None:
        """Another name for `fitter`."""
        return self.fitter

    def state_dict(self) -> dict[str, Any]:
        """Return what checkpoints should keep."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back the result of `state_dict`, after `setup` and before the loaders are built."""

    def on_exception(self, exception: BaseException) -> None:
        """An error or a signal ends the call."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "fitter"}
