"""ModelCheckpoint in folders that are shared, used, moved or not writable."""

import os
import shutil
import threading
from pathlib import Path

import pytest
import torch

from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.pool import run_on
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter
from fitlib.testing.target import Target
from fitlib_strategies import AsyncCheckpointIO, TorchCheckpointIO
from tests.checkpoint.runs import Scored, fit, step_of, steps_in


def best_two(folder="out"):
    return ModelCheckpoint(folder, "{epoch}", "score", save_top_k=2, save_last=True)


@pytest.mark.parametrize("counter", [True, False])
def test_two_callbacks_in_one_folder_keep_each_others_files(counter):
    best = ModelCheckpoint("out", monitor="score", enable_version_counter=counter)
    newest = ModelCheckpoint("out", save_last=True, enable_version_counter=counter)
    fit([best, newest], [2.0, 1.0, 3.0])
    assert steps_in("out") == {
        "epoch=1-step=8.ckpt": 8,
        "epoch=2-step=12.ckpt": 12,
        "last.ckpt": 12,
    }


def test_a_name_is_taken_while_its_file_is_still_on_its_way():
    class Held(TorchCheckpointIO):
        def save_checkpoint(self, *arguments):
            assert named.wait(60)
            super().save_checkpoint(*arguments)

    class Second(ModelCheckpoint):
        def state_dict(self):
            if self.best_model_path:
                named.set()
            return super().state_dict()

    named = threading.Event()
    savers = [ModelCheckpoint("out", "model"), Second("out", "model")]
    fit(savers, max_epochs=1, plugins=AsyncCheckpointIO(Held()))
    assert steps_in("out") == {"model.ckpt": 4, "model-v1.ckpt": 4}


def test_last_never_falls_behind_another_callbacks_file():
    def crash(fitter):
        if fitter.global_step == 7:
            raise ZeroDivisionError

    savers = [ModelCheckpoint("out", save_last=True), ModelCheckpoint("out", every_n_train_steps=3)]
    with pytest.raises(ZeroDivisionError):
        fit([*savers, {"on_window_end": crash}], max_epochs=2)
    assert step_of("out/last.ckpt") == 6


def test_another_runs_files_all_survive():
    fit(best_two(), [1.0, 2.0])
    fit(best_two(), [3.0, 2.0, 1.0])
    theirs = {"epoch=0.ckpt": 4, "epoch=1.ckpt": 8, "last-v1.ckpt": 8}
    assert steps_in("out") == theirs | {"epoch=1-v1.ckpt": 8, "epoch=2.ckpt": 12, "last.ckpt": 12}


def test_a_callback_that_serves_a_second_run_starts_anew():
    saver = ModelCheckpoint("out", "best", "score", save_last=True)
    fit(saver, [1.0])
    fit(saver, [2.0])
    assert set(steps_in("out")) == {"best.ckpt", "last-v1.ckpt", "best-v1.ckpt", "last.ckpt"}
    assert saver.best_model_score == 2


def test_a_second_fit_of_one_fitter_goes_on_with_its_files():
    fitter = fit(ModelCheckpoint("out", "{epoch}", save_last=True), max_epochs=1)
    fitter.max_epochs = 2
    fitter.fit(fitter.model, loader())
    assert steps_in("out") == {"epoch=1.ckpt": 8, "last.ckpt": 8}


@pytest.mark.parametrize("folder", ["out", "moved"])
def test_a_resumed_run_goes_on_ranking_its_files(folder):
    fit(best_two(), [1.0, 4.0])
    shutil.move("out", folder)
    fit(best_two(folder), [1.0, 4.0, 2.0, 3.0], ckpt_path="last")
    assert steps_in(folder) == {"epoch=0.ckpt": 4, "epoch=2.ckpt": 12, "last.ckpt": 16}
    assert os.listdir() == [folder]


@pytest.mark.parametrize("source", ["out", "new/pretraining"])
def test_resuming_into_another_folder_leaves_the_first_alone(source):
    fit(best_two(source), [3.0, 4.0])
    before = steps_in(source)
    fit(best_two("new"), [3.0, 4.0, 2.0, 1.0], ckpt_path=f"{source}/last.ckpt")
    assert steps_in(source) == before
    assert step_of("new/last.ckpt") == 16


def test_going_back_keeps_the_source_and_the_later_work():
    fit(ModelCheckpoint("out", "best", "score", save_last=True), [1.0, 2.0, 3.0])
    fit(ModelCheckpoint("out", "{epoch}", "score"), [1.0, 0.5], ckpt_path="best")
    expected = {"best.ckpt": 4, "last-v1.ckpt": 12, "epoch=1.ckpt": 8, "last.ckpt": 8}
    assert steps_in("out") == expected


def test_resuming_clears_half_written_files_of_this_run_alone():
    fit(best_two(), [1.0])
    ours, theirs = Path("out/.a.fitlib-partial"), Path("out/other/.b.fitlib-partial")
    theirs.parent.mkdir()
    ours.touch()
    theirs.touch()
    fit(best_two(), [1.0, 2.0], ckpt_path="last")
    assert (ours.exists(), theirs.exists()) == (False, True)


@pytest.mark.parametrize("name", ["../a.ckpt", "link/a.ckpt", "notes.txt"])
def test_pruning_stays_among_the_folders_checkpoints(name):
    fit(ModelCheckpoint("out", save_last=True), max_epochs=1)
    os.symlink("..", "out/link")
    (path := Path("out", name)).touch()
    checkpoint = torch.load("out/last.ckpt")
    (state,) = checkpoint["callbacks"].values()
    state["kept"] = {f"{state['dirpath']}/{name}": None}
    torch.save(checkpoint, "out/last.ckpt")
    fit(ModelCheckpoint("out"), max_epochs=3, ckpt_path="out/last.ckpt")
    assert path.exists()


@pytest.mark.parametrize(
    ("hook", "expected"),
    [("on_window_end", {"epoch=1.ckpt": 2, "last.ckpt": 3}), ("on_train_end", {"last.ckpt": 3})],
)
def test_files_of_a_deleted_folder_leave_the_ranking(on, hook, expected):
    def delete(fitter):
        fitter.strategy.checkpoint_io.teardown()
        if fitter.is_global_zero and (fitter.global_step == 2 or hook == "on_train_end"):
            shutil.rmtree("out")

    saver, module = ModelCheckpoint("out", "{epoch}", "score", save_last=True), Scored()
    module.scores = [1.0, 2.0, 3.0]
    fitter = on.fitter(max_epochs=3, callbacks=[{hook: delete}, saver], plugins=AsyncCheckpointIO())
    fitter.fit(module, loader(4 * on.ranks), loader(4))
    assert {path.name: step_of(path) for path in Path("out").glob("*.ckpt")} == expected
    assert [Path(path).name for path in saver.best_k_models] == list(expected)[:-1]


class LosesAnIndex(TorchCheckpointIO):
    """Does what a kill between the shards and the index of step 2 would."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if checkpoint.get("global_step") != 2:
            super().save_checkpoint(checkpoint, path, storage_options)


def fail_and_start_again(on):
    saver = ModelCheckpoint("out", "{step}", save_top_k=-1, every_n_train_steps=1)
    on.fitter(max_steps=2, callbacks=saver, plugins=LosesAnIndex()).fit(Regression(), loader())
    if on.rank == 0:
        assert len(os.listdir("out/step=2.ckpt.shards")) > on.ranks
        os.rename("out/step=1.ckpt", "out/renamed.pt")
    on.fitter(max_epochs=1, callbacks=ModelCheckpoint("out", "new")).fit(Regression(), loader())
    assert {path.name for path in Path("out").glob("*.shards")} == {
        "step=1.ckpt.shards",
        "new.ckpt.shards",
    }
    assert len(os.listdir("out/new.ckpt.shards")) == on.ranks
    Regression.load_from_checkpoint("out/renamed.pt")


def test_shards_of_a_failed_save_are_cleared_and_those_of_a_renamed_checkpoint_stay():
    on = Target("fsdp", 2)
    run_on(on, fail_and_start_again, {"on": on}, "shards")


def test_a_folder_that_cannot_be_made_is_an_error_before_step_one():
    Path("file").touch()
    fitter = quiet_fitter(callbacks=[ModelCheckpoint("file/out")], max_epochs=1)
    with pytest.raises(OSError, match="Cannot write checkpoints to .*file/out"):
        fitter.fit(Regression(), loader())
    assert fitter.global_step == 0


def test_a_read_only_folder_is_an_error_before_step_one(tmp_path):
    fit(ModelCheckpoint("warm"), max_epochs=1)  # imports what another user might not get to read
    (tmp_path / "out").mkdir(mode=0o555)
    fitter, user = quiet_fitter(callbacks=[ModelCheckpoint("out")], max_epochs=1), os.geteuid()
    os.seteuid(user or 65534)  # root ignores permission bits
    try:
        with pytest.raises(PermissionError, match="Cannot write checkpoints to .*out: Permission"):
            fitter.fit(Regression(), loader())
    finally:
        os.seteuid(user)
    assert fitter.global_step == 0
