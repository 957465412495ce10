"""Find a batch size and a learning rate, and try loaders without the model."""

from fitlib.tuner.learning_rate import LearningRateCurve
from fitlib.tuner.loaders import LoaderReport, dry_run
from fitlib.tuner.tuning import Tuner

__all__ = ["LearningRateCurve", "LoaderReport", "Tuner", "dry_run"]
