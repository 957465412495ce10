"""Callbacks that have served one run start afresh in the next."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

from fitlib import Callback
from fitlib.callbacks import BackboneFinetuning, EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter
from tests.callbacks.two_parts import TwoParts
from tests.checkpoint.runs import fit, steps_in


@pytest.mark.parametrize("ckpt_path", [None, "last"])
def test_shared_callbacks_do_what_new_ones_would(on, ckpt_path):
    def build():
        saver = ModelCheckpoint(monitor="val_loss", save_last=True)
        return [
            saver,
            EarlyStopping("val_loss", 0.02, 1),
            BackboneFinetuning(1),
            EMAWeightAveraging(),
        ]

    def train(callbacks, root):
        torch.manual_seed(0)
        fitter = on.fitter(max_epochs=4, callbacks=callbacks, logger=True, default_root_dir=root)
        fitter.fit(module := TwoParts(), loader(), loader(), ckpt_path=ckpt_path)
        best = Path(callbacks[0].best_model_path).relative_to(Path(root).absolute())
        return module, fitter.global_step, best

    shared = build()
    train(shared, "first")
    (module, *results), (expected, *wanted) = train(shared, "second"), train(build(), "new")
    assert results == wanted
    assert_same_weights(module, expected)


class Counting(Callback):
    def __init__(self):
        self.steps, self.total, self.lowest, self.limit = 0, torch.zeros(()), None, 6
        self.history, self.runs = [], []

    def on_train_batch_end(self, fitter, module, outputs, batch, batch_idx):
        self.steps, self.extra = self.steps + 1, getattr(self, "extra", 0) + 1
        self.total += 1
        self.lowest = -self.steps if self.lowest is None else self.lowest - 1
        self.history.append(batch_idx)
        fitter.should_stop = self.steps >= self.limit

    def on_fit_end(self, fitter, module):
        self.runs.append((self.steps, self.extra, int(self.total), -self.lowest, len(self.history)))

    def state_dict(self):
        return {"history": self.history, "limit": self.limit}

    def load_state_dict(self, state_dict):
        vars(self).update(state_dict)


@pytest.mark.parametrize(
    "passed", [lambda c: c, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_state_and_numbers_go_back_while_settings_and_other_objects_stay(passed):
    callback = Counting()
    for limit in (None, 3, None):
        callback = passed(callback)
        callback.limit = limit or callback.limit
        quiet_fitter(max_epochs=9, callbacks=callback).fit(Regression(), loader())
    assert callback.runs == [(6,) * 5, (3,) * 5, (3,) * 5]


def test_state_that_hooks_build_needs_no_reset():
    class Late(Callback):
        def on_fit_start(self, fitter, module):
            self.seen = []

        def on_window_end(self, fitter, module):
            self.seen.append(fitter.global_step)

        def state_dict(self):
            return {"seen": self.seen}

    callback = Late()
    for _ in range(2):
        quiet_fitter(max_epochs=1, callbacks=callback).fit(Regression(), loader())
    assert callback.seen == [1, 2, 3, 4]


def test_a_saver_keeps_its_findings_for_evaluation_and_takes_a_new_dirpath():
    saver = ModelCheckpoint(filename="best", monitor="score")
    fit(saver, [1.0, 2.0], logger=True)
    other = quiet_fitter(callbacks=saver)
    other.test(Regression(), loader(), ckpt_path="best", verbose=False)
    assert other.ckpt_path.endswith("version_0/checkpoints/best.ckpt")
    saver.dirpath = Path("chosen")
    fit(saver, [3.0, 2.0], logger=True)
    assert steps_in("chosen") == {"best.ckpt": 8}
    assert steps_in("lightning_logs/version_0/checkpoints") == {"best.ckpt": 4}


def test_runs_that_take_turns_each_get_their_callbacks_back():
    callbacks = [counting := Counting(), ModelCheckpoint(filename="{step}")]
    counting.limit = 99
    runs = [(quiet_fitter(callbacks=callbacks, logger=True), Regression()) for _ in range(2)]
    for epochs, (fitter, module) in enumerate(runs * 2, 1):
        fitter.max_epochs = epochs
        fitter.fit(module, loader())
    assert counting.runs == [(steps,) * 5 for steps in (4, 8, 12, 16)]
    for version, step in enumerate((12, 16)):
        folder = f"lightning_logs/version_{version}/checkpoints"
        assert steps_in(folder) == {f"step={step}.ckpt": step}
