"""The loggers that come with fitlib."""

from fitlib.logger import DummyLogger, Logger
from fitlib.loggers.csv_logger import CSVLogger

__all__ = ["CSVLogger", "DummyLogger", "Logger"]
