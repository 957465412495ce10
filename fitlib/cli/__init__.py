"""The command line. jsonargparse is imported only when one of these names is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from fitlib_strategies.advice import require

if TYPE_CHECKING:
    from fitlib.cli.fit_cli import ArgsType, FitCLI, LightningCLI
    from fitlib.cli.optimizers import (
        LRSchedulerCallable,
        OptimizerCallable,
        ReduceLROnPlateau,
        instantiate_class,
    )
    from fitlib.cli.parser import FitArgumentParser, LightningArgumentParser
    from fitlib.cli.saved_run import SaveConfigCallback

__all__ = [
    "ArgsType",
    "FitArgumentParser",
    "FitCLI",
    "LRSchedulerCallable",
    "LightningArgumentParser",
    "LightningCLI",
    "OptimizerCallable",
    "ReduceLROnPlateau",
    "SaveConfigCallback",
    "instantiate_class",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("jsonargparse", "cli")
    homes = ("optimizers", "parser", "saved_run", "fit_cli")
    modules = (importlib.import_module(f"{__name__}.{home}") for home in homes)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
