"""The base of callbacks that measure something every N steps."""

from fitlib.bases.view import FitterView
from fitlib.callback import Callback
from fitlib.process.arguments import check_count

__all__ = ["Periodic"]


class Periodic(Callback):
    """Without `every_n_steps` it acts at the log points, where the device is waited for anyway."""

    def __init__(self, every_n_steps: int | None = None) -> None:
        check_count("every_n_steps", 1 if every_n_steps is None else every_n_steps, 1)
        self.every_n_steps = every_n_steps

    def _is_due(self, fitter: FitterView) -> bool:
        """Whether the running window, or the one that has just ended, is one to act on."""
        return (fitter.loggers.step + 1) % (self.every_n_steps or fitter.log_every_n_steps) == 0

    def _publish(self, fitter: FitterView, values: dict[str, float]) -> None:
        if values:
            fitter.logged_metrics.update(values)
            fitter.loggers.log_metrics({"epoch": fitter.current_epoch, **values})
