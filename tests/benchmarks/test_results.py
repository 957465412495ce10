import runpy

from tests.paths import ROOT


def test_the_benchmark_of_results_runs(capsys):
    runpy.run_path(str(ROOT / "benchmarks/results.py"))["main"](["--runs", "2", "--rows", "700"])
    assert capsys.readouterr().out.count("times the file") == 3
