"""The callbacks that come with fitlib."""

from fitlib.callback import Callback, Checkpoint
from fitlib.callbacks.early_stopping import EarlyStopping
from fitlib.callbacks.learning_rate import LearningRateMonitor
from fitlib.callbacks.model_checkpoint import ModelCheckpoint
from fitlib.callbacks.model_summary import ModelSummary
from fitlib.callbacks.progress_bar import ProgressBar, TQDMProgressBar

__all__ = [
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "ProgressBar",
    "TQDMProgressBar",
]
