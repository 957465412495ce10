"""FitDataModule: a data set's preparation and loaders in one object."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any, Self

from torch.utils.data import DataLoader, IterableDataset

from fitlib.bases.modules import DataModuleBase
from fitlib.bases.view import FitterView
from fitlib.checkpoint import weights
from fitlib_strategies.io.storage import Location

__all__ = ["FitDataModule"]


class FitDataModule(DataModuleBase):
    """Override the loader methods that you need, and pass the object as `datamodule`."""

    @property
    def trainer(self) -> FitterView | None:
        """Another name for `fitter`."""
        return self.fitter

    @trainer.setter
    def trainer(self, fitter: FitterView | None) -> None:
        self.fitter = fitter

    @classmethod
    def load_from_checkpoint(
        cls, checkpoint_path: Location, *, weights_only: bool = True, **kwargs: Any
    ) -> Self:
        """Build it from the saved hyperparameters and `kwargs`, and load its state."""
        return weights.build_datamodule(cls, checkpoint_path, weights_only, kwargs)

    @classmethod
    def from_datasets(
        cls,
        train_dataset: Any = None,
        val_dataset: Any = None,
        test_dataset: Any = None,
        predict_dataset: Any = None,
        batch_size: int = 1,
        num_workers: int = 0,
        **kwargs: Any,
    ) -> Self:
        """Build one with a loader for each data set, or list or dict of them. Training shuffles."""
        options = {"batch_size": batch_size, "num_workers": num_workers}
        takes = inspect.signature(cls.__init__).parameters
        built = cls(**{name: v for name, v in options.items() if name in takes}, **kwargs)
        datasets = (train_dataset, val_dataset, test_dataset, predict_dataset)
        for kind, data in zip(("train", "val", "test", "predict"), datasets, strict=True):
            if data is not None:
                loaders = functools.partial(_loaders, data, kind == "train", options)
                setattr(built, f"{kind}_dataloader", loaders)
        return built

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "fitter"}


def _loaders(data: Any, shuffle: bool, options: dict[str, Any]) -> Any:
    if isinstance(data, Mapping):
        return {name: _loaders(each, shuffle, options) for name, each in data.items()}
    if isinstance(data, (list, tuple)):
        return [_loaders(each, shuffle, options) for each in data]
    return DataLoader(data, shuffle=shuffle and not isinstance(data, IterableDataset), **options)
