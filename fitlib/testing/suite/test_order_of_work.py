"""Promise 2: backward, sync, unscale, the hook, clip, step, schedulers."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

from fitlib.testing.suite.oracle import WITHIN, plain_loop
from fitlib.testing.suite.toys import Regression, assert_same_weights, fp16, loader, network


def flat_gradient(net, whole=torch.detach):
    return torch.cat([whole(p.grad).flatten() for p in net.parameters()]).cpu()


@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.parametrize("half", [False, True])
def test_the_hook_sees_the_whole_true_gradient_and_clipping_follows(on, algorithm, half):
    seen, expected = [], []

    class Watching(Regression):
        def on_before_optimizer_step(self, optimizer):
            seen.append(flat_gradient(self, self.fitter.strategy.whole))

    def clip(net):
        expected.append(flat_gradient(net))
        getattr(nn.utils, f"clip_grad_{algorithm}_")(net.parameters(), 0.05)

    module, data = Watching(), loader(31, 3)
    clipping = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm}
    on.fit(module, data, accumulate_grad_batches=2, plugins=fp16() if half else None, **clipping)
    plain = plain_loop(on.windows(data, 2), after_backward=clip)
    torch.testing.assert_close(seen, expected, rtol=0, atol=3e-3 if half else WITHIN)
    assert_same_weights(module.net, plain, 3e-4 if half else WITHIN)
    assert min(gradient.abs().max() for gradient in seen) > 0.05


class Scheduled(Regression):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": StepLR(optimizer, 1, 0.8), "interval": "step"}]


def fit_without_the_second_update(on, module, within, accumulate=1, **options):
    data, net = loader(8 * accumulate * on.ranks, 2), network()
    fitter = on.fit(module, data, accumulate_grad_batches=accumulate, **options)
    first, _, *rest = on.windows(data, accumulate)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)
    plain_loop([first, *rest], net, optimizer=optimizer, after_step=StepLR(optimizer, 1, 0.8).step)
    assert_same_weights(module.net, net, within)
    assert fitter.global_step == module.lr_schedulers().last_epoch == 3
    return fitter


def test_a_scheduler_steps_once_per_update_and_not_for_a_skipped_one(on):
    class Skipping(Scheduled):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (2, 3) else self.loss(batch)

    fit_without_the_second_update(on, Skipping(), WITHIN, accumulate=2)


def test_an_overflow_on_one_rank_skips_the_update_and_the_scheduler_on_all(on):
    class Overflowing(Scheduled):
        def training_step(self, batch, batch_idx):
            last_rank = on.rank == on.ranks - 1
            return self.loss(batch) * (1e6 if batch_idx == 1 and last_rank else 1)

    fitter = fit_without_the_second_update(on, Overflowing(), 2e-3, plugins=fp16(256))
    assert fitter.precision_plugin.loss_scale == 128


def test_hooks_come_in_one_order_and_a_window_ends_on_every_rank(on):
    events = []
    names = ["on_train_batch_start", "on_before_backward", "on_after_backward"]
    names += ["on_before_optimizer_step", "on_train_batch_end", "on_window_end"]
    callbacks = {name: lambda _, name=name: events.append(name) for name in names}
    fitter = on.fitter(max_epochs=1, accumulate_grad_batches=2, callbacks=callbacks)
    fitter.fit(Regression(), loader(2 * on.ranks + 1, 1))

    start, before, after, step, end, window_end = names
    full = [start, before, after, end, start, before, after, step, end, window_end]
    short = full[4:] if on.rank == 0 else [step, window_end]  # a filler fires no batch hook
    assert events == full + short
