"""One module, written once, under fitlib and under Lightning itself."""

import pandas
import pytest
import torch
from torch.utils.data import DataLoader

from fitlib.bases.hooks import ModuleHooks
from fitlib.callback import CALLBACK_HOOKS
from fitlib.testing.suite.toys import assert_same_weights, loader, samples
from tests.compat.kits import OURS, THEIRS, UNADVISED, module_class, trainer

pytestmark = UNADVISED


def recording(base, names, calls, who):
    def hook(name):
        def method(self, *args, **kwargs):
            calls.append(f"{who}.{name}")
            return getattr(base, name)(self, *args, **kwargs)

        return method

    return type(who, (base,), {name: hook(name) for name in names})


def hook_calls(L, fn, **options):
    # `on_before_zero_grad` moves to where gradients are cleared, and `on_window_end` is new.
    apart = {"on_before_zero_grad", "on_window_end"}
    shared = ["prepare_data", "setup", "teardown"]
    transfer = ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]
    names = {name for name in vars(ModuleHooks) if name[0] != "_"} | {*shared, "backward"}
    names |= {"training_step", "validation_step", "test_step", "predict_step"}
    names |= {"configure_optimizers", "configure_gradient_clipping"}

    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader(16)

        def val_dataloader(self):
            return DataLoader(samples(12), batch_size=4)

        test_dataloader = predict_dataloader = val_dataloader

    calls = []
    module = recording(module_class(L), names - apart, calls, "module")()
    callback = recording(
        L.pytorch.callbacks.Callback, set(CALLBACK_HOOKS) - apart, calls, "callback"
    )()
    data = recording(Data, shared + transfer, calls, "data")()
    getattr(trainer(L, callbacks=[callback], **options), fn)(module, datamodule=data)
    return calls


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        ("fit", {"max_epochs": 2}),
        ("fit", {"max_epochs": 1, "accumulate_grad_batches": 2, "val_check_interval": 2}),
        ("fit", {"max_epochs": 2, "check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}),
        ("fit", {"max_steps": 6}),
        ("fit", {"fast_dev_run": 2}),
        ("validate", {}),
        ("test", {}),
        ("predict", {}),
    ],
)
def test_hooks_fire_in_the_same_order(fn, options):
    ours, theirs = (hook_calls(L, fn, **options) for L in (OURS, THEIRS))
    assert ours == theirs


@pytest.mark.parametrize(
    ("interval", "loaders", "options"),
    [
        ("epoch", 1, {"max_epochs": 3}),
        ("step", 2, {"max_epochs": 2, "log_every_n_steps": 3}),
        ("plateau", 1, {"max_epochs": 4}),
        ("step", 1, {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.3}),
        ("step", 1, {"max_steps": 11, "val_check_interval": 0.5}),
        ("epoch", 1, {"max_epochs": 3, "val_check_interval": 5, "check_val_every_n_epoch": None}),
        ("epoch", 1, {"max_epochs": 2, "limit_train_batches": 0.5, "limit_val_batches": 2}),
        ("epoch", 1, {"max_epochs": 2, "overfit_batches": 2}),
    ],
)
def test_weights_and_logs_are_the_same(interval, loaders, options):
    def run(L, folder):
        module, logger = module_class(L)(interval), L.pytorch.loggers.CSVLogger(folder)
        settings = {"log_every_n_steps": 1} | options
        # Lightning logs a window's last batch. fitlib logs what Lightning does for one big batch.
        size = 4 * (settings.pop("accumulate_grad_batches", 1) if L is THEIRS else 1)
        fitter = trainer(L, logger=logger, **settings)
        fitter.fit(module, loader(32, size), [loader(10), loader(7)][:loaders])
        table = pandas.read_csv(f"{logger.log_dir}/metrics.csv")
        return module, table, (fitter.global_step, fitter.current_epoch), fitter.callback_metrics

    ours, theirs = run(OURS, "ours"), run(THEIRS, "theirs")
    assert_same_weights(ours[0], theirs[0], within=1e-6)
    pandas.testing.assert_frame_equal(ours[1], theirs[1], rtol=1e-5, check_like=True)
    assert ours[2] == theirs[2]
    torch.testing.assert_close(dict(ours[3]), dict(theirs[3]))


@pytest.mark.parametrize("loaders", [1, 2])
@pytest.mark.parametrize("fn", ["validate", "test", "predict"])
def test_evaluation_returns_the_same(fn, loaders):
    ours, theirs = (
        getattr(trainer(L), fn)(module_class(L)(), [loader(10), loader(7)][:loaders])
        for L in (OURS, THEIRS)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"val_check_interval": 2}, {"check_val_every_n_epoch": 2}, {"min_epochs": 9}]
)
def test_early_stopping_stops_at_the_same_step(options):
    def last_step(L):
        stopper = L.pytorch.callbacks.EarlyStopping("val_loss", min_delta=0.02, patience=2)
        fitter = trainer(L, callbacks=[stopper], max_epochs=30, **options)
        fitter.fit(module_class(L)(), loader(), loader())
        return fitter.global_step

    assert last_step(OURS) == last_step(THEIRS) < 120


def test_learning_rates_are_logged_under_the_same_names_and_steps():
    def rates(L, folder):
        logger = L.pytorch.loggers.CSVLogger(folder)
        monitor = L.pytorch.callbacks.LearningRateMonitor(log_momentum=True, log_weight_decay=True)
        fitter = trainer(L, logger=logger, callbacks=[monitor], max_epochs=2, log_every_n_steps=2)
        fitter.fit(module_class(L)("step"), loader(), loader())
        table = pandas.read_csv(f"{logger.log_dir}/metrics.csv").set_index("step")
        return table.filter(like="lr-").dropna()

    pandas.testing.assert_frame_equal(rates(OURS, "a"), rates(THEIRS, "b"), check_dtype=False)
