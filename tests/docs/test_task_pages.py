"""The pages on ready-made modules and tuning have every argument, and their code works."""

import inspect
import re
from pathlib import Path

import pytest
import torch

from fitlib import callbacks, tasks
from fitlib.tuner import Tuner, dry_run
from tests.paths import ROOT

DOCS = ROOT / "docs"
SUBJECTS = {
    "tasks.md": [tasks.Supervised],
    "sequences.md": [
        *(tasks.Seq2Seq, tasks.TruncatedBPTT, tasks.TokenBatchSampler),
        *(tasks.NoamLR, tasks.WarmupLR, tasks.sharded_cross_entropy),
    ],
    "transformers.md": [tasks.TransformersTask],
    "tuning.md": [Tuner.scale_batch_size, Tuner.lr_find, dry_run],
    "callbacks.md": [
        *(callbacks.EMAWeightAveraging, callbacks.WeightAveraging, callbacks.PredictionWriter),
        *(callbacks.GradientAccumulationScheduler, callbacks.UnfreezeSchedule),
        callbacks.BackboneFinetuning,
    ],
}


@pytest.mark.parametrize("page", SUBJECTS)
def test_a_page_has_every_argument(page):
    arguments = {name for each in SUBJECTS[page] for name in inspect.signature(each).parameters}
    assert arguments - {"self"} <= set(re.findall(r"\w+", (DOCS / page).read_text("utf-8")))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("page", "metric", "least"),
    [
        ("tasks.md", "train_accuracy", 0.95),
        ("sequences.md", "val_exact", 0.9),
        ("transformers.md", "test_accuracy", 1),
        ("tuning.md", None, None),
    ],
)
def test_a_pages_code_runs_and_learns(page, metric, least):
    names = {"__name__": "example"}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", (DOCS / page).read_text("utf-8"))), names)
    if metric is not None:
        assert names["fitter"].callback_metrics[metric] >= least
    else:
        inputs, labels = names["data"].tensors
        assert torch.eq(names["task"](inputs).argmax(1), labels).float().mean() > 0.9
        assert Path("rates.png").exists()
        assert len(list(Path().glob("lightning_logs/*/trace-fit-step6-rank0.json"))) == 1
