"""Misspelled hooks are found, and ordinary methods are left in peace."""

import pytest

from fitlib import Callback, FitDataModule
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter


def with_method(base, name):
    return type("Mine", (base,), {name: lambda self, *args: None})()


def fit(module, **options):
    fitter = quiet_fitter(max_steps=1, **options)
    fitter.fit(module, loader())
    return fitter


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("on_train_epoch_ends", "on_train_epoch_end"),
        ("on_training_epoch_end", "on_train_epoch_end"),
        ("on_val_epoch_end", "on_validation_epoch_end"),
        ("on_validaton_end", "on_validation_end"),
        ("on_train_begin", "on_train_start"),
        ("on_epoch_train_start", "on_train_epoch_start"),
        ("onTrainStart", "on_train_start"),
        ("on_before_optimiser_step", "on_before_optimizer_step"),
        ("validation_dataloader", "val_dataloader"),
        ("val_dataloaders", "val_dataloader"),
        ("test_data_loader", "test_dataloader"),
        ("configure_callback", "configure_callbacks"),
        ("set_up", "setup"),
        ("training_epoch_end", "on_train_epoch_end"),
        ("configure_sharded_model", "configure_model"),
        ("init_validation_tqdm", "get_metrics"),
        ("on_epoch_end", "on_train_epoch_end"),
    ],
)
def test_a_near_miss_is_refused_with_the_right_name(name, meant):
    with pytest.raises(TypeError, match=f"Mine.{name} is no hook.*{meant}"):
        fit(with_method(Regression, name))


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("train_epoch_end", "on_train_epoch_end"),
        ("test_loader", "test_dataloader"),
        ("on_sanity_check_start", ""),
    ],
)
def test_a_less_certain_miss_gets_a_warning(name, meant):
    with pytest.warns(UserWarning, match=f"Mine.{name} is no hook.*{meant}"):
        fit(with_method(Regression, name))


ORDINARY = """
    prepare prepare_batch prepare_dataset prepare_inputs step shared_step common_step train_step
    eval_step predict predict_proba predict_batch generate sample encode test evaluate validate fit
    save_checkpoint load_checkpoint load_pretrained model_config optimizer_config configure_loss
    configure_metrics configure_schedulers step_optimizer step_scheduler weight_loss loss_weights
    start_training end_training num_training_steps total_steps setup_data init_weights test_dataset
    train_dataset train_transform val_transform get_dataloader dataloader log_images backward_hook
"""


def test_ordinary_methods_raise_no_alarm():
    methods = {name: lambda self: None for name in ORDINARY.split()}
    assert fit(type("Mine", (Regression,), methods)()).global_step == 1


def test_a_method_that_the_class_uses_is_no_misspelling():
    class Mine(Regression):
        def on_policy_loss(self): ...

        def val_loader(self): ...

        def val_dataloaders(self): ...

        @property
        def everything(self):
            return self.on_policy_loss(), [self.val_loader() for _ in "a"], self.val_dataloaders()

    assert fit(Mine()).global_step == 1


def test_all_mistakes_are_reported_at_once_also_from_a_parent():
    class Parent(Regression):
        def on_fit_strat(self): ...

    class Child(Parent):
        def on_fit_edn(self): ...

    with pytest.raises(TypeError, match='(?s)"on_fit_end".*"on_fit_start"'):
        fit(Child())


def test_callbacks_and_data_modules_are_checked_too():
    with pytest.raises(TypeError, match='"on_train_batch_end"'):
        fit(Regression(), callbacks=with_method(Callback, "on_train_bacth_end"))
    with pytest.raises(TypeError, match='"train_dataloader"'):
        quiet_fitter().fit(Regression(), with_method(FitDataModule, "training_dataloader"))
