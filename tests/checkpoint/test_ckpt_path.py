"""Which file a path, "last" and "best" stand for."""

import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch

from fitlib import CheckpointError
from fitlib.callbacks import ModelCheckpoint
from fitlib.cli.command import main
from fitlib.loggers import CSVLogger
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter
from tests.checkpoint.runs import fit, plain_weights, steps_in


def monitoring(folder=None, **options):
    return ModelCheckpoint(folder, monitor="score", save_last=True, **options)


def weights_used(fitter, ckpt_path):
    module = Regression()
    fitter.test(module, loader(), ckpt_path=ckpt_path, verbose=False)
    return module


@pytest.mark.parametrize(
    ("folder", "options", "expected"),
    [
        (None, {"logger": True}, "lightning_logs/version_0/checkpoints"),
        (None, {"logger": False}, "checkpoints"),
        (None, {"logger": True, "default_root_dir": "a"}, "a/lightning_logs/version_0/checkpoints"),
        ("run [1] é", {"logger": True}, "run [1] é"),
    ],
)
def test_one_script_serves_the_first_start_and_every_restart(folder, options, expected, capsys):
    for steps in (3, 6, 6, 9):
        saver = ModelCheckpoint(folder, save_last=True)
        fitter = fit(saver, ckpt_path="last", max_epochs=-1, max_steps=steps, **options)
        assert_same_weights(fitter.model, plain_weights(steps))
    said = capsys.readouterr().out
    assert said.count("starts fresh") == 1
    assert said.count(f"Resuming from {expected}/last.ckpt") == 3
    assert steps_in(expected) == {"epoch=2-step=9.ckpt": 9, "last.ckpt": 9}


def test_last_takes_the_newest_run_that_has_a_checkpoint():
    for epochs in (2, 1):
        fit([], max_epochs=epochs, logger=True)
    fit([], max_epochs=1, logger=True, enable_checkpointing=False)
    fitter = fit([], max_epochs=3, logger=True, ckpt_path="last")
    assert fitter.ckpt_path == os.path.abspath("lightning_logs/version_1/checkpoints/last.ckpt")


def test_last_needs_no_last_file_and_ignores_the_dates_of_copies():
    fit(ModelCheckpoint("out", "{epoch}/model", save_top_k=-1), max_epochs=3)
    os.utime("out/epoch=2/model.ckpt", (0, 0))
    fitter = quiet_fitter(callbacks=[ModelCheckpoint("out", "{epoch}/model")])
    assert_same_weights(weights_used(fitter, "last"), plain_weights(12))


def test_last_ignores_a_run_in_a_subfolder():
    fit(ModelCheckpoint("out"), max_epochs=1)
    fit(ModelCheckpoint("out/other"), max_epochs=2)
    fitter = quiet_fitter(callbacks=[ModelCheckpoint("out")])
    assert_same_weights(weights_used(fitter, "last"), plain_weights(4))


def test_last_follows_a_subclasss_extension():
    class Renamed(ModelCheckpoint):
        FILE_EXTENSION, CHECKPOINT_NAME_LAST = ".pt", "latest"

    fit(Renamed("out", save_last=True), max_epochs=1)
    assert fit(Renamed("out"), max_epochs=2, ckpt_path="last").ckpt_path.endswith("latest.pt")


@pytest.mark.parametrize("folder", [None, "out"])
@pytest.mark.parametrize("new", [False, True])
@pytest.mark.parametrize(("ckpt_path", "step"), [("best", 8), ("last", 12)])
def test_evaluation_finds_best_and_last(folder, new, ckpt_path, step):
    fitter = fit(monitoring(folder), [2.0, 1.0, 3.0], logger=True)
    if new:
        fitter = quiet_fitter(callbacks=[monitoring(folder)], logger=True)
    assert_same_weights(weights_used(fitter, ckpt_path), plain_weights(step))


def test_a_new_fitter_finds_the_best_without_being_told_the_monitor():
    fit(monitoring(save_weights_only=True), [2.0, 1.0, 3.0], logger=True)
    fitter = quiet_fitter(enable_checkpointing=True, logger=True)
    assert_same_weights(weights_used(fitter, "best"), plain_weights(8))


def test_best_is_found_after_a_move_and_beside_another_callbacks_folder():
    fit([monitoring("a/best"), ModelCheckpoint("a/newest")], [2.0, 1.0, 3.0])
    shutil.move("a", "b")
    fitter = quiet_fitter(callbacks=[ModelCheckpoint("b/newest"), monitoring("b/best")])
    assert_same_weights(weights_used(fitter, "best"), plain_weights(8))


def test_evaluation_without_a_module_takes_the_best():
    fitter = fit(monitoring(), [2.0, 1.0, 3.0])
    fitter.test(dataloaders=loader(), verbose=False)
    assert_same_weights(fitter.model, plain_weights(8))


@pytest.mark.parametrize("ckpt_path", ["best", "last", "out/epoch=1-step=8.ckpt", Path("copy")])
@pytest.mark.parametrize("new", [False, True])
def test_fit_resumes(ckpt_path, new):
    scores = [2.0, 1.0, 3.0, 4.0]
    fitter = fit(monitoring("out"), scores, max_epochs=3)
    shutil.copy("out/last.ckpt", "copy")
    if new:
        fitter = fit(monitoring("out"), scores, ckpt_path=ckpt_path)
    else:
        fitter.max_epochs = 4
        fitter.fit(fitter.model, loader(), loader(4), ckpt_path=ckpt_path)
    assert_same_weights(fitter.model, plain_weights(16))
    assert fitter.checkpoint_callback.best_model_path.endswith("epoch=1-step=8.ckpt")


@pytest.mark.parametrize(
    ("ckpt_path", "kind", "message"),
    [
        ("nothing.ckpt", FileNotFoundError, "no checkpoint at .*nothing.ckpt"),
        (".", FileNotFoundError, "no .ckpt file in"),
        ("best", ValueError, "found no best checkpoint"),
        ("last", FileNotFoundError, "no checkpoint to test with"),
    ],
)
def test_evaluation_never_goes_on_without_its_file(ckpt_path, kind, message):
    with pytest.raises(kind, match=message):
        weights_used(quiet_fitter(enable_checkpointing=True), ckpt_path)


def test_best_by_another_monitor_is_not_taken():
    fit(monitoring("out"), [1.0])
    with pytest.raises(ValueError, match="found no best checkpoint"):
        weights_used(quiet_fitter(callbacks=[ModelCheckpoint("out", monitor="other")]), "best")


# A run's folder in the place of a file


@pytest.fixture(params=["default", "subfolders", "weights only", "inside", "elsewhere"])
def run_folder(request):
    """A moved run whose best is of step 8 and last of step 12. Another may share its dirpath."""

    def saver(version):
        return {
            "default": monitoring(),
            "subfolders": monitoring(filename="{epoch}/model"),
            "weights only": monitoring(save_weights_only=True),
            "inside": monitoring(f"lightning_logs/version_{version}/own"),
            "elsewhere": monitoring("shared"),
        }[request.param]

    logger = CSVLogger(".", version=0)
    fit(saver(0), [2.0, 1.0, 3.0], logger=logger)
    fit(saver(1), [0.0], logger=CSVLogger(".", version=1))
    return shutil.move(logger.log_dir, "moved")


def test_a_folder_stands_for_its_best_checkpoint_and_in_fit_for_its_last(run_folder):
    warm = Regression()
    warm.load_weights(Path(run_folder))
    main(["export", run_folder, "out.safetensors"])
    for loaded in (
        warm,
        Regression.load_from_checkpoint(run_folder),
        weights_used(quiet_fitter(), run_folder),
        safetensors.torch.load_file("out.safetensors"),
    ):
        assert_same_weights(loaded, plain_weights(8))
    starts = []
    hooks = {"on_train_start": lambda fitter: starts.append(fitter.global_step)}
    fitter = fit([hooks], max_epochs=4, ckpt_path=run_folder)
    assert starts == [12]
    assert_same_weights(fitter.model, plain_weights(16))


def test_without_a_monitor_a_folder_stands_for_its_last():
    fit(ModelCheckpoint("out", every_n_train_steps=3, save_last=True), max_epochs=2)
    assert_same_weights(Regression.load_from_checkpoint("out"), plain_weights(8))


def test_files_of_weights_alone_know_their_run_and_which_is_best():
    saver = ModelCheckpoint("out", monitor="score", save_top_k=2, save_weights_only=True)
    for folder in ("out", fit(saver, [1.0, 2.0], logger=True).log_dir):
        assert_same_weights(Regression.load_from_checkpoint(folder), plain_weights(4))


def test_a_folder_of_runs_is_no_run():
    fit([], max_epochs=1, logger=True)
    with pytest.raises(FileNotFoundError, match="Name one run, such as lightning_logs/version_0"):
        Regression.load_from_checkpoint("lightning_logs")


def test_last_is_refused_with_checkpointing_off():
    with pytest.raises(ValueError, match="checkpointing is off"):
        fit([], max_epochs=1, enable_checkpointing=False, ckpt_path="last")


@pytest.mark.parametrize("ckpt_path", ["last", "out/model.ckpt"])
def test_weights_alone_cannot_be_resumed(ckpt_path):
    fit(ModelCheckpoint("out", "model", save_weights_only=True), max_epochs=1)
    with pytest.raises(CheckpointError, match="model.ckpt.* weights only"):
        fit(ModelCheckpoint("out"), max_epochs=2, ckpt_path=ckpt_path)
