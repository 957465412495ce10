"""Plain PyTorch loops: what the promises say that fitlib equals."""

import torch
from torch.nn import functional as F

from fitlib.testing.suite.toys import network

WITHIN = 1e-5


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def joined(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def mse(net, batch):
    return F.mse_loss(net(batch[0]), batch[1])


def plain_loop(windows, net=None, loss=mse, optimizer=None, after_backward=None, after_step=None):
    """Make one update for each list of batches, on all of its samples as one batch."""
    net = network() if net is None else net
    optimizer = optimizer or torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)
    for window in filter(None, windows):
        optimizer.zero_grad()
        loss(net, joined(window)).backward()
        if after_backward:
            after_backward(net)
        optimizer.step()
        if after_step:
            after_step()
    return net
