"""Promises 4 and 5: a resumed run ends like the unbroken one."""

import random
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from fitlib import seed_everything
from fitlib.callbacks import EarlyStopping, ModelCheckpoint
from fitlib.testing.suite.noisy import Changing, ContinuedLogger, Diary, SaveEverywhere, outcome
from fitlib.testing.suite.oracle import WITHIN, plain_loop
from fitlib.testing.suite.toys import (
    Augmented,
    Regression,
    assert_same_weights,
    fp16,
    loader,
    noise,
    quiet_fitter,
)


def train(
    on, data, seed=0, ckpt_path=None, callbacks=(), manual=False, kinds=(), stops=(), **options
):
    """`stops` are the steps at which a call ends, and the same Fitter is called again."""
    seed_everything(seed, verbose=False)
    module, callbacks = Changing(manual, kinds), [*callbacks, Diary()]
    options = {"max_epochs": 3, "log_every_n_steps": 2} | options
    fitter = on.fitter(logger=ContinuedLogger(), callbacks=callbacks, **options)
    for limit in (*stops, fitter.max_steps):
        fitter.max_steps = limit
        with warnings.catch_warnings():
            if kinds:  # each layer that is frozen or changes its mode makes another graph
                warnings.filterwarnings("ignore", "XLA has compiled")
            fitter.fit(module, data(), DataLoader(Augmented(7), 3), ckpt_path=ckpt_path)
        ckpt_path = None
        noise()  # as other code between the calls draws
    return outcome(fitter, module)


def shuffled(count=23, batch_size=3, **options):
    return lambda: DataLoader(Augmented(count), batch_size, shuffle=True, **options)


def assert_same(actual, expected, where):
    for part in expected:
        assert actual[part] == expected[part], (
            f"{part} after {where}: {actual[part]}, {expected[part]}"
        )


@pytest.mark.parametrize("seed", range(12))
def test_any_stop_workers_accumulation_and_validation_interval(on, seed):
    draw = random.Random(seed)
    workers = {"num_workers": [0, 1, 2][seed % 3], "persistent_workers": seed % 6 > 3}
    data = shuffled(draw.randint(25, 40), draw.randint(2, 4), **workers)
    options = {
        "accumulate_grad_batches": draw.randint(1, 3),
        "val_check_interval": draw.choice([1.0, 0.5, 2, 3]),
        "check_val_every_n_epoch": draw.choice([1, 1, 2]),
        "limit_train_batches": draw.choice([None, None, 3]),
        "manual": draw.random() < 0.3,
        "kinds": draw.sample(Changing.KINDS, draw.randint(1, len(Changing.KINDS))),
    }
    saver = SaveEverywhere()
    unbroken = train(on, data, callbacks=[saver], **options)
    for path in draw.sample(saver.paths, 2):
        assert_same(train(on, data, 99, path, **options), unbroken, path)
    stops = sorted(draw.sample(range(1, unbroken["counters"][1]), 2))
    assert_same(train(on, data, stops=stops, **options), unbroken, f"calls until {stops}")


@pytest.mark.parametrize("manual", [False, True])
def test_from_every_point_and_saving_changes_nothing(on, manual):
    options = {"max_epochs": 2, "val_check_interval": 0.5, "manual": manual}
    unbroken, saver = train(on, shuffled(14), **options), SaveEverywhere()
    assert_same(train(on, shuffled(14), callbacks=[saver], **options), unbroken, "saving")
    for path in saver.paths:
        assert_same(train(on, shuffled(14), 99, path, **options), unbroken, path)


def test_saves_asked_for_inside_a_window_or_a_validation(on):
    saver = SaveEverywhere(
        ["on_train_batch_start", "on_train_batch_end", "on_validation_epoch_end"]
    )
    data, options = shuffled(6 * on.ranks, 2), {"max_epochs": 2, "accumulate_grad_batches": 2}
    unbroken = train(on, data, callbacks=[saver], **options)
    for path in saver.paths:
        assert_same(train(on, data, 99, path, **options), unbroken, path)


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("by", ["max_steps", "should_stop"])
def test_stopping_after_every_step_and_going_on_from_last(on, by, manual):
    unbroken = train(on, shuffled(), manual=manual)
    for step in range(1, unbroken["counters"][1] + 1):

        def stop(fitter, step=step):
            fitter.should_stop = by == "should_stop" and fitter.global_step == step

        callbacks = [ModelCheckpoint("saved", save_last=True), {"on_window_end": stop}]
        limit = step if by == "max_steps" else -1
        result = train(on, shuffled(), step - 1, "last", callbacks, manual, max_steps=limit)
        assert result["counters"][1] == step
    assert_same(result, unbroken, "many stops")


def test_the_loss_scale_goes_on(on):
    def run(*args, **options):
        return train(on, shuffled(), *args, plugins=fp16(2**17, growth_interval=2), **options)

    saver = SaveEverywhere(["on_window_end"])
    unbroken = run(callbacks=[saver])
    assert 0 < unbroken["counters"][1] < len(saver.paths)  # some windows have overflowed
    for path in saver.paths[1::3]:
        assert_same(run(99, path), unbroken, path)


class Stream(IterableDataset):
    def __init__(self, count):
        self.data = Augmented(count)

    def __iter__(self):
        return (self.data[i] for i in random.sample(range(len(self.data)), len(self.data)))


@pytest.mark.parametrize("workers", [0, 2])
def test_uneven_iterable_shards_are_replayed(on, workers):
    def data():
        stream = Stream((7, 4, 10)[on.rank % 3])
        return DataLoader(stream, 2, num_workers=workers, persistent_workers=workers > 0)

    options, saver = {"max_epochs": 2, "accumulate_grad_batches": 2}, SaveEverywhere()
    unbroken = train(on, data, callbacks=[saver], **options)
    for path in saver.paths[:: 3 if workers else 1]:
        assert_same(train(on, data, 99, path, **options), unbroken, path)


def test_a_run_that_stopped_early_stays_stopped(on):
    def run(seed):
        stopper = EarlyStopping("val_loss", min_delta=100, patience=1)
        callbacks = [stopper, ModelCheckpoint("saved", save_last=True)]
        return train(on, shuffled(), seed, "last", callbacks, max_epochs=9)

    stopped = run(0)
    assert stopped["counters"][0] == 2
    assert_same(run(1), stopped, "the stop")


def test_each_rank_and_epoch_has_its_own_noise_and_workers_change_none_of_it(on):
    def draws(workers):
        seen = []

        class Drawing(Regression):
            def training_step(self, batch):
                on_device = torch.rand((), device=self.device)
                seen.extend([batch[0].sum().item(), on_device.item(), noise()])
                return self.loss(batch)

        seed_everything(5, verbose=False)
        data = DataLoader(Augmented(1), sampler=[0] * 12, num_workers=workers)
        ranks = on.fit(Drawing(), data, max_epochs=2).strategy.data_group.gather(seen, "draws")
        return [value for rank in ranks for value in rank]

    alone = draws(0)
    assert len(set(alone)) == len(alone) == 72
    assert draws(2) == alone


@pytest.mark.parametrize("first", ["here", "one process"])
def test_a_checkpoint_goes_on_at_the_same_sample_with_another_world_size(on, first):
    """One process takes batches as large as those of all ranks together."""

    class Adam(Regression):
        def training_step(self, batch):
            self.log("inputs", batch[0].mean(), on_step=False, on_epoch=True)
            return self.loss(batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def data(batch_size):
        return loader(41, batch_size, shuffle=True, generator=torch.Generator().manual_seed(3))

    def leg(here, **options):
        module, path = Adam(), options.pop("path", None)
        fitter = on.fitter(**options) if here else quiet_fitter(devices=1, **options)
        fitter.fit(module, data(2 if here else 2 * on.ranks), ckpt_path=path)
        return fitter, module

    path = "first.ckpt" if first == "here" else f"first-{on.rank}.ckpt"
    windows_per_epoch = len(data(2 * on.ranks))
    leg(first == "here", max_steps=windows_per_epoch + 3)[0].save_checkpoint(path)
    fitter, module = leg(first != "here", max_epochs=2, path=path)

    plain, order = Regression().net, data(2)
    windows = [window for _ in range(2) for window in on.windows(order)]
    plain_loop(windows, plain, optimizer=torch.optim.Adam(plain.parameters(), 0.01))
    assert_same_weights(module.net, plain, WITHIN)
    mean = order.dataset.tensors[0].mean().item()
    assert fitter.callback_metrics["inputs"].item() == pytest.approx(mean, rel=1e-5)
