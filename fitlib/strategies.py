"""The strategies of `fitlib_strategies`, where Lightning code looks for them."""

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
