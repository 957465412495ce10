"""Where a module runs and how it is updated and stored. Nothing here imports fitlib."""

from fitlib_strategies.base import Strategy
from fitlib_strategies.ddp import DDPStrategy
from fitlib_strategies.group import Group
from fitlib_strategies.hardware import Hardware
from fitlib_strategies.io.archive import CheckpointError, DamagedCheckpointError
from fitlib_strategies.io.background import AsyncCheckpointIO
from fitlib_strategies.io.checkpoint_io import CheckpointIO, TorchCheckpointIO
from fitlib_strategies.launch.world import RankError
from fitlib_strategies.parallel import ParallelStrategy
from fitlib_strategies.precision import (
    DoublePrecision,
    Float8Precision,
    HalfPrecision,
    MixedPrecision,
    Precision,
)
from fitlib_strategies.registry import available_strategies, register_strategy
from fitlib_strategies.sharded.deepspeed import DeepSpeedStrategy
from fitlib_strategies.sharded.fsdp import FSDPStrategy
from fitlib_strategies.single_device import SingleDeviceStrategy
from fitlib_strategies.xla.neuron import NeuronStrategy
from fitlib_strategies.xla.spmd import XLASPMDStrategy
from fitlib_strategies.xla.strategy import XLAStrategy

__all__ = [
    "AsyncCheckpointIO",
    "CheckpointError",
    "CheckpointIO",
    "DDPStrategy",
    "DamagedCheckpointError",
    "DeepSpeedStrategy",
    "DoublePrecision",
    "FSDPStrategy",
    "Float8Precision",
    "Group",
    "HalfPrecision",
    "Hardware",
    "MixedPrecision",
    "NeuronStrategy",
    "ParallelStrategy",
    "Precision",
    "RankError",
    "SingleDeviceStrategy",
    "Strategy",
    "TorchCheckpointIO",
    "XLASPMDStrategy",
    "XLAStrategy",
    "available_strategies",
    "register_strategy",
]
