"""A `fit` that leaves no trace: it trains a copy of the module, and puts all generators back."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset

from fitlib.callback import Callback
from fitlib.data.parts import layers, left_as_found, samplers_of
from fitlib.data.sources import evaluation_loaders
from fitlib.datamodule import FitDataModule
from fitlib.fitter import Fitter
from fitlib.logger import Loggers
from fitlib.module import FitModule
from fitlib.process import seeds
from fitlib_strategies import Strategy
from fitlib_strategies.parameters import parameters_of


@dataclass
class Job:
    """The arguments of a `fit`."""

    module: FitModule
    train: Any
    val: Any
    datamodule: FitDataModule | None

    def __post_init__(self) -> None:
        if isinstance(self.train, FitDataModule) and self.datamodule is None:
            self.train, self.datamodule = None, self.train

    def copied(self) -> "Job":
        """Copy the module deeply and the data module shallowly. Data sets are shared."""
        values = [value for each in self.module.modules() for value in vars(each).values()]
        shared = {id(v): v for v in values if isinstance(v, (Dataset, DataLoader, FitDataModule))}
        try:
            module = copy.deepcopy(self.module, shared)
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"The tuner trains a copy, but {type(self.module).__name__} cannot be copied: "
                f"{error}. Build what is in the way in setup."
            ) from error
        datamodule = copy.copy(self.datamodule)
        if datamodule is not None:
            vars(datamodule)["_hparams"] = copy.copy(datamodule.hparams)
        return Job(module, self.train, self.val, datamodule)

    def holders(self, name: str) -> list[Any]:
        """List the objects that have this attribute: the modules and their hyperparameters."""
        owners = [owner for owner in (self.datamodule, self.module) if owner is not None]
        return [each for owner in owners for each in (owner, owner.hparams) if hasattr(each, name)]

    def set(self, name: str, value: Any) -> None:
        for holder in self.holders(name):
            if not isinstance(getattr(type(holder), name, None), property):  # that reads another
                setattr(holder, name, value)


def run_trial(
    fitter: Fitter, strategy: Strategy, job: Job, original: Job, watcher: Callback, **settings: Any
) -> None:
    """Fit a copied job with the Fitter's settings, but with no callback except `watcher`."""
    trial = copy.copy(fitter)
    own = copy.copy(fitter._run.settings)
    unhurried = {"num_sanity_val_steps": 0, "min_epochs": None, "min_steps": None}
    vars(own).update(unhurried | settings, max_restarts=0, on_nonfinite="ignore")
    precision, undo = copy.deepcopy(strategy.precision_plugin.state_dict()), contextlib.ExitStack()
    trial._assemble(own, strategy, [_Guard(original.module, undo), watcher], Loggers())
    trial._configured_by = job.module
    with seeds.preserved(strategy), undo, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the real run gives those that matter
        undo.callback(strategy.precision_plugin.load_state_dict, precision)
        notices = logging.getLogger("fitlib")
        undo.callback(notices.setLevel, notices.level)
        notices.setLevel(logging.ERROR)
        trial.fit(job.module, job.train, job.val, job.datamodule)


class _Guard(Callback):
    """Sees to it that the copy's training reaches neither the original nor the loaders' state."""

    def __init__(self, original: FitModule, undo: contextlib.ExitStack) -> None:
        self._original, self._undo = original, undo

    def on_fit_start(self, fitter: Fitter, module: FitModule) -> None:
        real = set(self._original.parameters())
        if real.intersection(parameters_of(*fitter.optimizers)):
            raise ValueError(
                "The tuner trains a copy of the module, but its optimizer has the original's "
                "parameters. Build the optimizer from self.parameters(), or from the parameters "
                "that a task passes to your function."
            )

    def on_train_start(self, fitter: Fitter, module: FitModule) -> None:
        for source in (fitter.train_dataloader, fitter.val_dataloaders):
            self._undo.enter_context(rewound(source))


def rewound(source: Any) -> contextlib.AbstractContextManager[None]:
    """Put back all that loaders, their samplers and their data sets remember of a pass."""
    parts = []
    for loader in [] if source is None else evaluation_loaders(source, several=False):
        if isinstance(loader, Iterator) and not isinstance(loader, Dataset):
            raise ValueError(
                "An iterator can be read only once, so training would miss what is read now. "
                "Pass a function that returns a fresh one."
            )
        inner = loader.dataset if isinstance(loader, DataLoader) else loader
        parts += [loader, *samplers_of(loader), *layers(inner)]
    return left_as_found(*parts)
