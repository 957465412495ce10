"""Peak memory and time of an update with 50,000 words, with the loss whole or in shards.

    python benchmarks/sharded_loss.py [--device cuda] [--precision bf16-mixed]

Each case has a process of its own. On a CPU the peak is that of the whole process, torch included.
"""

import argparse
import logging
import multiprocessing
import resource
import time

import torch
from torch import nn
from torch.nn import functional as F

from fitlib import FitModule, Fitter
from fitlib.tasks import sharded_cross_entropy

WORDS = 50_000


class LanguageModel(FitModule):
    def __init__(self, width, shards):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(WORDS, width), nn.Linear(width, width), nn.Tanh())
        self.head, self.shards = nn.Linear(width, WORDS), shards
        self.times = []

    def training_step(self, batch):
        hidden, targets = self.body(batch[:-1]), batch[1:]
        if self.shards == 1:
            return F.cross_entropy(self.head(hidden), targets)
        return sharded_cross_entropy(hidden, self.head, targets, self.shards)

    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 0:
            self.gradient = torch.cat([p.grad.flatten()[:4096] for p in self.parameters()]).tolist()

    def on_window_end(self):
        if self.on_gpu:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter() if self.on_gpu else time.process_time())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def measure(flags, shards):
    logging.getLogger("fitlib").setLevel(logging.WARNING)
    torch.manual_seed(0)
    module, batch = LanguageModel(flags.width, shards), torch.randint(WORDS, (flags.tokens + 1,))
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    options = {"strategy": flags.device, "precision": flags.precision, "max_steps": flags.steps}
    Fitter(**options, **dict.fromkeys(quiet, False)).fit(module, [batch] * flags.steps)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if flags.device == "cuda" else peak
    return peak, (module.times[-1] - module.times[0]) / (flags.steps - 1), module.gradient


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("tokens", 4096), ("width", 256), ("shards", 16), ("steps", 3)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", default="32-true")
    flags = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        whole, sharded = (pool.apply(measure, (flags, shards)) for shards in (1, flags.shards))

    for name, (peak, seconds, _) in [("whole", whole), (f"{flags.shards} shards", sharded)]:
        print(f"{name:>10}: peak {peak / 2**20:,.0f} MiB, {seconds:.3f} s per update")
    print(f"Memory ratio: {sharded[0] / whole[0]:.2f}")
    print(f"Time ratio: {sharded[1] / whole[1]:.2f}")
    expected, found = torch.tensor(whole[2]), torch.tensor(sharded[2])
    print(
        f"Relative difference of the gradients: {(found - expected).norm() / expected.norm():.1e}"
    )


if __name__ == "__main__":
    main()
