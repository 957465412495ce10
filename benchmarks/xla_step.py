"""Compare a step under strategy="xla" with a hand-written torch_xla loop.

    python benchmarks/xla_step.py [--rounds 5] [--steps 100]

Both loops train with AdamW, a schedule and clipping, and read the loss every 50 steps. fitlib also
checks for non-finite values, draws its progress bar and writes a CSV file. They take turns.
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fitlib import FitModule, Fitter

WARM_UP = 10


def mlp(width):
    layers = [nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 10)), torch.randn(64, width)


def transformer():
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(16 * 32, 10)), torch.randn(8, 16, 32)


WORKLOADS = {
    "MLP, width 32": lambda: mlp(32),
    "MLP, width 512": lambda: mlp(512),
    "Transformer layer": transformer,
}


def optimizer_and_schedule(net):
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def now():
    """Read the clocks once the device has finished."""
    import torch_xla

    torch_xla.core.xla_model.wait_device_ops()
    return torch.tensor([time.perf_counter(), time.process_time()], dtype=torch.float64)


def by_hand(net, batches):
    import torch_xla

    device = torch_xla.device()
    optimizer, schedule = optimizer_and_schedule(net.to(device))
    for step, (inputs, labels) in enumerate(batches, 1):
        optimizer.zero_grad()
        loss = cross_entropy(net(inputs.to(device)), labels.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        torch_xla.sync()
        schedule.step()
        if step % 50 == 0:
            loss.item()
        if step == WARM_UP:
            start = now()
    return now() - start


class Module(FitModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.clocks = net, []

    def training_step(self, batch):
        loss = cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_window_end(self):
        if self.global_step in (WARM_UP, self.fitter.max_steps):
            self.clocks.append(now())

    def configure_optimizers(self):
        optimizer, schedule = optimizer_and_schedule(self)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def with_fitlib(net, batches):
    module, screen = Module(net), io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(screen),
        contextlib.redirect_stderr(screen),
    ):
        Fitter(
            strategy="xla",
            devices=1,
            max_steps=len(batches),
            gradient_clip_val=1.0,
            default_root_dir=folder,
            enable_checkpointing=False,
        ).fit(module, batches)
    return module.clocks[1] - module.clocks[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--only", choices=WORKLOADS, help="one workload")
    flags = parser.parse_args()
    logging.getLogger("fitlib").setLevel(logging.WARNING)
    Fitter(strategy="xla")  # loads torch_xla with its telemetry off

    for name in [flags.only] if flags.only else WORKLOADS:
        seconds = {with_fitlib: [], by_hand: []}
        for turn in range(flags.rounds):
            for loop in list(seconds)[:: -1 if turn % 2 else 1]:
                torch.manual_seed(0)
                net, inputs = WORKLOADS[name]()
                batch = (inputs, torch.randint(10, (len(inputs),)))
                seconds[loop].append(loop(net, [batch] * (WARM_UP + flags.steps)) / flags.steps)
        hand = torch.stack(seconds[by_hand])
        wall, cpu = (torch.stack(seconds[with_fitlib]) / hand).T.tolist()
        print(
            f"{name}: {1e3 * hand[:, 0].median():.2f} ms by hand, fitlib / hand = "
            f"{statistics.median(wall):.2f} ({min(wall):.2f} to {max(wall):.2f}), "
            f"in CPU time {statistics.median(cpu):.2f}"
        )


if __name__ == "__main__":
    main()
