"""From `self.log` to callbacks, the progress bar and loggers."""
