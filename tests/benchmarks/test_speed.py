"""The benchmark runs every trainer and reports on it. No time is judged here."""

import re

from tests.checkpoint.runs import run_python
from tests.paths import ROOT


def test_all_five_trainers_take_their_turns():
    result = run_python(
        ROOT / "benchmarks/speed.py", "--device", "cpu", "--rounds", 2, "--steps", 3
    )
    assert result.returncode == 0, result.stdout + result.stderr
    timed = re.findall(r"(?m)^(\w+) +[\d.]+ \[", result.stdout)
    assert timed == ["plain", "fitlib", "lightning", "accelerate", "ignite"]
