"""What Lightning projects do beyond the basics, under both libraries."""

import argparse
import datetime
import inspect
import os
import types

import pandas
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

from fitlib.testing.suite.toys import assert_same_weights, loader, network, samples
from tests.compat.kits import OURS, THEIRS, UNADVISED, module_class, on_both, trainer

pytestmark = UNADVISED


def test_hyperparameters_with_inheritance_ignore_and_no_logging():
    def script(L):
        class Parent(module_class(L)):
            def __init__(self, lr=0.1, head=None, **extra):
                super().__init__()
                self.save_hyperparameters(ignore=["head"])

        class Child(Parent):
            def __init__(self, width, secret="x", **rest):
                super().__init__(**rest)
                self.save_hyperparameters(ignore=["secret", "head"])

        class Named(Parent):
            def __init__(self, args):
                super().__init__()
                self.hparams.clear()
                self.save_hyperparameters(args, logger=False)

        class Heard(L.pytorch.loggers.Logger):
            name, version, params = "heard", 0, None

            def log_metrics(self, metrics, step=None): ...

            @L.pytorch.utilities.rank_zero_only
            def log_hyperparams(self, params):
                self.params = dict(params)

        found = []
        for module in (Child(3, lr=0.2, head=network(), tag="a"), Named(argparse.Namespace(n=2))):
            fitter = trainer(L, logger=Heard(), max_steps=1)
            fitter.fit(module, loader())
            fitter.save_checkpoint("a.ckpt")
            again = type(module).load_from_checkpoint("a.ckpt", lambda storage, _: storage)
            found.append((dict(module.hparams), dict(again.hparams), fitter.logger.params))
        return found

    ours, theirs = on_both(script)
    assert ours == theirs
    assert ours[0][2] == {"width": 3, "lr": 0.2, "tag": "a"}
    assert ours[1] == ({"n": 2}, {"n": 2}, None)


def test_overrides_of_the_update_and_the_transfer_with_other_argument_names():
    def script(L):
        class Module(module_class(L)):
            def training_step(self, pair, number):
                return {"loss": F.mse_loss(self.net(pair.x), pair.y) * (1 + number)}

            def validation_step(self, pair, number, dataloader_idx=0):
                self.log("val_loss", F.mse_loss(self.net(pair.x), pair.y), batch_size=len(pair.x))

            def on_before_batch_transfer(self, items, source):
                return types.SimpleNamespace(x=items[0] + source, y=items[1])

            def transfer_batch_to_device(self, pair, where, source):
                pair.x, pair.y = super().transfer_batch_to_device([pair.x, pair.y], where, source)
                return pair

            def on_after_batch_transfer(self, pair, source):
                pair.x = pair.x * (2 if self.trainer.training else 3)
                return pair

            def backward(self, value):
                (value / 2).backward()

            def optimizer_step(self, epoch, index, optimizer, closure):
                optimizer.step(closure=closure)
                optimizer.param_groups[0]["momentum"] = (
                    0.1 * self.trainer.global_step % 0.05 + epoch / 9
                )

            def optimizer_zero_grad(self, epoch, index, optimizer):
                optimizer.zero_grad(set_to_none=False)

            def lr_scheduler_step(self, schedule, value):
                schedule.step()
                schedule.step()

            def on_before_optimizer_step(self, optimizer):
                for order in (2, "inf"):
                    self.log_dict(L.pytorch.utilities.grad_norm(self, order))

        fitter = trainer(L, max_epochs=2)
        fitter.fit(module := Module(), loader(), [loader(6), loader(5)])
        return module.state_dict(), dict(fitter.callback_metrics)

    ours, theirs = on_both(script)
    torch.testing.assert_close(ours, theirs)
    assert "grad_2.0_norm_total" in ours[1]


def test_what_the_trainer_shows_before_during_and_after():
    def script(L):
        seen = {}

        class Module(module_class(L)):
            def __init__(self):
                super().__init__()
                self.example_input_array = torch.zeros(2, 4)
                with pytest.raises(RuntimeError):
                    self.trainer  # noqa: B018

            def forward(self, inputs):
                return self.net(inputs)

            def configure_optimizers(self):
                seen["model"] = self.trainer.model is self
                seen["steps"] = self.trainer.estimated_stepping_batches
                return torch.optim.SGD(self.trainer.model.parameters(), 0.1)

            def on_validation_epoch_end(self):
                own = self.trainer
                seen[own.sanity_checking] = [
                    (self.on_gpu, self.device, self.dtype, self.global_rank, self.current_epoch),
                    (own.is_global_zero, own.world_size, own.num_devices, own.precision),
                    (
                        own.state.fn == "fit",
                        len(own.val_dataloaders),
                        own.datamodule.trainer is own,
                    ),
                    (own.datamodule.hparams.batch_size, os.path.relpath(self.logger.log_dir)),
                ]

        class Data(L.LightningDataModule):
            def __init__(self, batch_size, note=""):
                super().__init__()
                self.save_hyperparameters()

        data = Data.from_datasets(samples(), samples(6), [samples(5), samples(3)], batch_size=16)
        logger = L.pytorch.loggers.CSVLogger("logs", name="try")
        options = {"enable_checkpointing": True, "enable_model_summary": True, "max_epochs": 2}
        fitter = trainer(L, logger=logger, **options)
        seen["before"] = (fitter.logger is logger, logger.version, os.path.relpath(fitter.log_dir))
        fitter.fit(Module(), datamodule=data)
        seen["best"] = os.path.relpath(fitter.checkpoint_callback.best_model_path)
        return seen, fitter.test(datamodule=data, ckpt_path="best")

    ours, theirs = on_both(script)
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1])
    assert [type(each) for each in ours[1]] == [dict, dict]


def test_tensorboard_gets_the_same_names_and_a_logged_step_as_its_x_axis():
    def script(L):
        class Module(module_class(L)):
            def on_train_start(self):
                self.logger.log_hyperparams({"depth": 2}, {"hp/score": 0.5})

            def on_validation_epoch_end(self):
                self.log("step", 10.0 * self.current_epoch)

        logger = L.pytorch.loggers.TensorBoardLogger("tb", default_hp_metric=False, log_graph=False)
        fitter = trainer(L, logger=logger, max_epochs=2, log_every_n_steps=2)
        fitter.fit(Module(), loader(), loader())
        events = EventAccumulator(logger.log_dir).Reload()
        tags = events.Tags()["scalars"]
        return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in tags}

    ours, theirs = on_both(script)
    assert {"both_step", "both_epoch", "hp/score"} < ours.keys()
    assert [step for step, _ in ours["val_loss"]] == [0, 10]
    torch.testing.assert_close(ours, theirs)


def test_a_step_logged_in_training_is_the_x_axis_of_its_row():
    def script(L):
        class Module(module_class(L)):
            def on_train_batch_end(self, outputs, batch, batch_idx):
                self.log("step", 100.0 * self.global_step)

        logger = L.pytorch.loggers.CSVLogger(".")
        trainer(L, logger=logger, max_epochs=1, log_every_n_steps=2).fit(Module(), loader())
        return pandas.read_csv(f"{logger.log_dir}/metrics.csv")

    ours, theirs = on_both(script)
    pandas.testing.assert_frame_equal(ours, theirs, rtol=1e-5, check_like=True, check_dtype=False)


HOUR = datetime.timedelta(hours=1)
#: A value other than Lightning's default for each argument.
ARGUMENTS = {
    "ModelCheckpoint": {
        "dirpath": os.path.abspath(os.sep),
        "filename": "{step}",
        "monitor": "loss",
        "mode": "max",
        "save_top_k": 2,
        "train_time_interval": HOUR,
        "every_n_train_steps": 3,
        "every_n_epochs": 4,
        **dict.fromkeys(["verbose", "save_last", "save_on_exception", "save_weights_only"], True),
        **dict.fromkeys(["auto_insert_metric_name", "enable_version_counter"], False),
        "save_on_train_epoch_end": False,
    },
    "EarlyStopping": {
        "monitor": "loss",
        "mode": "max",
        "min_delta": 0.5,
        "patience": 7,
        "verbose": True,
        "stopping_threshold": 2.0,
        "divergence_threshold": 1.0,
        "log_rank_zero_only": True,
        **dict.fromkeys(["strict", "check_finite", "check_on_train_epoch_end"], False),
    },
    "LearningRateMonitor": {
        "logging_interval": "epoch",
        **dict.fromkeys(["log_momentum", "log_weight_decay"], True),
    },
    "RichProgressBar": {
        "refresh_rate": 5,
        "leave": True,
        "console_kwargs": {"width": 60},
        "theme": OURS.callbacks.RichProgressBarTheme(time="red"),
    },
    "Timer": {"duration": HOUR, "interval": "epoch", "verbose": False},
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_callback_takes_every_argument_by_name(name):
    theirs = inspect.signature(getattr(THEIRS.pytorch.callbacks, name)).parameters
    kind, given = getattr(OURS.callbacks, name), ARGUMENTS[name]
    assert given.keys() == theirs.keys()
    assert [key for key, value in given.items() if value == theirs[key].default] == []

    # No attribute has these two: only rank 0 ever reports, and the console gets its arguments.
    kept = {k: v for k, v in given.items() if k not in ("log_rank_zero_only", "console_kwargs")}
    callback = kind(**given)
    assert {key: getattr(callback, key) for key in kept} == kept
    kind(**{key: "loss" if p.default is p.empty else p.default for key, p in theirs.items()})


@pytest.mark.parametrize(
    "stopping",
    [
        {"mode": "max", "patience": 2, "verbose": True, "log_rank_zero_only": True},
        {"stopping_threshold": 0.9, "patience": 99},
        {"mode": "max", "divergence_threshold": 0.9, "patience": 99, "check_finite": False},
        {"min_delta": 0.5, "patience": 3, "check_on_train_epoch_end": False},
        {"monitor": "absent", "strict": False},
    ],
)
def test_early_stoppings_arguments_mean_the_same(stopping):
    def script(L):
        stopper = L.pytorch.callbacks.EarlyStopping(**{"monitor": "val_loss"} | stopping)
        fitter = trainer(L, callbacks=[stopper], max_epochs=8)
        fitter.fit(module_class(L)(), loader(), loader())
        return fitter.global_step, stopper.stopped_epoch

    ours, theirs = on_both(script)
    assert ours == theirs
    assert (ours[0] < 32) == stopping.get("strict", True)


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_a_timer_and_a_callback_of_functions(interval, monkeypatch):
    def script(L):
        now, kinds = [0.0], L.pytorch.callbacks
        clock = types.SimpleNamespace(monotonic=lambda: now[0])
        monkeypatch.setattr(inspect.getmodule(kinds.Timer), "time", clock)

        def tick(trainer, module, batch, batch_idx, dataloader_idx=0):
            now[0] += 10

        ticker = kinds.LambdaCallback(on_train_batch_start=tick, on_test_batch_start=tick)
        timer = kinds.Timer({"minutes": 1}, interval)
        fitter = trainer(L, callbacks=[ticker, timer], max_epochs=9)
        fitter.fit(module := module_class(L)(), loader())
        fitter.test(module, loader(12))
        times = [timer.time_elapsed(), timer.time_remaining(), timer.time_elapsed("test")]
        return fitter.global_step, times, timer.start_time("test"), timer.end_time("validate")

    ours, theirs = on_both(script)
    assert ours == theirs
    assert ours[0] == {"step": 6, "epoch": 8}[interval]


def test_torchscript_compiles_a_module_before_and_after_training():
    class Module(module_class(OURS)):
        def __init__(self, lr=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.example_input_array = torch.ones(2, 4)

        def forward(self, inputs):
            return self.net(inputs)

    module, inputs = Module(), torch.randn(3, 4)
    torch.testing.assert_close(
        torch.jit.script(torch.nn.Sequential(module))(inputs), module(inputs)
    )
    with pytest.raises(RuntimeError, match="not been given to a Fitter"):
        module.trainer  # noqa: B018
    trainer(OURS, max_epochs=1).fit(module, loader())
    torch.jit.script(module).save("scripted.pt")
    loaded = torch.jit.load("scripted.pt")
    torch.testing.assert_close(loaded(inputs), module(inputs))
    assert_same_weights(loaded.net, module.net)


def test_a_module_may_have_a_loss_weight_of_its_own_and_no_validation_data():
    def script(L):
        class Module(module_class(L)):
            def __init__(self):
                super().__init__()
                self.loss_weight = 0.5
                assert self.example_input_array is None

            def training_step(self, batch, batch_idx):
                return self.loss_weight * super().training_step(batch, batch_idx)

            def val_dataloader(self):
                return []

        trainer(L, max_epochs=1).fit(module := Module(), loader())
        return module.state_dict()

    torch.testing.assert_close(*on_both(script))


def test_a_summary_without_a_trainer():
    def script(L):
        (module := module_class(L)()).net[0].requires_grad_(False)
        summary = L.pytorch.utilities.model_summary.summarize(module, max_depth=-1)
        assert "net.3" in str(summary)
        return summary.total_parameters, summary.trainable_parameters, summary.model_size

    ours, theirs = on_both(script)
    assert ours == pytest.approx(theirs)
