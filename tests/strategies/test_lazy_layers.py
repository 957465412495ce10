"""Lazy layers train as built ones do, or are refused before the first step."""

import pytest
import torch
from torch import nn

from fitlib.callbacks import (
    EMAWeightAveraging,
    GradientNormMonitor,
    ModelSummary,
    UnfreezeSchedule,
    WeightHistograms,
)
from fitlib.testing.suite.toys import (
    MemoryLogger,
    Regression,
    assert_same_weights,
    loader,
    quiet_fitter,
)
from fitlib.tuner import Tuner
from tests.conformance.conftest import pytest_generate_tests  # noqa: F401


class Fixed(nn.Linear):
    def reset_parameters(self):
        with torch.no_grad():
            self.weight.copy_(
                torch.arange(self.weight.numel()).view_as(self.weight).float().cos() / 4
            )
            self.bias.zero_()


class LazyFixed(nn.LazyLinear):
    cls_to_become = Fixed

    def reset_parameters(self):
        if self.in_features:
            Fixed.reset_parameters(self)


class Built(Regression):
    def __init__(self, lr=0.1, dropout=0.0):
        super().__init__(lr, dropout)
        self.net = nn.Sequential(Fixed(4, 8), nn.BatchNorm1d(8), nn.Tanh(), Fixed(8, 1))


class Lazy(Regression):
    def __init__(self, lr=0.1, dropout=0.0):
        super().__init__(lr, dropout)
        self.net = nn.Sequential(LazyFixed(8), nn.LazyBatchNorm1d(), nn.Tanh(), LazyFixed(1))


FEATURES = {
    **{
        name: lambda name=name: {"precision": name}
        for name in ("32-true", "64-true", "bf16-true", "16-true", "bf16-mixed", "16-mixed")
    },
    "summary": lambda: {"callbacks": [ModelSummary(-1)], "enable_model_summary": True},
    "averaging": lambda: {"callbacks": [EMAWeightAveraging(decay=0.5)]},
    "unfreezing": lambda: {"callbacks": [UnfreezeSchedule({"net.0": 1, "net.1": 1})]},
    "monitors": lambda: {
        "callbacks": [GradientNormMonitor(-1, every_n_steps=1), WeightHistograms(every_n_steps=1)],
        "logger": MemoryLogger(),
    },
    "compile": lambda: {"compile": {"backend": "aot_eager"}},
}


@pytest.mark.parametrize("sanity_steps", [0, 1])
@pytest.mark.parametrize("feature", FEATURES)
def test_they_train_and_resume_as_built_ones_do(feature, sanity_steps, tmp_path):
    def fit(module, epochs, **arguments):
        options = FEATURES[feature]() | {"num_sanity_val_steps": sanity_steps}
        fitter = quiet_fitter(max_epochs=epochs, **options)
        fitter.fit(module, loader(8), loader(4), **arguments)
        return fitter

    built, lazy, resumed = Built(), Lazy(), Lazy()
    fit(built, 2)
    fit(lazy, 2)
    fit(Lazy(), 1).save_checkpoint(tmp_path / "first.ckpt")
    fit(resumed, 2, ckpt_path=tmp_path / "first.ckpt").save_checkpoint(tmp_path / "last.ckpt")
    assert_same_weights(lazy, built)
    assert_same_weights(resumed, built)
    assert_same_weights(*(k.load_from_checkpoint(tmp_path / "last.ckpt") for k in (Lazy, Built)))


@pytest.mark.parametrize("first", ["validate", "summary"])
def test_they_train_after_an_evaluation_has_built_them(first):
    built, lazy = Built(), Lazy()
    if first == "validate":
        quiet_fitter().validate(lazy, loader(), verbose=False)
    else:
        lazy.example_input_array = torch.ones(2, 4)
    for module in (built, lazy):
        quiet_fitter(max_epochs=1, enable_model_summary=True).fit(module, loader())
    assert_same_weights(lazy, built)


def test_one_that_is_never_called_harms_nothing(tmp_path):
    def fit(module, epochs, **arguments):
        options = FEATURES["monitors"]()
        options["callbacks"] += [EMAWeightAveraging(decay=0.5)]
        fitter = quiet_fitter(max_epochs=epochs, **options)
        fitter.fit(module, loader(8), loader(4), **arguments)
        return fitter

    built, first, resumed = Built(), Lazy(), Lazy()
    first.spare, resumed.spare = (
        nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()) for _ in "ab"
    )
    fit(built, 2)
    fit(first, 1).save_checkpoint(tmp_path / "first.ckpt")
    fit(resumed, 2, ckpt_path=tmp_path / "first.ckpt")
    assert_same_weights(resumed.net, built.net)
    assert resumed.spare(torch.ones(2, 3)).shape == (2, 2)


def test_the_tuner_finds_what_it_finds_for_built_ones():
    def tune(module):
        module.net[1], tuner = nn.BatchNorm1d(8), Tuner(quiet_fitter())
        rates = tuner.lr_find(module, loader(4), min_lr=1e-3, max_lr=0.1, num_training=20)
        return rates.results, tuner.scale_batch_size(module, loader(), max_trials=2)

    assert tune(Lazy()) == tune(Built())


@pytest.mark.several_ranks
def test_several_ranks_refuse_them_with_the_way_on(on):
    lazy = Lazy()
    with pytest.raises(ValueError, match="Run one batch through the module first"):
        on.fitter(max_steps=1).fit(lazy, loader())
