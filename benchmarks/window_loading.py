"""Time per batch with and without accumulation, where the workers just keep up with the steps.

Loading and steps are sleeps, so the result shows only how well they overlap.
"""

import argparse
import itertools
import logging
import statistics
import time

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from fitlib import FitModule, Fitter

WINDOW, WORKERS = 16, 2


class Indexed(Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.ones(1)


class Streamed(IterableDataset):
    def __init__(self, count, seconds):
        self.samples = Indexed(count, seconds)

    def __iter__(self):
        mine = range(get_worker_info().id, len(self.samples), WORKERS)
        return map(self.samples.__getitem__, mine)


class Sleeping(FitModule):
    def __init__(self, seconds):
        super().__init__()
        self.weight, self.seconds, self.starts = torch.nn.Parameter(torch.zeros(())), seconds, []

    def training_step(self, batch):
        self.starts.append(time.perf_counter())
        time.sleep(self.seconds)
        return self.weight + batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def seconds_per_batch(kind, accumulate, step, windows):
    module, data = Sleeping(step), kind(windows * WINDOW, 0.8 * step * WORKERS)
    Fitter(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=accumulate,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, DataLoader(data, num_workers=WORKERS))
    starts = module.starts[::WINDOW]
    return statistics.median(b - a for a, b in itertools.pairwise(starts)) / WINDOW


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=float, default=0.05, help="seconds")
    parser.add_argument("--windows", type=int, default=8)
    args = parser.parse_args()
    logging.getLogger("fitlib").setLevel(logging.WARNING)
    for kind in (Indexed, Streamed):
        alone, window = (seconds_per_batch(kind, n, args.step, args.windows) for n in (1, WINDOW))
        print(
            f"{kind.__name__}: {alone * 1000:.1f} ms a batch without accumulation, "
            f"{window * 1000:.1f} ms with {WINDOW}: {window / alone:.2f} times as long."
        )


if __name__ == "__main__":
    main()
