"""A wrong argument or a missing piece gets an error that says what to do."""

import pytest
import torch
from torch import nn

from fitlib import Callback, FitDataModule, FitModule, Fitter
from fitlib.callbacks import ModelCheckpoint, TQDMProgressBar
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter, samples


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_epoch": 3}, 'Did you mean "max_epochs"'),
        ({"resume_from_checkpoint": "a"}, r"fit\(ckpt_path="),
        ({"barebones": True}, "enable_"),
        ({"max_epochs": 1.5}, "max_epochs=1.5 must be an integer"),
        ({"max_epochs": True}, "must be an integer"),
        ({"max_steps": -2}, "max_steps=-2 must be -1 or more"),
        ({"min_epochs": 3, "max_epochs": 2}, "min_epochs=3 is more than max_epochs=2"),
        ({"min_steps": 3, "max_steps": 2}, "min_steps=3 is more than"),
        ({"max_time": "10:00"}, "DD:HH:MM:SS"),
        ({"max_time": {"minute": 1}}, "is no duration"),
        ({"max_time": 60}, "is no duration"),
        ({"limit_train_batches": 1.5}, "limit_train_batches=1.5 must be a number of batches"),
        ({"limit_val_batches": -1}, "limit_val_batches=-1"),
        ({"limit_test_batches": "3"}, "limit_test_batches='3'"),
        ({"overfit_batches": float("nan")}, "overfit_batches=nan"),
        ({"val_check_interval": 0}, "limit_val_batches=0"),
        ({"val_check_interval": "00:00:01:00"}, "must be a number of batches"),
        ({"val_check_interval": 0.5, "check_val_every_n_epoch": None}, "must be an integer"),
        ({"check_val_every_n_epoch": 0}, "must be 1 or more"),
        ({"accumulate_grad_batches": {0: 2}}, "must be an integer"),
        ({"log_every_n_steps": 0}, "must be 1 or more"),
        ({"fast_dev_run": -1}, "fast_dev_run=-1"),
        ({"gradient_clip_val": -1}, "gradient_clip_val=-1"),
        ({"gradient_clip_algorithm": "nrom"}, 'Did you mean "norm"'),
        ({"on_nonfinite": "skp"}, 'Did you mean "skip"'),
        ({"deterministic": "yes"}, "Choose from: True, False, warn"),
        ({"deterministic": True, "benchmark": True}, "Leave out one"),
        ({"detect_anomaly": "no"}, "True or False"),
        ({"enable_progress_bar": "no"}, "True or False"),
        ({"precision": "bf16-mixd"}, 'Did you mean "bf16-mixed"'),
        ({"strategy": "cpuu"}, 'Did you mean "cpu"'),
        ({"strategy": 3}, "a name or a Strategy"),
        ({"plugins": ["a"]}, "a Precision or a CheckpointIO"),
        ({"logger": 3}, "a Logger"),
        ({"logger": "tensorbord"}, 'Did you mean "tensorboard"'),
        ({"callbacks": [Callback]}, r"Pass an instance: Callback\(\)"),
        ({"callbacks": [print]}, "on_fit_end"),
        ({"callbacks": {"on_fit_ends": print}}, 'Did you mean "on_fit_end"'),
        ({"callbacks": {"on_fit_end": 3}}, "must be a function"),
        ({"callbacks": [TQDMProgressBar(), TQDMProgressBar()]}, "more than one progress bar"),
        ({"callbacks": ModelCheckpoint(), "enable_checkpointing": False}, "Leave out one"),
    ],
)
def test_a_wrong_argument_is_refused_when_the_fitter_is_built(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Fitter(**options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "fit has no data.*train_dataloader"),
        ([], "is empty"),
        (loader(0), "is empty"),
        (loader(3, drop_last=True), "drop_last=True drops all"),
        (iter([]), "is empty"),
        (samples(), r"Wrap it: DataLoader\("),
        ("train.csv", "must be a DataLoader"),
    ],
)
def test_data_that_gives_no_batches_is_explained(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quiet_fitter(max_epochs=1).fit(Regression(), data)


@pytest.mark.parametrize(
    ("fn", "method"),
    [
        ("fit", "training_step"),
        ("validate", "validation_step"),
        ("test", "test_step"),
        ("predict", "predict_step"),
    ],
)
def test_a_missing_step_is_named(fn, method):
    with pytest.raises(TypeError, match=f"has no {method}, which {fn} needs"):
        getattr(quiet_fitter(max_epochs=1), fn)(FitModule(), loader())


def test_missing_configure_optimizers_is_named():
    class Unfinished(Regression):
        configure_optimizers = FitModule.configure_optimizers

    with pytest.raises(TypeError, match=r"Define configure_optimizers\(self\)"):
        quiet_fitter(max_epochs=1).fit(Unfinished(), loader())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda loss: loss.expand(3), r"shape \(3,\).*loss.mean\(\)"),
        (lambda loss: loss.item(), r"Leave out any .item\(\)"),
        (lambda loss: loss.detach(), "does not depend on any trainable"),
        (lambda loss: {"cost": loss}, 'no "loss"'),
        (lambda loss: (loss, 1), "a tuple, but must give a loss tensor"),
    ],
)
def test_a_loss_that_cannot_be_trained_on_is_explained(spoil, message):
    class Spoiled(Regression):
        def training_step(self, batch):
            return spoil(self.loss(batch))

    with pytest.raises((TypeError, ValueError), match=message):
        quiet_fitter(max_epochs=1).fit(Spoiled(), loader())


def test_calls_refuse_the_wrong_objects():
    fitter = quiet_fitter(max_epochs=1)
    with pytest.raises(TypeError, match="Subclass fitlib.FitModule"):
        fitter.fit(nn.Linear(4, 1), loader())
    with pytest.raises(TypeError, match=r"Pass an instance: Regression\(\)"):
        fitter.fit(Regression, loader())
    with pytest.raises(TypeError, match=r"test\(model\)"):
        fitter.test(dataloaders=loader())
    with pytest.raises(RuntimeError, match="nothing to save"):
        fitter.save_checkpoint("a.ckpt")
    with pytest.raises(TypeError, match="must be a FitDataModule"):
        fitter.fit(Regression(), datamodule=loader())
    with pytest.raises(ValueError, match="loaders and a datamodule"):
        fitter.fit(Regression(), loader(), datamodule=FitDataModule())


def test_a_forgotten_super_init_is_named():
    class Forgetful(Regression):
        def __init__(self): ...

    with pytest.raises(TypeError, match=r"must begin with super\(\).__init__"):
        quiet_fitter(max_epochs=1).fit(Forgetful(), loader())


def test_a_call_inside_a_call_is_refused():
    fitter = quiet_fitter(max_epochs=1, callbacks={"on_train_epoch_end": lambda f: f.test()})
    with pytest.raises(RuntimeError, match="Use a second Fitter"):
        fitter.fit(Regression(), loader())


def test_weights_only_none_loads_safely(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"state_dict": Regression().state_dict(), "extra": Marker()}, "other.ckpt")
    with pytest.raises(Exception, match="weights_only=False"):
        quiet_fitter().test(Regression(), loader(), ckpt_path="other.ckpt", weights_only=None)
    assert not (tmp_path / "ran").exists()
