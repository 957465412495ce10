"""The examples of ready-made modules, on their real data and models, but cut short."""

import re
import runpy
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.paths import ROOT


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Run a script in this process, as importing Transformers takes longer than these runs."""

    def run(name, *flags):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        output = capsys.readouterr().out
        print(output)  # for the report of a failure
        return output

    return run


def number(pattern, output):
    return float(re.search(pattern, output)[1])


def test_pronunciation_is_being_learned(run_example):
    output = run_example("pronounce.py", "--epochs", 6, "--limit", 7)
    assert number(r"1 beam\(s\): ([\d.]+)% of phonemes", output) < 70
    assert number(r"4 beam\(s\): ([\d.]+)% of phonemes", output) < 70
    assert re.search(r"(?m)^fitlib: [A-Z ]+$", output)


def test_the_character_model_beats_letter_frequencies(run_example):
    output = run_example("char_lstm.py", "--epochs", 1, "--limit", 4)
    assert number(r"Bits per character: ([\d.]+)", output) < 3.8  # frequencies give about 4.5


def test_fine_tuning_learns_and_exports_what_it_has_trained(run_example):
    output = run_example("finetune.py", "--epochs", 1, "--limit", 7)
    assert number(r"test_mean_recall +([\d.]+)", output) > 0.35  # chance is 0.25

    folder = Path(re.search(r"Export: (.*)", output)[1])
    trained = torch.load(folder.parent / "checkpoints" / "last.ckpt", mmap=True)["state_dict"]
    loaded = AutoModelForSequenceClassification.from_pretrained(folder).state_dict()
    assert all(torch.equal(value, trained[f"model.{name}"]) for name, value in loaded.items())


@pytest.mark.heavy
def test_lora_resumes_from_a_small_checkpoint_and_learns(run_example):
    first = run_example("lora.py", "--limit", 2, "--stop", 1)
    second = run_example("lora.py", "--limit", 2, "--resume")
    assert "after 1 updates" in first
    assert number(r"after 2 updates: ([\d.]+)", second) < number(r"before: ([\d.]+)", first)
    folder = Path(re.search(r"Export: (.*)", second)[1])
    assert (folder.parent / "checkpoints" / "last.ckpt").stat().st_size < 8e6


def test_t5_translates(run_example):
    output = run_example("translate.py", "--limit", 1, "--beams", 2)
    assert number(r"test_sentences +(\d+)", output) == 8
    assert number(r"test_chrf +([\d.]+)", output) > 50


def test_the_benchmark_of_the_sharded_loss_compares_equal_work(monkeypatch):
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)
    measure = runpy.run_path(str(ROOT / "benchmarks" / "sharded_loss.py"))["measure"]
    flags = Namespace(tokens=16, width=4, steps=2, device="cpu", precision="32-true")
    torch.testing.assert_close(measure(flags, 4)[2], measure(flags, 1)[2], atol=1e-6, rtol=0)
