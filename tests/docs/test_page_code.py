"""The code on the reference pages runs, and that of the ready-made modules learns."""

from pathlib import Path

import pytest
import torch

from fitlib.testing.suite.toys import Regression, loader
from tests.docs.pages import run_code


@pytest.mark.parametrize(("page", "steps"), [("fitter.md", 48), ("monitors.md", 200)])
def test_a_pages_code_trains(page, steps):
    assert run_code(page)["fitter"].global_step == steps


def test_the_logging_pages_metric_object_is_logged():
    names = run_code("logging.md")
    results = names["Fitter"]().test(names["Scored"](), names["batches"])
    assert results == [{"accuracy": pytest.approx(0.9)}]


def test_the_loggers_pages_code_leaves_the_files_that_it_describes():
    folder = Path(run_code("loggers.md")["fitter"].log_dir)
    assert len(list(folder.glob("media/canvas/*.png"))) == 2
    assert '"loss"' in (folder.with_name("version_1") / "metrics.jsonl").read_text()


def test_the_callbacks_pages_own_callback_stops_a_run():
    fitter = run_code("callbacks.md")["fitter"]
    fitter.fit(Regression(), loader(8000, 4000))
    assert fitter.global_step == 3


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("page", "metric", "least"),
    [
        ("tasks.md", "train_accuracy", 0.95),
        ("sequences.md", "val_exact", 0.9),
        ("transformers.md", "test_accuracy", 1),
    ],
)
def test_a_ready_made_module_learns(page, metric, least):
    assert run_code(page)["fitter"].callback_metrics[metric] >= least


def test_the_tuned_module_learns_and_leaves_its_plot_and_trace():
    names = run_code("tuning.md")
    inputs, labels = names["data"].tensors
    assert torch.eq(names["task"](inputs).argmax(1), labels).float().mean() > 0.9
    assert Path("rates.png").exists()
    assert len(list(Path().glob("lightning_logs/*/trace-fit-step6-rank0.json"))) == 1
