"""Promises 1 and 2 in manual optimization."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import StepLR

from fitlib import FitModule
from fitlib.testing.suite.oracle import WITHIN, fit_like_a_plain_loop, in_turns, mse, plain_loop
from fitlib.testing.suite.toys import (
    Regression,
    assert_same_weights,
    fp16,
    loader,
    network,
    several_ranks,
)


class Players(nn.Module):
    """A GAN whose noise comes with the batch, so that a plain loop can have the same."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.generator = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 4))
        self.critic = network()

    def critic_loss(self, batch):
        fake = self.generator(batch[1])  # not detached: the generator must not get this gradient
        return (F.softplus(-self.critic(batch[0])) + F.softplus(self.critic(fake))).mean()

    def generator_loss(self, batch):
        return F.softplus(-self.critic(self.generator(batch[1]))).mean()

    def build_optimizers(self):
        parts = (self.critic, self.generator)
        return [torch.optim.SGD(part.parameters(), 0.3, momentum=0.5) for part in parts]


class GAN(FitModule):
    automatic_optimization = False

    def __init__(self, style):
        super().__init__()
        self.players, self.style = Players(), style

    def configure_optimizers(self):
        return self.players.build_optimizers()

    def training_step(self, batch):
        losses = (self.players.critic_loss, self.players.generator_loss)
        for loss, optimizer in zip(losses, self.optimizers(), strict=True):
            if self.style == "minimize":
                self.minimize(loss(batch), optimizer)
                continue
            if self.style == "toggled":
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss(batch))
            if self.style == "torch_clip":
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
            else:
                self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            if self.style == "toggled":
                self.untoggle_optimizer(optimizer)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("style", ["minimize", "plain", "toggled", "torch_clip"])
def test_a_gan_matches_the_plain_loop_and_counts_windows(on, style, half):
    module, plain, data = GAN(style), Players(), loader(19, 3)
    limit, plugin = 0.1 if style == "minimize" else None, fp16(growth_interval=2) if half else None
    fitter = on.fit(module, data, gradient_clip_val=limit, plugins=plugin)
    windows, losses = on.windows(data), (plain.critic_loss, plain.generator_loss)
    in_turns(windows, plain, losses, plain.build_optimizers(), clip=0.1)
    assert_same_weights(module.players, plain, 5e-4 if half else WITHIN)
    assert fitter.global_step == len(windows)
    assert all(parameter.requires_grad for parameter in module.parameters())


class Pair(FitModule):
    """Two independent networks. The second trains only on the batches that are marked."""

    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.first, self.second = network(), network(seed=1)

    def configure_optimizers(self):
        nets = (self.first, self.second)
        return [torch.optim.SGD(net.parameters(), 0.1, momentum=0.5) for net in nets]

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        self.minimize(mse(self.first, batch) + mse(self.second, batch), first)
        if batch_idx % 3 < 2:
            self.minimize(mse(self.second, batch), second)


@pytest.mark.parametrize("half", [False, True])
def test_minimize_accumulates_and_steps_what_is_pending_at_the_windows_end(on, half):
    module, data = Pair(), loader(40, 3)
    plugin = fp16(growth_interval=2) if half else None
    on.fit(module, data, accumulate_grad_batches=3, plugins=plugin)
    windows, within = on.windows(data, 3), 2e-3 if half else WITHIN
    assert_same_weights(module.first, plain_loop(windows), within)
    partial = [window[: 2 * on.ranks] for window in windows]
    assert_same_weights(module.second, plain_loop(partial, network(seed=1)), within)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_rank_may_leave_out_a_minimize(on, accumulate):
    class Choosy(Pair):
        def training_step(self, batch):
            pairs = zip((self.first, self.second), self.optimizers(), batch[2][0], strict=True)
            for net, optimizer, wanted in pairs:
                if wanted:
                    self.minimize(mse(net, batch), optimizer)

    batches = [(*batch, (torch.rand(2) < 0.5).expand(2, 2)) for batch in loader(46, 2)]
    module = Choosy()
    on.fit(module, batches, accumulate_grad_batches=accumulate)
    for which, net in enumerate((module.first, module.second)):
        windows = [[b for b in w if b[2][0, which]] for w in on.windows(batches, accumulate)]
        assert_same_weights(net, plain_loop(windows, network(seed=which)), WITHIN)


@several_ranks
def test_learning_rates_that_drift_apart_are_an_error(on):
    class Drifting(Pair):
        def on_window_end(self):
            self.optimizers()[0].param_groups[0]["lr"] /= 1 + on.rank

    with on.raises(RuntimeError, "different learning rates"):
        on.fit(Drifting(), loader(), max_epochs=2)


def test_steps_on_uneven_shards_agree_on_the_last_batch(on):
    answers = []

    class Asking(Pair):
        def training_step(self, batch):
            answers.append(self.fitter.is_last_batch)

    shard = [(torch.full((1,), on.rank),)] * (1 + on.rank)
    on.fit(Asking(), lambda: iter(shard))
    assert answers == [False] * (on.ranks - 1) + [True]


@pytest.mark.parametrize("half", [False, True])
def test_accumulating_by_hand_and_stepping_a_scheduler_by_hand(on, half):
    class ByHand(Regression):
        automatic_optimization = False

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [StepLR(optimizer, 1, 0.5)]

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch) / 2)
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()
                self.lr_schedulers().step()

    module, data = ByHand(), loader(12 * on.ranks, 2)
    plugin = fp16(growth_interval=2) if half else None
    fitter = on.fit(module, data, loader(), val_check_interval=1, plugins=plugin)
    plain = network()
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.5)
    windows = on.windows(data, 2)
    plain_loop(windows, plain, optimizer=optimizer, after_step=StepLR(optimizer, 1, 0.5).step)
    assert_same_weights(module.net, plain, 2e-3 if half else WITHIN)
    assert fitter.global_step == 3


def test_a_step_with_a_closure(on):
    class Closing(Regression):
        automatic_optimization = False

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")

        def training_step(self, batch):
            def closure():
                self.optimizers().zero_grad()
                loss = self.loss(batch)
                self.manual_backward(loss)
                return loss

            self.optimizers().step(closure=closure)

    fit_like_a_plain_loop(on, Closing(), loader(39, 6), precision="64-true")


@pytest.mark.parametrize("setting", ["accumulate_grad_batches", "gradient_clip_val"])
def test_a_raw_step_refuses_settings_that_it_would_ignore(on, setting):
    with on.raises(RuntimeError, rf"{setting}=2.*self.minimize"):
        on.fit(GAN("plain"), loader(), **{setting: 2})
