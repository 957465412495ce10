"""The strategies of `fitlib_strategies`, where Lightning code looks for them."""

from typing import TYPE_CHECKING

from fitlib.compat import migration
from fitlib_strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    NeuronStrategy,
    SingleDeviceStrategy,
    Strategy,
    XLASPMDStrategy,
    XLAStrategy,
)
from fitlib_strategies.parallel import ParallelStrategy

__all__ = [
    "DDPStrategy",
    "DeepSpeedStrategy",
    "FSDPStrategy",
    "NeuronStrategy",
    "ParallelStrategy",
    "SingleDeviceStrategy",
    "Strategy",
    "XLASPMDStrategy",
    "XLAStrategy",
]

if not TYPE_CHECKING:
    __getattr__ = migration.names_missing_from(__name__)
