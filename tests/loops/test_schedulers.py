"""When plateau schedulers get their scores, and manual schedulers that nobody steps."""

import pytest
import torch
from torch.optim import lr_scheduler

from fitlib.testing.suite.toys import Regression, loader, quiet_fitter
from tests.checks import assert_resumes_exactly


class Listening(lr_scheduler.ReduceLROnPlateau):
    def __init__(self, optimizer):
        super().__init__(optimizer, patience=0)
        self.scores = []

    def step(self, metrics):
        self.scores = [*self.scores, metrics]
        super().step(metrics)


class Scored(Regression):
    """Each score is the number of updates that came before it."""

    def __init__(self, **config):
        super().__init__()
        self.config, self.rates = {"monitor": "score"} | config, []

    def training_step(self, batch):
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        self.log("in_training", float(self.global_step))
        self.log("constant", 1.0)
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("score", float(self.global_step))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": Listening(optimizer), **self.config}]


def stream():
    return iter(loader())


STEP = {"interval": "step"}


@pytest.mark.parametrize("data", [loader(), stream], ids=["loader", "stream"])
@pytest.mark.parametrize(
    ("config", "options", "scores"),
    [
        ({}, {"check_val_every_n_epoch": 2}, [8, 16]),
        ({"frequency": 2}, {}, [8, 16]),
        ({"frequency": 2}, {"check_val_every_n_epoch": 3}, [12]),
        (STEP, {}, [4, 8, 12, 16]),
        (STEP | {"frequency": 2}, {"val_check_interval": 2}, [2, 4, 6, 8, 10, 12, 14, 16]),
        (STEP | {"frequency": 8}, {"val_check_interval": 2}, [8, 16]),
        (STEP | {"frequency": 5, "monitor": "in_training"}, {}, [4, 9, 14]),
        ({"monitor": "constant"}, {}, [1, 1, 1, 1]),
    ],
)
def test_a_plateau_scheduler_sees_each_score_once(data, config, options, scores):
    module = Scored(**config)
    quiet_fitter(max_epochs=4, **options).fit(module, data, loader(4))
    assert module.lr_schedulers().scores == scores


def test_a_score_changes_the_very_next_update(on):
    module = Scored(interval="step", frequency=2)
    on.fitter(max_epochs=1, val_check_interval=2).fit(module, loader(24 * on.ranks), loader(4))
    assert module.rates == pytest.approx([0.1] * 4 + [0.01] * 2)


@pytest.mark.parametrize("config", [{}, STEP])
def test_a_resumed_scheduler_knows_which_score_it_has_seen(on, config):
    def build():
        return Scored(**config), (loader(8 * on.ranks), loader(4)), []

    options = {"max_epochs": 5, "check_val_every_n_epoch": 2}
    module = assert_resumes_exactly(on, build, every=2 * on.ranks - 1, **options)
    assert module.lr_schedulers().scores == [4, 8]


SCHEDULERS = {
    "plain": lambda o: lr_scheduler.StepLR(o, 100),
    "chained": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(o, 100)]),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 10),
    "plateau": lr_scheduler.ReduceLROnPlateau,
}


class ByHand(Regression):
    automatic_optimization = False

    def __init__(self, name, steps, **config):
        super().__init__()
        self.name, self.steps, self.config = name, steps, config

    def training_step(self, batch):
        self.minimize(self.loss(batch), self.optimizers())

    def on_train_epoch_end(self):
        if self.steps and (self.current_epoch + 1) % self.config.get("frequency", 1) == 0:
            self.scheduler.step(*[0.5] * (self.name in ("restarts", "plateau")))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        self.scheduler = SCHEDULERS[self.name](optimizer)
        return [optimizer], [{"scheduler": self.scheduler, **self.config}]


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    ("config", "refused_at"), [(STEP, 4), ({"interval": "epoch", "frequency": 2}, 8)]
)
def test_a_manual_scheduler_that_states_its_interval_must_be_stepped(name, config, refused_at):
    fitter = quiet_fitter(max_epochs=3)
    with pytest.raises(RuntimeError, match=r"self\.lr_schedulers\(\)\.step\(\)"):
        fitter.fit(ByHand(name, steps=False, **config), loader())
    assert fitter.global_step == refused_at
    for module in (ByHand(name, steps=True, **config), ByHand(name, steps=False)):
        fitter = quiet_fitter(max_epochs=3)
        fitter.fit(module, loader())
        assert fitter.global_step == 12
