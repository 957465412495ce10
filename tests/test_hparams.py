"""`save_hyperparameters`."""

import argparse
import dataclasses

import pytest

from fitlib import FitDataModule, FitModule
from fitlib.testing.suite.toys import MemoryLogger, Regression, loader, quiet_fitter


def saved(*args, **options):
    class Mine(FitModule):
        def __init__(self, width, lr=0.1, *, name="a", **rest):
            super().__init__()
            self.save_hyperparameters(*args, **options)

    return Mine(8, depth=2).hparams


def test_arguments_defaults_and_keywords_are_kept():
    assert saved() == {"width": 8, "lr": 0.1, "name": "a", "depth": 2}
    assert saved().width == 8


def test_names_choose_and_ignore_leaves_out():
    assert saved("lr", "depth") == {"lr": 0.1, "depth": 2}
    assert set(saved(ignore="width")) == {"lr", "name", "depth"}
    assert set(saved(ignore=["width", "lr"])) == {"name", "depth"}


@dataclasses.dataclass
class Config:
    size: int = 3


@pytest.mark.parametrize("config", [{"size": 3}, argparse.Namespace(size=3), Config()])
def test_one_object_gives_its_contents(config):
    assert saved(config) == {"size": 3}


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match='Did you mean "width"'):
        saved("widht")
    with pytest.raises(TypeError, match="names of arguments as strings"):
        saved(0.1)
    with pytest.raises(AttributeError, match='Did you mean "depth"'):
        saved().dept  # noqa: B018
    with pytest.raises(RuntimeError, match="so call it there"):
        FitModule().save_hyperparameters()


class Parent(FitModule):
    def __init__(self, lr, width=4):
        super().__init__()
        self.save_hyperparameters()


def test_a_subclass_adds_its_arguments_and_they_win():
    class Child(Parent):
        def __init__(self, depth, width=6):
            super().__init__(lr=0.5, width=2 * width)

    assert Child(3).hparams == {"lr": 0.5, "width": 6, "depth": 3}


def test_a_module_built_inside_another_keeps_only_its_own():
    class Outer(FitModule):
        def __init__(self, depth):
            super().__init__()
            self.inner = Parent(0.5)
            self.save_hyperparameters()

    outer = Outer(3)
    assert (outer.hparams, outer.inner.hparams) == ({"depth": 3}, {"lr": 0.5, "width": 4})


def test_later_assignments_leave_the_initial_values():
    module = Parent(0.5)
    module.hparams.lr = 0.25
    assert (module.hparams["lr"], module.hparams_initial.lr) == (0.25, 0.5)


@pytest.mark.parametrize(("log", "extra"), [(True, {"size": 4}), (False, {})])
def test_loggers_get_those_of_the_module_and_the_data(log, extra):
    class Data(FitDataModule):
        def __init__(self, size):
            self.save_hyperparameters(logger=log)

        def train_dataloader(self):
            return loader(8, self.hparams.size)

    logger = MemoryLogger()
    quiet_fitter(max_epochs=1, logger=logger).fit(Regression(), Data(4))
    assert logger.hparams == {"lr": 0.1, "dropout": 0.0, **extra}
