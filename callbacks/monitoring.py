"""What the callbacks that decide on a logged value have in common."""

import difflib
import math
from collections.abc import Mapping
from typing import Any

from fitlib.bases.view import FitterView
from fitlib.callback import Callback
from fitlib.metrics.logged import never_logged
from fitlib.module import FitModule
from fitlib.process.console import say, warn
from fitlib.run_folder.scores import mode_of
from fitlib_strategies.advice import unknown_choice


class Monitoring(Callback):
    """Knows which way `monitor` is better: as given, or else as its metric says."""

    monitor: Any
    _given_mode: str | None = None
    _metric_mode = "min"
    _hinted = False

    @property
    def mode(self) -> str:
        """`"min"` or `"max"`, whichever is better for the monitored value."""
        return self._given_mode or self._metric_mode

    @mode.setter
    def mode(self, mode: str | None) -> None:
        if mode not in (None, "min", "max"):
            raise unknown_choice("mode", mode, ["min", "max"])
        self._given_mode = mode

    def on_sanity_check_end(self, fitter: FitterView, module: FitModule) -> None:
        """Warn of a misspelled monitor. It is too early to be sure, but this saves an epoch."""
        monitor, logged = self.monitor, fitter.callback_metrics
        if monitor is not None and monitor not in logged:
            for close in difflib.get_close_matches(monitor, logged, n=1, cutoff=0.85):
                warn(
                    f'{type(self).__name__}: monitor="{monitor}" was not logged in the sanity '
                    f'check. Did you mean "{close}"?'
                )

    def _key(self, *names: str) -> str:
        """Return a `state_key`, which must not change when the metric is first seen."""
        settings = {"monitor": self.monitor, "mode": self._given_mode or "min"}
        settings |= {name: getattr(self, name) for name in names}
        return f"{type(self).__qualname__}{settings}"

    def _score(
        self, fitter: FitterView, values: Mapping[str, float], strict: bool = True
    ) -> float | None:
        """Return the monitored value, or None while it may yet be logged. Every rank calls it."""
        if self.monitor in values:
            self._follow_metric(fitter)
            return values[self.monitor]
        if not fitter.awaits_first_validation:
            message = f"{type(self).__name__}: {never_logged(self.monitor, values)}"
            if strict:
                raise ValueError(message)
            warn(message)
        return None

    def _follow_metric(self, fitter: FitterView) -> None:
        if self._given_mode is not None:
            return
        if (higher := fitter._higher_is_better(self.monitor)) is not None:
            self._metric_mode = "max" if higher else "min"
        elif not self._hinted and self.mode == "min" and mode_of(self.monitor, {}) == "max":
            self._hinted = True  # only a hint, since a "val_dice" may be a loss
            say(
                f'{type(self).__name__} takes a lower "{self.monitor}" for better. If higher is '
                'better, pass mode="max".'
            )

    def _badness(self, score: float) -> float:
        """Order scores from best to worst. NaN is the worst."""
        if math.isnan(score):
            return math.inf
        return score if self.mode == "min" else -score


def decides_at_epoch_end(fitter: FitterView, chosen: bool | None) -> bool:
    """Decide when an epoch ends, unless validation has a rhythm of its own."""
    if chosen is not None:
        return chosen
    whole_epochs = isinstance(fitter.val_check_interval, float) and fitter.val_check_interval == 1
    return not fitter.num_val_batches or (whole_epochs and fitter.check_val_every_n_epoch == 1)


def validates_in_training(fitter: FitterView) -> bool:
    return fitter.state.fn == "fit" and not fitter.sanity_checking
