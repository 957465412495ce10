"""Run all tests and benchmarks that need a GPU. It needs the `test` extra."""

import subprocess
import sys
from pathlib import Path

import torch

COMMANDS = [
    "-m pytest -m gpu -n 4 tests",
    "benchmarks/speed.py --device cuda",
    "benchmarks/background_save.py --device cuda --megabytes 2000",
]

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device.")
    root = Path(__file__).parents[1]
    runs = [subprocess.run([sys.executable, *each.split()], cwd=root) for each in COMMANDS]
    sys.exit(any(each.returncode for each in runs))
