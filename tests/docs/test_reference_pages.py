"""The pages on the Fitter, hooks, logging and callbacks keep up with the code."""

import inspect
import re

import pytest

from fitlib import FitModule, Fitter, loggers
from fitlib.callback import CALLBACK_HOOKS
from fitlib.callbacks import EarlyStopping, LearningRateMonitor, ModelSummary, TQDMProgressBar
from fitlib.callbacks.periodic import Periodic
from tests.paths import ROOT

DOCS = ROOT / "docs"


def arguments(*functions):
    names = {name for each in functions for name in inspect.signature(each).parameters}
    return names - {"self", "unknown"}


PAGES = {
    "fitter.md": arguments(Fitter) | {name for name in dir(Fitter) if name[0] != "_"},
    "hooks.md": {name for name in CALLBACK_HOOKS if not re.match("on_(test|predict)", name)},
    "logging.md": arguments(FitModule.log),
    "loggers.md": {name for name in dir(loggers.Loggers) if name.startswith("log_")},
    "monitors.md": arguments(*Periodic.__subclasses__()),
    "trackers.md": arguments(*loggers.Tracker.__subclasses__()[:6]),
    "callbacks.md": arguments(EarlyStopping, LearningRateMonitor, ModelSummary, TQDMProgressBar),
}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_has_every_name_and_its_examples_run(page):
    text = (DOCS / page).read_text(encoding="utf-8")
    assert PAGES[page] <= set(re.findall(r"\w+", text))
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", text)), {"__name__": "example"})
