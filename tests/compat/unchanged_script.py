"""A script for Lightning that knows nothing of fitlib, and subclasses the Trainer."""

import sys

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.trainer import Trainer
from lightning.pytorch.utilities import rank_zero_only

POINTS = torch.arange(12.0).reshape(6, 2) / 10


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), sync_dist=True)

    @rank_zero_only
    def on_train_end(self):
        print("on rank zero")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class OnTwo(Trainer):
    def __init__(self, **options):
        super().__init__(accelerator="cpu", devices=2, barebones=False, **options)


def main(strategy):
    trainer = OnTwo(
        strategy=DDPStrategy(find_unused_parameters=True) if strategy == "ddp" else strategy,
        max_epochs=2,
        logger=CSVLogger("logs"),
        callbacks=[ModelCheckpoint(every_n_train_steps=1), EarlyStopping("val_loss")],
    )
    loader = torch.utils.data.DataLoader(POINTS, batch_size=2)
    trainer.fit(Line(), loader, loader)


if __name__ == "__main__":
    main(sys.argv[1])
