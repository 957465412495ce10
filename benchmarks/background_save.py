"""Compare how long a background save holds up a Fitter with how long `torch.save` takes.

The checkpoint is a model and its Adam state. The time counted is all that ModelCheckpoint spends
on the training thread. Between saves, training goes on until the file is written, as in a run
that saves less often than its disk can write.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time

import torch
from torch import nn

from fitlib import FitModule, Fitter
from fitlib.callbacks import ModelCheckpoint
from fitlib_strategies import AsyncCheckpointIO

WIDTH = 2048


class Large(FitModule):
    def __init__(self, layers):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-5)


class TimedCheckpoint(ModelCheckpoint):
    def __init__(self, folder, every):
        super().__init__(folder, every_n_train_steps=every)
        self.blocked, self._since_save = [], 0.0

    def on_window_end(self, fitter, module):
        if module.on_gpu:
            torch.cuda.synchronize()  # steps that are still queued are no part of the save
        start = time.perf_counter()
        super().on_window_end(fitter, module)
        self._since_save += time.perf_counter() - start
        if fitter.global_step % self.every_n_train_steps == 0:
            self.blocked.append(self._since_save)
            self._since_save = 0.0
        if module.on_gpu:  # its steps are too quick to fill the time that the disk needs
            fitter.strategy.checkpoint_io.wait()


def time_torch_save(state, path):
    start = time.perf_counter()
    torch.save(state, path)
    seconds = time.perf_counter() - start
    os.remove(path)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--saves", type=int, default=4, help="2 or more")
    parser.add_argument("--every", type=int, default=12, help="steps between saves")
    options = parser.parse_args()
    gpu = options.device == "cuda"
    logging.getLogger("fitlib").setLevel(logging.WARNING)
    module = Large(layers=max(round(options.megabytes * 1e6 / (3 * 4 * WIDTH**2)), 1))

    with tempfile.TemporaryDirectory(dir=".") as folder:
        saver = TimedCheckpoint(folder, options.every)
        fitter = Fitter(
            accelerator=options.device,
            devices=1,
            max_epochs=1,
            callbacks=[saver],
            plugins=None if gpu else AsyncCheckpointIO(),  # a GPU has it by default
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        fitter.fit(module, [torch.randn(8, WIDTH)] * (options.saves * options.every))
        size = os.path.getsize(saver.best_model_path)
        module.to(options.device)
        state = {"model": module.state_dict(), "optimizer": fitter.optimizers[0].state_dict()}
        plain = [time_torch_save(state, f"{folder}/plain.pt") for _ in range(5)]

    baseline, first = statistics.median(plain), saver.blocked[0]
    later = statistics.median(saver.blocked[1:])
    print(f"{size / 1e9:.2f} GB, {torch.get_num_threads()} thread(s)")
    print(f"torch.save:  {baseline:.3f} s (median of {_listed(plain)})")
    print(f"first save:  {first:.3f} s, ratio {first / baseline:.2f}")
    print(
        f"later saves: {later:.3f} s, ratio {later / baseline:.2f} ({_listed(saver.blocked[1:])})"
    )
    sys.exit(max(first, later) > baseline / (10 if gpu else 4))


def _listed(seconds):
    return ", ".join(f"{each:.3f}" for each in seconds)


if __name__ == "__main__":
    main()
