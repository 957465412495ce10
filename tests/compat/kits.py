"""Code that is written once and given `L`, which is fitlib or Lightning itself."""

import contextlib
import os

import lightning
import pytest
import torch
import torchmetrics
from torch.nn import functional as F
from torch.optim import lr_scheduler

import fitlib
from fitlib.testing.suite.toys import network

OURS, THEIRS = fitlib, lightning
#: Lightning has advice on workers, devices and folders.
UNADVISED = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def on_both(script):
    """Run `script(L)` under each in a folder of its own, and return our result and theirs."""
    results = []
    for L in (OURS, THEIRS):
        os.mkdir(L.__name__)
        with contextlib.chdir(L.__name__):
            torch.manual_seed(0)
            results.append(script(L))
    return results


def trainer(L, **options):
    off = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    defaults = dict.fromkeys(off, False) | {"accelerator": "cpu"}
    given = options.get("callbacks")
    defaults["enable_checkpointing"] = isinstance(given, list) and any(
        isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in given
    )
    return L.Trainer(**defaults | options)


def module_class(L):
    class Module(L.LightningModule):
        def __init__(self, interval="epoch"):
            super().__init__()
            self.net, self.interval = network(), interval
            self.error = torchmetrics.MeanAbsoluteError()

        def training_step(self, batch, batch_idx):
            loss = F.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            self.log("both", loss, on_step=True, on_epoch=True)
            self.log("seen", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
            return loss

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            outputs = self.net(batch[0])
            self.log("val_loss", F.mse_loss(outputs, batch[1]))
            self.log("worst", outputs.max(), reduce_fx="max")
            if dataloader_idx == 0:
                self.error.update(outputs, batch[1])
                self.log("error", self.error)

        def test_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("test_loss", F.mse_loss(self.net(batch[0]), batch[1]))

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return self.net(batch[0])

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
            config = {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.8)}
            if self.interval == "plateau":
                plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
                config = {"scheduler": plateau, "monitor": "val_loss"}
            else:
                config["interval"] = self.interval
            return {"optimizer": optimizer, "lr_scheduler": config}

    return Module
