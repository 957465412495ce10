"""The accumulation schedule sets each epoch's windows."""

import pytest

from fitlib.callbacks import (
    GradientAccumulationScheduler,
)
from fitlib.testing.suite.oracle import WITHIN, chunks, plain_loop
from fitlib.testing.suite.toys import (
    Regression,
    assert_same_weights,
    loader,
    quiet_fitter,
)
from tests.checks import assert_resumes_exactly


def test_the_accumulation_schedule_sets_each_epochs_windows(on):
    module = Regression()
    fitter = on.fitter(max_epochs=4, callbacks=GradientAccumulationScheduler({1: 3, 3: 2}))
    fitter.fit(module, loader(38))

    windows = [each for size in (1, 3, 3, 2) for each in chunks(list(loader(38)), size * on.ranks)]
    assert_same_weights(module.net, plain_loop(windows), within=WITHIN)
    assert fitter.global_step == len(windows)
    assert fitter.accumulate_grad_batches == 1


def test_the_accumulation_schedule_resumes_exactly(on):
    def build():
        schedule = GradientAccumulationScheduler({0: 3, 1: 2})
        return Regression(dropout=0.2), [loader(30, shuffle=True)], [schedule]

    assert_resumes_exactly(on, build)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match=r"scheduling\[0\]=0"):
        GradientAccumulationScheduler({0: 0})
    with pytest.raises(TypeError, match="must map epochs"):
        GradientAccumulationScheduler(4)
    schedule = GradientAccumulationScheduler({0: 2})
    fitter = quiet_fitter(max_steps=1, accumulate_grad_batches=2, callbacks=schedule)
    with pytest.raises(ValueError, match="both set the window"):
        fitter.fit(Regression(), loader())
