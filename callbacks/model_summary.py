"""Print a table of the module's layers."""

from fitlib.bases.view import FitterView
from fitlib.callback import Callback
from fitlib.module import FitModule
from fitlib.process.arguments import check_count
from fitlib.process.console import say
from fitlib.utilities import model_summary

__all__ = ["ModelSummary"]


class ModelSummary(Callback):
    """Lists layers down to `max_depth` (-1 for all, 0 for no summary) when `fit` starts.

    With an `example_input_array` on the module, it shows each layer's input and output sizes.
    """

    def __init__(self, max_depth: int = 1) -> None:
        check_count("max_depth", max_depth, -1)
        self.max_depth = max_depth

    def on_fit_start(self, fitter: FitterView, module: FitModule) -> None:
        if self.max_depth != 0:
            self.show(model_summary.ModelSummary(module, self.max_depth))

    def show(self, summary: model_summary.ModelSummary) -> None:
        """Print it. Called on every rank."""
        say(str(summary))
