"""Data is sharded if the ranks read it alike, and only then."""

import itertools
import os
import random
import tempfile

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from fitlib import FitModule
from fitlib.testing.suite.toys import Regression, quiet_fitter
from tests.data.kinds import Numbers, Shuffled, Sized, noisy


class Echo(FitModule):
    def __init__(self):
        super().__init__()
        self.seen, self.weight = [], torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        self.seen.append(batch)
        return self.weight + 1

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def column(batches, key="id"):
    return [value for batch in batches for value in batch[key].tolist()]


def trained_on(on, loader, **options):
    module, fitter = Echo(), on.fitter(**{"max_epochs": 1} | options)
    fitter.fit(module, loader)
    return list(itertools.chain(*fitter.strategy.group.gather(module.seen, "the batches")))


class Unseeded(IterableDataset):
    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        return map(noisy, self.generator.permutation(23))


class ShufflesThenSlices(IterableDataset):
    def __init__(self, rank, ranks):
        self.rank, self.ranks = rank, ranks

    def __iter__(self):
        return map(noisy, torch.randperm(23)[self.rank :: self.ranks])


class OutOfReach(Numbers):
    def __getitem__(self, index):
        return {"id": index, "noise": random.SystemRandom().random()}


@pytest.mark.parametrize(
    "kind", ["unseeded", "slices", "one replica", "noise", "noise in a subclass", "combined"]
)
def test_each_sample_comes_once(on, kind):
    loader = {
        "unseeded": lambda: DataLoader(Unseeded(), 2),
        "slices": lambda: DataLoader(ShufflesThenSlices(on.rank, on.ranks), 2),
        "one replica": lambda: DataLoader(
            Numbers(23), 2, sampler=DistributedSampler(range(23), 1, 0)
        ),
        "noise": lambda: DataLoader(OutOfReach(23), 2, shuffle=True),
        "noise in a subclass": lambda: StatefulDataLoader(OutOfReach(23), 2, shuffle=True),
        "combined": lambda: [DataLoader(Shuffled(range(23)), 2), DataLoader(Shuffled(range(4)), 2)],
    }[kind]()
    batches = trained_on(on, loader, max_epochs=2)
    batches = [batch[0] for batch in batches] if kind == "combined" else batches
    assert sorted(column(batches)) == sorted([*range(23)] * 2)


class SeedsItself(IterableDataset):
    def __init__(self, how):
        self.how = how

    def __iter__(self):
        for numbers in (list(range(9)), list(range(9, 20))):
            if self.how in ("numpy", "random"):
                (np.random.default_rng if self.how == "numpy" else random.Random)().shuffle(numbers)
            else:
                random.seed()
                random.shuffle(numbers)
            yield from map(noisy, numbers)


@pytest.mark.parametrize(("how", "workers"), [("numpy", 0), ("random", 1), ("global", 0)])
def test_a_stream_that_builds_a_generator_without_a_seed_is_sharded_and_resumed(on, how, workers):
    def train(ckpt_path=None, **limits):
        torch.manual_seed(0)
        module, fitter = Echo(), on.fitter(max_epochs=2, **limits)
        fitter.fit(
            module, DataLoader(SeedsItself(how), 2, num_workers=workers), ckpt_path=ckpt_path
        )
        fitter.save_checkpoint("stop.ckpt")
        rounds = zip(*fitter.strategy.group.gather(module.seen, "the batches"), strict=True)
        return column(itertools.chain(*rounds))

    ids = train()
    assert sorted(ids[:20]) == sorted(ids[20:]) == list(range(20))
    assert ids[:20] != ids[20:]
    assert train(max_steps=3) + train("stop.ckpt") == ids
    assert random.Random.seed.__module__ == "random"


def test_the_names_of_temporary_files_do_not_follow_the_seed():
    class Naming(IterableDataset):
        def __iter__(self):
            with tempfile.NamedTemporaryFile(dir=".") as file:
                yield file.name

    module = Echo()
    for _ in range(2):
        torch.manual_seed(0)
        quiet_fitter(max_epochs=1).fit(module, DataLoader(Naming(), num_workers=1))
    assert module.seen[0] != module.seen[1]


def test_workers_that_a_stream_starts_itself_build_generators_of_their_own():
    class Drawing(Numbers):
        def __getitem__(self, index):
            return np.random.default_rng().random()

    module = Echo()
    quiet_fitter(max_epochs=1).fit(module, lambda: iter(DataLoader(Drawing(4), num_workers=2)))
    assert len(set(torch.cat(module.seen).tolist())) == 4


@pytest.mark.parametrize("workers", [0, 1])
def test_streams_of_the_ranks_own_draw_their_own_noise_after_one_batch(on, workers):
    loader = DataLoader(Shuffled(range(on.rank, 12, on.ranks)), 2, num_workers=workers)
    assert len(set(column(trained_on(on, loader), "noise"))) == 12 - 2 * (on.ranks - 1)


def test_a_sized_stream_is_known_to_be_sharded_before_training(on):
    class Scheduled(Echo):
        def configure_optimizers(self):
            self.planned = self.fitter.estimated_stepping_batches
            return super().configure_optimizers()

    for numbers in (range(24), range(on.rank, 24, on.ranks)):
        module, fitter = Scheduled(), on.fitter(max_epochs=2)
        fitter.fit(module, DataLoader(Sized(numbers), 2))
        assert module.planned == fitter.global_step == 24 // on.ranks


def test_a_sized_stream_may_be_filled_when_training_starts(on):
    class Buffer(IterableDataset):
        def __len__(self):
            return 4

        def __iter__(self):
            return (noisy(self.items[i]) for i in range(4))

    buffer = Buffer()
    fill = {"on_train_start": lambda _: setattr(buffer, "items", range(on.rank * 4, 99))}
    batches = trained_on(on, DataLoader(buffer, 2), callbacks=fill)
    assert sorted(column(batches)) == list(range(4 * on.ranks))


def test_nothing_is_sharded_if_that_is_turned_off(on):
    batches = trained_on(on, DataLoader(Shuffled(range(6)), 2), use_distributed_sampler=False)
    assert sorted(column(batches)) == sorted([*range(6)] * on.ranks)


def test_comparing_the_ranks_loads_nothing_where_workers_do(on):
    class InWorkersOnly(Numbers):
        def __getitem__(self, index):
            self.opened_by = os.getpid()
            return super().__getitem__(index)

    dataset = InWorkersOnly(12)
    own = DataLoader(Subset(dataset, range(on.rank, 12, on.ranks)), 2, num_workers=1)
    assert sorted(column(trained_on(on, own))) == list(range(12))
    assert not hasattr(dataset, "opened_by")


@pytest.mark.several_ranks
@pytest.mark.parametrize("kind", ["data set", "large data set", "split", "sampler"])
def test_the_same_samples_in_other_orders_are_refused(on, kind):
    count = 20_000 if kind == "large data set" else 40
    order, module = random.Random(on.rank).sample(range(count), count), Echo()
    loader = {
        "split": DataLoader(Subset(range(count), order[:32]), 2),
        "sampler": DataLoader(range(count), 2, sampler=order),
    }.get(kind, DataLoader(order, 2))
    with on.raises(ValueError, "same samples.*from rank to rank.*use_distributed_sampler=False"):
        on.fitter(max_epochs=1).fit(module, loader)
    assert module.seen == []


@pytest.mark.several_ranks
def test_parts_with_few_distinct_values_are_not_taken_for_the_same_samples(on):
    labels = random.Random(on.rank).sample([0, 1, 2] * 10, 30)
    assert len(trained_on(on, DataLoader(labels, 2))) == 15 * on.ranks


@pytest.mark.several_ranks
def test_streams_that_only_begin_alike_are_stopped(on):
    def stream():
        return iter(torch.tensor([-1, *range(on.rank, 12, on.ranks)]).split(1))

    with on.raises(ValueError, "began alike on all ranks but now differs"):
        on.fitter(max_epochs=1).fit(Echo(), stream)


@pytest.mark.parametrize("count", [1, 7])
@pytest.mark.parametrize(("kind", "batch_size"), [(DataLoader, None), (StatefulDataLoader, 2)])
def test_padding_is_left_out_of_evaluation(on, kind, batch_size, count):
    data = torch.arange(count)[:, None]
    sampler = DistributedSampler(data, on.ranks, on.rank)
    loader = kind(data, batch_size, sampler=sampler)
    assert sorted(torch.cat(on.fitter().predict(Echo(), loader)).flatten()) == list(range(count))
    assert len(list(loader.sampler)) == sampler.num_samples


class WholeBatches(DistributedSampler):
    """Pads until every rank has four indices."""

    def __len__(self):
        return 4

    def __iter__(self):
        return itertools.islice(itertools.cycle(super().__iter__()), 4)


class Stated(DataLoader):
    def __len__(self):
        return len(self.batch_sampler)


@pytest.mark.several_ranks
@pytest.mark.parametrize("kind", ["drops", "pads more", "a part", "one replica", "own length"])
def test_evaluation_has_each_sample_once_however_a_sampler_evens_out_the_ranks(on, kind):
    sampler = {
        "drops": DistributedSampler(range(5), on.ranks, on.rank, drop_last=True),
        "pads more": WholeBatches(range(5), on.ranks, on.rank),
        "one replica": DistributedSampler(range(5), 1, 0),
    }.get(kind, DistributedSampler(range(5), on.ranks, on.rank))
    build = Stated if kind == "own length" else DataLoader
    loader = build(range(9 if kind == "a part" else 5), 2, sampler=sampler)
    assert sorted(torch.cat(on.fitter().predict(Echo(), loader)).tolist()) == list(range(5))


@pytest.mark.several_ranks
def test_padding_that_a_loader_may_have_read_already_is_refused(on):
    loader = Stated(range(5), 2, sampler=DistributedSampler(range(5), on.ranks, on.rank))
    loader.kept = iter(loader)
    with on.raises(ValueError, "gives 6 samples in place of 5.*Leave the distributed sampler out"):
        on.fitter().predict(Echo(), loader)


def test_validation_leaves_a_generator_that_training_shares_as_it_was(on):
    class Drawing(Dataset):
        def __init__(self, generator):
            self.generator = generator

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.rand(4, generator=self.generator), torch.ones(1)

    def weights(validations):
        generator, module = torch.Generator().manual_seed(0), Regression()
        train, val = (DataLoader(Drawing(generator), 2, True, generator=generator) for _ in "tv")
        torch.manual_seed(0)
        on.fitter(max_epochs=2, limit_val_batches=validations).fit(module, train, val)
        return module.net[0].weight.tolist()

    assert weights(1.0) == weights(0)


def test_padding_is_left_out_of_a_loader_inside_a_wrapper(on):
    loader = DataLoader(range(7), 2, sampler=DistributedSampler(range(7), on.ranks, on.rank))
    results = on.fitter().predict(Echo(), lambda: (batch * 10 for batch in loader))
    assert sorted(torch.cat(results).tolist()) == list(range(0, 70, 10))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sized_stream_follows_what_a_hook_sets_before_its_first_epoch(on, workers):
    class Shifted(Sized):
        shift = 0

        def __iter__(self):
            return (noisy(number + self.shift) for number in self.numbers)

    stream = Shifted(range(6))
    shift = {"on_train_epoch_start": lambda _: setattr(stream, "shift", 10)}
    batches = trained_on(on, DataLoader(stream, 2, num_workers=workers), callbacks=shift)
    assert sorted(column(batches)) == list(range(10, 16))


@pytest.mark.several_ranks
def test_a_subclass_may_take_its_ranks_batches_but_not_all_in_its_own_order(on):
    class Striding(DataLoader):
        def __iter__(self):
            return itertools.islice(super().__iter__(), on.rank, None, on.ranks)

    class Rotating(DataLoader):
        def __iter__(self):
            batches = list(super().__iter__())
            return iter(batches[on.rank :] + batches[: on.rank])

    assert sorted(column(trained_on(on, Striding(Numbers(11), 2, True)))) == list(range(11))
    with on.raises(ValueError, "same samples.*from rank to rank"):
        on.fitter().predict(Echo(), Rotating(Numbers(11), 2))


def test_a_replay_buffer_that_starts_alike_may_fill_with_each_ranks_own_steps(on):
    buffer = [0.0, 1.0]

    def replay():
        while True:
            yield torch.tensor([buffer[-1], random.choice(buffer)])

    play = {"on_train_batch_end": lambda _: buffer.append(random.random())}
    batches = trained_on(on, replay, callbacks=play, max_steps=4)
    assert len({batch[0].item() for batch in batches}) == 1 + 3 * on.ranks


def test_combined_streams_resume_on_the_ranks(on):
    def loaders():
        return {"long": DataLoader(Shuffled(range(15)), 2), "short": DataLoader(Sized(range(5)), 2)}

    def run(ckpt_path=None, **limits):
        torch.manual_seed(0)
        module, fitter = Echo(), on.fitter(max_epochs=2, **limits)
        fitter.fit(module, loaders(), ckpt_path=ckpt_path)
        fitter.save_checkpoint("stop.ckpt")
        return [{name: part["noise"].tolist() for name, part in b.items()} for b in module.seen]

    unbroken = run()
    for steps in (3, 8 // on.ranks, 1 + 8 // on.ranks):
        assert run(max_steps=steps) + run("stop.ckpt") == unbroken
