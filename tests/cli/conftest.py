import shlex
import sys
from pathlib import Path

import pytest

from fitlib.cli.command import main

CONFIG = """\
fitter:
  max_epochs: 2
  accelerator: cpu
  enable_progress_bar: false
  enable_model_summary: false
  log_every_n_steps: 1
  callbacks:
    - class_path: fitlib.callbacks.ModelCheckpoint
      init_args: {monitor: val_loss, save_last: true}
    - class_path: fitlib.callbacks.EarlyStopping
      init_args:
        monitor: val_loss
        patience: 50
model:
  class_path: tests.cli.parts.Net
  init_args:
    lr: 1e-2
    dropout: 0.2
data:
  class_path: tests.cli.parts.Data
seed_everything: 3
"""


@pytest.fixture
def config():
    path = Path("config.yaml")
    path.write_text(CONFIG)
    return path


class Command:
    """Runs `fitlib` in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, line):
        self._capsys.readouterr()
        main(shlex.split(line))
        return self._capsys.readouterr().out

    def exits(self, line, status):
        with pytest.raises(SystemExit) as stop:
            self(line)
        printed = self._capsys.readouterr()
        assert stop.value.code == status, printed.err
        return (printed.err.removeprefix("fitlib: error: ") if status else printed.out).strip()


@pytest.fixture
def fitlib(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    return Command(capsys)
