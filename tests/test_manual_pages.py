"""The README's program runs, and the manual's links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_code_in(page):
    names = {"__name__": "example"}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text("utf-8"))), names)
    return names["fitter"]


def test_the_readmes_program_learns_and_has_nothing_left_to_do_a_second_time(capsys):
    assert run_code_in("README.md").callback_metrics["val_acc"] > 0.95
    assert Path("lightning_logs/version_0/checkpoints/last.ckpt").exists()
    capsys.readouterr()
    run_code_in("README.md")
    assert "Resuming from lightning_logs/version_0" in capsys.readouterr().out


def test_the_sample_strategy_registers():
    assert type(run_code_in("docs/strategies.md").strategy).__name__ == "SignStrategy"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_to_files_and_the_readme_lists_the_page(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
    assert page.name == "README.md" or f"docs/{page.name}" in (ROOT / "README.md").read_text(
        "utf-8"
    )


def test_the_sample_for_cuda_graphs_trains_anywhere():
    assert run_code_in("docs/cuda-graphs.md").global_step == 200
