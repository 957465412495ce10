"""Steps that a graph would get wrong run eagerly, with one warning that names the user's line."""

import inspect
import logging
import random
import time

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

from fitlib import Callback, CaptureError
from fitlib.testing.suite.toys import assert_same_weights, loader
from fitlib_strategies.cuda_graphs import steps
from tests.strategies.cuda_graphs.runs import Noisy, Validated, counts, mostly_replayed
from tests.strategies.cuda_graphs.test_capture import RECIPES, ByHand, Gan, overflowing

SEEN = []
HAZARDS, ON_A_GPU = {}, {}


def hazard(cause, table=HAZARDS):
    """Register a function that spoils the loss. Its first line does."""

    def register(function):
        table[function.__name__] = (function, cause)
        return function

    return register


class Spoiled(Noisy):
    def __init__(self):
        super().__init__()
        self.losses, self.calls, self.weight, self.generator = [], 0, 1.0, random.Random(0)
        self.metric = torchmetrics.MeanSquaredError()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        return self.spoil(loss, batch_idx)

    def on_train_batch_start(self, batch, batch_idx):
        self.weight = 1 + batch_idx / 10


@hazard("reads a tensor's value")
def item(self, loss, batch_idx):
    return loss / loss.item()


@hazard("reads a tensor's value")
def branch_on_a_value(self, loss, batch_idx):
    return loss * 2 if loss > 1 else loss


@hazard("shape depends on values")
def boolean_mask(self, loss, batch_idx):
    return loss + self.net[4].weight[self.net[4].weight > 0].sum()


@hazard("random numbers on the host")
def python_random(self, loss, batch_idx):
    return loss * 2 if random.random() < 0.1 else loss


@hazard("random numbers on the host")
def numpy_random(self, loss, batch_idx):
    return loss * np.random.beta(2, 2)


@hazard("changes self.generator")
def private_generator(self, loss, batch_idx):
    return loss * 2 if self.generator.random() < 0.1 else loss


@hazard("uses global_step")
def late_branch(self, loss, batch_idx):
    return loss * 2 if self.global_step > 15 else loss


@hazard("uses global_step")
def step_by_its_name(self, loss, batch_idx):
    return loss * 2 if getattr(self.fitter, "global_step", 0) > 15 else loss


@hazard("uses is_last_batch")
def last_batch(self, loss, batch_idx):
    return loss * 2 if self.trainer.is_last_batch else loss


@hazard("depends on self.weight, which changes")
def value_from_a_hook(self, loss, batch_idx):
    return loss * 2 if self.weight > 1.75 else loss


@hazard("changes self.losses")
def append(self, loss, batch_idx):
    self.losses.append(loss.detach())
    return loss


@hazard("changes self.calls")
def counter(self, loss, batch_idx):
    self.calls += 1
    return loss


@hazard("changes self.latest")
def new_attribute(self, loss, batch_idx):
    self.latest = loss.detach()
    return loss


@hazard("changes SEEN")
def global_list(self, loss, batch_idx):
    SEEN.append(1)
    return loss


@hazard("computes with what a metric object returns")
def metric_in_the_loss(self, loss, batch_idx):
    return loss + self.metric(loss[None], loss.new_zeros(1))


@hazard("computes with what a metric object returns")
def detached_metric(self, loss, batch_idx):
    return loss * self.metric(loss[None], loss.new_zeros(1)).detach()


@hazard("self.metric.total")
def state_of_a_metric(self, loss, batch_idx):
    total = self.metric.total  # which the update changes in place
    self.metric.update(loss.detach()[None], loss.new_zeros(1))
    return loss / total


@hazard("prints or writes")
def printing(self, loss, batch_idx):
    print("a step")
    return loss


@hazard("prints or writes")
def writing_a_log(self, loss, batch_idx):
    logging.getLogger("mine").warning("a step")
    return loss


@hazard("uses a file or the clock")
def clock(self, loss, batch_idx):
    return loss if time.time() > 0 else None


@hazard("uses a file or the clock")
def file(self, loss, batch_idx):
    torch.save(1, "one.pt")
    return loss


@hazard("CUDA cannot capture")
def refused_by_cuda(self, loss, batch_idx):
    torch.cuda.current_stream().query() if loss.is_cuda else loss.logit()
    return loss


@hazard("random numbers on the host", ON_A_GPU)
def noise_from_the_host(self, loss, batch_idx):
    return loss * torch.rand(2).to(self.device).sum()


@hazard("copies a tensor from the host", ON_A_GPU)
def tensor_from_a_list(self, loss, batch_idx):
    return (loss * torch.tensor([1.0, 2.0], device=self.device)).sum()


@hazard("reads a tensor's value", ON_A_GPU)
def to_a_list(self, loss, batch_idx):
    return loss / loss[None].tolist()[0]


@hazard("reads a tensor's value", ON_A_GPU)
def hidden_wait(self, loss, batch_idx):
    return loss + torch.linalg.inv(torch.eye(2, device=self.device) + loss.detach()).sum()


def spoiled_by(function):
    return type("Module", (Spoiled,), {"spoil": function})


def line_in(function):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + 2}\n    {lines[2].strip()}\n"


def check_refusal(gpu, make, *parts, **options):
    with pytest.warns(UserWarning, match="runs eagerly") as heard:
        fitter = gpu.compare(make, True, **options)
    (warning,) = (each for each in heard if "lr_scheduler.step" not in str(each.message))
    for part in parts:
        assert part in str(warning.message)
    with pytest.raises(CaptureError, match="cannot run as a CUDA graph") as caught:
        gpu.fit(make, "strict", **options)
    assert parts[0] in str(caught.value)
    return fitter


@pytest.mark.parametrize("name", HAZARDS)
def test_a_hazard_is_named_and_changes_nothing(gpu, name):
    function, cause = HAZARDS[name]
    fitter = check_refusal(gpu, spoiled_by(function), cause, line_in(function))
    assert counts(fitter).replayed == 0
    assert len(fitter.model.losses) == 24 * (name == "append")
    assert fitter.model.calls == 24 * (name == "counter")


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", ON_A_GPU)
def test_traffic_between_host_and_device_is_named_and_changes_nothing(gpu, name):
    function, cause = ON_A_GPU[name]
    check_refusal(gpu, spoiled_by(function), cause, line_in(function))


def test_batch_idx_may_be_passed_on_but_not_used(gpu):
    def unused(self, loss, batch_idx):
        return loss

    def used(self, loss, number):
        return loss * 2 if number == 9 else loss

    assert mostly_replayed(gpu.compare(spoiled_by(unused)))
    check_refusal(gpu, spoiled_by(used), "uses batch_idx", "return self.spoil(loss, batch_idx)")


def test_code_without_a_source_file_is_judged_too(gpu):
    names = {}
    exec("def step(self, batch, n):\n return self.loss(batch) * (2 if n == 9 else 1)", names)
    make = type("Module", (Noisy,), {"training_step": names["step"]})
    check_refusal(gpu, make, "uses batch_idx", "<string>:2")


def test_a_hook_inside_the_step_stops_the_capture_and_is_never_skipped(gpu):
    class Norms(Callback):
        def __init__(self):
            self.norms = []

        def on_before_optimizer_step(self, fitter, module, optimizer):
            self.norms.append(module.net[4].weight.grad.norm())

    fitter = check_refusal(gpu, Noisy, "norms", "self.norms.append(", callbacks=Norms)
    assert len(fitter.callbacks[0].norms) == 24


def test_a_plain_function_as_a_hook_is_judged_too(gpu):
    def hooks():
        return {"on_before_backward": lambda fitter: SEEN.append(1)}

    check_refusal(gpu, Noisy, "changes SEEN", callbacks=hooks)


@pytest.mark.parametrize(
    ("is_due", "cause"),
    [
        (lambda fitter: fitter.loggers.step == 9, "uses loggers"),
        (lambda fitter: fitter.windows == 9, "depends on fitter.windows"),
        (lambda fitter: fitter.callbacks[0].windows == 9, "depends on"),
    ],
)
def test_what_a_hook_reaches_through_the_fitter_is_watched(gpu, is_due, cause):
    class Counting(Callback):
        def on_train_batch_start(self, fitter, module, batch, batch_idx):
            self.windows = fitter.windows = fitter.global_step

    class Halving(Callback):
        def on_before_optimizer_step(self, fitter, module, optimizer):
            if is_due(fitter):
                module.net[4].weight.grad.mul_(0.5)

    check_refusal(gpu, Noisy, cause, callbacks=lambda: [Counting(), Halving()])


def test_the_hook_between_the_two_graphs_may_do_anything(gpu):
    def hooks():
        return {"on_after_backward": lambda f: norms.append(f.model.net[4].bias.grad.item())}

    norms = []
    assert mostly_replayed(gpu.compare(Noisy, callbacks=hooks))
    assert norms[:24] == norms[24:]


def test_an_attribute_that_the_step_reaches_by_a_computed_name_is_watched(gpu):
    class Computing(Spoiled):
        def training_step(self, batch):
            return self.loss(batch) * (2 if getattr(self, "WEIGHT".lower()) > 1.75 else 1)

    check_refusal(gpu, Computing, "depends on self.weight")


def test_validation_falls_back_on_its_own(gpu):
    class Collecting(Noisy):
        def validation_step(self, batch):
            self.log("val_loss", self.loss(batch).item())

    parts = "validation_step", "on_validation_batch_end"
    assert mostly_replayed(check_refusal(gpu, Collecting, *parts, val=loader(32)))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda o, closure: o.step(closure), "gives the optimizer a closure"),
        (
            lambda o, closure: (closure(), o.optimizer.step()),
            "steps an optimizer that a graph cannot hold",
        ),
    ],
)
def test_optimizer_steps_that_a_graph_cannot_follow(gpu, step, cause):
    class Manual(Noisy):
        automatic_optimization = False

        def training_step(self, batch):
            self.zero_grad()
            step(self.optimizers(), lambda: self.manual_backward(self.loss(batch)))
            self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, fused=False)

    check_refusal(gpu, Manual, cause)


class Early(ByHand):
    def training_step(self, batch):
        self.lr_schedulers().step()
        self.minimize(self.loss(batch), self.optimizers())

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 9)]


class Sharing(Gan):
    def configure_optimizers(self):
        return [self.optimizer(part.parameters()) for part in (self.net, self)]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (Gan, RECIPES["fp16"], "the host must decide"),
        (Gan, RECIPES["fp16 accumulated"], "the host must decide"),
        (ByHand, {"plugins": overflowing}, "the host must decide"),
        (Gan, {"on_nonfinite": "skip"}, "the host must decide"),
        (Gan, {"accumulate_grad_batches": 3, "precision": "bf16-true"}, "more than plain"),
        (Sharing, {"accumulate_grad_batches": 3}, "more than plain"),
        (Early, {}, "sets a learning rate"),
    ],
)
def test_manual_steps_in_which_the_host_has_a_say(gpu, make, options, cause):
    check_refusal(gpu, make, cause, **options)


def test_a_manual_step_whose_momentum_changes_all_the_time(gpu, monkeypatch):
    class Cycling(ByHand):
        def configure_optimizers(self):
            optimizer = self.optimizer(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 60)]

    monkeypatch.setattr(steps, "_MOST_KINDS", 8)
    check_refusal(gpu, Cycling, "change only the rate")


def test_batches_and_gradients_that_have_no_fixed_address(gpu, monkeypatch):
    class Sparse(Noisy):
        def __init__(self):
            super().__init__()
            self.net = nn.Embedding(2, 1, sparse=True)

        def loss(self, batch):
            return self.net((batch[1] > 0).long()).square().mean()

        def configure_optimizers(self):
            return torch.optim.SparseAdam(self.parameters())

    check_refusal(gpu, Sparse, "sparse gradients")
    data = [(*batch, np.zeros(1)) for batch in loader()]
    check_refusal(gpu, Noisy, "a batch with an object of type ndarray", data=data)
    monkeypatch.setattr(steps, "_MOST_KINDS", 8)
    data = [(*batch, f"file {n}") for n, batch in enumerate(loader(48))]
    check_refusal(gpu, Noisy, "kinds of batches", data=data)


def set_dropout(module):
    module.net[3].p = 0.6


def swap_weights(module):
    module.net[4].weight.data = module.net[4].weight.data * 0.5


def edit_hparams(module):
    module.hparams.factor = 3.0


def replace_tensor(module):
    module.offset = module.offset + 1


def reload_optimizer(module):
    optimizer = module.optimizers().optimizer
    state = optimizer.state_dict()
    state["state"] = {k: {n: t * 2 for n, t in each.items()} for k, each in state["state"].items()}
    optimizer.load_state_dict(state)


CHANGES = {
    "a layer's setting": set_dropout,
    "eval mode": lambda module: module.net[1].eval(),
    "freezing": lambda module: module.net[0].requires_grad_(False),
    "swapped weights": swap_weights,
    "a hyperparameter": edit_hparams,
    "a replaced tensor": replace_tensor,
    "an item of a list": lambda module: module.factors.__setitem__(0, 2),
    "a forward hook": lambda module: module.net[2].register_forward_hook(lambda m, i, o: o * 2),
    "a gradient hook": lambda module: module.net[4].bias.register_hook(lambda grad: -grad),
    "a method": lambda module: setattr(type(module), "shift", lambda self: 1),
    "weight decay": lambda module: module.optimizers().param_groups[0].update(weight_decay=0.5),
    "the optimizer's state": reload_optimizer,
    "clipping": lambda module: setattr(module.fitter, "gradient_clip_val", 0.01),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_followed_by_a_new_capture(gpu, change):
    class Changing(Noisy):
        def on_fit_start(self):
            self.hparams.factor, self.factors = 1.0, [1]
            self.offset, Changing.shift = torch.zeros((), device=self.device), lambda self: 0

        def loss(self, batch):
            factor = self.hparams.factor * self.factors[0]
            return factor * super().loss((batch[0], batch[1] + self.offset + self.shift()))

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 17:
                CHANGES[change](self)

    fitter = gpu.compare(Changing, max_epochs=3)
    assert mostly_replayed(fitter)
    assert counts(fitter).captures == (1 if change == "weight decay" else 2)  # only the update's


def test_the_epoch_and_a_rate_that_changes_with_it_may_be_read(gpu):
    class ByEpoch(Validated):
        def loss(self, batch):
            self.log("lr", self.optimizers().param_groups[0]["lr"])
            return super().loss(batch) * (1 + self.current_epoch)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    assert mostly_replayed(gpu.compare(ByEpoch, max_epochs=5, val=loader(32)))


def test_the_advice_works(gpu):
    """State that only hooks use may change, and so may a buffer. A cache may be filled once."""

    class Advised(Spoiled):
        def __init__(self):
            super().__init__()
            self.register_buffer("factor", torch.ones(()))
            self.cache = None

        def spoil(self, loss, batch_idx):
            if self.cache is None:
                self.cache = loss.detach().item()
            return loss * self.factor / self.cache

        def on_train_batch_start(self, batch, batch_idx):
            self.factor.fill_(random.random() + self.global_step)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.losses.append(outputs["loss"].item())
            self.metric.update(outputs["loss"][None], batch[1][0])
            self.log("error", self.metric, on_step=False, on_epoch=True)

    assert mostly_replayed(gpu.compare(Advised))


class Hidden(Noisy):
    """Keeps a number where no name leads: in the environment."""

    def loss(self, batch):
        import os

        return super().loss(batch) * float(os.environ["FACTOR"])


def test_a_number_that_differs_between_steps_is_found_wherever_it_comes_from(gpu, monkeypatch):
    def each_step():
        return {
            "on_window_end": lambda f: monkeypatch.setenv("FACTOR", str(1 + f.global_step % 24))
        }

    monkeypatch.setenv("FACTOR", "1")
    with pytest.warns(UserWarning, match=r"(?s)changes from step to step.*os.environ"):
        gpu.compare(Hidden, True, callbacks=each_step)


@pytest.mark.parametrize("when", ["epoch", "interval"])
def test_an_audit_finds_what_nothing_else_could(gpu, monkeypatch, when):
    def at_step_12():
        return {
            "on_window_end": lambda f: monkeypatch.setenv("FACTOR", str(1 + f.global_step // 12))
        }

    def fit(flag):
        monkeypatch.setenv("FACTOR", "1")
        data = loader(48 if when == "epoch" else 96)
        return gpu.fit(Hidden, flag, data, max_steps=23, callbacks=at_step_12)

    monkeypatch.setattr(steps, "AUDIT_EVERY", 2000 if when == "epoch" else 14)
    with pytest.warns(UserWarning, match="An audit has found this"):
        fitter = fit(True)
    assert counts(fitter).replayed == (9 if when == "epoch" else 14)
    if when == "epoch":
        assert_same_weights(fitter.model, fit(False).model)
    else:  # which also shows that these tests can tell a stale graph
        with pytest.raises(AssertionError):
            assert_same_weights(fitter.model, fit(False).model)
