"""Small modules and data that many tests share."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fitlib import FitModule, Fitter, Logger
from fitlib_strategies import MixedPrecision


def several_ranks(test):
    """Mark a test that means nothing on one rank."""
    test.several_ranks = True
    return test


def quiet_fitter(**options):
    """A Fitter on the CPU that prints and writes nothing, unless the options ask for it."""
    defaults = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    callbacks = options.get("callbacks")
    for callback in callbacks if isinstance(callbacks, list) else [callbacks]:
        if hasattr(callback, "resume_folders"):
            defaults["enable_checkpointing"] = True
        if hasattr(callback, "get_metrics"):
            defaults["enable_progress_bar"] = True
    if "strategy" not in options:
        defaults["accelerator"] = "cpu"
    return Fitter(**defaults | options)


def samples(count=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator)
    return TensorDataset(inputs, inputs[:, :1] - torch.randn(count, 1, generator=generator))


def loader(count=16, batch_size=4, **options):
    return DataLoader(samples(count), batch_size, **options)


def noise():
    return float(torch.rand(())) + np.random.randn() + random.gauss(0, 1)


class Augmented(Dataset):
    def __init__(self, count):
        self.data = samples(count)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        inputs, target = self.data[index]
        return inputs + 0.1 * noise(), target


def network(dropout=0.0, seed=0):
    """The same weights every time, and no draw from the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))


class Regression(FitModule):
    """Logs `loss`, `val_loss` and `test_loss`."""

    def __init__(self, lr=0.1, dropout=0.0):
        super().__init__()
        self.save_hyperparameters("lr", "dropout")
        self.net = network(dropout)

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.5)


class MemoryLogger(Logger):
    """Keeps `(step, values)` rows. A resumed one drops nothing and adds only its own."""

    def __init__(self):
        self.rows, self.hparams, self.statuses = [], {}, []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        self.hparams |= params

    def finalize(self, status):
        self.statuses.append(status)

    def column(self, name):
        return [values[name] for _, values in self.rows if name in values]


def fp16(scale=1024, **options):
    return MixedPrecision("16-mixed", scaler=torch.amp.GradScaler("cpu", scale, **options))


def weights(module):
    return {name: tensor.detach().cpu().clone() for name, tensor in module.state_dict().items()}


def assert_same_weights(actual, expected, within=0.0):
    """Compare modules or state dicts: bit for bit, unless `within` allows more."""
    actual, expected = (weights(x) if isinstance(x, nn.Module) else x for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=within)
