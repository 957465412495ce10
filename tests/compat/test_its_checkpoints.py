"""Files that Lightning wrote load, and resume to the weights of its unbroken run."""

import argparse
import collections
import datetime
import enum
import functools
import os
import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import fitlib
from fitlib import CheckpointError
from fitlib.testing.suite.toys import assert_same_weights, loader, network, samples
from tests.compat.kits import OURS, THEIRS, UNADVISED, module_class, trainer

pytestmark = UNADVISED


class SaveEverywhere(lightning.Callback):
    def __init__(self, folder="."):
        self.folder, self.paths = folder, []

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.paths.append(f"{self.folder}/{len(self.paths)}-step-{trainer.global_step}.ckpt")
            trainer.save_checkpoint(self.paths[-1])

    on_train_epoch_start = on_train_batch_end = on_validation_end = save
    on_train_epoch_end = on_train_end = save


def train(L, module, ckpt_path=None, data=None, **options):
    fitter = trainer(L, **options)
    fitter.fit(module, data or loader(), loader(4), ckpt_path=ckpt_path)
    return fitter


def outcome(fitter):
    (optimizer,) = fitter.optimizers
    return {
        "weights": fitter.lightning_module.state_dict(),
        "momentum": optimizer.state_dict()["state"],
        "rate": optimizer.param_groups[0]["lr"],
        "place": (fitter.global_step, fitter.current_epoch),
    }


@pytest.mark.parametrize(
    ("interval", "options"),
    [
        ("epoch", {"val_check_interval": 2}),
        ("step", {"accumulate_grad_batches": 2, "val_check_interval": 3}),
        ("step", {"limit_train_batches": 3, "precision": "64-true"}),
    ],
)
def test_a_file_from_any_hook_resumes_to_the_unbroken_runs_end(interval, options):
    def run(L, path=None, **more):
        return outcome(train(L, module_class(L)(interval), path, max_epochs=3, **options, **more))

    unbroken = run(THEIRS, callbacks=(saver := SaveEverywhere()))
    for path in saver.paths:
        torch.testing.assert_close(run(OURS, path), unbroken, msg=lambda text, p=path: p + text)


@pytest.mark.parametrize("first", [4, 6], ids=["last batch", "epoch end"])
def test_a_file_from_a_run_that_lightning_had_resumed_itself(first):
    """Lightning's epoch counters drift apart at a resume."""
    module = module_class(THEIRS)
    train(THEIRS, module(), max_steps=4, callbacks=(before := SaveEverywhere()))
    saver = SaveEverywhere("again")
    last = train(
        THEIRS, module(), before.paths[first], max_steps=10, val_check_interval=2, callbacks=saver
    )
    for path in saver.paths:
        resumed = train(OURS, module_class(OURS)(), path, max_epochs=3)
        assert (resumed.global_step, resumed.current_epoch) == (12, 3), path
    assert last.global_step == 10


def test_a_run_that_max_steps_cut_short_goes_on_in_that_epoch():
    unbroken = train(THEIRS, module_class(THEIRS)(), max_epochs=3)
    train(THEIRS, module_class(THEIRS)(), max_steps=6).save_checkpoint("cut.ckpt")
    resumed = train(OURS, module_class(OURS)(), "cut.ckpt", max_epochs=3)
    torch.testing.assert_close(outcome(resumed), outcome(unbroken))


class Watched(Dataset):
    def __init__(self):
        self.data = samples()

    def __len__(self):
        return 16

    def __getitem__(self, index):
        assert index >= 8, "a sample that is skipped was loaded"
        return self.data[index]


@pytest.mark.parametrize(
    "data",
    [
        lambda: DataLoader(Watched(), 4),
        lambda: DataLoader(Watched(), 4, num_workers=1),
        lambda: lambda: iter(loader()),
    ],
    ids=["indices", "workers", "stream"],
)
def test_the_batches_before_the_file_are_passed_over(data):
    saver = SaveEverywhere()
    unbroken = train(THEIRS, module_class(THEIRS)(), max_epochs=1, callbacks=saver)
    resumed = train(OURS, module_class(OURS)(), saver.paths[2], data(), max_epochs=1)
    torch.testing.assert_close(outcome(resumed), outcome(unbroken))


def test_a_plateau_scheduler_goes_on_as_in_lightnings_own_resume():
    def run(L, path=None, epochs=6):
        saver = L.pytorch.callbacks.ModelCheckpoint(L.__name__, "first", every_n_epochs=3)
        callbacks = [] if path else [saver]
        fitter = trainer(L, max_epochs=epochs, callbacks=callbacks)
        fitter.fit(module_class(L)("plateau"), loader(), loader(), ckpt_path=path)
        return fitter

    run(THEIRS, epochs=3)
    ours, theirs = (run(L, "lightning/first.ckpt") for L in (OURS, THEIRS))
    torch.testing.assert_close(outcome(ours), outcome(theirs))
    assert outcome(ours)["rate"] < 0.1


def test_last_finds_lightnings_run_and_the_callbacks_go_on():
    def run(L, epochs, path=None):
        kinds = L.pytorch.callbacks
        saver = kinds.ModelCheckpoint("kept", monitor="val_loss", save_top_k=2, save_last=True)
        stopper = kinds.EarlyStopping("val_loss", min_delta=10, patience=4)
        train(L, module_class(L)(), path, max_epochs=epochs, callbacks=[saver, stopper])
        return sorted(os.listdir("kept")), saver.best_model_path, stopper.stopped_epoch

    unbroken = run(THEIRS, 9)
    shutil.rmtree("kept")
    run(THEIRS, 3)
    assert run(OURS, 9, "last") == unbroken
    assert unbroken[2] == 4
    assert "fitlib" in torch.load("kept/last.ckpt")


def test_the_default_folders_are_searched_and_best_is_found(capsys):
    def fitter(L):
        saver = L.pytorch.callbacks.ModelCheckpoint(monitor="val_loss", mode="max", save_last=True)
        return trainer(L, logger=L.pytorch.loggers.CSVLogger("."), callbacks=[saver], max_epochs=2)

    (theirs := fitter(THEIRS)).fit(module_class(THEIRS)(), loader(), loader())
    expected = theirs.test(module_class(THEIRS)(), loader(), ckpt_path="best")
    found = fitter(OURS).test(module_class(OURS)(), loader(), ckpt_path="best")
    torch.testing.assert_close(found, expected)
    assert "lightning_logs/version_0/checkpoints/epoch=0" in capsys.readouterr().out


def test_two_optimizers_count_one_step_for_a_batch():
    def module(L):
        class Pair(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.nets = torch.nn.ModuleList([network(), network(seed=1)])
                self.automatic_optimization = False

            def training_step(self, batch, batch_idx):
                for net, optimizer in zip(self.nets, self.optimizers(), strict=True):
                    optimizer.zero_grad()
                    self.manual_backward((net(batch[0]) - batch[1]).square().mean())
                    optimizer.step()

            def configure_optimizers(self):
                return [torch.optim.Adam(net.parameters(), 0.1) for net in self.nets]

        return Pair()

    unbroken = train(THEIRS, module(THEIRS), max_epochs=2, callbacks=(saver := SaveEverywhere()))
    resumed = train(OURS, module(OURS), saver.paths[2], max_epochs=2)
    assert_same_weights(resumed.model, unbroken.lightning_module, within=1e-6)
    assert (resumed.global_step, unbroken.global_step) == (8, 16)


@pytest.mark.parametrize("step", [4, 10, 12])
@pytest.mark.parametrize("kind", ["finetuning", "average"])
def test_callbacks_that_change_the_weights_go_on(kind, step):
    def run(L, path=None):
        class Module(module_class(L)):
            @property
            def backbone(self):
                return self.net[0]

            def configure_optimizers(self):
                return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.1)

        kinds = L.pytorch.callbacks
        own = (
            kinds.BackboneFinetuning(1)
            if kind == "finetuning"
            else kinds.EMAWeightAveraging(decay=0.8)
        )
        saver = kinds.ModelCheckpoint(L.__name__, "{step}", every_n_train_steps=2, save_top_k=-1)
        return train(L, Module(), path, max_epochs=4, callbacks=[own, saver]).lightning_module

    unbroken = run(THEIRS)
    assert_same_weights(run(OURS, f"lightning/step={step}.ckpt"), unbroken, within=1e-5)


def test_the_loss_scale_and_the_time_spent_come_back():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    first = train(
        THEIRS, module_class(THEIRS)(), max_epochs=1, plugins=plugin, max_time={"days": 1}
    )
    first.save_checkpoint("a.ckpt")
    resumed = train(OURS, module_class(OURS)(), "a.ckpt", max_epochs=2, precision="16-mixed")
    assert (resumed.global_step, resumed.precision_plugin.loss_scale) == (8, 8.0)

    checkpoint = torch.load("a.ckpt")
    checkpoint["callbacks"]["Timer"]["time_elapsed"]["train"] = 3600.0
    torch.save(checkpoint, "late.ckpt")
    for limit in (
        {"max_time": {"minutes": 59}},
        {"callbacks": fitlib.callbacks.Timer("00:00:59:00")},
    ):
        assert (
            train(OURS, module_class(OURS)(), "late.ckpt", max_epochs=2, **limit).global_step == 4
        )


def test_a_file_with_weights_only_cannot_resume():
    first = train(THEIRS, module_class(THEIRS)(), max_epochs=1)
    first.save_checkpoint("a.ckpt", weights_only=True)
    with pytest.raises(CheckpointError, match="weights only.*load_weights"):
        train(OURS, module_class(OURS)(), "a.ckpt", max_epochs=2)
    (module := module_class(OURS)()).load_weights("a.ckpt")
    assert_same_weights(module, first.lightning_module)


# Objects in the file


class Size(enum.Enum):
    SMALL = 1


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def configured(L):
    class Configured(module_class(L)):
        def __init__(self, width=1, **others):
            super().__init__()
            self.save_hyperparameters()

        def configure_optimizers(self):  # its rates are numpy's floats
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, np.cos)]

    return Configured


def test_common_values_come_back_without_unsafe_loading():
    values = {
        "args": argparse.Namespace(data=Path("données/a"), rate=np.float32(0.5)),
        "every": datetime.timedelta(minutes=3),
        "size": Size.SMALL,
        "counts": collections.defaultdict(list, a=[1]),
        "nested": lightning.pytorch.utilities.AttributeDict(depth=2),
        "table": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
    }
    first = train(THEIRS, configured(THEIRS)(3, **values), max_epochs=1)
    first.save_checkpoint("a.ckpt")
    module = configured(OURS).load_from_checkpoint("a.ckpt")
    assert_same_weights(module, first.lightning_module)
    assert module.hparams.pop("table").tolist() == values.pop("table").tolist()
    assert module.hparams == values | {"width": 3}
    assert (module.hparams.nested.depth, module.hparams.counts["b"]) == (2, [])


def test_other_objects_run_no_code_and_are_an_error_only_where_they_are_needed():
    objects = {"trap": Trap(), "net": network(), "make": functools.partial(torch.optim.SGD, lr=1)}
    module, saver = configured(THEIRS)(), SaveEverywhere()
    module.hparams.update(objects)
    unbroken = train(THEIRS, module, max_epochs=2, callbacks=saver)
    path, allowed = saver.paths[6], torch.serialization.get_safe_globals()

    resumed = train(OURS, configured(OURS)(), path, max_epochs=2)
    torch.testing.assert_close(outcome(resumed), outcome(unbroken))
    with pytest.raises(CheckpointError, match="trap is a .*weights_only=False. Or pass trap="):
        configured(OURS).load_from_checkpoint(path, weights_only=None)
    configured(OURS).load_from_checkpoint(path, **dict.fromkeys(objects))
    assert not Path("sprung").exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)

    trusted = configured(OURS).load_from_checkpoint(path, weights_only=False)
    assert Path("sprung").exists()
    assert_same_weights(trusted.hparams.net, objects["net"])


def data_class(L):
    class Data(L.LightningDataModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.mean = None

        def train_dataloader(self):
            self.mean = torch.tensor(0.25)
            return loader(batch_size=self.hparams.batch_size)

        def state_dict(self):
            return {"mean": self.mean}

        def load_state_dict(self, state_dict):
            self.mean = state_dict["mean"]

    return Data


@pytest.mark.parametrize("L", [OURS, THEIRS], ids=["ours", "theirs"])
def test_a_data_module_is_built_from_a_file(L):
    fitter = trainer(L, max_epochs=1)
    fitter.fit(module_class(L)(), data_class(L)({"batch_size": 8, "name": "a"}))
    fitter.save_checkpoint("a.ckpt")
    data = data_class(OURS).load_from_checkpoint("a.ckpt", name="b")
    assert (data.hparams, data.mean) == ({"batch_size": 8, "name": "b"}, 0.25)
