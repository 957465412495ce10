"""Updates of several optimizers, manual steps as people write them, and what a window holds."""

import contextlib
import gc
import traceback
import weakref

import pytest
import torch
from torch import nn

from fitlib import FitModule
from fitlib.testing.suite.oracle import WITHIN, chunks, joined, mse, plain_loop
from fitlib.testing.suite.test_windows import Paired
from fitlib.testing.suite.toys import (
    MemoryLogger,
    Regression,
    assert_same_weights,
    loader,
    network,
    quiet_fitter,
    weights,
)
from fitlib_strategies import Group, ParallelStrategy


class Manual(Regression):
    automatic_optimization = False


def test_muon_trains_beside_adamw(on):
    class Both(Regression):
        def configure_optimizers(self):
            matrices, others = ([p for p in self.parameters() if p.dim() == n] for n in (2, 1))
            return torch.optim.Muon(matrices), torch.optim.AdamW(others)

    module, plain, data = Both(), Both(), loader(24, 3)
    on.fitter(max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=0.2).fit(module, data)
    optimizers = plain.configure_optimizers()
    for window in chunks(list(data), 2 * on.ranks):
        plain.zero_grad()
        plain.loss(joined(window)).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.2)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_weights(module, plain, 1e-4)  # Muon works in bf16


def test_a_bad_gradient_of_the_last_optimizer_keeps_the_first_from_stepping():
    module = Paired(manual=False)
    module.net[3].bias.register_hook(lambda grad: grad * torch.inf)
    before = weights(module)
    with pytest.warns(UserWarning, match="was skipped"):
        quiet_fitter(max_epochs=1, on_nonfinite="skip").fit(module, loader())
    assert_same_weights(module, before)


@pytest.mark.parametrize("first", ["manual_backward", "plain"])
def test_plain_backward_is_weighed_and_synced_before_the_user_clips(on, first):
    def penalty(net, batch):
        return net(batch[0]).abs().mean()

    class Penalised(Manual):
        def training_step(self, batch):
            self.zero_grad()
            (self.manual_backward if first == "manual_backward" else torch.Tensor.backward)(
                self.loss(batch)
            )
            penalty(self.net, batch).backward()
            nn.utils.clip_grad_norm_(self.parameters(), 0.5)
            self.optimizers().step()

    module, data = Penalised(), loader(19, 4)  # a short batch, and then a rank without one
    on.fitter(max_epochs=1).fit(module, data)
    plain = plain_loop(
        chunks(list(data), on.ranks),
        loss=lambda net, batch: mse(net, batch) + penalty(net, batch),
        after_backward=lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.5),
    )
    assert_same_weights(module.net, plain, WITHIN)


def test_gradients_that_the_user_sets_are_weighed_across_ranks(on):
    class Setting(Manual):
        def training_step(self, batch):
            parameters = list(self.parameters())
            found = torch.autograd.grad(self.loss(batch), parameters)
            for parameter, gradient in zip(parameters, found, strict=True):
                parameter.grad = gradient
            self.optimizers().step()

    module, data = Setting(), loader(19, 4)
    on.fitter(max_epochs=1).fit(module, data)
    assert_same_weights(module.net, plain_loop(chunks(list(data), on.ranks)), WITHIN)


class Critic(Manual):
    def training_step(self, batch):
        for _ in range(3):
            self.minimize(self.loss(batch), self.optimizers())


def test_each_minimize_of_a_step_is_an_update(on):
    module, data = Critic(), loader(19, 4)
    on.fitter(max_epochs=1).fit(module, data)
    windows = [window for window in chunks(list(data), on.ranks) for _ in range(3)]
    assert_same_weights(module.net, plain_loop(windows), WITHIN)


class Mixing(Manual):
    def __init__(self, plain):
        super().__init__()
        self.plain = plain

    def training_step(self, batch):
        self.loss(batch).backward() if self.plain else self.manual_backward(self.loss(batch))
        self.minimize(self.loss(batch), self.optimizers())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Critic, "one optimizer for two updates"),
        (lambda: Mixing(plain=True), "outside minimize"),
        (lambda: Mixing(plain=False), "outside minimize"),
    ],
)
def test_what_cannot_accumulate_is_refused_before_an_update(make, cause):
    module = make()
    with pytest.raises(RuntimeError, match=cause):
        quiet_fitter(max_epochs=1, accumulate_grad_batches=2).fit(module, loader())
    assert_same_weights(module.net, network())


def test_the_steps_of_an_optimizer_inside_a_wrapper_count_and_it_is_handed_back_as_it_was():
    class TwoSteps(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.inner = torch.optim.SGD(self.param_groups, 0.1, momentum=0.5)

        def second_step(self):
            self.inner.step()

    class Sharp(Manual):
        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().second_step()

        def configure_optimizers(self):
            return TwoSteps(self.parameters())

    fitter = quiet_fitter(max_steps=3)
    fitter.fit(module := Sharp(), loader())
    assert_same_weights(module.net, plain_loop(chunks(list(loader()), 1)[:3]), WITHIN)
    assert "step" not in vars(fitter.optimizers[0])


def test_minimize_sums_half_gradients_without_loss():
    class Summing(FitModule):
        automatic_optimization = False

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            self.minimize(-(self.weight * batch).sum(), self.optimizers())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    fitter = quiet_fitter(max_epochs=1, accumulate_grad_batches=512, precision="bf16-true")
    fitter.fit(module := Summing(), list(torch.ones(512, 1)))
    assert module.weight.item() == 1


class OwnSGD(torch.optim.SGD):
    """As an optimizer from outside torch, it is offered a closure."""


@pytest.mark.parametrize("kind", [torch.optim.SGD, OwnSGD])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_batch_leaves_the_device_after_its_step(kind, in_place):
    copies, alive = [], []

    class Moving(Regression):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            moved = [part.clone() for part in batch]
            copies.append(weakref.ref(moved[0]))
            if in_place and kind is not OwnSGD:  # as the `to` of a tokenizer's output does
                batch[:] = moved
            return moved

        def on_train_batch_start(self, batch, batch_idx):
            gc.collect(1)
            alive.append(sum(each() is not None for each in copies))

        def configure_optimizers(self):
            return kind(self.parameters(), 0.1)

    quiet_fitter(max_epochs=1, accumulate_grad_batches=8).fit(Moving(), loader(32, 2))
    assert alive == [1] * 16


def test_step_values_are_those_of_the_whole_update():
    class Weighted(Regression):
        def loss_weight(self, batch):
            return batch[0][0]

        def training_step(self, batch):
            self.log("mean", batch[0][0])
            self.log("by_size", batch[0][0], batch_size=1)
            self.log("most", batch[0][0], reduce_fx="max")
            return self.net[0].bias.sum()

        def on_window_end(self):
            monitored.append(self.fitter.reduced_metrics()["mean"])

    logger, monitored = MemoryLogger(), []
    options = {"accumulate_grad_batches": 2, "log_every_n_steps": 2, "logger": logger}
    data = [[torch.tensor([value])] for value in (3.0, 1.0, 6.0, 2.0)]
    quiet_fitter(max_epochs=1, **options).fit(Weighted(), data)
    assert logger.rows == [(1, {"epoch": 0, "mean": 5.0, "by_size": 4.0, "most": 6.0})]
    assert monitored == [2.5, 5.0]


class Normed(Regression):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4).eval(), network(dropout=0.5))


@pytest.mark.parametrize("look", [Normed.eval, lambda module: module.eval().eval()])
def test_a_module_left_in_eval_mode_trains_as_if_it_had_not_been(look):
    trained = []
    for module in (Normed(), look(Normed())):
        torch.manual_seed(0)
        module.net[1].requires_grad_(False)
        quiet_fitter(max_epochs=1).fit(module, loader())
        trained.append(module)
    assert_same_weights(*trained)
    assert [int(layer.num_batches_tracked) for layer in trained[1].net[:2]] == [4, 0]


def test_a_frozen_module_stays_in_eval_mode():
    module = Normed()
    module.freeze()
    module.net[2].requires_grad_(True)
    with pytest.warns(UserWarning, match="in eval mode"):
        quiet_fitter(max_epochs=1).fit(module, loader())
    assert module.net[0].num_batches_tracked == 0


def test_a_skipped_first_batch_leaves_no_trace_in_lazy_batch_norm():
    data, trained = list(loader()), []
    spoiled = [torch.full((4, 4), torch.nan), data[0][1]]
    for batches in (data, [spoiled, *data]):
        module = Regression()
        module.net = nn.Sequential(nn.LazyBatchNorm1d(), network())
        with (
            pytest.warns(UserWarning, match="skipped")
            if len(batches) > 4
            else contextlib.nullcontext()
        ):
            quiet_fitter(max_epochs=1, on_nonfinite="skip").fit(module, batches)
        trained.append(module)
    assert_same_weights(*trained)


@pytest.mark.parametrize("manual", [False, True])
def test_a_traceback_from_the_step_has_few_frames_of_fitlib(manual):
    class Failing(Regression):
        automatic_optimization = not manual

        def training_step(self, batch):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        quiet_fitter(max_steps=1).fit(Failing(), loader())
    frames = [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(caught.tb)]
    assert 0 < sum(name.startswith("fitlib") for name in frames) <= 8


class Twins(ParallelStrategy):
    """All its processes work on the same batches, as those of one tensor-parallel model do."""

    data_group = Group()


@pytest.mark.only("ddp")
def test_processes_that_share_their_batches_train_as_one_does(on):
    class Noting(Regression):
        def validation_step(self, batch):
            self.log("samples", float(len(batch[0])), reduce_fx="sum")

    results = []
    for options in ({"strategy": Twins(), "accelerator": "cpu", "devices": 2}, {"strategy": "cpu"}):
        torch.manual_seed(0)
        fitter = quiet_fitter(max_epochs=2, accumulate_grad_batches=2, **options)
        fitter.fit(module := Noting(dropout=0.5), loader(19, 3, shuffle=True), loader(10))
        assert fitter.callback_metrics["samples"] == 10
        results.append((module, torch.cat(fitter.predict(module, loader(10)))))
    assert_same_weights(results[0][0], results[1][0])
    assert torch.equal(results[0][1], results[1][1])


@pytest.mark.parametrize("kind", ["dense", "sparse", "complex"])
def test_the_first_of_many_bad_gradients_is_named_long_after(kind):
    class Spoiled(FitModule):
        def __init__(self):
            super().__init__()
            dtype = torch.cfloat if kind == "complex" else torch.float32
            self.table = nn.Embedding(2, 2, sparse=kind == "sparse", dtype=dtype)

        def training_step(self, batch, batch_idx):
            rows = self.table(batch) if kind == "sparse" else self.table.weight
            if batch_idx >= 530:
                rows.register_hook(lambda gradient: gradient / 0)
            return rows.abs().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    fitter = quiet_fitter(max_epochs=1, log_every_n_steps=10_000)
    with pytest.raises(FloatingPointError, match=r"gradient was non-finite.* step 530 "):
        fitter.fit(Spoiled(), [torch.tensor([1])] * 1100)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_an_optimizer_can_differentiate_the_gradients_that_were_checked():
    class Newton(torch.optim.SGD):
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            (curvature,) = torch.autograd.grad(weight.grad.sum(), weight)
            weight.data -= weight.grad.detach() / curvature

    class Bowl(FitModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(2))

        def training_step(self, batch):
            return (self.weight - batch).square().sum()

        def backward(self, loss):
            loss.backward(create_graph=True)

        def configure_optimizers(self):
            return Newton(self.parameters())

    quiet_fitter(max_steps=1).fit(module := Bowl(), [torch.tensor([3.0, -2.0])])
    assert module.weight.tolist() == [3, -2]
