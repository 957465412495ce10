"""Promise 1 where more than a number of samples decides what a window adds up to."""

import functools

import pytest
import torch
from torch import nn

from fitlib import FitModule
from fitlib.testing.suite.oracle import (
    WITHIN,
    fit_like_a_plain_loop,
    in_turns,
    joined,
    mse,
    plain_loop,
)
from fitlib.testing.suite.toys import MemoryLogger, Regression, assert_same_weights, loader, network


class Tagger(FitModule):
    """Its loss is a mean over the labels that are not ignored, and it has no `loss_weight`."""

    def __init__(self, style="automatic"):
        super().__init__()
        torch.manual_seed(1)
        self.net, self.criterion = nn.Linear(4, 3), nn.CrossEntropyLoss()
        self.style, self.automatic_optimization = style, style == "automatic"

    def loss(self, batch):
        return self.criterion(self.net(batch[0]).flatten(0, 1), batch[1].flatten())

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss.detach())
        if self.style == "minimize":
            self.minimize(loss, self.optimizers())
        elif self.style == "manual_backward":
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def tagged(lengths):
    """Batches of two padded sequences, of which the first has the given length."""
    generator, batches = torch.Generator().manual_seed(0), []
    for length in lengths:
        labels = torch.randint(3, (2, 6), generator=generator)
        labels[0, length:] = labels[1, length // 2 :] = -100
        batches.append([torch.randn(2, 6, 4, generator=generator), labels])
    return batches


@pytest.mark.parametrize("style", ["automatic", "minimize", "manual_backward"])
def test_a_mean_over_padded_labels_needs_no_loss_weight_and_logs_the_updates_loss(on, style):
    accumulate = 1 if style == "manual_backward" else 2
    data = tagged([6, 0 if accumulate * on.ranks > 1 else 3, 1, 2, 5, 1, 4])
    module, logger, losses = Tagger(style), MemoryLogger(), []
    options = {"accumulate_grad_batches": accumulate, "log_every_n_steps": 1, "logger": logger}
    on.fit(module, data, **options)

    def noted(plain, batch):
        losses.append(plain.loss(batch).item())
        return plain.loss(batch)

    plain = plain_loop(on.windows(data, accumulate), Tagger(), noted)
    assert_same_weights(module, plain, WITHIN)
    if on.is_first:
        torch.testing.assert_close(logger.column("loss"), losses, rtol=0, atol=WITHIN)


def test_half_weights_accumulate_small_gradients_without_loss(on):
    class Summing(FitModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(2, 2, bias=False)
            nn.init.zeros_(self.net.weight)

        def training_step(self, batch):
            return -self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    # Each small one is under half of the last digit of the first.
    data = [torch.full((1, 2), 600.0)] * on.ranks + [torch.ones(1, 2)] * 31 * on.ranks
    module = Summing()
    on.fit(module, data, max_steps=1, accumulate_grad_batches=32, precision="bf16-true")
    expected = torch.full((2, 2), 631 / 32)
    torch.testing.assert_close(module.net.weight.float(), expected, rtol=0.01, atol=0)


class Paired(Regression):
    """One loss, and an optimizer with a scheduler for each of two layers."""

    def __init__(self, manual):
        super().__init__()
        self.automatic_optimization = not manual

    def training_step(self, batch):
        if self.automatic_optimization:
            return self.loss(batch)
        self.minimize(self.loss(batch), self.optimizers(), gradient_clip_val=0.3)
        return None

    def on_window_end(self):
        for scheduler in () if self.automatic_optimization else self.lr_schedulers():
            scheduler.step()

    def configure_optimizers(self):
        first = torch.optim.SGD(self.net[0].parameters(), 0.2, momentum=0.5)
        optimizers = [first, torch.optim.AdamW(self.net[3].parameters(), 0.01)]
        schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.7) for each in optimizers]
        return optimizers, [{"scheduler": each, "interval": "step"} for each in schedulers]


@pytest.mark.parametrize("manual", [False, True])
def test_several_optimizers_share_a_loss_and_one_clipping_norm(on, manual):
    module, data = Paired(manual), loader(31, 3)
    limit = 5.0 if manual else 0.3
    on.fit(module, data, accumulate_grad_batches=2, gradient_clip_val=limit)

    plain = Paired(False)
    optimizers, schedulers = plain.configure_optimizers()
    for window in on.windows(data, 2):
        plain.zero_grad()
        plain.loss(joined(window)).backward()
        assert nn.utils.clip_grad_norm_(plain.parameters(), 0.3) > 0.3
        for each in (*optimizers, *(config["scheduler"] for config in schedulers)):
            each.step()
    assert_same_weights(module, plain, WITHIN)


class Sharing(FitModule):
    """Two optimizers own the trunk. Its gradient depends on no weight, nor on an earlier step."""

    automatic_optimization = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.trunk, self.heads = nn.Linear(4, 2), nn.ModuleList([network(), network(seed=1)])

    def loss(self, number, batch):
        return self.trunk(batch[0])[:, number].mean() + mse(self.heads[number], batch)

    def training_step(self, batch):
        for number, optimizer in enumerate(self.optimizers()):
            self.minimize(self.loss(number, batch), optimizer)

    def configure_optimizers(self):
        owned = [[*self.trunk.parameters(), *head.parameters()] for head in self.heads]
        return [torch.optim.SGD(owned[0], 0.2), torch.optim.SGD(owned[1], 0.03, momentum=0.5)]


def test_a_layer_that_two_optimizers_own_gets_each_ones_gradient_apart(on):
    module, plain, data = Sharing(), Sharing(), loader(31, 3)
    on.fit(module, data, accumulate_grad_batches=3)
    losses = [functools.partial(plain.loss, number) for number in range(2)]
    in_turns(on.windows(data, 3), plain, losses, plain.configure_optimizers())
    assert_same_weights(module, plain, WITHIN)


def test_several_updates_in_a_step_count_also_on_the_bare_optimizer(on):
    class Repeating(Regression):
        automatic_optimization = False

        def training_step(self, batch):
            bare = self.fitter.optimizers[0]
            for _ in range(2):
                bare.zero_grad()
                self.manual_backward(self.loss(batch))
                bare.step()

    data = loader(19, 3)
    twice = [window for window in on.windows(data) for _ in range(2)]
    assert fit_like_a_plain_loop(on, Repeating(), data, twice).global_step == len(on.windows(data))
