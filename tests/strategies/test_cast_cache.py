"""Autocast keeps its cache of half weights, and gives the results that it gives without one."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fitlib.testing.suite.toys import Regression, loader, quiet_fitter
from fitlib_strategies import MixedPrecision
from tests.conformance.conftest import pytest_generate_tests  # noqa: F401

CPU = torch.device("cpu")


def copies_of_the_weight(layer, inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        for _ in range(3):
            layer(inputs.clone().requires_grad_())
    return len({t.data_ptr() for t in saved if t.numel() == layer.weight.numel()})


def test_a_layer_that_is_called_again_reuses_its_cast():
    class Repeating(Regression):
        def loss(self, batch):
            with torch.no_grad():
                self(batch[0])
            self.copies = copies_of_the_weight(self.net[0], batch[0])
            return super().loss(batch)

    module, before = Repeating(), (dict(vars(nn.Parameter)), dict(vars(torch.no_grad)))
    quiet_fitter(max_steps=1, precision="bf16-mixed").fit(module, loader())
    assert module.copies == 1
    assert (dict(vars(nn.Parameter)), dict(vars(torch.no_grad))) == before


@pytest.mark.only("fsdp", "deepspeed_stage_3")
def test_no_cast_of_a_sharded_weight_is_kept(on):
    class Watching(Regression):
        def loss(self, batch):
            loss = super().loss(batch)
            assert torch.is_autocast_enabled(self.device.type)
            assert not torch.is_autocast_cache_enabled()
            return loss

    on.fitter(max_steps=1, precision="bf16-mixed").fit(Watching(), loader())
    assert torch.is_autocast_cache_enabled()


def under(mode):
    def change(layer, inputs):
        with mode():
            layer(inputs)
            torch._foreach_mul_([layer.weight], 2)
            seen = layer(inputs)
            layer.weight[0].add_(seen.mean())

    return change


def bare_step(layer, inputs):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.SGD([layer.weight], 1.0).step()


def toggled(layer, inputs):
    layer.requires_grad_(False)
    layer(inputs)
    layer.weight.mul_(2)
    layer.requires_grad_(True)


def recomputed(layer, inputs):
    layer.weight.data.mul_(2)
    checkpoint(layer, inputs.clone().requires_grad_(), use_reentrant=True)


CHANGES = {
    "data": lambda layer, _: layer.weight.data.clamp_(-0.01, 0.01),
    "new data": lambda layer, _: setattr(layer.weight, "data", torch.ones(4, 4)),
    "detach": lambda layer, _: layer.state_dict()["weight"].mul_(2),
    "init": lambda layer, _: nn.init.eye_(layer.weight),
    "no_grad": under(torch.no_grad),
    "set_grad_enabled": under(lambda: torch.set_grad_enabled(False)),
    "inference_mode": under(torch.inference_mode),
    "bare step": bare_step,
    "toggled": toggled,
    "recomputed": recomputed,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("_", [None, pytest.param("older torch", marks=pytest.mark.xla)])
def test_a_change_between_two_calls_is_seen(change, _):
    def run(context):
        torch.manual_seed(0)
        layer, inputs = nn.Linear(4, 4), torch.randn(3, 4)
        with context:
            layer(inputs)
            CHANGES[change](layer, inputs)
            outputs = layer(inputs)
        return outputs, torch.autograd.grad(outputs.square().sum(), layer.weight)

    expected = run(torch.autocast("cpu", torch.bfloat16, cache_enabled=False))
    actual = run(MixedPrecision("bf16-mixed").forward_context(CPU))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_compiled_step_sees_a_change_too():
    class Clipping(Regression):
        def loss(self, batch):
            before = self(batch[0]).detach()
            with torch.no_grad():
                self.net[0].weight.mul_(0.5)
            return super().loss(batch) + (self.net[0].weight.detach().sum() + before.sum()) * 0

    eager, compiled = Clipping(), Clipping()
    for module, options in (
        (eager, False),
        (compiled, {"backend": "aot_eager", "fullgraph": True}),
    ):
        quiet_fitter(max_steps=2, precision="bf16-mixed", compile=options).fit(module, loader())
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, {"backend": "aot_eager"}])
def test_several_clipped_updates_in_a_step_equal_a_plain_loop(reentrant, compiled):
    class Critic(Regression):
        automatic_optimization = False

        def forward(self, inputs):
            return checkpoint(self.net, inputs.requires_grad_(), use_reentrant=reentrant)

        def updates(self, batch, update):
            for _ in range(3):
                self.net(batch[0])
                for parameter in self.parameters():
                    parameter.data.clamp_(-0.2, 0.2)
                update(self.loss(batch))

        def training_step(self, batch):
            def update(loss):
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()

            self.updates(batch, update)

    module, plain, batch = Critic(), Critic(), next(iter(loader()))
    quiet_fitter(max_steps=1, precision="bf16-mixed", compile=compiled).fit(module, [batch])
    optimizer = plain.configure_optimizers()

    def update(loss):
        with torch.autocast("cpu", enabled=False):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        plain.updates(batch, update)
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.timeout(60, method="thread")
def test_a_dispatch_mode_may_turn_gradients_off_in_the_middle_of_a_cast():
    seen = []

    class Looking(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            with torch.no_grad():
                seen.append(operator)
            return operator(*args, **(kwargs or {}))

    class Watched(Regression):
        def loss(self, batch):
            with Looking():
                return super().loss(batch)

    quiet_fitter(max_steps=1, precision="bf16-mixed").fit(Watched(), loader())
    assert torch.ops.aten._to_copy.default in seen
