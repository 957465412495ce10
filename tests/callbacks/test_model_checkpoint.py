"""When ModelCheckpoint saves, what it keeps and what it calls the files."""

import math
import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from fitlib.callbacks import ModelCheckpoint, model_checkpoint
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter
from fitlib_strategies import AsyncCheckpointIO
from tests.checkpoint.runs import Scored, fit, step_of, steps_in


def test_the_default_keeps_the_newest_epoch_and_last():
    module = Regression()
    quiet_fitter(max_epochs=3, enable_checkpointing=True, logger=True).fit(module, loader())
    folder = "lightning_logs/version_0/checkpoints"
    assert steps_in(folder) == {"epoch=2-step=12.ckpt": 12, "last.ckpt": 12}
    assert_same_weights(torch.load(f"{folder}/last.ckpt")["state_dict"], module)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("mode", "top_k", "epochs"),
    [("min", 1, [3]), ("min", 2, [3, 1]), ("max", 3, [0, 4, 2]), ("min", -1, [3, 1, 2, 4, 0])],
)
def test_the_best_files_are_kept(mode, top_k, epochs, background):
    scores = [5.0, 2.0, 3.0, 1.0, 4.0]
    saver = ModelCheckpoint("out", "{epoch}", "score", save_top_k=top_k, mode=mode)
    fit(saver, scores, plugins=AsyncCheckpointIO() if background else None)
    assert steps_in("out") == {f"epoch={epoch}.ckpt": 4 * epoch + 4 for epoch in epochs}
    assert saver.best_model_path == os.path.abspath(f"out/epoch={epochs[0]}.ckpt")
    assert saver.kth_best_model_path == os.path.abspath(f"out/epoch={epochs[-1]}.ckpt")
    assert saver.best_model_score == scores[epochs[0]]
    assert sorted(saver.best_k_models.values()) == sorted(scores[epoch] for epoch in epochs)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_nan_is_the_worst_score_and_a_tie_keeps_the_older_file(mode):
    fit(ModelCheckpoint("out", "{epoch}", "score", mode=mode), [math.nan, 0.0, math.nan, 0.0])
    assert steps_in("out") == {"epoch=1.ckpt": 8}


def test_last_goes_on_when_the_monitor_stops_improving():
    fit(ModelCheckpoint("out", "best", "score", save_last=True), [2.0, 1.0] + [3.0] * 8)
    assert steps_in("out") == {"best.ckpt": 8, "last.ckpt": 40}


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"save_top_k": 2}, [16, 20]),
        ({"save_top_k": -1, "every_n_epochs": 2}, [8, 16, 20]),
        ({"save_top_k": -1, "every_n_train_steps": 6}, [6, 12, 18, 20]),
        ({"save_top_k": -1, "every_n_train_steps": 6, "every_n_epochs": 3}, [6, 12, 18, 20]),
        ({"save_top_k": 0}, []),
        ({"every_n_train_steps": 50}, [20]),
        ({"save_top_k": 0, "save_last": True}, [20]),
        ({"every_n_train_steps": 6, "save_last": True}, [18, 20]),
    ],
)
def test_the_rhythm_of_saving(options, steps):
    fit(ModelCheckpoint("out", **options), max_epochs=5)
    assert sorted(steps_in("out").values()) == steps


def test_steps_are_updates_and_a_skipped_window_saves_nothing_new():
    class Skipping(Regression):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (4, 5) else self.loss(batch)

    saver = ModelCheckpoint("out", "{step}", save_top_k=-1, every_n_train_steps=2)
    fitter = quiet_fitter(callbacks=[saver], max_epochs=1, accumulate_grad_batches=2)
    fitter.fit(Skipping(), loader(40))
    assert steps_in("out") == {"step=2.ckpt": 2, "step=4.ckpt": 4}


def test_saving_by_the_clock(monkeypatch):
    class Clock:
        """Every update takes a minute."""

        @staticmethod
        def monotonic():
            return 60.0 * fitter.global_step

    saver = ModelCheckpoint("out", save_top_k=-1, train_time_interval=timedelta(minutes=2.5))
    fitter = quiet_fitter(callbacks=[saver], max_epochs=3)
    monkeypatch.setattr(model_checkpoint, "time", Clock)
    fitter.fit(Regression(), loader())
    assert sorted(steps_in("out").values()) == [3, 6, 9, 12]


@pytest.mark.parametrize(
    ("saving", "fitting", "steps"),
    [
        ({}, {"val_check_interval": 2}, [2, 4, 6, 8]),
        ({}, {"check_val_every_n_epoch": 2}, [8]),
        ({}, {"max_steps": 6}, [4]),
        ({"every_n_train_steps": 2}, {"val_check_interval": 2}, [2, 4, 6, 8]),
        ({"every_n_train_steps": 4}, {"val_check_interval": 2}, [4, 8]),
        ({"every_n_train_steps": 3}, {}, [4, 8]),
    ],
)
def test_a_validation_score_belongs_to_the_weights_in_its_file(saving, fitting, steps):
    saver = ModelCheckpoint("out", monitor="val_loss", save_top_k=-1, **saving)
    quiet_fitter(callbacks=[saver], max_epochs=2, **fitting).fit(Regression(), loader(), loader())
    files = steps_in("out")
    assert files.pop("last.ckpt", None) == fitting.get("max_steps")  # it ended without a score
    assert sorted(files.values()) == steps
    for path, score in saver.best_k_models.items():
        module = Regression()
        module.load_state_dict(torch.load(path)["state_dict"])
        torch.testing.assert_close(score, module.loss(loader().dataset.tensors))


def test_a_training_score_is_ranked_between_validations():
    saver = ModelCheckpoint("out", monitor="loss", save_top_k=-1, every_n_train_steps=3)
    quiet_fitter(callbacks=[saver], max_epochs=3).fit(Regression(), loader(), loader())
    assert sorted(steps_in("out").values()) == [3, 6, 9, 12]


def test_saving_at_the_epochs_end_can_be_forced():
    saver = ModelCheckpoint("out", monitor="val_loss", save_top_k=-1, save_on_train_epoch_end=True)
    fitter = quiet_fitter(callbacks=[saver], max_epochs=2, val_check_interval=3)
    fitter.fit(Regression(), loader(), loader())
    assert sorted(steps_in("out").values()) == [4, 8]


@pytest.mark.parametrize(
    ("template", "insert", "name"),
    [
        ("{epoch:02d}-{val/score:.2f}", True, "epoch=00-val_score=0.25.ckpt"),
        ("e{epoch}-s{val/score:.1e}", False, "e0-s2.5e-01.ckpt"),
        ("{epoch}/model [{step}] é", True, "epoch=0/model [step=4] é.ckpt"),
        ("{{x}}-{step}", False, "{x}-4.ckpt"),
    ],
)
def test_templates(template, insert, name):
    saver = ModelCheckpoint("out", template, "val/score", auto_insert_metric_name=insert)
    fit(saver, [0.25], name="val/score")
    assert steps_in("out") == {name: 4}


def test_a_name_can_be_formatted_without_a_run():
    name = ModelCheckpoint(filename="{epoch}-{a:.1f}").format_checkpoint_name
    assert name({"epoch": 3, "a": torch.tensor(0.25)}, ver=2) == "epoch=3-a=0.2-v2.ckpt"


@pytest.mark.parametrize("background", [False, True])
def test_equal_names_get_a_version_and_a_displaced_name_is_reused(background):
    saver = ModelCheckpoint("out", "best", "score", save_top_k=2)
    fit(saver, [3.0, 2.0, 1.0], plugins=AsyncCheckpointIO() if background else None)
    assert steps_in("out") == {"best.ckpt": 12, "best-v1.ckpt": 8}


def test_without_the_version_counter_files_are_replaced():
    for epochs in (2, 1):
        saver = ModelCheckpoint("out", "model", save_last=True, enable_version_counter=False)
        fit(saver, max_epochs=epochs)
    assert steps_in("out") == {"model.ckpt": 4, "last.ckpt": 4}


def test_weights_only_files_are_small_but_last_can_resume():
    fit(ModelCheckpoint("out", "model", save_last=True, save_weights_only=True), max_epochs=1)
    assert "optimizer_states" not in torch.load("out/model.ckpt")
    assert "optimizer_states" in torch.load("out/last.ckpt")


def test_verbose_names_each_file(capsys):
    fit(ModelCheckpoint("out", "{epoch}", "score", verbose=True), [1.0, 2.0])
    said = [line for line in capsys.readouterr().out.splitlines() if "Saved" in line]
    assert said == ["Saved out/epoch=0.ckpt."]


def test_fast_dev_run_writes_nothing():
    fit(ModelCheckpoint("out", monitor="score", save_last=True), [1.0], fast_dev_run=True)
    assert os.listdir() == []


@pytest.mark.parametrize("options", [{"monitor": "scor"}, {"filename": "{scor}"}])
@pytest.mark.filterwarnings("ignore:.*sanity check")
def test_an_unknown_name_is_an_error_that_keeps_the_work(options):
    with pytest.raises(ValueError, match='Did you mean "score"'):
        fit(ModelCheckpoint("out", **options), [1.0, 1.0])
    assert steps_in("out") == {"last.ckpt": 4}


def test_a_run_that_ends_before_its_first_score_says_so_and_leaves_its_weights():
    with pytest.warns(UserWarning, match="No best checkpoint was saved"):
        fit(ModelCheckpoint("out", monitor="score"), [1.0], max_steps=2)
    assert steps_in("out") == {"last.ckpt": 2}


def test_a_name_that_is_too_long_is_shortened():
    saver = ModelCheckpoint("out", "é" * 150 + "/" + "x" * 300 + "{step}", save_top_k=-1)
    fit(saver, max_epochs=2)
    assert sorted(steps_in("out").values()) == [4, 8]
    assert not any("-v1" in name for name in steps_in("out"))


def test_a_name_that_the_disk_refuses_leaves_last():
    os.mkdir("out")
    Path("out/taken").touch()
    with pytest.raises(OSError, match="taken/epoch=0.ckpt"):
        fit(ModelCheckpoint("out", "taken/{epoch}"), max_epochs=2)
    assert step_of("out/last.ckpt") == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "mni"}, '"min"'),
        ({"save_top_k": -2}, "save_top_k=-2"),
        ({"every_n_train_steps": 1.5}, "must be an integer"),
        ({"every_n_epochs": -1}, "0 or more"),
        ({"save_last": "yes"}, "True or False"),
        ({"train_time_interval": 30}, "no duration"),
        ({"filename": "{epoch"}, "no valid template"),
        ({"filename": "../{epoch}"}, "out of dirpath"),
        ({"filename": "a\0"}, "no file name can"),
        ({"filename": "{}"}, "has no name"),
        ({"filename": "{loss:.2q}"}, "no valid template"),
    ],
)
def test_a_bad_argument_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ModelCheckpoint(**options)


def test_a_nan_loss_leaves_the_good_checkpoint():
    class Diverging(Scored):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (math.nan if self.global_step == 5 else 1)

    saver = ModelCheckpoint("out", "{step}", every_n_train_steps=2, save_last=True)
    with pytest.raises(Exception, match="(?i)finite|nan"):
        quiet_fitter(callbacks=[saver], max_epochs=3).fit(Diverging(), loader())
    assert set(os.listdir("out")) == {"step=4.ckpt", "last.ckpt"}
    assert step_of(Path("out/last.ckpt")) == 4
    assert all(each.isfinite().all() for each in torch.load("out/last.ckpt")["state_dict"].values())
