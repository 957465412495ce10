"""When validation runs, and that it leaves training alone."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fitlib import FitModule
from fitlib.testing.suite.toys import (
    MemoryLogger,
    Regression,
    assert_same_weights,
    loader,
    quiet_fitter,
)


class Watched(Regression):
    """Notes how many batches were trained before each validation."""

    def __init__(self):
        super().__init__()
        self.trained, self.validated, self.sanity_batches = 0, [], 0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trained += 1

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.sanity_batches += self.fitter.sanity_checking

    def on_validation_end(self):
        if not self.fitter.sanity_checking:
            self.validated.append(self.trained)


def validated(data, **options):
    module = Watched()
    quiet_fitter(**options).fit(module, data, loader(4))
    return module.validated


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_epochs": 2}, [6, 12]),
        ({"max_epochs": 5, "check_val_every_n_epoch": 2}, [12, 24]),
        ({"max_epochs": 2, "val_check_interval": 4}, [4, 10]),
        ({"max_epochs": 1, "val_check_interval": 0.5}, [3, 6]),
        ({"max_epochs": 2, "val_check_interval": 3, "check_val_every_n_epoch": 2}, [9, 12]),
        ({"max_epochs": 3, "val_check_interval": 8, "check_val_every_n_epoch": None}, [8, 16]),
        ({"max_epochs": 1, "val_check_interval": 3, "accumulate_grad_batches": 2}, [4, 6]),
        ({"max_epochs": 1, "val_check_interval": 0.5, "limit_train_batches": 4}, [2, 4]),
        ({"max_steps": 8}, [6]),
        ({"max_steps": 6}, [6]),
        ({"max_epochs": 1, "limit_val_batches": 0}, []),
    ],
)
def test_validation_runs_after_these_batches(options, expected):
    assert validated(loader(24), **options) == expected


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.integers(1, 7), st.integers(1, 9), st.integers(1, 4))
def test_validation_that_falls_inside_a_window_waits_for_its_end(batches, interval, accumulate):
    ends = [
        epoch * batches + min(start + accumulate, batches)
        for epoch in range(3)
        for start in range(0, batches, accumulate)
    ]
    due = range(interval, 3 * batches + 1, interval)
    expected = sorted({min(end for end in ends if end >= point) for point in due})
    options = {"val_check_interval": interval, "accumulate_grad_batches": accumulate}
    data = loader(batches, 1)
    assert validated(data, max_epochs=3, check_val_every_n_epoch=None, **options) == expected


def test_loaders_without_a_length_are_validated_too():
    assert validated(itertools.cycle(loader()), max_steps=7, val_check_interval=3) == [3, 6]
    assert validated(lambda: (batch for batch in loader()), max_epochs=2) == [4, 8]


def test_an_interval_longer_than_the_epoch_is_refused():
    with pytest.raises(ValueError, match="check_val_every_n_epoch=None"):
        validated(loader(), max_epochs=1, val_check_interval=5)


@pytest.mark.parametrize(("steps", "batches"), [(None, 2), (0, 0), (3, 3), (9, 4), (-1, 4)])
def test_the_sanity_check_runs_a_few_batches_and_logs_nothing(steps, batches):
    module, logger, known = Watched(), MemoryLogger(), []
    callbacks = {"on_train_start": lambda fitter: known.extend(fitter.callback_metrics)}
    fitter = quiet_fitter(
        max_epochs=1, num_sanity_val_steps=steps, logger=logger, callbacks=callbacks
    )
    fitter.fit(module, loader(), loader())
    assert (module.sanity_batches, known, len(logger.column("val_loss"))) == (batches, [], 1)


def test_validation_does_not_change_the_training():
    def trained(*validation):
        torch.manual_seed(1)
        module = Regression(dropout=0.5)
        fitter = quiet_fitter(max_epochs=2, val_check_interval=2)
        fitter.fit(module, loader(shuffle=True), *validation)
        return module

    assert_same_weights(trained(loader(shuffle=True)), trained())


def test_validation_data_without_a_step_gets_a_warning():
    class NoStep(Regression):
        validation_step = FitModule.validation_step

    with pytest.warns(UserWarning, match="has no validation_step"):
        quiet_fitter(max_epochs=1).fit(NoStep(), loader(), loader())
