"""Precision plugins, against torch's own autocast and GradScaler."""

import itertools

import pytest
import torch

from fitlib.testing.suite.oracle import mse
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, network, quiet_fitter
from fitlib_strategies import MixedPrecision


@pytest.mark.parametrize(
    ("precision", "weights", "inputs", "outputs"),
    [
        ("32-true", torch.float32, torch.float32, torch.float32),
        (64, torch.float64, torch.float64, torch.float64),
        ("bf16-mixed", torch.float32, torch.float32, torch.bfloat16),
        ("bf16-true", torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (16, torch.float32, torch.float32, torch.float16),
        ("16-true", torch.float16, torch.float16, torch.float16),
    ],
)
def test_types_in_every_step(precision, weights, inputs, outputs):
    seen = set()

    class Typed(Regression):
        def loss(self, batch):
            created = torch.zeros(1)
            seen.add(
                (self.dtype, batch[0].dtype, created.dtype, self(batch[0]).dtype, batch[2].dtype)
            )
            return super().loss(batch)

    batches = [(*batch, torch.arange(4)) for batch in loader(8)]
    quiet_fitter(max_epochs=1, precision=precision).fit(Typed(), batches, batches)
    assert seen == {(weights, inputs, inputs, outputs, torch.int64)}
    assert torch.get_default_dtype() is torch.float32


@pytest.mark.parametrize("manual", [False, True])
def test_fp16_equals_a_loop_on_gradscaler_through_overflows_and_growth(manual):
    class Either(Regression):
        automatic_optimization = not manual

        def training_step(self, batch):
            return (
                self.minimize(self.loss(batch), self.optimizers()) if manual else self.loss(batch)
            )

    def new_scaler():
        return torch.amp.GradScaler("cpu", 2.0**19, growth_interval=3)

    module, scales = Either(), []
    fitter = quiet_fitter(
        max_epochs=1,
        gradient_clip_val=0.5,
        plugins=MixedPrecision("16-mixed", "cpu", new_scaler()),
        callbacks={"on_window_end": lambda f: scales.append(f.precision_plugin.loss_scale)},
    )
    fitter.fit(module, loader(120))

    net, scaler, expected = network(), new_scaler(), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)
    for batch in loader(120):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = mse(net, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        expected.append(scaler.get_scale())
    assert scales == expected
    assert {b / a for a, b in itertools.pairwise(scales)} == {0.5, 1, 2}
    assert_same_weights(module.net, net)
    assert fitter.precision_plugin.state_dict() == scaler.state_dict()


def test_a_gradient_that_no_scale_mends_is_an_error():
    class Broken(Regression):
        def loss(self, batch):
            loss = super().loss(batch)
            return loss + (loss - loss.detach()).sqrt()

    with pytest.raises(FloatingPointError, match="no fp16 overflow is the cause"):
        quiet_fitter(max_epochs=20, precision="16-mixed").fit(Broken(), loader())


def test_a_forward_pass_after_a_manual_step_uses_the_new_weights():
    losses = []

    class Twice(Regression):
        automatic_optimization = False

        def training_step(self, batch):
            for _ in range(2):
                losses.append(self.loss(batch))
                self.minimize(losses[-1], self.optimizers())

    quiet_fitter(max_steps=1, precision="bf16-mixed").fit(Twice(), loader())
    assert losses[1] < losses[0]


def test_what_cannot_work_is_refused():
    class Searching(Regression):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    with pytest.raises(ValueError, match='precision="bf16-mixd".*"bf16-mixed"'):
        quiet_fitter(precision="bf16-mixd")
    with pytest.raises(ValueError, match="LBFGS cannot skip an overflow"):
        quiet_fitter(max_epochs=1, precision="16-mixed").fit(Searching(), loader())
