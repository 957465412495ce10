"""Promise 7: no silent failure."""

import math
from pathlib import Path

import pytest
from torch import nn

from fitlib.callbacks import EarlyStopping, ModelCheckpoint
from fitlib.checkpoint.opening import open_checkpoint
from fitlib.testing.suite.oracle import fit_like_a_plain_loop
from fitlib.testing.suite.toys import MemoryLogger, Regression, loader
from fitlib_strategies import TorchCheckpointIO


class Spoiled(Regression):
    """Goes wrong in batch 3, on the last rank alone."""

    def __init__(self, what, manual=False):
        super().__init__()
        self.what, self.automatic_optimization = what, not manual

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx == 3 and self.global_rank == self.fitter.world_size - 1:
            if self.what == "loss":
                loss = loss + math.inf  # whose gradient is finite
            elif self.what == "gradient":
                loss = loss + (loss - loss.detach()).sqrt()  # whose value is finite
            elif self.what == "error":
                raise KeyError("only here")
        return loss if self.automatic_optimization else self.minimize(loss, self.optimizers())


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_nonfinite_value_names_its_step_and_the_good_checkpoint_stays(on, what, manual):
    saver = ModelCheckpoint("saved", every_n_train_steps=3, save_last=True)
    with on.raises(FloatingPointError, rf"{what} was non-finite.* step 3 \(epoch 0, batch 3\)"):
        on.fit(Spoiled(what, manual), loader(48, 2), callbacks=[saver])
    names = {path.name.removesuffix(".shards") for path in Path("saved").glob("*.ckpt*")}
    assert names == {"epoch=0-step=3.ckpt", "last.ckpt"}
    saved = open_checkpoint(TorchCheckpointIO(), "saved/last.ckpt", weights_only=True)
    assert saved["global_step"] == 3
    assert all(tensor.isfinite().all() for tensor in saved["state_dict"].values())


def test_a_nonfinite_value_is_found_at_the_end_of_a_run_without_a_log_point(on):
    logger = MemoryLogger()
    with on.raises(FloatingPointError, "step 3"):
        on.fit(Spoiled("gradient"), loader(48, 2), max_steps=4, logger=logger)
    assert logger.statuses == (["failed"] if on.is_first else [])


def test_a_nonfinite_loss_is_no_overflow_for_the_scaler_to_hide(on):
    with on.raises(FloatingPointError, "loss was non-finite.*batch 3"):
        on.fit(Spoiled("loss"), loader(48, 2), precision="16-mixed")


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_skip_drops_that_update_on_all_ranks(on, what, manual):
    data = loader(12 * on.ranks, 2)
    good = on.windows(data)[:3] + on.windows(data)[4:]
    with on.warns("step 3 was skipped"):
        fitter = fit_like_a_plain_loop(on, Spoiled(what, manual), data, good, on_nonfinite="skip")
    assert fitter.global_step == 5


def test_skip_keeps_a_bad_batch_out_of_batch_norms_statistics(on):
    module, batches = Regression(), list(loader(24, 4))
    module.net.insert(0, nn.BatchNorm1d(4))
    batches[0][0][0, 0] = math.nan
    with on.warns("skipped"):
        on.fit(module, batches, on_nonfinite="skip")
    assert all(tensor.isfinite().all() for tensor in module.state_dict().values())


def test_ignore_trains_on(on):
    module = Spoiled("gradient")
    assert on.fit(module, loader(12 * on.ranks, 2), on_nonfinite="ignore").global_step == 6
    assert module.net[0].weight.isnan().all()


def test_an_error_on_one_rank_reaches_all_with_its_traceback(on):
    with on.raises(KeyError, "only here"):
        on.fit(Spoiled("error"), loader(48, 2))


def test_an_unknown_monitor_is_named_within_the_first_epoch(on):
    fitter = on.fitter(max_epochs=5, callbacks=[EarlyStopping("val_los")])
    with on.warns('Did you mean "val_loss"'), on.raises(ValueError, 'Did you mean "val_loss"'):
        fitter.fit(Regression(), loader(), loader())
    assert fitter.current_epoch == 0


def test_an_unwritable_folder_is_reported_before_step_one(on):
    Path("file").touch()
    fitter = on.fitter(max_epochs=1, callbacks=[ModelCheckpoint("file/saved")])
    with on.raises(OSError, "Cannot write checkpoints to .*file/saved"):
        fitter.fit(Regression(), loader())
    assert fitter.global_step == 0


def test_an_empty_loader_is_an_error_and_no_endless_loop(on):
    with on.raises(ValueError, "is empty"):
        on.fit(Regression(), loader(3, 4, drop_last=True), max_steps=5)


def test_should_stop_on_one_rank_stops_all_at_one_step(on):
    def stop(fitter):
        fitter.should_stop = on.rank == on.ranks - 1 and fitter.global_step == 3

    fitter = on.fitter(max_epochs=2, callbacks={"on_train_batch_end": stop})
    fitter.fit(Regression(), loader(48, 2))
    assert fitter.global_step == 3


@pytest.mark.parametrize("manual", [False, True])
def test_minus_one_from_one_rank_ends_the_epoch_for_all(on, manual):
    class Leaving(Spoiled):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 and on.rank == on.ranks - 1 else None

    module, data = Leaving("nothing", manual), loader(48, 2)
    windows = on.windows(list(data)[: 4 * on.ranks - 1], 2) * 2
    fit_like_a_plain_loop(on, module, data, windows, max_epochs=2, accumulate_grad_batches=2)
