"""A checkpoint of Lightning's resumes on any strategy, and `grad_norm` is that of all ranks."""

from pathlib import Path

import torch
from torch.nn import functional as F

from fitlib.testing.suite.oracle import WITHIN
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader
from fitlib.utilities import grad_norm

SAVED = Path(__file__).parents[1] / "fixtures" / "lightning_2_0.ckpt"


class Scheduled(Regression):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def on_before_optimizer_step(self, optimizer):
        self.norm = float(grad_norm(self, 2)["grad_2.0_norm_total"])


def test_a_checkpoint_of_lightning_resumes_in_mid_epoch(on):
    plain = Scheduled()
    (optimizer,), (scheduler,) = plain.configure_optimizers()
    for _ in range(3):
        for inputs, targets in loader(24, 12):
            optimizer.zero_grad()
            F.mse_loss(plain(inputs), targets).backward()
            optimizer.step()
        scheduler.step()

    fitter = on.fitter(max_epochs=3)
    fitter.fit(
        module := Scheduled(), loader(24, 12 // fitter.strategy.data_group.size), ckpt_path=SAVED
    )
    assert_same_weights(module, plain, WITHIN)
    norm = torch.cat([p.grad.flatten() for p in plain.parameters()]).norm()
    assert abs(module.norm - norm) < WITHIN
