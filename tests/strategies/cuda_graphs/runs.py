"""A run with `cuda_graph`, and the eager run that it must equal bit for bit."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from fitlib import FitModule
from fitlib.testing.suite.toys import MemoryLogger, assert_same_weights, loader, quiet_fitter
from fitlib_strategies import DDPStrategy
from tests.strategies.cuda_graphs.emulation import Emulated, EmulatedDDP

FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def fused(kind):
    """The optimizer of the eager run: fused, and with its rate rounded as a graph's is."""

    class Fused(kind):
        def __init__(self, *args, **options):
            super().__init__(*args, **options, fused=True)

        def step(self):
            rates = [group["lr"] for group in self.param_groups]
            for group in self.param_groups:
                group["lr"] = float(np.float32(group["lr"]))
            super().step()
            for group, rate in zip(self.param_groups, rates, strict=True):
                group["lr"] = rate

    return Fused


def layers(inputs=4, outputs=1):
    hidden = [nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2)]
    return nn.Sequential(*hidden, nn.Linear(8, outputs))


class Noisy(FitModule):
    """Batch norm and dropout, so that a lost or doubled step shows."""

    kind = torch.optim.AdamW

    def __init__(self):
        super().__init__()
        self.net = layers()

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]).float(), batch[1].float())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def optimizer(self, parameters, **options):
        eager = self.kind in FUSED and not self.fitter.cuda_graph
        options |= {"momentum": 0.9} if self.kind is torch.optim.SGD else {}
        return (fused(self.kind) if eager else self.kind)(parameters, 0.01, **options)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class Validated(Noisy):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


@dataclass
class Device:
    name: str
    ranks: int = 1

    @property
    def real(self):
        return self.name == "cuda"

    def fitter(self, cuda_graph, **options):
        defaults = {"max_epochs": 2, "log_every_n_steps": 3, "logger": MemoryLogger()}
        defaults["strategy"] = "cuda" if self.real else Emulated()
        if self.ranks > 1:  # gloo lets ranks share a GPU, which NCCL does not
            kind = DDPStrategy if self.real else EmulatedDDP
            defaults["strategy"] = kind(process_group_backend="gloo")
            defaults["accelerator"] = "cuda" if self.real else "cpu"
        return quiet_fitter(cuda_graph=cuda_graph, **defaults | options)

    def fit(self, make, cuda_graph, data=None, val=None, ckpt_path=None, **options):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        options = {k: v() if callable(v) else v for k, v in options.items()}
        fitter = self.fitter(cuda_graph, **options)
        fitter.fit(make(), loader(48) if data is None else data, val, ckpt_path=ckpt_path)
        return fitter

    def compare(self, make, cuda_graph="strict", *args, **options):
        """Return the Fitter of the run with graphs. Options that are functions are called."""
        eager = self.fit(make, False, *args, **options)
        graphed = self.fit(make, cuda_graph, *args, **options)
        assert graphed.global_step == eager.global_step > 0
        assert_same_weights(graphed.model, eager.model)
        np.testing.assert_equal(graphed.logger.rows, eager.logger.rows)
        return graphed


def counts(fitter, step="training_step"):
    return fitter.cuda_graph_counts[step]


def mostly_replayed(fitter, step="training_step"):
    return counts(fitter, step).replayed > counts(fitter, step).eager
