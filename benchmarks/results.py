"""List a study of 1,000 runs and plot a run of a million rows, beside pandas on the same files.

The study is one real run's folder, copied with other settings and curves. Memory is the peak that
tracemalloc sees, in a pass of its own.
"""

import argparse
import logging
import random
import shutil
import tempfile
import time
import tracemalloc
from pathlib import Path

import matplotlib
import pandas
import yaml
from matplotlib import pyplot

import fitlib
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter


def write_run(model, folder, rows):
    shutil.copytree(model, folder)
    (folder / "hparams.yaml").write_text(f"lr: {random.random()}\ndropout: 0.1\n")
    with open(folder / "metrics.csv", "w") as file:
        file.write("epoch,loss,lr,step,val_loss\n")
        for step in range(rows):
            cells = (random.random(), random.random(), step, "")
            cells = ("", "", step - 1, random.random()) if step % 50 == 49 else cells
            file.write(",".join(map(str, (step // 50, *cells))) + "\n")


def list_by_hand(study):
    return {
        folder.name: (
            yaml.safe_load((folder / "hparams.yaml").read_text()),
            pandas.read_csv(folder / "metrics.csv")["val_loss"].min(),
        )
        for folder in study.iterdir()
    }


def plot_by_hand(folder):
    table = pandas.read_csv(folder / "metrics.csv").set_index("step")
    figure, charts = pyplot.subplots(1, 3)
    for axes, name in zip(charts, ["loss", "lr", "val_loss"], strict=True):
        axes.plot(table[name].dropna())
    return figure


def render(figure):
    figure.canvas.draw()
    pyplot.close(figure)


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def peak(work):
    tracemalloc.start()
    work()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the long run")
    flags = parser.parse_args(arguments)
    matplotlib.use("agg")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        fitter = quiet_fitter(max_epochs=1, logger="csv", default_root_dir=root)
        run = fitter.fit(Regression(), loader(), loader())
        render(run.plot())  # matplotlib loads its fonts
        study, long = root / "study", root / "long"
        for number in range(flags.runs):
            write_run(run.path, study / f"version_{number}", 500)
        write_run(run.path, long, flags.rows)

        ours, theirs = (
            seconds(lambda: str(fitlib.runs(study))),
            seconds(lambda: list_by_hand(study)),
        )
        print(f"{flags.runs:,} runs of 500 rows, in CPU time:")
        print(f"  the table: {ours:.2f} s, {ours / theirs:.2f} times pandas and PyYAML's")
        print(f"  the report: {seconds(lambda: fitlib.runs(study).report(root / 'a.html')):.2f} s")
        size = (long / "metrics.csv").stat().st_size
        print(f"One run of {flags.rows:,} rows, in a file of {size / 1e6:.0f} MB:")
        for title, work in {
            "plot()": lambda: render(fitlib.runs(long)[0].plot()),
            "the report": lambda: fitlib.runs(long).report(root / "b.html"),
            "pandas and matplotlib": lambda: render(plot_by_hand(long)),
        }.items():
            print(f"  {title}: {seconds(work):.2f} s, {peak(work) / size:.2f} times the file")


if __name__ == "__main__":
    logging.getLogger("fitlib").setLevel(logging.WARNING)
    main()
