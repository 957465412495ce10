"""The calls of manual optimization, where they go beyond the conformance suite."""

import pytest
import torch

from fitlib.testing.suite.toys import Regression, loader, quiet_fitter


def fit(step, automatic=False, **options):
    class Module(Regression):
        automatic_optimization = automatic
        training_step = step

    module, fitter = Module(), quiet_fitter(**{"max_epochs": 1} | options)
    fitter.fit(module, loader())
    return fitter


def test_the_optimizer_that_a_module_gets_passes_for_the_real_one():
    def step(self, batch):
        optimizer = self.optimizers()
        assert isinstance(optimizer, torch.optim.SGD)
        assert optimizer.optimizer is self.optimizers(use_pl_optimizer=False)
        optimizer.param_groups[0]["lr"] = 0.25
        self.minimize(self.loss(batch), optimizer)

    assert fit(step).optimizers[0].param_groups[0]["lr"] == 0.25


def test_a_plain_backward_call_is_stepped_and_counted():
    def step(self, batch):
        self.loss(batch).backward()
        self.optimizers().step()

    assert fit(step).global_step == 4


def test_minimize_clears_the_gradients_and_can_keep_the_graph():
    def step(self, batch):
        loss = self.loss(batch)
        self.minimize(loss, self.optimizers(), retain_graph=True)
        assert all(parameter.grad is None for parameter in self.parameters())
        assert loss.grad_fn._saved_self is not None

    assert fit(step).global_step == 4


def test_max_steps_that_can_never_be_reached_is_an_error():
    with pytest.raises(RuntimeError, match="No optimizer has stepped for 100 epochs"):
        fit(lambda self, batch: None, max_epochs=None, max_steps=1, limit_train_batches=1)


@pytest.mark.parametrize(
    ("step", "automatic", "message"),
    [
        (
            lambda m, b: m.minimize(m.loss(b), m.optimizers()),
            True,
            "automatic_optimization = False",
        ),
        (lambda m, b: m.manual_backward(m.loss(b)), True, "automatic_optimization = False"),
        (lambda m, b: m.optimizers().step(), True, "automatic_optimization = False"),
        (lambda m, b: m.minimize(m(b[0]), m.optimizers()), False, r"shape \(4, 1\)"),
        (lambda m, b: m.minimize(m.loss(b).detach(), m.optimizers()), False, "detach"),
        (lambda m, b: m.minimize(m.loss(b), m.configure_optimizers()), False, "self.optimizers"),
    ],
)
def test_a_wrong_call_says_what_to_do(step, automatic, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        fit(step, automatic)
