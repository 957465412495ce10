"""fitlib trains PyTorch modules: exactly, quickly, and in code that is small enough to read."""

import gc
import importlib
import os
import sys
from typing import TYPE_CHECKING

# Installed, callbacks/ and loggers/ lie inside this package. In a checkout they lie beside it.
_checkout = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
if not os.path.isdir(os.path.join(__path__[0], "callbacks")):
    __path__.append(_checkout)

# Imports make no garbage, and one search for it among torch's objects takes as long as they do.
_collects = gc.isenabled()
gc.disable()
try:
    from fitlib import callbacks, loggers, plugins, strategies, utilities
    from fitlib.callback import Callback
    from fitlib.checkpoint.warm_start import WeightsReport, load_weights
    from fitlib.compat import adapter as _adapter
    from fitlib.compat.adapter import adopt_lightning
    from fitlib.data.padding import PadToLengths
    from fitlib.datamodule import FitDataModule
    from fitlib.fitter import Fitter
    from fitlib.logger import Logger
    from fitlib.module import FitModule
    from fitlib.process.seeds import seed_everything
    from fitlib.utilities import rank_zero_only
    from fitlib_strategies import CheckpointError, Strategy, available_strategies, register_strategy
    from fitlib_strategies.cuda_graphs.hazard import CaptureError
finally:
    if _collects:
        gc.enable()

__version__ = "0.1.0"
_adapter.install()

#: The names that are imported when they are first used, each with its module.
_LAZY = dict.fromkeys(["LoggedRun", "Runs", "runs"], "fitlib.run_folder.results.listing")
if TYPE_CHECKING:
    from fitlib.run_folder.results.listing import Runs, runs
    from fitlib.run_folder.results.run import LoggedRun
else:
    _missing = globals()["__getattr__"]  # the adapter's, which explains what only Lightning has

    def __getattr__(name):
        if name not in _LAZY:
            return _missing(name)
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__():
        return [*globals(), *_LAZY]


# Lightning's names, so that its code runs after `import fitlib as L`.
Trainer = Fitter
LightningModule = FitModule
LightningDataModule = FitDataModule
pytorch = sys.modules[__name__]

__all__ = [
    "Callback",
    "CaptureError",
    "CheckpointError",
    "FitDataModule",
    "FitModule",
    "Fitter",
    "LightningDataModule",
    "LightningModule",
    "LoggedRun",
    "Logger",
    "PadToLengths",
    "Runs",
    "Strategy",
    "Trainer",
    "WeightsReport",
    "__version__",
    "adopt_lightning",
    "available_strategies",
    "callbacks",
    "load_weights",
    "loggers",
    "plugins",
    "rank_zero_only",
    "register_strategy",
    "runs",
    "seed_everything",
    "strategies",
    "utilities",
]
