"""What the configs of these tests name."""

import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from fitlib import Callback, FitDataModule, FitModule
from fitlib.cli import OptimizerCallable
from fitlib.testing.suite.toys import Augmented, Regression, loader


class Net(Regression):
    def __init__(self, lr: float = 0.1, dropout: float = 0.0, note: str | None = None):
        super().__init__(lr, dropout)
        self.note = note


class Deployable(Net):
    example_input_array = torch.ones(2, 4)


class Scaled(Deployable):
    def __init__(self, scale: float = 1.0):
        super().__init__()
        self.save_hyperparameters()

    def forward(self, inputs):
        return super().forward(inputs) * self.hparams.scale


class Data(FitDataModule):
    def __init__(self, count: int = 16, batch_size: int = 4, folder: Path | None = None):
        if count < 1:
            raise ValueError(f"Cannot make {count} samples: count must be positive.")
        self.count, self.batch_size, self.folder = count, batch_size, folder

    def train_dataloader(self):
        if self.folder is not None:
            (self.folder / "samples.txt").read_text()
        return DataLoader(Augmented(self.count), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return loader(8)

    test_dataloader = predict_dataloader = val_dataloader


class Assembled(FitModule):
    """Has no annotation on `width`, and objects for arguments and for defaults."""

    def __init__(
        self,
        width,
        activation: nn.Module,
        optimizer: OptimizerCallable = torch.optim.SGD,
        scale=lambda value: value,
        api_key: str | None = None,
        extras: dict | None = None,
    ):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, width), activation, nn.Linear(width, 1))
        self.optimizer, self.scale, self.api_key, self.extras = optimizer, scale, api_key, extras

    def training_step(self, batch, batch_idx):
        return self.scale(nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class Buggy(Net):
    def training_step(self, batch, batch_idx):
        return int("a bug")


class Terminate(Callback):
    def __init__(self, step: int):
        self.step = step

    def on_window_end(self, fitter, module):
        if fitter.global_step == self.step and fitter.ckpt_path is None:
            os.kill(os.getpid(), signal.SIGTERM)
