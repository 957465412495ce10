"""What a terminal, a log file and a notebook end up showing."""

import io
import itertools
import os
import pty
import re
import sys
import types
import warnings

import nbclient
import nbformat
import pytest

from fitlib.callbacks import TQDMProgressBar, progress_bar
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter
from tests.paths import ROOT


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def shown(text):
    """Apply carriage returns, and give the lines that stay."""
    lines = []
    for raw in text.split("\n"):
        line = ""
        for part in raw.split("\r"):
            line = part + line[len(part) :]
        lines.append(line.rstrip())
    return [line for line in lines if line and not line.startswith("Training stopped")]


class Talking(Regression):
    def on_train_epoch_start(self):
        self.print("epoch", self.current_epoch, "begins")

    def on_train_epoch_end(self):
        self.log("late", self.current_epoch + 0.5, prog_bar=True)


def fit(module, data=None, bar=None, **options):
    fitter = quiet_fitter(callbacks=bar or TQDMProgressBar(), **options or {"max_epochs": 2})
    fitter.fit(module, data or loader(), loader())
    return fitter


@pytest.fixture
def on_terminal(monkeypatch):
    def run(job, columns=100):
        with monkeypatch.context() as patch:
            patch.setenv("COLUMNS", str(columns))
            patch.setattr(sys, "stdout", terminal := Terminal())
            patch.setattr(sys, "stderr", terminal)
            job()
        return terminal.getvalue()

    return run


def test_a_log_file_gets_one_plain_line_per_epoch(capsys):
    fit(Talking()).test(dataloaders=loader(), verbose=False)
    out = capsys.readouterr().out
    assert not re.search("[\r\x1b]", out)
    lines = [re.sub(r"\[.*it/s", "[", line) for line in shown(out)]
    assert lines == [
        "epoch 0 begins",
        "Epoch 0: 100% 4/4 [, late=0.5]",
        "epoch 1 begins",
        "Epoch 1: 100% 4/4 [, late=1.5]",
        "Test: 100% 4/4 []",
    ]


@pytest.mark.parametrize("columns", [30, 62, 120])
def test_a_terminal_keeps_one_line_that_fits_and_shows_the_values(columns, on_terminal):
    text = on_terminal(lambda: fit(Talking()), columns)
    *printed, bar = shown(text)
    assert printed == ["epoch 0 begins", "epoch 1 begins"]
    assert re.fullmatch(r"Epoch 1: .*4/4 .*late=1.5\]?", bar)
    drawn = [part for part in re.split("[\r\n]", text) if not part.startswith("Training stopped")]
    assert max(map(len, drawn)) < columns
    assert any(part.startswith("Validation") for part in drawn)


def test_leave_keeps_every_epoch(on_terminal):
    text = on_terminal(lambda: fit(Regression(), bar=TQDMProgressBar(leave=True)))
    assert [line[:13] for line in shown(text)] == ["Epoch 0: 100%", "Epoch 1: 100%"]


def test_a_warning_gets_a_line_of_its_own(on_terminal):
    class Wary(Regression):
        def on_validation_end(self):
            if self.current_epoch == 1:
                warnings.warn("look", stacklevel=1)

    def show(message, *_, **__):
        print(message, file=sys.stderr)

    with warnings.catch_warnings(action="always", category=UserWarning):
        warnings.showwarning = show
        assert shown(on_terminal(lambda: fit(Wary())))[:-1] == ["look"]
        assert warnings.showwarning is show


def test_a_long_epoch_reports_to_a_log_file_every_half_minute(capsys, monkeypatch):
    module = Regression()
    clock = types.SimpleNamespace(monotonic=lambda: 10.0 * module.global_step)
    monkeypatch.setattr(progress_bar, "time", clock)
    fit(module, loader(28), max_epochs=1)
    lines = [line.split(maxsplit=3)[3] for line in shown(capsys.readouterr().out)]
    assert lines == [
        "3/7 [00:30<00:40, 10.00s/it]",
        "6/7 [01:00<00:10, 10.00s/it]",
        "7/7 [01:10<00:00, 10.00s/it]",
    ]


def test_max_steps_gives_an_endless_loader_a_total(capsys):
    fit(Regression(), itertools.cycle(loader()), max_steps=3, accumulate_grad_batches=2)
    assert "Epoch 0: 100% 6/6" in capsys.readouterr().out


def test_a_refresh_rate_of_zero_shows_nothing(on_terminal):
    assert shown(on_terminal(lambda: fit(Regression(), bar=TQDMProgressBar(0)))) == []


def test_get_metrics_chooses_the_values(capsys):
    class Mine(TQDMProgressBar):
        def get_metrics(self, trainer, module):
            return {"phase": "warm"}

    fit(Talking(), bar=Mine())
    assert shown(capsys.readouterr().out)[-1].endswith("phase=warm]")


def test_a_notebook_keeps_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    cell = nbformat.v4.new_code_cell(
        "from fitlib.testing.suite.toys import Regression, loader, quiet_fitter\n"
        "fitter = quiet_fitter(max_epochs=3, enable_progress_bar=True)\n"
        "fitter.fit(Regression(), loader(), loader());"  # or the cell would show what fit returns
    )
    notebook = nbformat.v4.new_notebook(cells=[cell])
    nbclient.execute(notebook, timeout=200, startup_timeout=200)
    outputs = notebook.cells[0].outputs
    assert {output.get("name") for output in outputs} == {"stdout"}
    text = "".join(output.text for output in outputs)
    assert "\x1b" not in text
    (line,) = shown(text)
    assert re.fullmatch(r"Epoch 2: 100%\|█+\| 4/4 \[.*\]", line)


def test_a_terminal_without_a_size_shows_progress(monkeypatch):
    reader, writer = pty.openpty()
    with (
        open(reader, "rb", 0) as screen,
        open(writer, "w") as terminal,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stdout", terminal)
        assert os.get_terminal_size(writer) == (0, 0)
        fit(Regression(), max_epochs=1)
        print("The end", flush=True)
        text = b""
        while b"The end" not in text:
            text += screen.read(4096)
    assert "4/4" in shown(text.decode())[0]


@pytest.mark.parametrize("kind", ["pipe", "terminal", "full disk"])
def test_output_that_cannot_be_written_loses_no_training(kind, monkeypatch):
    class Printing(Talking):
        def on_train_batch_start(self, batch, batch_idx):
            print("batch", batch_idx, flush=True)
            print("batch", batch_idx, file=sys.stderr, flush=True)

    reader, writer = pty.openpty() if kind == "terminal" else os.pipe()
    os.close(reader)
    if kind == "full disk":
        with open("/dev/full", "wb") as full:
            os.dup2(full.fileno(), writer)
    stream = io.TextIOWrapper(io.FileIO(writer, "w"))
    with stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        fitter = fit(Printing())
        fitter.test(dataloaders=loader())
    assert fitter.global_step == 8
