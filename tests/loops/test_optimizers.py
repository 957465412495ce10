"""What `configure_optimizers` may return, and when schedulers step."""

import pytest
import torch
from torch.optim import LBFGS, SGD
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR, ReduceLROnPlateau

from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter


class Configured(Regression):
    def __init__(self, form):
        super().__init__()
        self.form, self.rates = form, []

    def configure_optimizers(self):
        self.sgd = SGD(self.parameters(), 1 / 16)
        return self.form(self.sgd)

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])


def halvings(form, **options):
    """Count how often the rate was halved before each of three epochs' two updates."""
    module = Configured(form)
    quiet_fitter(max_epochs=3, **options).fit(module, loader(8), loader(4))
    return torch.tensor(module.rates).mul(16).log2().neg().round().tolist()


def half(optimizer):
    return ExponentialLR(optimizer, 0.5)


def stuck(optimizer):
    """Sees no gain after its first value."""
    return ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.999)


def config(scheduler, **options):
    return lambda o: {"optimizer": o, "lr_scheduler": {"scheduler": scheduler(o), **options}}


NEVER, EPOCHS, STEPS = [0] * 6, [0, 0, 1, 1, 2, 2], [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (lambda o: o, NEVER),
        (lambda o: [o], NEVER),
        (lambda o: (o,), NEVER),
        (lambda o: ([o], []), NEVER),
        (lambda o: {"optimizer": o}, NEVER),
        (lambda o: {"optimizer": o, "lr_scheduler": None}, NEVER),
        (lambda o: ([o], [half(o)]), EPOCHS),
        (lambda o: ([o], half(o)), EPOCHS),
        (lambda o: {"optimizer": o, "lr_scheduler": half(o)}, EPOCHS),
        (lambda o: [{"optimizer": o, "lr_scheduler": half(o)}], EPOCHS),
        (lambda o: ([o], [{"scheduler": half(o), "interval": "step"}]), STEPS),
        (
            lambda o: ([o], [half(o), {"scheduler": half(o), "interval": "step"}]),
            [0, 1, 3, 4, 6, 7],
        ),
        (config(half, interval="step", frequency=3), [0, 0, 0, 1, 1, 1]),
        (config(half, frequency=2), [0, 0, 0, 0, 1, 1]),
        (config(stuck, monitor="val_loss"), [0, 0, 0, 0, 1, 1]),
        (config(stuck, monitor="loss", interval="step"), [0, 0, 1, 2, 3, 4]),
        (
            lambda o: {"optimizer": o, "lr_scheduler": stuck(o), "monitor": "loss"},
            [0, 0, 0, 0, 1, 1],
        ),
    ],
)
def test_every_form_sets_the_rates_that_it_says(form, expected):
    assert halvings(form) == expected


def test_a_step_scheduler_steps_once_per_window():
    assert halvings(config(half, interval="step"), accumulate_grad_batches=2) == [0, 1, 2]


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda o: None, "Is a `return` missing"),
        (lambda o: "sgd", "returned str"),
        (lambda o: (o, half(o)), r"\(SGD, ExponentialLR\).*\(\[optimizers\], \[schedulers\]\)"),
        (lambda o: [o, o], "one optimizer twice"),
        (lambda o: [o, torch.optim.LBFGS([torch.zeros(1)])], "cannot share an update"),
        (lambda o: ([o], [o]), "SGD is no scheduler"),
        (lambda o: {"optimiser": o}, 'Did you mean "optimizer"'),
        (lambda o: {"optimizer": o, "scheduler": half(o)}, 'Did you mean "lr_scheduler"'),
        (lambda o: {"optimizer": o, "interval": "step"}, 'belongs in the "lr_scheduler" dict'),
        (lambda o: {"optimizer": o, "lr_scheduler": {"interval": "step"}}, 'without "scheduler"'),
        (lambda o: ([o], [half(SGD(o.param_groups))]), "did not return"),
        (config(half, interval="batch"), "Choose from: step, epoch"),
        (config(half, frequency=0), "must be 1 or more"),
        (config(stuck), "needs a value to watch"),
        (config(stuck, monitor="val_los"), 'Did you mean "val_loss"'),
    ],
)
def test_a_wrong_form_is_explained(form, message):
    with pytest.raises((TypeError, ValueError), match=message):
        halvings(form)


def test_a_lenient_plateau_only_warns_of_its_monitor():
    with pytest.warns(UserWarning, match="never logged"):
        assert halvings(config(stuck, monitor="other", strict=False)) == NEVER


def test_one_cycle_ends_on_the_estimated_step():
    class Cycling(Regression):
        def configure_optimizers(self):
            total = self.trainer.estimated_stepping_batches
            cycle = config(lambda o: OneCycleLR(o, 0.1, total_steps=total), interval="step")
            return cycle(SGD(self.parameters()))

    module = Cycling()
    quiet_fitter(max_epochs=3, accumulate_grad_batches=2).fit(module, loader(20))
    assert module.lr_schedulers().last_epoch == module.lr_schedulers().total_steps == 9


def test_lr_scheduler_step_drives_a_foreign_scheduler():
    class Foreign:
        def __init__(self):
            self.epochs = []

        def step(self, epoch, metric):
            self.epochs.append((epoch, metric))

        def state_dict(self): ...

        def load_state_dict(self, state): ...

    class Driving(Configured):
        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step(self.current_epoch, metric)

    foreign = Foreign()
    quiet_fitter(max_epochs=2).fit(Driving(lambda o: ([o], [foreign])), loader())
    assert foreign.epochs == [(0, None), (1, None)]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_matches_a_plain_loop(accumulate, search):
    class SecondOrder(Regression):
        def configure_optimizers(self):
            return LBFGS(self.parameters(), lr=0.3, max_iter=4, line_search_fn=search)

    plain = SecondOrder().double()
    optimizer = plain.configure_optimizers()
    for batch in loader(16, 4 * accumulate):

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = plain.loss([part.double() for part in batch])
            loss.backward()
            return loss

        optimizer.step(closure)

    module = SecondOrder()
    fitter = quiet_fitter(max_epochs=1, accumulate_grad_batches=accumulate, precision="64-true")
    fitter.fit(module, loader())
    assert fitter.global_step == 4 // accumulate
    assert_same_weights(module, plain, within=1e-8)
