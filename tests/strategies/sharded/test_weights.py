"""Code that touches weights and gradients gets what it would get in one process."""

import copy
import functools
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fitlib import FitModule
from fitlib.testing.suite.oracle import WITHIN, chunks, joined
from fitlib.testing.suite.toys import assert_same_weights, loader, quiet_fitter
from fitlib_strategies import RankError

sharded_weights = pytest.mark.only("fsdp", "deepspeed_stage_3")


class Bounded(nn.Linear):
    """Changes its own weight inside its forward call, as a max-norm constraint does."""

    how = None

    def forward(self, inputs):
        if self.how == "assign":
            self.weight.data = self.weight.data.renorm(2, 0, 0.4)
        elif self.how == "in place":
            with torch.no_grad():
                self.weight.clamp_(-0.2, 0.2)
        return super().forward(inputs)


class Pair(FitModule):
    """Runs `touch` in its step or after each window, and notes what that returns."""

    def __init__(self, touch=None, where="hook"):
        super().__init__()
        torch.manual_seed(0)
        self.student = nn.Sequential(Bounded(4, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.gain = nn.Parameter(torch.linspace(0.5, 1, 3))
        self.touch, self.where, self.seen = touch, where, []

    def training_step(self, batch):
        self.run("step")
        scores = self.student(batch[0]) * self.gain - self.teacher(batch[0])
        loss = (scores - batch[1][:, :1]).square().mean()
        return loss + self.touch(self, batch[0]) if self.where == "loss" else loss

    def on_before_optimizer_step(self, optimizer):
        self.run("gradients")

    def on_window_end(self):
        self.run("hook")

    def run(self, where):
        if where == self.where and self.touch and (result := self.touch(self)) is not None:
            self.seen.append(result.detach().cpu().clone())

    def pairs(self):
        return zip(self.teacher.parameters(), self.student.parameters(), strict=True)

    def configure_optimizers(self):
        return torch.optim.SGD([*self.student.parameters(), self.gain], 0.1, momentum=0.5)


def assert_as_in_one_process(on, build, within=WITHIN, **options):
    data = list(loader(6 * on.ranks, 2))
    sharded, alone = build(), build()
    on.fitter(max_epochs=1, **options).fit(sharded, data)
    one = quiet_fitter(max_epochs=1, accelerator="cpu", devices=1, **options)
    one.fit(alone, list(map(joined, chunks(data, on.ranks))))
    assert_same_weights(sharded.float(), alone.float(), within)
    torch.testing.assert_close(sharded.seen, alone.seen, rtol=0, atol=within)
    return sharded


def follow_by_assignment(module):
    for slow, fast in module.pairs():
        slow.data = 0.5 * slow.data + 0.5 * fast.data


def follow_in_place(module):
    for slow, fast in module.pairs():
        slow.data.mul_(0.5).add_(0.5 * fast.detach().data)


@torch.no_grad()
def follow_by_lists(module):
    torch._foreach_lerp_(*map(list, zip(*module.pairs(), strict=True)), 0.5)


def follow_by_state_dicts(module):
    module.teacher.load_state_dict(module.student.state_dict())


def follow_through_state_dicts(module):
    fast = module.student.state_dict()
    for name, slow in module.teacher.state_dict().items():
        slow.copy_(torch.stack([slow, fast[name]]).mean(0))


def clip(module):
    for parameter in module.parameters():
        parameter.data = parameter.data.clamp(-0.3, 0.3)


def edit_through_views(module):
    module.student[0].weight.data[4].zero_()
    module.student[3].weight.data.t()[1] += 0.1
    with torch.no_grad():
        module.gain[::2] = 0.7


def initialise_again(module):
    nn.init.eye_(module.student[0].weight)


def measure(module):
    weight = module.student[0].weight
    numbers = [weight.norm().item(), float(weight.data.max()), weight.detach().cpu().numpy().std()]
    shapes = [*weight.shape, sum(each.numel() for each in module.parameters())]
    return torch.tensor([*numbers, *shapes, *module.gain.tolist()])


@torch.no_grad()
def swap_and_sample(module):
    kept = [fast.data for _, fast in module.pairs()]
    for slow, fast in module.pairs():
        fast.data = slow.data
    sample = module.student(torch.ones(1, 4, device=module.device))
    for fast, values in zip(module.student.parameters(), kept, strict=True):
        fast.data = values
    return sample


def copy_and_sample(module):
    twin, file = copy.deepcopy(module.student), io.BytesIO()
    torch.save(module.student.state_dict(), file)
    file.seek(0)
    assert_same_weights(twin, torch.load(file))
    return twin(torch.ones(1, 4, device=module.device))


def use_whole_weights(module):
    with module.whole_weights():
        sample = torch.zeros(1, 3)
        if module.global_rank == 0:
            sample = module.student(torch.ones(1, 4, device=module.device)).detach().cpu()
            torch.save(copy.deepcopy(module.student), io.BytesIO())
        module.teacher[3].weight.data = module.student[3].weight.data.flip(0)
        module.gain.data.mul_(0.9)
    return module.fitter.strategy.broadcast(sample)


TOUCHES = [follow_by_assignment, follow_in_place, follow_by_lists, follow_by_state_dicts]
TOUCHES += [follow_through_state_dicts, clip, edit_through_views, initialise_again, measure]
TOUCHES += [swap_and_sample, copy_and_sample, use_whole_weights]


@pytest.mark.only("fsdp", "deepspeed_stage_2", "deepspeed_stage_3")
@pytest.mark.parametrize("where", ["hook", "step"])
@pytest.mark.parametrize("touch", TOUCHES)
def test_reading_and_changing_weights(on, touch, where):
    assert_as_in_one_process(on, lambda: Pair(touch, where))


@pytest.mark.parametrize("how", ["assign", "in place"])
def test_a_layer_may_change_its_own_weight(on, how):
    def build():
        module = Pair()
        module.student[0].how = how
        return module

    assert_as_in_one_process(on, build)


def weight_penalty(module, inputs):
    return 0.1 * sum(each.square().sum() for each in module.parameters())


def weight_outside_its_layer(module, inputs):
    first = module.student[0]
    return checkpoint(
        lambda x: F.linear(x, first.weight).tanh().mean(), inputs, use_reentrant=False
    )


def gradient_penalty(module, inputs):
    inputs = inputs.clone().requires_grad_()
    (slope,) = torch.autograd.grad(module.student(inputs).sum(), inputs, create_graph=True)
    return slope.square().sum(1).mean() + module.student(inputs.detach() + 1).mean()


def gradient_penalty_on_whole_weights(module, inputs):
    with module.whole_weights():
        return gradient_penalty(module, inputs)


def penalty_on_a_weights_gradient(module, inputs):
    outputs = module.student(torch.ones_like(inputs)).square().mean()
    (slope,) = torch.autograd.grad(outputs, module.student[3].weight, retain_graph=True)
    return slope.norm() * outputs


TERMS = [weight_penalty, weight_outside_its_layer, gradient_penalty]
TERMS += [gradient_penalty_on_whole_weights, penalty_on_a_weights_gradient]


@pytest.mark.parametrize("term", TERMS)
def test_a_loss_may_use_weights_anywhere(on, term):
    assert_as_in_one_process(on, lambda: Pair(term, "loss"), gradient_clip_val=0.5)


def clip_gradients(module):
    return nn.utils.clip_grad_norm_(module.parameters(), 0.2)


def replace_gradients(module):
    weight = module.student[0].weight
    weight.grad = weight.grad - weight.grad.mean(1, keepdim=True)
    module.gain.grad[1] = 0
    module.student[3].bias.grad.data.add_(module.student[3].bias.data, alpha=0.1)
    return weight.grad


@pytest.mark.parametrize("touch", [clip_gradients, replace_gradients])
def test_reading_and_changing_gradients(on, touch):
    assert_as_in_one_process(on, lambda: Pair(touch, "gradients"), gradient_clip_val=0.3)


@pytest.mark.parametrize("touch", [follow_by_lists, swap_and_sample, measure])
def test_mixed_precision_leaves_hooks_fp32_weights(on, touch):
    module = assert_as_in_one_process(on, lambda: Pair(touch), 2e-2, precision="bf16-mixed")
    assert all(each.dtype is torch.float32 for each in module.seen)


def test_true_half_weights_go_together_whether_or_not_they_train(on):
    assert_as_in_one_process(on, lambda: Pair(follow_by_lists), 5e-2, precision="bf16-true")


def test_a_change_below_half_precisions_last_digit_counts(on):
    def creep(module):
        module.teacher[3].weight.data.mul_(1 + 1e-4)
        module.student[3].weight.data.mul_(1 + 1e-4)

    module, start = Pair(creep), Pair()
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.0)
    on.fitter(max_steps=3, precision="bf16-mixed").fit(module, loader())
    for name in ("student", "teacher"):
        ratio = getattr(module, name)[3].weight / getattr(start, name)[3].weight
        torch.testing.assert_close(ratio, torch.full_like(ratio, 1.0003), rtol=0, atol=1e-6)


@sharded_weights
@pytest.mark.several_ranks
@pytest.mark.parametrize("touch", [measure, follow_in_place])
@pytest.mark.parametrize("hook", ["on_window_end", "on_train_batch_end"])
def test_one_rank_alone_is_told_the_way_on(on, touch, hook):
    module = Pair()
    setattr(module, hook, lambda *_: touch(module) if module.global_rank == 0 else None)
    with pytest.raises(RankError, match="self.whole_weights"):
        on.fitter(max_epochs=1).fit(module, loader(2, 2))


@pytest.mark.several_ranks
@pytest.mark.only("fsdp", "deepspeed_stage_3", "tensor_parallel")
@pytest.mark.parametrize(
    ("hook", "touch", "accumulate"),
    [
        ("on_train_batch_start", follow_by_assignment, 1),
        ("on_train_batch_end", swap_and_sample, 1),
        ("on_train_batch_end", edit_through_views, 1),
        ("on_train_batch_start", measure, 2),
        ("on_train_batch_end", follow_by_lists, 2),
        ("on_validation_batch_start", measure, 1),
        ("on_validation_batch_end", clip, 1),
    ],
)
def test_a_batch_hook_may_use_weights_when_a_rank_has_no_batch(on, hook, touch, accumulate):
    def run(fitter, data):
        module, calls = Pair(touch, hook), []
        module.validation_step = module.training_step
        setattr(module, hook, lambda *_: module.run(hook))
        options = {"max_epochs": 2, "accumulate_grad_batches": accumulate}
        callbacks = {"on_train_batch_end": lambda _: calls.append(1)}
        fitter(callbacks=callbacks, num_sanity_val_steps=0, **options).fit(module, data, data)
        return module, len(calls)

    data, ranks = list(loader(6, 2)), 2
    ours, calls = run(on.fitter, data)
    alone, _ = run(functools.partial(quiet_fitter, devices=1), [*map(joined, chunks(data, ranks))])
    assert_same_weights(ours, alone, WITHIN)
    has_all = ours.fitter.strategy.data_group.rank == 0
    assert calls == (4 if has_all else 2)  # a hook that uses no weights is not called for a filler
    torch.testing.assert_close(ours.seen, alone.seen[:: 1 if has_all else 2], rtol=0, atol=WITHIN)


@sharded_weights
@pytest.mark.several_ranks
def test_a_buffer_that_grows_apart_stays_each_ranks_own(on):
    def grow(module):
        module.cache = torch.ones(2 + module.global_rank, device=module.device)

    module = Pair(grow, "step")
    module.register_buffer("cache", torch.ones(1))
    on.fitter(max_epochs=1).fit(module, loader())
    assert len(module.cache) == 2 + on.rank


def test_another_shape_is_refused(on):
    def grow(module):
        module.student[0].bias.data = torch.zeros(6, device=module.device)

    with on.raises(RuntimeError, r"\.data cannot become \(6,\)"):
        on.fitter(max_epochs=1).fit(Pair(grow), loader())
