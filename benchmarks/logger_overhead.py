"""Measure what each logger adds to a 5 ms step, at the default log interval.

An MLP is sized to take that long, and logs five values. Runs with no logger and with each logger
take turns. "wall" compares their times. "own CPU" is all that the logger's calls and threads use,
as a share of the rest, and other programs on the machine hardly disturb it. Trackers work offline
or on local files. W&B's own process is not counted in its CPU time.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time

import torch
from torch import nn

from fitlib import Callback, FitModule, Fitter
from fitlib.process.console import table

LOGGERS = ["csv", "tensorboard", "mlflow", "aim", "wandb", "clearml"]
WARM_UP = 50


class Network(FitModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))

    def training_step(self, batch):
        loss = (self.net(batch) - batch).square().mean()
        self.log_dict({f"loss_{number}": loss for number in range(5)})
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


class Stopwatch(Callback):
    """Times the steps after the first few, and inside them the calls of the logger."""

    in_logger = 0.0

    def on_train_start(self, fitter, module):
        for logger in fitter.loggers:
            logger.log_metrics = self.timed(logger.log_metrics)

    def timed(self, function):
        def call(*arguments):
            start = time.thread_time()
            function(*arguments)
            self.in_logger += time.thread_time() - start

        return call

    def on_window_end(self, fitter, module):
        if fitter.global_step == WARM_UP:
            self.start = self.clocks()

    def on_train_end(self, fitter, module):
        self.wall, process, thread, calls = (
            end - start for start, end in zip(self.start, self.clocks(), strict=True)
        )
        self.rest, self.own = thread - calls, process - thread + calls

    def clocks(self):
        return time.perf_counter(), time.process_time(), time.thread_time(), self.in_logger


def run(logger, rows, steps, folder):
    watch, start = Stopwatch(), time.perf_counter()
    Fitter(
        accelerator="cpu",
        logger=logger,
        callbacks=watch,
        default_root_dir=folder,
        max_epochs=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Network(), [torch.randn(rows, 256)] * (WARM_UP + steps))
    watch.around = time.perf_counter() - start - watch.wall * (1 + WARM_UP / steps)
    return watch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--loggers", nargs="+", default=LOGGERS)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("fitlib").setLevel(logging.WARNING)

    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"WANDB_MODE": "offline", "WANDB_SILENT": "true", "WANDB_CACHE_DIR": folder}
        os.environ |= {"CLEARML_OFFLINE_MODE": "1", "CLEARML_CACHE_DIR": folder}
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        rows = 128
        for _ in range(4):
            rows = max(round(rows * 0.005 / (run(False, rows, 100, folder).rest / 100)), 1)
        for name in flags.loggers:  # imports it, and makes its database
            run(name, rows, 1, folder)
        results = {name: [] for name in flags.loggers}
        for _ in range(flags.rounds):
            before = run(False, rows, flags.steps, folder)
            for name in flags.loggers:
                logged, after = (run(each, rows, flags.steps, folder) for each in (name, False))
                ratio = 2 * logged.wall / (before.wall + after.wall)
                results[name].append((ratio - 1, logged.own / logged.rest, logged.around))
                before = after

    lines = [("logger", "wall", "lowest", "highest", "own CPU", "start and end")]
    for name, rounds in results.items():
        wall, own, around = zip(*rounds, strict=True)
        spread = [f"{each(wall):+.1%}" for each in (statistics.median, min, max)]
        rest = f"{statistics.median(own):.2%}", f"{statistics.median(around):.2f} s"
        lines.append((name, *spread, *rest))
    print(f"A step takes {1000 * before.rest / flags.steps:.1f} ms of CPU time with no logger.")
    print(table(lines, right=range(1, 6)))


if __name__ == "__main__":
    main()
