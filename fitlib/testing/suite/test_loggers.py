"""What every logger promises. `make()` builds one, and `read(logger)` returns its curves."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter


class Counting(Regression):
    def training_step(self, batch):
        self.log("curve", self.global_step + 0.5)
        return self.loss(batch)


def curve(steps):
    return [(step, step + 0.5) for step in range(steps)]


def fit(logger, module=None, ckpt_path=None, **options):
    fitter = quiet_fitter(logger=logger, max_epochs=2, log_every_n_steps=1, **options)
    fitter.fit(module or Counting(), loader(), loader(), ckpt_path=ckpt_path)
    return logger


def test_values_are_read_back_at_their_steps(make, read):
    seen = read(fit(make()))
    assert list(seen["curve"]) == curve(8)
    assert [step for step, _ in seen["val_loss"]] == [3, 7]


def test_a_resume_by_a_new_logger_leaves_one_clean_curve(make, read):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)
    fit(make(), callbacks=[saver], max_steps=5)
    assert list(read(fit(make(), ckpt_path="saved/step=3.ckpt"))["curve"]) == curve(8)


def test_odd_names_and_values_lose_no_others(make, read):
    class Odd(Counting):
        def training_step(self, batch):
            self.log_dict({"bad": math.nan, "a b/[c]=é@": 1.0, "x" * 300: math.inf})
            return super().training_step(batch)

    module = Odd()
    module.hparams.update(nested={"path": Path("a/b"), "huge": "y" * 9000}, seed=2**70)
    assert list(read(fit(make(), module))["curve"]) == curve(8)


def test_every_kind_of_record_is_taken(make, read):
    def show(fitter):
        Path("note.txt").write_text("kept")
        fitter.logger.log_image("image", torch.rand(3, 4, 5, dtype=torch.bfloat16))
        fitter.logger.log_audio("sound", torch.zeros(80), sample_rate=8000)
        fitter.logger.log_text("note", "größe")
        fitter.logger.log_histogram("spread", torch.arange(5))
        fitter.logger.log_artifact("note.txt")

    assert list(read(fit(make(), callbacks={"on_train_epoch_end": show}))["curve"]) == curve(8)


def test_an_error_in_training_loses_nothing_that_was_logged(make, read):
    def fail(fitter):
        raise ZeroDivisionError

    logger = make()
    with pytest.raises(ZeroDivisionError):
        fit(logger, callbacks={"on_train_epoch_end": fail})
    assert list(read(logger)["curve"]) == curve(4)


def test_it_draws_from_no_shared_random_stream(make, read):
    def outcome(logger):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        fit(logger, module := Counting(dropout=0.5))
        return module, (random.random(), np.random.rand())

    plain, logged = outcome(False), outcome(make())
    assert_same_weights(logged[0], plain[0])
    assert logged[1] == plain[1]
