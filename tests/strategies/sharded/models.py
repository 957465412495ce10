"""A tiny language model with all that is awkward to shard, and the plain loop that trains it."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from fitlib import FitModule
from fitlib.testing.suite.oracle import chunks, plain_loop


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 9), nn.Linear(9, 7)

    def forward(self, hidden):
        return hidden + self.down(F.relu(self.up(self.norm(hidden)), inplace=True))


class Tied(nn.Module):
    """Tied weights, a frozen one, a scalar, and sizes that no number of ranks divides."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 7, padding_idx=0)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(7, 11)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.head.weight = self.table.weight
        for block in self.blocks:
            nn.init.normal_(block.down.weight, std=0.1)
            block.up.bias.data[::2].zero_()
        self.blocks[1].up.weight.requires_grad_(False)

    def forward(self, codes):
        hidden = self.table(codes)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden) * self.temperature


def new_net():
    torch.manual_seed(3)
    return Tied()


def token_loss(net, batch):
    return F.cross_entropy(net(batch[0]).flatten(0, 1), batch[1].flatten())


def optimizer_for(net):
    """Two groups, whose members alternate in the module."""
    matrices = [p for p in net.parameters() if p.dim() >= 2]
    others = [p for p in net.parameters() if p.dim() < 2]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0, "lr": 0.003}]
    return torch.optim.AdamW(groups, 0.01, eps=1e-3, weight_decay=0.1)


class Model(FitModule):
    def __init__(self, late=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = None if late else new_net()

    def configure_model(self):
        if self.net is None:
            self.net = new_net()

    def forward(self, codes):
        return self.net(codes)

    def training_step(self, batch):
        return token_loss(self.net, batch)

    def validation_step(self, batch):
        self.log("val_loss", token_loss(self.net, batch))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = optimizer_for(self.net)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def text(batch_size=2, count=22):
    codes = torch.randint(11, (2, count, 5), generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(*codes), batch_size)


def trained(batches_per_step, epochs=1, clip=None, count=22):
    net = new_net()
    optimizer = optimizer_for(net)
    return plain_loop(
        chunks(list(text(count=count)), batches_per_step) * epochs,
        net,
        token_loss,
        optimizer,
        after_backward=clip and (lambda net: nn.utils.clip_grad_norm_(net.parameters(), clip)),
        after_step=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95).step,
    )


def whole_weights(fitter, net):
    named = net.named_parameters(remove_duplicate=False)
    return {name: fitter.strategy.whole(each).cpu() for name, each in named}
