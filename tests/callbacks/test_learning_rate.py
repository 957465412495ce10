import pytest
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ExponentialLR

from fitlib.callbacks import LearningRateMonitor
from fitlib.testing.suite.toys import MemoryLogger, Regression, loader, quiet_fitter


def logged(module, **options):
    monitor, logger = LearningRateMonitor(**options), MemoryLogger()
    fitter = quiet_fitter(max_epochs=2, callbacks=monitor, logger=logger, log_every_n_steps=1)
    fitter.fit(module, loader(8))
    return logger


@pytest.mark.parametrize(
    ("interval", "logging", "rates"),
    [
        ("step", None, [8, 4, 2, 1]),
        ("epoch", None, [8, 4]),
        ("epoch", "step", [8, 8, 4, 4]),
        ("step", "epoch", [8, 2]),
    ],
)
def test_it_logs_the_rate_that_was_used(interval, logging, rates):
    class Halving(Regression):
        def configure_optimizers(self):
            sgd = SGD(self.parameters(), 8 / 128)
            return [sgd], [{"scheduler": ExponentialLR(sgd, 0.5), "interval": interval}]

    assert logged(Halving(), logging_interval=logging).column("lr-SGD") == [r / 128 for r in rates]


def test_optimizers_groups_and_schedulers_give_the_names():
    class Several(Regression):
        automatic_optimization = False

        def configure_optimizers(self):
            a, b, c, d = self.parameters()
            groups = Adam([{"params": [a]}, {"params": [b], "name": "head", "lr": 0.5}], 0.25)
            named = SGD([d], 2.0, momentum=0.5)
            scheduler = {"scheduler": ExponentialLR(named, 1), "name": "mine"}
            return [groups, Adam([c], 1.0), named], [scheduler]

    _, row = logged(Several(), log_momentum=True).rows[0]
    rates = {"lr-Adam/pg1": 0.25, "lr-Adam/head": 0.5, "lr-Adam-1": 1.0, "mine": 2.0}
    assert row.items() >= (rates | {"mine-momentum": 0.5, "lr-Adam-1-momentum": 0.9}).items()


def test_an_unknown_interval_is_refused():
    with pytest.raises(ValueError, match='Did you mean "step"'):
        LearningRateMonitor("steps")
