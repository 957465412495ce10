"""A module with a backbone, which callbacks average and freeze."""

from torch import nn

from fitlib.testing.suite.toys import (
    Regression,
    network,
)
from tests.checks import SGD, seeded


class TwoParts(Regression):
    """Has batch norm, tied weights, dropout and a scheduler."""

    def __init__(self, scheduler=None, only_trainable=True):
        super().__init__()
        self.backbone = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        self.backbone.append(nn.Linear(4, 4, bias=False))[2].weight = self.backbone[0].weight
        self.net, self.scheduler, self.only_trainable = network(0.2), scheduler, only_trainable

    def forward(self, inputs):
        return self.net(self.backbone(inputs))

    def configure_optimizers(self):
        optimizer = SGD(
            [p for p in self.parameters() if p.requires_grad or not self.only_trainable]
        )
        if self.scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": self.scheduler(optimizer), "interval": "step"}]
