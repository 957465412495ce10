"""What only a run of several ranks has: sharding, collectives and replicas."""

import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, random_split

from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.oracle import WITHIN, fit_like_a_plain_loop, plain_loop
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader
from fitlib_strategies import RankError


class Recorder(Regression):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_start(self, batch, batch_idx):
        self.seen += batch.tolist()

    def predict_step(self, batch):
        return batch

    def training_step(self, batch):
        return self(torch.ones(4, device=self.device)).sum()


def gather(fitter, value):
    return fitter.strategy.data_group.gather(value, "a test's values")


def assert_two_epochs_are_shared_out(on, data):
    fitter = on.fit(Recorder(), data, max_epochs=2)
    seen = gather(fitter, fitter.model.seen)
    assert all(seen)
    assert sorted(sample for rank in seen for sample in rank) == sorted([*range(23)] * 2)


class Unseeded:
    def __init__(self):
        self.generator = random.Random()

    def __iter__(self):
        return iter(self.generator.sample(range(23), 23))


class Foreign(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("kind", ["shuffle", "sampler", "batch sampler", "subclass", "list"])
def test_any_map_style_data_is_sharded_without_padding_or_loss(on, kind):
    torch.manual_seed(on.rank)
    data = {
        "shuffle": DataLoader(range(23), 2, shuffle=True),
        "sampler": DataLoader(range(23), 2, sampler=Unseeded()),
        "batch sampler": DataLoader(range(23), batch_sampler=[range(19), [19], [20], [21, 22]]),
        "subclass": Foreign(range(23), 2, shuffle=True),
        "list": list(torch.arange(23).split(5)),
    }[kind]
    assert_two_epochs_are_shared_out(on, data)


def test_the_users_own_shard_is_not_sharded_again(on):
    sampler, module = DistributedSampler(range(12), on.ranks, on.rank), Recorder()
    on.fit(module, DataLoader(range(12), 2, sampler=sampler), max_epochs=2)
    second = list(sampler)
    sampler.set_epoch(0)
    assert module.seen == list(sampler) + second != second * 2

    fitter = on.fit(Recorder(), DataLoader(range(5), 2), use_distributed_sampler=False)
    assert fitter.model.seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", ["indices", "data set", "list", "stream"])
@pytest.mark.parametrize("longer", [0, 5])
def test_a_shard_is_known_by_what_the_ranks_read(on, kind, longer):
    own = list(range(on.rank, 12 + longer * on.rank, on.ranks))
    data = {
        "indices": DataLoader(range(30), 2, sampler=own),
        "data set": DataLoader(own, 2),
        "list": list(torch.tensor(own).split(2)),
        "stream": lambda: iter(torch.tensor(own).split(2)),
    }[kind]
    assert on.fit(Recorder(), data).model.seen == own


def test_the_padding_of_a_distributed_sampler_is_not_evaluated(on):
    padded = DataLoader(range(7), 2, sampler=DistributedSampler(range(7), on.ranks, on.rank))
    assert sorted(torch.cat(on.fitter().predict(Recorder(), padded)).tolist()) == list(range(7))


def test_a_stream_that_all_ranks_read_is_sharded(on):
    assert_two_epochs_are_shared_out(on, lambda: iter(torch.randperm(23).split(2)))


def test_ranks_share_rank_zeros_seed_weights_and_statistics(on):
    class Splitting(Regression):
        def setup(self, stage):
            self.split = random_split(range(20), [10, 10])[0].indices, random.random()

    torch.manual_seed(on.rank)
    random.seed(on.rank)
    module = Splitting()
    module.net = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    fitter = on.fit(module, loader(20, 4))
    for split, state in gather(fitter, (module.split, module.state_dict())):
        assert split == module.split
        assert_same_weights(state, module)


def test_modules_that_differ_are_refused(on):
    module = Regression()
    module.extra = nn.Linear(1, 1 + on.rank)
    with on.raises(ValueError, "must build the same module"):
        on.fit(module, loader())


def test_all_gather_broadcast_and_barrier(on):
    class Talking(Regression):
        def on_test_epoch_end(self):
            rank, ranks = on.rank, list(range(on.ranks))
            gathered = self.all_gather({"number": rank, "pair": [torch.full((2,), rank)]})
            assert gathered["number"].tolist() == ranks
            assert gathered["pair"][0].tolist() == [[r, r] for r in ranks]
            assert [len(part) for part in self.all_gather(torch.ones(rank))] == ranks
            assert self.broadcast("x" * 1000 * self.global_rank, src=1) == "x" * 1000
            Path(f"here-{rank}").touch()
            self.barrier()
            self.log("files", len(list(Path().glob("here-*"))), reduce_fx="min")

    (result,) = on.fitter().test(Talking(), loader(), verbose=False)
    assert result["files"] == on.ranks


def test_gradients_flow_through_all_gather(on):
    class Contrastive(Regression):
        def loss(self, batch):
            return self.all_gather(self(batch[0]), sync_grads=True).var()

    module, data = Contrastive(), loader(24, 2)
    on.fit(module, data)
    expected = plain_loop(on.windows(data), loss=lambda net, batch: net(batch[0]).var())
    assert_same_weights(module.net, expected, WITHIN)


def test_a_step_that_gathers_is_run_by_ranks_that_have_run_out(on):
    class Gathering(Regression):
        def test_step(self, batch):
            self.all_gather(batch)
            self.log("mean", batch.mean())

    data = DataLoader(torch.arange(7.0), 1)
    assert on.fitter().test(Gathering(), data, verbose=False) == [{"mean": 3}]


def test_ranks_that_take_different_branches_get_an_error_that_names_both(on):
    def branch(fitter):
        if fitter.is_global_zero:
            fitter.strategy.barrier("rank 0's own barrier")

    with pytest.raises(RankError, match="rank 0's own barrier"):
        on.fit(Regression(), loader(), callbacks={"on_window_end": branch})


def test_one_rank_may_ask_for_a_save_within_a_window(on):
    def save(fitter):
        if fitter.global_rank == 1 and fitter.global_step == 2:
            fitter.save_checkpoint("asked.ckpt")

    on.fit(Regression(), loader(48), callbacks={"on_train_batch_end": save})
    assert torch.load("asked.ckpt", weights_only=True)["global_step"] == 2


def test_all_ranks_know_the_one_run_folder_and_its_best_checkpoint(on):
    saver = ModelCheckpoint(monitor="val_loss")
    fitter = on.fit(Regression(), loader(), loader(), max_epochs=3, logger=True, callbacks=[saver])
    assert len(set(gather(fitter, (fitter.log_dir, saver.best_model_path)))) == 1
    assert [path.name for path in Path("lightning_logs").iterdir()] == ["version_0"]
    (result,) = fitter.validate(verbose=False)
    assert result["val_loss"] == pytest.approx(saver.best_model_score.item())


def test_sync_batchnorm_uses_the_statistics_of_all_ranks_or_is_refused(on):
    if on.accelerator == "cpu":
        with pytest.raises(ValueError, match="needs GPUs"):
            on.fitter(sync_batchnorm=True)
        return
    module = Regression()
    module.net.insert(1, nn.BatchNorm1d(8))
    fit_like_a_plain_loop(on, module, loader(24, 3), sync_batchnorm=True)
