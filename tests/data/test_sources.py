"""Every kind of loader gives its batches, all of them, and no more."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from fitlib import FitModule
from fitlib.testing.suite.toys import quiet_fitter


class Recorder(FitModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen, self.last_flags = [], []

    def training_step(self, batch):
        self.seen.append(batch)
        return self.weight + 1

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def seen(data, **options):
    module = Recorder()
    quiet_fitter(**{"max_epochs": 2} | options).fit(module, data)
    return [batch.tolist() if torch.is_tensor(batch) else batch for batch in module.seen]


class Count(IterableDataset):
    def __init__(self, end):
        self.end, self.first, self.stride = end, 0, 1

    def __iter__(self):
        return iter(range(self.first, self.end, self.stride))


class SizedCount(Count):
    def __len__(self):
        return self.end


def pairs():
    yield from torch.arange(5).split(2)


@pytest.mark.parametrize(
    "data",
    [
        DataLoader(range(5), 2),
        DataLoader(range(5), 2, num_workers=2),
        DataLoader(range(5), 2, num_workers=1, persistent_workers=True),
        DataLoader(range(5), batch_sampler=[[0, 1], [2, 3], [4]]),
        DataLoader(list(pairs()), batch_size=None),
        DataLoader(Count(5), 2),
        DataLoader(SizedCount(5), 2),
        DataLoader(Count(5), 2, num_workers=1, persistent_workers=True),
        list(pairs()),
        tuple(pairs()),
        pairs,
    ],
)
@pytest.mark.parametrize("accumulate", [1, 2, 3])
def test_each_epoch_has_all_batches_in_order(data, accumulate):
    assert seen(data, accumulate_grad_batches=accumulate) == [[0, 1], [2, 3], [4]] * 2


def test_an_endless_iterator_goes_on_from_epoch_to_epoch():
    assert seen(itertools.count(), limit_train_batches=3) == list(range(6))


def test_an_endless_stream_or_sampler_ends_at_max_steps():
    assert seen(itertools.count, max_epochs=None, max_steps=4) == [0, 1, 2, 3]
    endless = DataLoader(range(2), None, sampler=itertools.cycle([1, 0]))
    assert seen(endless, max_epochs=None, max_steps=3) == [1, 0, 1]


def test_a_stated_length_ends_the_epochs_of_an_endless_iterable():
    class Forever(SizedCount):
        def __iter__(self):
            return itertools.count()

    assert seen(Forever(3)) == [0, 1, 2] * 2


def split_among_workers(worker_id):
    info = get_worker_info()
    info.dataset.first, info.dataset.stride = worker_id, info.num_workers


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
def test_workers_that_each_end_on_a_short_batch_lose_none(persistent):
    workers = {"num_workers": 2, "persistent_workers": persistent}
    data = DataLoader(SizedCount(10), 4, worker_init_fn=split_among_workers, **workers)
    assert seen(data) == [batch.tolist() for batch in data] * 2
    assert len(data) == 3 < len(list(data))


def test_a_stream_without_a_length_is_not_read_ahead():
    module = Recorder()

    def replay_buffer():
        while True:
            yield len(module.seen)

    quiet_fitter(max_steps=3, accumulate_grad_batches=2).fit(module, replay_buffer)
    assert module.seen == [0, 0, 2, 2, 4, 4]


@pytest.mark.parametrize("data", [pairs, list(pairs()), {"a": pairs, "b": [7]}])
def test_is_last_batch_reads_ahead_on_request(data):
    flags = []
    callbacks = {"on_train_batch_start": lambda fitter: flags.append(fitter.is_last_batch)}
    assert len(seen(data, callbacks=callbacks, accumulate_grad_batches=2)) == 6
    assert flags == [False, False, True] * 2


@pytest.mark.parametrize("long", [DataLoader(range(5), None), lambda: iter(range(5))])
@pytest.mark.parametrize("short", [DataLoader([7, 8], None), lambda: iter([7, 8])])
def test_combined_loaders_keep_their_nesting_and_the_shorter_starts_over(long, short):
    expected = list(zip(range(5), itertools.cycle([7, 8]))) * 2
    assert seen([long, short]) == list(map(list, expected))
    assert seen({"a": long, "b": [short]}) == [{"a": a, "b": [b]} for a, b in expected]


def test_a_list_of_batches_is_not_taken_for_a_list_of_loaders():
    @dataclass
    class Record:
        text: str

    batches = [[torch.ones(2), torch.ones(2)], {"x": [1, 2]}, Record("a"), "text"]
    assert len(seen(batches, max_epochs=1)) == 4


def test_a_subclass_with_its_own_iter_is_used_as_it_is():
    class Doubling(DataLoader):
        def __iter__(self):
            return (batch * 2 for batch in super().__iter__())

    assert seen(Doubling(range(3), 2)) == [[0, 2], [4]] * 2


def test_collate_getitems_and_set_epoch_are_honoured():
    class Bulk(Dataset):
        def __getitems__(self, indices):
            return [10 * index for index in indices]

    class ByEpoch:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch, 5])

    assert seen(DataLoader(Bulk(), 2, sampler=ByEpoch(), collate_fn=sum)) == [50, 60]


def test_the_shuffle_depends_on_seed_and_epoch_alone():
    def order(seed, draws=0):
        torch.manual_seed(seed)
        torch.rand(draws)
        return seen(DataLoader(range(20), 20, shuffle=True))

    first, second = order(1)
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert order(1, draws=5) == [first, second] != order(2)


def test_each_predict_call_augments_anew():
    class Noise(Dataset):
        def __getitem__(self, index):
            return torch.rand(())

    fitter, data = quiet_fitter(), DataLoader(Noise(), sampler=[0])
    assert fitter.predict(Recorder(), data) != fitter.predict(Recorder(), data)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("error", [ZeroDivisionError, StopIteration])
def test_a_data_sets_error_reaches_the_user(workers, error):
    class Broken(Dataset):
        def __getitem__(self, index):
            raise error

    with pytest.raises(RuntimeError if error is StopIteration else error):
        seen(DataLoader(Broken(), sampler=[0], num_workers=workers))


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (lambda: pairs(), ValueError, "In epoch 1.*can be read only once"),
        (list, ValueError, "is empty"),
        (lambda: DataLoader(range(3), 4, drop_last=True), ValueError, "drop_last=True"),
        (lambda: {"a": pairs, "b": lambda: iter(())}, ValueError, "is empty"),
        (lambda: torch.utils.data.TensorDataset(torch.ones(2)), TypeError, r"DataLoader\(dataset"),
        (lambda: "data.csv", TypeError, "must be a DataLoader"),
    ],
)
def test_data_that_cannot_work_is_explained(data, error, message):
    with pytest.raises(error, match=message):
        seen(data())


def test_a_subclass_that_finishes_its_batches_is_used_as_it_is():
    class Doubling(DataLoader):
        def _get_iterator(self):
            return (batch * 2 for batch in super()._get_iterator())

    assert seen(Doubling(range(3), 2)) == [[0, 2], [4]] * 2


@pytest.mark.parametrize("stated", [0, 3, 9])
def test_predict_reads_a_stream_to_its_real_end(stated):
    class Estimated(Count):
        def __len__(self):
            return stated

    assert quiet_fitter().predict(Recorder(), Estimated(6)) == list(range(6))


def test_predict_names_the_limit_for_a_stream_that_goes_far_beyond_its_length():
    class Forever(SizedCount):
        def __iter__(self):
            return itertools.count()

    with pytest.raises(ValueError, match=r"states a length of 3.*limit_predict_batches"):
        quiet_fitter().predict(Recorder(), Forever(3))
    assert len(quiet_fitter(limit_predict_batches=200).predict(Recorder(), Forever(3))) == 200


def test_an_endless_stream_loses_no_batch_at_its_stated_length():
    class GoesOn(SizedCount):
        def __iter__(self):
            while True:
                self.first += 1
                yield self.first - 1

    assert seen(GoesOn(3), max_epochs=3) == list(range(9))


def test_a_second_run_draws_a_new_order_until_the_seed_is_set_again():
    def two_runs():
        torch.manual_seed(1)
        return [seen(DataLoader(range(20), 20, shuffle=True)) for _ in range(2)], torch.rand(())

    (first, second), draw = two_runs()
    assert first != second
    assert two_runs() == ([first, second], draw)
    assert draw == torch.rand((), generator=torch.Generator().manual_seed(1))
    assert draw == torch.rand((), generator=torch.Generator().manual_seed(torch.initial_seed()))
