"""The examples with `--strategy xla`, and the benchmark. None of them may warn of recompiling."""

import re
import subprocess
import sys

import pytest
import torch
from PIL import Image

from tests.examples.digits import idx_files, printed, printed_accuracy, write_files
from tests.paths import ROOT

pytestmark = pytest.mark.xla


@pytest.fixture
def few_digits(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # as users run it, with the compiler's optimizations
    return write_files(tmp_path / "digits", idx_files())


def test_mnist(run_example, few_digits):
    output = run_example("mnist.py", "--strategy", "xla", "--data", few_digits, "--epochs", 4)
    assert "XLA runs on 1 CPU device." in output
    assert printed_accuracy(output) > 0.7  # from 450 images


def test_gan(run_example, few_digits):
    output = run_example("gan.py", "--strategy", "xla", "--data", few_digits, "--epochs", 2)
    samples = printed("Samples", output)
    assert "on xla:0, bf16-mixed" in output
    assert Image.open(samples).size == (280, 280)
    checkpoint = torch.load(samples.replace("samples.png", "checkpoints/last.ckpt"))
    assert [int(each["state"][0]["step"]) for each in checkpoint["optimizer_states"]] == [10, 10]


def test_gpt(run_example, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    small = ["--steps", 40, "--width", 32, "--layers", 1, "--context", 16]
    output = run_example("gpt.py", "--strategy", "xla", *small)
    assert "XLA runs on 1 CPU device." in output
    assert float(printed("Validation loss", output).split()[0]) < 3.3  # guessing gives 4.6


def test_the_benchmark_runs():
    flags = ["--rounds", "1", "--steps", "2", "--only", "MLP, width 32"]
    command = [sys.executable, ROOT / "benchmarks" / "xla_step.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert re.search(r"fitlib / hand = \d", done.stdout), done.stderr
