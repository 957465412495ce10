"""What the Rich bar and summary put on a terminal and into a file."""

import io
import re
import sys

import pytest
import torch

from fitlib.callbacks import RichModelSummary, RichProgressBar, RichProgressBarTheme
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter
from tests.callbacks.test_progress_bar import Talking, Terminal, fit, shown

STYLE = re.compile(r"\x1b\[[\d;]*m")


@pytest.fixture
def drawn(monkeypatch):
    def run(bar, columns=100, module=None, **options):
        with monkeypatch.context() as patch:
            patch.setenv("COLUMNS", str(columns))
            patch.setenv("TERM", "xterm-256color")
            patch.delenv("NO_COLOR", raising=False)
            patch.setattr(sys, "stdout", terminal := Terminal())
            fit(module or Talking(), bar=bar, **options)
        return terminal.getvalue()

    return run


@pytest.mark.parametrize("leave", [False, True])
def test_the_last_line_stays_and_printed_text_is_above_it(drawn, leave):
    lines = shown(STYLE.sub("", drawn(RichProgressBar(leave=leave))))
    assert re.fullmatch(r"Epoch 1 ━{40} 4/4 0:00:\d\d [\d.]+it/s late: 1.5", lines[-1])
    assert [line[:7] for line in lines] == ["epoch 0", *["Epoch 0"] * leave, "epoch 1", "Epoch 1"]


def test_the_theme_and_get_metrics_are_used(drawn):
    class Bar(RichProgressBar):
        def get_metrics(self, trainer, module):
            return super().get_metrics(trainer, module) | {"[bold]": "[/]"}

    theme = RichProgressBarTheme(metrics="red", metrics_format=".2e", metrics_text_delimiter=" | ")
    assert "\x1b[31m late: 1.50e+00 | [bold]: [/]\x1b[0m" in drawn(Bar(theme=theme))
    assert "\x1b" not in drawn(Bar(theme=theme, console_kwargs={"color_system": None}))


@pytest.mark.parametrize("columns", [12, 30, 45, 60])
def test_no_line_wraps_and_the_values_are_the_last_to_go(drawn, columns):
    text = STYLE.sub("", drawn(RichProgressBar(), columns))
    lines = [line for line in re.split("[\r\n]", text) if line.startswith(("Epoch", "Valid"))]
    assert max(len(line.rstrip()) for line in lines) < columns
    assert ("late: 1.5" in shown(text)[-1]) == (columns >= 30)


def test_a_stream_has_a_count_and_no_total(drawn):
    text = drawn(RichProgressBar(), data=lambda: iter(loader()), max_epochs=1)
    assert " 4/? " in shown(STYLE.sub("", text))[-1]


def test_a_log_file_gets_plain_lines(capsys):
    fit(Talking(), bar=RichProgressBar())
    text = capsys.readouterr().out
    assert "late=1.5" in text
    assert not set("\r\x1b") & set(text)


def test_what_one_line_on_stdout_cannot_do_is_refused():
    with pytest.raises(ValueError, match="stdout"):
        RichProgressBar(console_kwargs={"file": io.StringIO()})
    with pytest.raises(TypeError, match="colour"):
        RichProgressBar(console_kwargs={"colour": True})


def test_without_rich_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "rich", None)
    for kind in (RichProgressBar, RichModelSummary):
        with pytest.raises(ModuleNotFoundError, match=r"\[rich\]"):
            kind()


def test_the_summary_takes_the_plain_ones_place(capsys):
    module = Regression()
    module.example_input_array = torch.ones(5, 4)
    summary = RichModelSummary(max_depth=2)
    quiet_fitter(callbacks=summary, enable_model_summary=True, max_steps=1).fit(module, loader())
    text = STYLE.sub("", capsys.readouterr().out)
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in text.splitlines()]
    assert ["net.0", "Linear", "40", "train", "[5, 4]", "[5, 8]"] in rows
    assert text.count("49 parameters (49 trainable") == 1
