"""Plain PyTorch loops: what the promises say that fitlib equals."""

import copy
import functools

import torch
from torch.nn import functional as F

from fitlib.testing.suite.toys import assert_same_weights, network
from fitlib_strategies.nested import map_tensors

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

    def evaluate(batch):
        optimizer.zero_grad()
        value = loss(net, batch)
        value.backward()
        if after_backward:
            after_backward(net)
        return value

    for batch in map(joined, filter(None, windows)):
        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(functools.partial(evaluate, batch))
        else:
            evaluate(batch)
            optimizer.step()
        if after_step:
            after_step()
    return net


def in_turns(windows, module, losses, optimizers, clip=None):
    """In each window, update each optimizer on its own loss, which is a function of the batch."""
    for batch in map(joined, windows):
        for loss, optimizer in zip(losses, optimizers, strict=True):
            module.zero_grad()
            loss(batch).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
            optimizer.step()
    return module


def fit_like_a_plain_loop(on, module, data, windows=None, **options):
    """Fit a module, and compare it with a copy whose `loss` a plain loop has minimized.

    That loop takes these `windows`, or else all of the data. Return the Fitter.
    """
    plain = copy.deepcopy(module)
    fitter = on.fit(module, data, **options)
    if windows is None:
        windows = on.windows(data, options.get("accumulate_grad_batches", 1))
        windows *= options.get("max_epochs", 1)
    if options.get("precision") == "64-true":
        plain.double()
        windows = map_tensors(windows, torch.Tensor.double)
    plain_loop(windows, plain, type(plain).loss, plain.configure_optimizers())
    assert_same_weights(module, plain, WITHIN)
    return fitter
