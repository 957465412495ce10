from pathlib import Path

import pandas as pd
import pytest
import torch

from examples.mnist import Classifier
from tests.examples.digits import idx_files, printed, printed_accuracy, real_digits, write_files


def accuracy_of(checkpoint):
    images, labels = (torch.tensor(each[::5]) for each in real_digits())
    model = Classifier()
    model.load_state_dict(torch.load(checkpoint)["state_dict"])
    return (model.eval()(images[:, None] / 255).argmax(1) == labels).float().mean().item()


def test_the_full_run_reaches_95_percent_and_leaves_its_best_checkpoint(run_example):
    output = run_example("mnist.py")

    best, metrics = printed("Best checkpoint", output), pd.read_csv(printed("Metrics", output))
    assert accuracy_of(best) >= 0.95
    assert printed_accuracy(output) == pytest.approx(accuracy_of(best), abs=1e-4)
    assert metrics.test_acc.dropna().item() == pytest.approx(accuracy_of(best))
    assert metrics.val_loss.count() == 12
    assert torch.load(best)["epoch"] == metrics.epoch[metrics.val_loss.idxmin()]


def test_resume_goes_on_in_the_same_folder(run_example, tmp_path):
    flags = ["--data", write_files(tmp_path / "data", idx_files()), "--out", "runs", "--resume"]
    first = run_example("mnist.py", *flags, "--epochs", 1)
    second = run_example("mnist.py", *flags, "--epochs", 10)

    assert "Resuming from" not in first
    assert "Resuming from" in second
    assert printed("Metrics", first) == printed("Metrics", second)
    assert Path(printed("Metrics", second)).is_relative_to(tmp_path / "runs")
    validations = pd.read_csv(printed("Metrics", second)).dropna(subset="val_acc")
    assert list(validations.epoch) == list(range(10))
    assert printed("Test accuracy", second).endswith("on 100 held-out images")
    assert printed_accuracy(second) > 0.6


def test_precision_reaches_the_weights(run_example, tmp_path):
    data = write_files(tmp_path / "data", idx_files())
    output = run_example("mnist.py", "--data", data, "--epochs", 1, "--precision", "64-true")

    weights = torch.load(printed("Best checkpoint", output))["state_dict"]
    assert weights["network.0.weight"].dtype == torch.float64


def test_two_processes_share_the_work_and_report_once(run_example):
    output = run_example("mnist.py", "--strategy", "ddp", "--devices", 2, "--epochs", 2)

    best = printed("Best checkpoint", output)
    assert torch.load(Path(best).with_name("last.ckpt"))["global_step"] == 2 * 29  # of 57 batches
    assert printed_accuracy(output) == pytest.approx(accuracy_of(best), abs=1e-4)
    assert printed_accuracy(output) > 0.9


def test_a_truncated_file_ends_the_run_without_a_traceback(run_example, tmp_path):
    files = idx_files()
    files["t10k-images-idx3-ubyte"] = files["t10k-images-idx3-ubyte"][:-1]
    output = run_example("mnist.py", "--data", write_files(tmp_path / "data", files), status=1)

    assert "t10k-images-idx3-ubyte is truncated" in output
