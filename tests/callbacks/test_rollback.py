"""A run that has rolled back ends like one that never had the guilty windows."""

import json
import math
import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fitlib.callbacks import EMAWeightAveraging, ModelCheckpoint, Rollback
from fitlib.testing.suite.oracle import WITHIN, chunks, plain_loop
from fitlib.testing.suite.test_quiet import Reads
from fitlib.testing.suite.toys import (
    MemoryLogger,
    Regression,
    assert_same_weights,
    fp16,
    loader,
    network,
    quiet_fitter,
    samples,
)
from tests.checks import also_sharded
from tests.strategies.cuda_graphs import runs as graphs

#: The batches that steps have seen. An attribute would be rolled back.
seen = []


def poisoned(count, spoiled, factor=1e3):
    """Batches of four samples, of which some have targets that are far too large."""
    inputs, targets = samples(4 * count).tensors
    for number in spoiled:
        targets[4 * number : 4 * number + 4] *= factor
    return DataLoader(TensorDataset(inputs, targets), 4)


def adam(net):
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


class Scheduled(Regression):
    def training_step(self, batch, batch_idx):
        seen.append(batch_idx)
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        if self.automatic_optimization:
            return loss
        self.minimize(loss, self.optimizers())
        self.lr_schedulers().step()
        return None

    def configure_optimizers(self):
        optimizer, scheduler = adam(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def plain(windows):
    net = network()
    optimizer, scheduler = adam(net)
    return plain_loop(windows, net, optimizer=optimizer, after_step=scheduler.step)


def numbers(rollback):
    return [each.window for each in rollback.skipped]


@also_sharded
@pytest.mark.parametrize("manual", [False, True])
def test_a_nan_and_a_spike_on_one_rank_are_left_out_on_all(on, manual):
    data = poisoned(18 * on.ranks, [14 * on.ranks - 1, 18 * on.ranks - 1])
    data.dataset.tensors[0][4 * (3 * on.ranks - 1)] = math.nan
    module, rollback, logger = Scheduled(), Rollback(), MemoryLogger()
    module.automatic_optimization = not manual
    fitter = on.fitter(max_epochs=1, callbacks=[rollback], log_every_n_steps=4, logger=logger)
    fitter.fit(module, data)

    assert numbers(rollback) == [2, 13, 17]
    assert rollback.skipped[0].reason == "the loss was nan"
    windows = [w for n, w in enumerate(chunks(list(data), on.ranks)) if n not in (2, 13, 17)]
    assert_same_weights(module.net, plain(windows), WITHIN)
    assert fitter.global_step == 15
    assert fitter.callback_metrics["loss_epoch"] < 3
    if on.is_first:
        assert [step for step, row in logger.rows if "loss_step" in row] == [3, 7, 11, 15]


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return ((inputs + 0.1 * torch.randn(4), target) for inputs, target in self.data)


class Noisy(Scheduled):
    """With dropout, batch norm, a counter and a list. It can leave out windows by itself."""

    def __init__(self, spoiled=(), left_out=()):
        super().__init__(dropout=0.3)
        self.net.insert(1, nn.BatchNorm1d(8))
        self.spoiled, self.left_out, self.calls, self.losses = spoiled, left_out, 0, []

    def training_step(self, batch, batch_idx):
        if (self.current_epoch, batch_idx) in self.left_out:
            return None
        loss, self.calls = super().training_step(batch, batch_idx), self.calls + 1
        self.losses.append(loss.item())
        if (self.current_epoch, batch_idx) in self.spoiled:  # only its gradient is large
            loss.register_hook(lambda grad: grad * 1e4)
        return loss


def source(kind):
    shuffled = {"shuffle": True, "generator": torch.Generator().manual_seed(1)}
    return {
        "shuffled": lambda: loader(56, **shuffled),
        "workers": lambda: loader(56, num_workers=1, persistent_workers=True, **shuffled),
        "stream": lambda: DataLoader(Stream(samples(56)), 4),
    }[kind]()


def noisy_run(module, kind, *callbacks, path=None, **options):
    torch.manual_seed(0)
    options = {"max_epochs": 3, "log_every_n_steps": 5, "val_check_interval": 9} | options
    fitter = quiet_fitter(callbacks=[*callbacks, EMAWeightAveraging(decay=0.9)], **options)
    fitter.fit(module, source(kind), loader(), ckpt_path=path)
    return fitter


@pytest.mark.parametrize("kind", ["shuffled", "workers", "stream"])
def test_all_state_goes_back_bit_for_bit(kind):
    places = [(0, 13), (1, 0), (1, 8), (2, 3), (2, 4)]
    module, expected, rollback = Noisy(spoiled=places), Noisy(left_out=places), Rollback()
    fitter, other = noisy_run(module, kind, rollback), noisy_run(expected, kind)
    assert [(each.epoch, each.batch) for each in rollback.skipped] == places
    assert rollback.skipped[0].reason.startswith("the gradient's norm rose to")
    assert_same_weights(module, expected)
    assert (module.calls, module.losses) == (expected.calls, expected.losses)
    assert fitter.callback_metrics == other.callback_metrics


def test_an_average_that_began_after_the_good_state_begins_again():
    def trained(data, *callbacks):
        module = Scheduled()
        quiet_fitter(max_epochs=1, callbacks=[*callbacks, EMAWeightAveraging()]).fit(module, data)
        return module

    data = list(poisoned(5, [1], math.nan))
    assert_same_weights(trained(data, Rollback()), trained(data[:1] + data[2:]))


def test_saves_wait_for_the_verdict_and_a_resume_from_any_of_them_skips_the_window():
    def run(path=None, spoiled=()):
        saver = ModelCheckpoint(filename="{step}", every_n_train_steps=4, save_top_k=-1)
        module, rollback = Noisy(spoiled), Rollback()
        fitter = noisy_run(module, "shuffled", rollback, saver, path=path, logger=True)
        return module, rollback, Path(fitter.log_dir)

    unbroken, rollback, folder = run(spoiled=[(1, 3)])
    (record,) = json.loads((folder / "rollbacks.json").read_text())
    assert record == rollback.skipped[0]._asdict()
    assert (record["window"], record["epoch"], record["batch"]) == (17, 1, 3)
    for step in (20, 16):  # the fault has passed, so only the record can tell
        resumed, rollback, _ = run(folder / "checkpoints" / f"step={step}.ckpt")
        assert numbers(rollback) == [17]
        assert_same_weights(resumed, unbroken)


def test_a_signal_before_the_verdict_saves_the_good_state():
    def interrupt(fitter):
        if fitter.global_step == 18:
            os.kill(os.getpid(), signal.SIGINT)

    module, saver = Noisy([(1, 2)]), ModelCheckpoint("saved", save_last=True)
    with pytest.raises(KeyboardInterrupt):
        noisy_run(module, "shuffled", Rollback(), {"on_window_end": interrupt}, saver)
    resumed, expected = Noisy(), Noisy(left_out=[(1, 2)])
    noisy_run(resumed, "shuffled", Rollback(), path="saved/last.ckpt")
    noisy_run(expected, "shuffled")
    assert_same_weights(resumed, expected)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_last_window_is_judged_before_the_run_stops(precision):
    data, module, rollback = poisoned(20, [11], math.inf), Scheduled(), Rollback()
    plugins = fp16(4) if precision == "16-mixed" else None
    quiet_fitter(max_steps=12, callbacks=[rollback], plugins=plugins).fit(module, data)
    assert numbers(rollback) == [11]
    windows = chunks(list(data), 1)
    assert_same_weights(module.net, plain(windows[:11] + windows[12:13]), 0.01 if plugins else 1e-5)


def test_it_gives_up_and_saves_nothing_bad():
    rollback, saver = Rollback(max_tries=2), ModelCheckpoint("saved", save_on_exception=True)
    fitter = quiet_fitter(max_epochs=1, callbacks=[rollback, saver])
    with (
        pytest.raises(FloatingPointError, match=r"batch 5\) the loss was nan. Rollback gives up"),
        pytest.warns(UserWarning, match="on_exception"),
    ):
        fitter.fit(Scheduled(), poisoned(9, range(3, 9), math.nan))
    assert numbers(rollback) == [3, 4]
    assert not list(Path("saved").glob("*.ckpt"))


@pytest.mark.parametrize("combined", [False, True])
def test_an_iterator_cannot_go_back_and_loses_the_windows_since_the_good_state(combined):
    class First(Scheduled):
        def loss(self, batch):
            return super().loss(batch["first"] if combined else batch)

    data, module = list(poisoned(12, [5], math.nan)), First()
    fitter = quiet_fitter(max_epochs=1, log_every_n_steps=4, callbacks=[Rollback()])
    fitter.fit(module, {"first": iter(data), "second": loader()} if combined else iter(data))
    assert_same_weights(module.net, plain(chunks(data[:4] + data[8:], 1)), WITHIN)


def test_a_healthy_run_is_unchanged_and_read_no_more_often():
    def run(*callbacks):
        module = Regression()
        fitter = quiet_fitter(max_steps=23, log_every_n_steps=10, callbacks=list(callbacks))
        with Reads(fitter) as reads:
            fitter.fit(module, loader(200))
        return module, [step for step in reads.steps if step]

    (module, reads), (expected, usual) = run(Rollback()), run()
    assert_same_weights(module, expected)
    assert reads == usual


def test_captured_steps_go_on_with_the_state_that_came_back():
    options = {"data": poisoned(24, [17]), "callbacks": lambda: [Rollback()], "max_epochs": 1}
    fitter = graphs.Device("emulated").compare(graphs.Noisy, **options)
    assert numbers(fitter.callbacks[0]) == [17]
    assert graphs.mostly_replayed(fitter)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="threshold=0"):
        Rollback(threshold=0)
    with pytest.raises(ValueError, match="max_tries"):
        Rollback(max_tries=0)
    with pytest.raises(ValueError, match="both say what is to happen"):
        quiet_fitter(max_steps=1, callbacks=[Rollback()], on_nonfinite="skip").fit(
            Scheduled(), loader()
        )
