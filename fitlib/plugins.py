"""What `Fitter(plugins=...)` takes, where Lightning code looks for it."""

from fitlib_strategies import (
    AsyncCheckpointIO,
    CheckpointIO,
    DoublePrecision,
    HalfPrecision,
    MixedPrecision,
    Precision,
    TorchCheckpointIO,
)

__all__ = [
    "AsyncCheckpointIO",
    "CheckpointIO",
    "DoublePrecision",
    "HalfPrecision",
    "MixedPrecision",
    "Precision",
    "TorchCheckpointIO",
]
