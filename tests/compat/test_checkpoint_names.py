"""ModelCheckpoint leaves the same files as Lightning's, with the same weights in them."""

import datetime
import os
from pathlib import Path

import pytest
import torch

from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import assert_same_weights, loader
from tests.compat.kits import OURS, UNADVISED, module_class, on_both, trainer

pytestmark = UNADVISED


def files(folder="."):
    found = (path for path in Path(folder).rglob("*.ckpt"))
    return {str(path): torch.load(path, weights_only=True) for path in found}


def assert_same_files(ours, theirs):
    assert sorted(ours) == sorted(theirs) != []
    for name, checkpoint in ours.items():
        assert_same_weights(checkpoint["state_dict"], theirs[name]["state_dict"], within=1e-6)
        assert checkpoint["global_step"] == theirs[name]["global_step"]
        assert ("optimizer_states" in checkpoint) == ("optimizer_states" in theirs[name])


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({}, {}),
        ({"save_top_k": -1, "save_last": True}, {}),
        ({"save_last": "link", "verbose": True}, {}),
        ({"monitor": "val_loss", "save_top_k": 2, "filename": "{epoch:02d}-{val_loss:.2f}"}, {}),
        ({"monitor": "val_loss", "mode": "max", "save_weights_only": True}, {}),
        ({"monitor": "both_epoch", "filename": "{step}-{both_step:.1f}-{both_epoch:.1f}"}, {}),
        ({"monitor": "step", "mode": "max", "save_top_k": 2, "every_n_train_steps": 3}, {}),
        ({"filename": "e{epoch}/s{step}", "auto_insert_metric_name": False, "save_top_k": -1}, {}),
        ({"filename": "same", "save_top_k": 3, "monitor": "val_loss", "dirpath": "mine"}, {}),
        ({"filename": "same", "save_top_k": -1, "enable_version_counter": False}, {}),
        ({"every_n_epochs": 2, "save_top_k": -1}, {"max_epochs": 5}),
        ({"train_time_interval": datetime.timedelta(0), "save_top_k": -1}, {"max_epochs": 1}),
        ({"monitor": "val_loss", "save_top_k": 3}, {"val_check_interval": 2}),
        ({"save_top_k": -1, "save_on_train_epoch_end": True}, {"val_check_interval": 2}),
        ({"save_top_k": -1}, {"check_val_every_n_epoch": 2, "max_epochs": 4}),
        ({"save_top_k": -1}, {"max_steps": 6, "logger": True, "default_root_dir": "out"}),
    ],
)
def test_the_same_files_are_kept(saving, options):
    def script(L):
        saver = L.pytorch.callbacks.ModelCheckpoint(**saving)
        logger = options.get("logger") and L.pytorch.loggers.CSVLogger("out")
        settings = {"max_epochs": 3} | options | {"logger": logger or False}
        fitter = trainer(L, callbacks=[saver], **settings)
        fitter.fit(module_class(L)(), loader(), loader(10))
        scores = {os.path.relpath(path): float(v) for path, v in saver.best_k_models.items()}
        return files(), os.path.relpath(fitter.checkpoint_callback.best_model_path), scores

    ours, theirs = on_both(script)
    if "every_n_epochs" in saving:  # the run ends between two saves, and Lightning loses that end
        assert ours[0].pop("checkpoints/last.ckpt")["epoch"] >= options["max_epochs"] - 1
    assert_same_files(ours[0], theirs[0])
    assert ours[1] == theirs[1]
    assert ours[2] == pytest.approx(theirs[2], rel=1e-5)


def test_the_characters_of_a_name_can_be_changed_and_a_logged_step_is_used():
    def script(L):
        class Saver(L.pytorch.callbacks.ModelCheckpoint):
            CHECKPOINT_JOIN_CHAR, CHECKPOINT_EQUALS_CHAR, STARTING_VERSION = "+", "_", 7
            CHECKPOINT_NAME_LAST, FILE_EXTENSION = "newest", ".pt.ckpt"

        class Module(module_class(L)):
            def on_train_epoch_end(self):
                self.log("step", 100.0 * self.current_epoch)

        savers = [Saver("a", save_last=True), Saver("b", "x", "val_loss", save_top_k=-1)]
        trainer(L, callbacks=savers, max_epochs=2).fit(Module(), loader(), loader())
        return files()

    ours, theirs = on_both(script)
    assert_same_files(ours, theirs)
    assert {"a/epoch_1+step_100.pt.ckpt", "b/x+v7.pt.ckpt"} < ours.keys()


def failing(L):
    class Module(module_class(L)):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 6:
                raise OSError("no disk")

    return Module()


@pytest.mark.parametrize("asked", [True, False])
def test_an_error_saves_only_if_asked(asked):
    def script(L):
        saver = L.pytorch.callbacks.ModelCheckpoint(save_on_exception=asked, save_last=True)
        with pytest.raises(OSError, match="no disk"):
            trainer(L, callbacks=[saver], max_epochs=3).fit(failing(L), loader(), loader())
        return files()

    ours, theirs = on_both(script)
    assert_same_files(ours, theirs)
    assert ("checkpoints/epoch=1-step=6.ckpt" in ours) == asked


def test_a_template_as_the_last_name_is_refused():
    saver = ModelCheckpoint()
    saver.CHECKPOINT_NAME_LAST = "{epoch}-last"
    with pytest.raises(ValueError, match="takes no fields"):
        trainer(OURS, callbacks=[saver], max_epochs=1).fit(module_class(OURS)(), loader())
