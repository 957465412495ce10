"""A run that uses every kind of state that a resume must bring back."""

import random

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler

from fitlib import Callback
from fitlib.testing.suite.toys import MemoryLogger, Regression, noise, weights


class Noisy(Regression):
    def __init__(self, manual=False):
        super().__init__(dropout=0.3)
        self.automatic_optimization = not manual
        self.register_buffer("average", torch.zeros(()))
        self.offset = nn.Parameter(torch.randn(()))  # differs in each restart until it is loaded
        self.error = torchmetrics.MeanSquaredError()
        signs = torchmetrics.classification  # these two share their state
        self.scores = torchmetrics.MetricCollection([signs.BinaryAccuracy(), signs.BinaryRecall()])

    def loss(self, batch):
        outputs = self(batch[0]) + self.offset + 0.01 * noise() + self.average
        if self.training:
            self.average.mul_(0.9).add_(0.01 * outputs.detach().mean())
            self.error.update(outputs.detach(), batch[1])
            self.scores.update((outputs > 0).long(), (batch[1] > 0).long())
        return nn.functional.mse_loss(outputs, batch[1])

    def on_train_epoch_start(self):
        self.unsaved_factor = 1 + random.random() / (1 + self.current_epoch)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * self.unsaved_factor
        self.log("loss", loss, on_epoch=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        if batch_idx == 0:
            self.log("rare", loss)
        return loss if self.automatic_optimization else self.minimize(loss, self.optimizers())

    def on_train_epoch_end(self):
        if not self.automatic_optimization:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        by_epoch = lr_scheduler.ExponentialLR(optimizer, 0.7)
        if not self.automatic_optimization:
            return [optimizer], [by_epoch]
        by_step = lr_scheduler.MultiplicativeLR(optimizer, lambda step: np.float64(0.99))
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.9, patience=0)
        return [optimizer], [
            by_epoch,
            {"scheduler": by_step, "interval": "step"},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


class Changing(Noisy):
    """Its hooks also change the kinds of state that are given, which it has no hook to save."""

    KINDS = ("numbers", "frozen", "modes", "rate", "metric")

    def __init__(self, manual=False, kinds=KINDS):
        super().__init__(manual)
        self.kinds, self.temperature, self.own_total = kinds, 1.0, 0.0
        self.kept = {"seen": [torchmetrics.SumMetric(sync_on_compute=False)]}

    def loss(self, batch):
        if "numbers" in self.kinds and self.training and batch[0].is_cpu:
            self.own_total += batch[1].sum().item() / 100  # each rank has its own
        return super().loss(batch) * (self.temperature + self.own_total)

    def on_train_start(self):
        if "rate" in self.kinds:
            self.optimizers().param_groups[0]["lr"] *= 1.5

    def on_window_end(self):
        if "frozen" in self.kinds and self.global_step in (1, 5):
            self.net[0].bias.requires_grad = self.global_step == 5
        if "modes" in self.kinds and self.global_step in (2, 6):
            self.net[2].train(self.global_step == 6)
        if "metric" in self.kinds:
            self.kept["seen"][0].update(0.01)

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        if "numbers" in self.kinds:
            self.temperature *= 0.8
        if "metric" in self.kinds:
            self.temperature += self.kept["seen"][0].compute().item()


class Diary(Callback):
    """Notes the hooks that all ranks get, so that one that is lost or doubled shows."""

    def __init__(self):
        self.events = []

    def note(self, fitter, event):
        if not fitter.sanity_checking:
            self.events.append((event, fitter.current_epoch, fitter.global_step))

    def on_train_epoch_start(self, fitter, module):
        self.note(fitter, "epoch start")

    def on_window_end(self, fitter, module):
        self.note(fitter, "window")

    def on_validation_end(self, fitter, module):
        self.note(fitter, "validation")

    def on_train_epoch_end(self, fitter, module):
        self.note(fitter, "epoch end")

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state_dict):
        self.events = state_dict["events"]


class ContinuedLogger(MemoryLogger):
    def state_dict(self):
        return {"rows": list(self.rows)}

    def load_state_dict(self, state_dict):
        self.rows = state_dict["rows"]


class SaveEverywhere(Callback):
    """Saves in each of some hooks, ahead of the other callbacks."""

    HOOKS = ("on_train_epoch_start", "on_window_end", "on_validation_end", "on_train_epoch_end")

    def __init__(self, hooks=HOOKS):
        self.paths = []
        for hook in hooks:
            setattr(self, hook, self._save)

    def _save(self, fitter, *_):
        if not fitter.sanity_checking:
            self.paths.append(f"saved/{len(self.paths)}.ckpt")
            fitter.save_checkpoint(self.paths[-1])


def outcome(fitter, module):
    """Return all that must be the same after any interruption."""
    (diary,) = (callback for callback in fitter.callbacks if isinstance(callback, Diary))
    return {
        "weights": {name: tensor.tolist() for name, tensor in weights(module).items()},
        "logged": fitter.logger.rows if fitter.is_global_zero else None,
        "events": diary.events,
        "counters": (fitter.current_epoch, fitter.global_step),
        "rate": fitter.optimizers[0].param_groups[0]["lr"],
        "scale": fitter.precision_plugin.state_dict(),
    }
