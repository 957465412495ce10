"""Show that memory and time per step are the same at the end of a long fit as after a tenth of it.

The fit has the default logger, progress bar and checkpoints, and validates after each of its 100
epochs. A few steps of a plain loop run after every thousand, and time is given relative to those.
Memory is resident and swapped memory together, from Linux's /proc.
"""

import argparse
import contextlib
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from fitlib import Callback, FitModule, Fitter

EPOCHS, PLAIN_STEPS = 100, 25


class Line(FitModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def training_step(self, batch):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", F.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def megabytes():
    found = re.findall(r"(?:RssAnon|VmSwap):\s+(\d+)", Path("/proc/self/status").read_text())
    return sum(map(int, found)) / 1024


class Sampler(Callback):
    def __init__(self, every):
        self.every, self.ratios, self.memory = every, [], []
        self.net, self.inputs = nn.Linear(4, 1), torch.randn(2, 4)
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.01)
        self.since = time.process_time()

    def on_window_end(self, fitter, module):
        if fitter.global_step % self.every:
            return
        start = time.process_time()
        for _ in range(PLAIN_STEPS):
            self.optimizer.zero_grad()
            F.mse_loss(self.net(self.inputs), self.inputs[:, :1]).backward()
            self.optimizer.step()
        plain = (time.process_time() - start) / PLAIN_STEPS
        self.ratios.append((start - self.since) / self.every / plain)
        self.memory.append(megabytes())
        self.since = time.process_time()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="a multiple of 1000")
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    data = TensorDataset(torch.randn(2 * steps // EPOCHS, 4), torch.randn(2 * steps // EPOCHS, 1))
    sampler = Sampler(steps // 1000)
    with (
        tempfile.TemporaryDirectory() as folder,
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
    ):
        options = {"max_epochs": EPOCHS, "limit_val_batches": 5, "callbacks": sampler}
        fitter = Fitter(accelerator="cpu", default_root_dir=folder, **options)
        fitter.fit(Line(), DataLoader(data, 2, shuffle=True), DataLoader(data, 2))

    results = []
    for end in (100, 1000):
        low, ratio, high = statistics.quantiles(sampler.ratios[end - 80 : end])
        results.append((sampler.memory[end - 1], ratio))
        print(
            f"step {end * sampler.every:>9,}: {sampler.memory[end - 1]:.1f} MB, "
            f"{ratio:.2f} [{low:.2f}, {high:.2f}] plain steps per step"
        )
    memory, speed = (late / early for early, late in zip(*results, strict=True))
    print(f"ratios: memory {memory:.3f}, time {speed:.3f}")
    sys.exit(memory > 1.02 or speed > 1.1)


if __name__ == "__main__":
    main()
