"""Each kind of loader goes on from its place, or says why it cannot."""

import itertools
import random
import signal
import time

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from fitlib import FitDataModule, seed_everything
from fitlib.callbacks import EMAWeightAveraging, ModelCheckpoint
from fitlib.process import signals
from fitlib.testing.suite.noisy import SaveEverywhere
from fitlib.testing.suite.toys import (
    Augmented,
    Regression,
    assert_same_weights,
    noise,
    quiet_fitter,
    samples,
)


def train(build, ckpt_path=None, callbacks=(), **options):
    seed_everything(0 if ckpt_path is None else 99, verbose=False)
    module = Regression(dropout=0.2)
    fitter = quiet_fitter(callbacks=list(callbacks), **{"max_epochs": 3} | options)
    fitter.fit(module, build(), ckpt_path=ckpt_path)
    return module


def assert_resumes_exactly(build, every=1, callbacks=(), **options):
    saver = SaveEverywhere(["on_train_epoch_start", "on_window_end", "on_train_epoch_end"])
    unbroken = train(build, callbacks=callbacks, **options)
    assert_same_weights(train(build, callbacks=[*callbacks, saver], **options), unbroken)
    for path in saver.paths[::every]:
        assert_same_weights(train(build, path, callbacks, **options), unbroken)


class InPlace:
    def __init__(self):
        self.indices = list(range(10))

    def __len__(self):
        return 10

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class Unseeded(InPlace):
    def __init__(self):
        self.generator = np.random.default_rng(np.random.randint(2**31))

    def __iter__(self):
        return (int(self.generator.integers(10)) for _ in range(10))


class Counting(InPlace):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(10), 10))


class WithState(Counting):
    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Buckets:
    def __iter__(self):
        order = torch.randperm(10).tolist()
        while order:
            size = random.randint(1, 4)
            yield order[:size]
            order = order[size:]

    def __len__(self):
        return 4  # as such samplers do, it guesses


@pytest.mark.parametrize(
    "batching",
    [
        lambda: {"sampler": InPlace()},
        lambda: {"sampler": Unseeded()},
        lambda: {"sampler": Counting()},
        lambda: {"sampler": WithState()},
        lambda: {"sampler": data.WeightedRandomSampler(range(1, 11), 10)},
        lambda: {"sampler": data.DistributedSampler(range(10), 1, 0)},
        lambda: {
            "shuffle": True,
            "generator": torch.Generator().manual_seed(random.getrandbits(9)),
        },
        lambda: {"batch_size": 1, "batch_sampler": Buckets()},
    ],
)
@pytest.mark.parametrize("limit", [None, 2])
def test_samplers(batching, limit):
    assert_resumes_exactly(
        lambda: DataLoader(Augmented(10), **{"batch_size": 4} | batching()),
        limit_train_batches=limit,
    )


class OwnNoise(Dataset):
    def __init__(self):
        self.data, self.generator, self.loads = samples(10), random.Random(1), 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loads += 1
        inputs, target = self.data[index]
        return inputs + self.generator.random(), target


class SavedNoise(OwnNoise):
    def state_dict(self):
        return {"random": self.generator.getstate()}

    def load_state_dict(self, state):
        self.generator.setstate(state["random"])


class Cursor(IterableDataset):
    """Goes on from its position, and starts over after its end."""

    def __init__(self):
        self.data, self.position, self.loads = Augmented(10), 0, 0

    def __iter__(self):
        while self.position < 10:
            self.position, self.loads = self.position + 1, self.loads + 1
            yield self.data[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class SizedCursor(Cursor):
    def __len__(self):
        return 10


class Shuffling(IterableDataset):
    def __init__(self):
        self.data, self.generator = samples(10), random.Random(random.random())

    def __iter__(self):
        return (self.data[i] for i in self.generator.sample(range(10), 10))


class Bookmarked(Cursor):
    """Starts its next pass at a loaded position, and any other at the front."""

    start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 10:
            self.position += 1
            yield self.data[self.position - 1]

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


class Wrapping(IterableDataset):
    """Reads one sample ahead, so that its data set's position is not its own."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (first for first, _ in itertools.pairwise(self.dataset))


class KeepsIterator(DataLoader):
    def __init__(self, *args):
        super().__init__(*args)
        self.batches = (batch for _ in itertools.count() for batch in DataLoader.__iter__(self))

    def __iter__(self):
        return itertools.islice(self.batches, len(self))


def noisy_batches(count=3):
    for _ in range(count):
        yield torch.randn(2, 4) + noise(), torch.ones(2, 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda: list(DataLoader(samples(10), 4)),
        lambda: noisy_batches,
        lambda: DataLoader(data.Subset(SavedNoise(), range(9)), 4, shuffle=True),
        lambda: DataLoader(OwnNoise(), 4),
        lambda: DataLoader(Cursor(), 4),
        lambda: DataLoader(Cursor(), 5),
        lambda: DataLoader(SizedCursor(), 4),
        lambda: DataLoader(SizedCursor(), 5),
        lambda: DataLoader(Shuffling(), 4),
        lambda: KeepsIterator(samples(10), 4),
        lambda: StatefulDataLoader(
            samples(10), 4, True, generator=torch.Generator().manual_seed(1)
        ),
        lambda: StatefulDataLoader(Augmented(10), 4, shuffle=True),
        lambda: StatefulDataLoader(Cursor(), 4),
    ],
)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_lists_streams_and_loaders_with_state(build, accumulate):
    assert_resumes_exactly(build, accumulate_grad_batches=accumulate)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", [lambda: Augmented(10), SavedNoise, Cursor, Bookmarked])
def test_a_stateful_loader_with_workers(dataset, persistent):
    def build():
        source = dataset()
        shuffle = None if isinstance(source, IterableDataset) else True
        return StatefulDataLoader(source, 4, shuffle, num_workers=2, persistent_workers=persistent)

    assert_resumes_exactly(build, every=2, max_epochs=2)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("dataset", [Cursor, Bookmarked, lambda: Wrapping(Bookmarked())])
def test_a_position_goes_into_the_next_epoch_only_if_it_would_have(kind, dataset):
    assert_resumes_exactly(lambda: kind(dataset(), 2), limit_train_batches=2, max_epochs=2)


class GoesOn(IterableDataset):
    def __init__(self):
        self.data, self.position = Augmented(7), 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.data[self.position % 7]


class SizedGoesOn(GoesOn):
    def __len__(self):
        return 4


def one_iterator():
    batches = noisy_batches(10**9)
    return lambda: batches


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (lambda: KeepsIterator(Augmented(10), 4, True), 2),
        (lambda: DataLoader(GoesOn(), 2), 2),
        (lambda: DataLoader(SizedGoesOn(), 2), None),
        (one_iterator, 2),
    ],
)
def test_a_stream_without_state_that_goes_on_from_epoch_to_epoch(build, limit):
    assert_resumes_exactly(build, limit_train_batches=limit)


class CountsPasses(GoesOn):
    def __iter__(self):
        self.position += 1
        return (self.data[(self.position + i) % 7] for i in itertools.count())


@pytest.mark.parametrize("stream", [GoesOn, CountsPasses])
def test_a_stream_that_goes_on_from_epoch_to_epoch_in_persistent_workers(stream):
    def build():
        return DataLoader(stream(), 2, num_workers=1, persistent_workers=True)

    options = {"limit_train_batches": 2, "max_epochs": 5}
    unbroken, path = train(build, **options), None
    for stop in (4, 5, 8):
        seed_everything(0, verbose=False)
        module, fitter = Regression(dropout=0.2), quiet_fitter(max_steps=stop, **options)
        fitter.fit(module, loader := build(), ckpt_path=path)
        fitter.save_checkpoint(path := "stop.ckpt")
    fitter.max_steps = 10
    fitter.fit(module, loader)
    assert_same_weights(module, unbroken)


def test_an_iterator_that_lasts_many_epochs():
    assert_resumes_exactly(lambda: noisy_batches(10**9), limit_train_batches=2)


@pytest.mark.parametrize("build", [lambda: noisy_batches, lambda: DataLoader(Cursor(), 4)])
def test_a_stream_that_was_read_ahead(build):
    assert_resumes_exactly(build, callbacks=[{"on_train_batch_start": lambda f: f.is_last_batch}])


@pytest.mark.parametrize(
    "second", [lambda: DataLoader(Augmented(3), 2, True), lambda: noisy_batches]
)
def test_combined_loaders(second, monkeypatch):
    single = Regression.loss
    monkeypatch.setattr(Regression, "loss", lambda self, b: single(self, b[0]) + single(self, b[1]))
    assert_resumes_exactly(lambda: [DataLoader(Augmented(9), 2, shuffle=True), second()])


@pytest.mark.parametrize("reload", [0, 1, 2])
def test_a_random_split_in_setup_and_loaders_that_are_rebuilt(reload):
    class Splitting(FitDataModule):
        def setup(self, stage):
            self.data, _ = data.random_split(samples(20), [12, 8])

        def train_dataloader(self):
            count = 6 + self.fitter.current_epoch
            return DataLoader(data.Subset(self.data, random.sample(range(12), count)), 3)

    assert_resumes_exactly(Splitting, max_epochs=4, reload_dataloaders_every_n_epochs=reload)


@pytest.mark.parametrize("kind", [SavedNoise, Cursor])
def test_no_skipped_sample_is_loaded(kind):
    saver, dataset = SaveEverywhere(["on_window_end"]), kind()
    train(lambda: DataLoader(kind(), 2), callbacks=[saver], max_epochs=1)
    train(lambda: DataLoader(dataset, 2), saver.paths[3], max_epochs=1)
    assert dataset.loads == 2


def test_a_replay_shows_a_progress_bar(capsys):
    saver = SaveEverywhere(["on_window_end"])
    train(lambda: noisy_batches, callbacks=[saver])
    train(lambda: noisy_batches, saver.paths[1])
    assert "Replaying train_dataloaders: 100%" in capsys.readouterr().out


def test_another_batch_size_goes_on_at_the_same_sample():
    seen = []

    class Watching(Regression):
        def training_step(self, batch):
            seen.extend(batch.tolist())
            return self(torch.ones(4)).sum()

    first = quiet_fitter(max_steps=2)
    first.fit(Watching(), DataLoader(range(20), 3, shuffle=True))
    first.save_checkpoint("six.ckpt")
    quiet_fitter(max_epochs=1).fit(Watching(), DataLoader(range(20), 4, True), ckpt_path="six.ckpt")
    assert sorted(seen) == list(range(20))


def test_gradients_that_the_user_is_accumulating_are_kept():
    class ByHand(Regression):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    saver, unbroken, resumed = SaveEverywhere(["on_window_end"]), ByHand(), ByHand()
    quiet_fitter(max_epochs=1, callbacks=[saver]).fit(unbroken, DataLoader(samples(), 4))
    quiet_fitter(max_epochs=1).fit(resumed, DataLoader(samples(), 4), ckpt_path=saver.paths[2])
    assert_same_weights(resumed, unbroken)


def test_a_rate_set_in_on_train_start_replaces_the_saved_one():
    def lower(fitter):
        fitter.optimizers[0].param_groups[0]["lr"] = 0.0

    saver = SaveEverywhere(["on_window_end"])
    train(lambda: noisy_batches, callbacks=[saver])
    resumed = train(lambda: noisy_batches, saver.paths[0], [{"on_train_start": lower}])
    assert_same_weights(resumed, torch.load(saver.paths[0], weights_only=True)["state_dict"])


class Clock:
    """A sampler that follows something outside itself."""

    ticks = itertools.count()

    def __iter__(self):
        return iter(random.Random(next(self.ticks)).sample(range(10), 10))


def drifting():
    """A stream whose first batch is the same every time."""
    order = [0, 1, *(2 + i for i in random.Random(next(Clock.ticks)).sample(range(8), 8))]
    return iter(DataLoader(samples(10), 2, sampler=order))


class Listed(Dataset):
    """Lists its samples anew, as from a set."""

    def __init__(self):
        self.data, self.names = samples(10), list(map(str, Clock()))

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.data[int(self.names[index])]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: DataLoader(samples(10), 2, sampler=Clock()), "another order of samples"),
        (lambda: DataLoader(Listed(), 2), "lists its samples in another order"),
        (lambda: lambda: iter(DataLoader(samples(10), 2, sampler=Clock())), "other batches"),
        (lambda: drifting, "other batches"),
    ],
)
def test_a_resume_that_would_skip_samples_is_refused_or_starts_the_epoch_anew(build, reason):
    saver, batches = SaveEverywhere(["on_window_end"]), []
    train(build, callbacks=[saver])
    note = {"on_train_batch_end": lambda fitter: batches.append(fitter.current_epoch)}
    with pytest.raises(ValueError, match=f"{reason}.*restart_epoch_on_resume=True"):
        train(build, saver.paths[7], [note])
    assert batches == []
    train(build, saver.paths[7], [note], restart_epoch_on_resume=True)
    assert batches == [1] * 5 + [2] * 5


def test_a_live_stream_loses_nothing_to_a_restart_of_its_epoch():
    taken = []

    def live():
        while True:
            taken.append(len(taken))
            yield torch.full((2, 4), taken[-1] / 100), torch.ones(2, 1)

    saver, options = SaveEverywhere(["on_window_end"]), {"restart_epoch_on_resume": True}
    train(live, callbacks=[saver], max_steps=3, **options)
    train(live, saver.paths[-1], max_steps=5, **options)
    assert len(taken) == 5


def test_a_restarted_epoch_of_an_endless_stream_begins_where_the_last_one_ended():
    class Endless(Cursor):
        def __iter__(self):
            while True:
                self.position += 1
                yield torch.full((4,), self.position / 100), torch.ones(1)

    saver, dataset = SaveEverywhere(["on_window_end"]), Endless()
    options = {"limit_train_batches": 3, "max_epochs": 2, "restart_epoch_on_resume": True}
    train(lambda: DataLoader(Endless(), 2), callbacks=[saver], **options)
    train(lambda: DataLoader(dataset, 2), saver.paths[4], **options)
    assert dataset.position == 12


class Warming(SavedNoise):
    """Its noise grows with the samples that this copy has loaded, and differs by worker."""

    def __getitem__(self, index):
        self.loads += 1
        inputs, target = self.data[index]
        return inputs + self.loads / 10 + data.get_worker_info().id, target

    def state_dict(self):
        return {"loads": self.loads}

    def load_state_dict(self, state):
        self.loads = state["loads"]


@pytest.mark.parametrize("persistent", [False, True])
def test_the_state_that_a_data_set_changes_in_workers_comes_back(persistent):
    def build():
        return DataLoader(Warming(), 4, True, num_workers=2, persistent_workers=persistent)

    unbroken = train(build, max_epochs=2)
    for stop in (1, 3, 5):
        seed_everything(0, verbose=False)
        module, fitter = Regression(dropout=0.2), quiet_fitter(max_steps=stop)
        fitter.fit(module, loader := build())
        fitter.save_checkpoint("stop.ckpt")
        assert_same_weights(train(build, "stop.ckpt", max_epochs=2), unbroken)
    fitter.max_steps = 6
    fitter.fit(module, loader)
    assert_same_weights(module, unbroken)


@pytest.mark.parametrize("workers", [0, 1])
def test_generators_that_are_built_without_a_seed_for_each_sample_or_epoch(workers):
    class Jittered(OwnNoise):
        def __getitem__(self, index):
            inputs, target = self.data[index]
            return inputs + np.random.default_rng().random() + random.Random().random(), target

    class Drawn(InPlace):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(10).tolist())

    def build():
        return DataLoader(Jittered(), 4, sampler=Drawn(), num_workers=workers)

    assert_resumes_exactly(build, every=4, max_epochs=2)
    assert random.Random.seed.__module__ == "random"


def test_a_sampler_that_nothing_can_repeat_goes_on_from_an_epochs_end():
    saver = SaveEverywhere(["on_train_epoch_end"])
    train(lambda: DataLoader(samples(10), 2, sampler=Clock()), callbacks=[saver], max_epochs=1)
    with pytest.warns(UserWarning, match="repeats no sample.*sampler needs state_dict"):
        train(lambda: DataLoader(samples(10), 2, sampler=Clock()), saver.paths[0], max_epochs=2)


@pytest.mark.parametrize("stop", [2, 3, 4])
@pytest.mark.parametrize(
    "build",
    [
        lambda: noisy_batches(10**9),
        lambda: KeepsIterator(samples(6), 2),
        lambda: DataLoader(Augmented(10), 4, sampler=Counting()),
        lambda: DataLoader(Augmented(10), 4, sampler=InPlace()),
        lambda: DataLoader(Shuffling(), 4),
        lambda: DataLoader(Bookmarked(), 4),
        lambda: StatefulDataLoader(Augmented(10), 4, shuffle=True),
    ],
)
def test_a_second_fit_goes_on_with_the_same_loader_and_can_be_resumed(build, stop):
    unbroken = train(build, limit_train_batches=3)
    seed_everything(0, verbose=False)
    module, loader = Regression(dropout=0.2), build()
    fitter = quiet_fitter(max_epochs=3, max_steps=stop, limit_train_batches=3)
    fitter.fit(module, loader)
    fitter.max_steps = 7
    fitter.fit(module, loader)
    fitter.save_checkpoint("seven.ckpt")
    assert_same_weights(train(build, "seven.ckpt", limit_train_batches=3), unbroken)


@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(range(10), 2, True, generator=torch.Generator().manual_seed(1)),
        lambda: DataLoader(range(10), 2, sampler=Counting()),
        lambda: StatefulDataLoader(range(10), 2, shuffle=True),
    ],
)
def test_a_second_fit_after_an_error_in_a_window_has_the_rest_of_that_order(build):
    class Failing(Regression):
        def training_step(self, batch):
            if len(seen) == 14 and not failed:
                failed.append(True)
                raise ZeroDivisionError
            seen.extend(batch.tolist())
            return self(torch.ones(4)).sum()

    seen, failed, module, loader, fitter = [], [], Failing(), build(), quiet_fitter(max_epochs=2)
    with pytest.raises(ZeroDivisionError):
        fitter.fit(module, loader)
    fitter.fit(module, loader)
    assert sorted(seen[10:]) == list(range(10))


def failing_collate(fail, after):
    batches = itertools.count()

    def collate(items):
        if next(batches) == after:
            fail()
        return data.default_collate(items)

    return collate


def hang_at_sigterm():
    signal.raise_signal(signal.SIGTERM)
    time.sleep(600)


@pytest.mark.parametrize(("accumulate", "after", "step"), [(1, 7, 7), (3, 7, 2), (3, 4, 1)])
@pytest.mark.parametrize(
    "build",
    [
        lambda collate: DataLoader(Augmented(10), 2, sampler=Counting(), collate_fn=collate),
        lambda collate: DataLoader(OwnNoise(), 2, collate_fn=collate),
        lambda collate: DataLoader(SizedCursor(), 2, collate_fn=collate),
        lambda collate: DataLoader(Shuffling(), 2, collate_fn=collate),
        lambda collate: (collate([(x[0], y[0])]) for x, y in noisy_batches(10**9)),
        lambda collate: [DataLoader(Augmented(10), 2, True, collate_fn=collate), noisy_batches],
    ],
)
def test_a_run_whose_loader_is_stuck_at_a_signal_saves_its_last_window(
    build, accumulate, after, step, monkeypatch
):
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0.01)
    if isinstance(build(data.default_collate), list):
        single = Regression.loss
        monkeypatch.setattr(Regression, "loss", lambda m, b: single(m, b[0]) + single(m, b[1]))
    options = {"accumulate_grad_batches": accumulate, "limit_train_batches": 5}
    stuck, plain = failing_collate(hang_at_sigterm, after), lambda: build(failing_collate(None, -1))
    with pytest.raises(SystemExit, match="143"):
        train(lambda: build(stuck), callbacks=[ModelCheckpoint("out")], **options)
    assert torch.load("out/last.ckpt")["global_step"] == step
    assert_same_weights(train(plain, "out/last.ckpt", **options), train(plain, **options))


def test_a_stuck_validation_is_made_up_for_after_the_resume(monkeypatch):
    def run(after, ckpt_path=None):
        module, callbacks = Regression(), [ModelCheckpoint("out"), EMAWeightAveraging(decay=0.5)]
        fitter = quiet_fitter(max_epochs=3, callbacks=callbacks, num_sanity_val_steps=0)
        val = DataLoader(samples(4), 2, collate_fn=failing_collate(hang_at_sigterm, after))
        fitter.fit(module, DataLoader(samples(8), 2), val, ckpt_path=ckpt_path)
        return module

    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0.01)
    with pytest.raises(SystemExit, match="143"):
        run(after=3)
    assert torch.load("out/last.ckpt")["global_step"] == 8
    with pytest.warns(UserWarning, match="in the middle of a window or a validation"):
        resumed = run(-1, "out/last.ckpt")
    assert_same_weights(resumed, run(-1))


def test_a_file_from_after_an_error_in_a_window_has_the_rest_of_that_order():
    class Failing(Regression):
        def training_step(self, batch):
            seen.extend(batch.tolist())
            return self(torch.ones(4)).sum() * (1 / (len(seen) - 14))

    def loader():
        return DataLoader(range(10), 2, True, generator=torch.Generator().manual_seed(1))

    seen, fitter = [], quiet_fitter(max_epochs=2)
    with pytest.raises(ZeroDivisionError):
        fitter.fit(Failing(), loader())
    fitter.save_checkpoint("failed.ckpt")
    with pytest.warns(UserWarning, match="in the middle of a window"):
        quiet_fitter(max_epochs=2).fit(Failing(), loader(), ckpt_path="failed.ckpt")
    plain = loader()
    assert seen[:12] + seen[14:] == torch.cat([*plain, *plain]).tolist()
