import re
from pathlib import Path

import fitlib


def test_the_study_prunes_and_its_report_names_optunas_winner(run_example):
    output = run_example("study.py", "--trials", 6, "--epochs", 2)
    runs = fitlib.runs("study")
    pruned = [f"version_{n}" for n in re.findall(r"Trial (\d+) pruned", output)]
    assert len(runs) == 6
    assert pruned
    assert [run.name for run in runs if run.status == "pruned"] == pruned
    winner = re.findall(r"Best is trial (\d+)", output)[-1]
    assert runs.best("val_loss").name == f"version_{winner}"
    assert f"Best checkpoint: {runs[int(winner)].path}/checkpoints/epoch=" in output
    page = Path("study/report.html").read_text()
    assert f"{len(pruned)} pruned" in page
    assert page.count("data:image/png") >= 6
