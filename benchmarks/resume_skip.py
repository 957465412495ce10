"""Resume late in an epoch, and count the samples that are loaded, in workers too."""

import argparse
import logging
import sys
import tempfile
import time

import torch
from torch.utils.data import DataLoader, Dataset

from fitlib import FitModule, Fitter

BATCH = 100


class Counted(Dataset):
    def __init__(self, count):
        self.loads = torch.zeros(count, dtype=torch.int32).share_memory_()

    def __len__(self):
        return len(self.loads)

    def __getitem__(self, index):
        self.loads.numpy()[index] += 1
        return index


class Recorder(FitModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained_on, self.step_times = [], []  # a resume would bring a plain number back

    def training_step(self, batch):
        self.step_times.append(time.perf_counter())
        self.trained_on += batch.tolist()
        return (self.weight - 1) ** 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(folder, samples, workers, steps):
    """Return the samples trained on, the loads of each, and the seconds to the first step."""
    module, data, start = Recorder(), Counted(samples), time.perf_counter()
    fitter = Fitter(
        accelerator="cpu",
        default_root_dir=folder,
        max_epochs=1,
        max_steps=steps,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    fitter.fit(module, DataLoader(data, BATCH, shuffle=True, num_workers=workers), ckpt_path="last")
    return module.trained_on, data.loads, module.step_times[0] - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200_000)
    samples = parser.parse_args().samples
    logging.getLogger("fitlib").setLevel(logging.WARNING)
    failed = False
    for workers in (0, 2):
        with tempfile.TemporaryDirectory() as folder:
            skipped, _, _ = fit(folder, samples, workers, steps=samples * 95 // 100 // BATCH)
            rest, loads, seconds = fit(folder, samples, workers, steps=-1)
        wasted = int(loads[skipped].sum())
        print(
            f"{workers} workers: resumed after {len(skipped)} of {samples} samples in "
            f"{seconds:.2f} s; {int(loads.sum())} loads, {wasted} of skipped samples."
        )
        failed |= wasted > 0 or sorted(skipped + rest) != list(range(samples))
    sys.exit(failed)


if __name__ == "__main__":
    main()
