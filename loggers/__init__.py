"""The loggers that come with fitlib."""

from fitlib.logger import Logger
from fitlib.loggers.csv_logger import CSVLogger

__all__ = ["CSVLogger", "Logger"]
