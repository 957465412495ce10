"""A run that pauses at a given point, says so, and goes on when it gets a line of input."""

import argparse
import os
import resource
import signal
import sys
import time

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from fitlib.testing.suite.toys import Regression, quiet_fitter, samples
from fitlib_strategies import AsyncCheckpointIO


class Stream(IterableDataset):
    def __iter__(self):
        worker, data = get_worker_info(), samples(48)
        for index in range(48):
            if index // 4 % worker.num_workers == worker.id:
                yield data[index]


class Stuck(IterableDataset):
    def __iter__(self):
        os.write(1, b"paused\n")
        time.sleep(600)
        yield


class Pausing(Regression):
    where = None

    def pause(self, where):
        if where == self.where:
            self.where = None
            print("paused", flush=True)
            sys.stdin.readline()

    def training_step(self, batch, batch_idx):
        self.pause(f"step {self.global_step + 1}")
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.pause("validation")
        return super().validation_step(batch, batch_idx)

    def on_train_epoch_start(self):
        if self.where == "write" and self.current_epoch == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # it kills in the middle of the write
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--pause")
    parser.add_argument("--data", choices=["here", "workers", "stream", "stuck"], default="here")
    parser.add_argument("--persistent", action="store_true")
    parser.add_argument("--background", action="store_true")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit "ignore"
    torch.set_num_threads(1)

    workers = {"here": 0, "stuck": 1}.get(options.data, 2)
    data = {"stream": Stream(), "stuck": Stuck()}.get(options.data, samples(48))
    common = {"num_workers": workers, "persistent_workers": options.persistent}
    # Global, so that persistent workers are still alive when Python exits.
    global loaders
    loaders = DataLoader(data, 4, **common), DataLoader(samples(48), 4, **common)
    module = Pausing()
    module.where = options.pause
    fitter = quiet_fitter(
        max_epochs=2,
        logger=True,
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        enable_checkpointing=True,
        plugins=AsyncCheckpointIO() if options.background else None,
    )
    fitter.fit(module, *loaders)


if __name__ == "__main__":
    main()
