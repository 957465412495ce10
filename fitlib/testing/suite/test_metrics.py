"""Promise 3: every sample counts once, and all ranks get the same numbers."""

import copy
import random
import warnings
from collections import defaultdict

import numpy as np
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from fitlib import seed_everything
from fitlib.callbacks import EarlyStopping, ModelCheckpoint
from fitlib.testing.suite.oracle import WITHIN, plain_loop
from fitlib.testing.suite.toys import (
    MemoryLogger,
    Regression,
    assert_same_weights,
    loader,
    network,
    noise,
    several_ranks,
    weights,
)


def numbers(count, batch_size):
    return DataLoader(torch.arange(float(count)), batch_size)


class Averaging(Regression):
    def __init__(self):
        super().__init__()
        self.metric = torchmetrics.MeanMetric()

    def record(self, prefix, batch):
        for reduction in ("mean", "sum", "min", "max"):
            value = getattr(batch, reduction)()
            self.log(prefix + reduction, value, on_step=False, on_epoch=True, reduce_fx=reduction)

    def training_step(self, batch):
        self.record("train_", batch)
        return self(batch[:, None].expand(-1, 4) / 100).mean()

    def validation_step(self, batch):
        self.record("", batch)
        self.metric.update(batch)
        self.log("object", self.metric)

    def predict_step(self, batch):
        return {"twice": batch * 2}


@pytest.mark.parametrize(("count", "batch_size"), [(101, 10), (101, 1), (3, 8)])
def test_epoch_values_count_every_sample_once_even_if_a_rank_has_none(on, count, batch_size):
    (result,) = on.fitter().validate(Averaging(), numbers(count, batch_size), verbose=False)
    mean = (count - 1) / 2
    expected = {"mean": mean, "object": mean, "sum": mean * count, "min": 0, "max": count - 1}
    assert result == pytest.approx(expected, rel=1e-7)


def test_training_and_validation_epochs_reach_callbacks_and_rank_zeros_logger(on):
    logger = MemoryLogger()
    fitter = on.fitter(max_epochs=2, accumulate_grad_batches=3, logger=logger)
    fitter.fit(Averaging(), numbers(101, 10), numbers(13, 4))
    for name, value in (("train_mean", 50), ("train_sum", 5050), ("mean", 6), ("object", 6)):
        assert fitter.callback_metrics[name] == value
        assert logger.column(name) == ([value] * 2 if on.is_first else [])


def test_values_are_reduced_by_name_whatever_order_or_subset_each_rank_logs(on):
    class Disorderly(Regression):
        def validation_step(self, batch):
            values = [("a", 1.0), ("b", 100.0), (f"only_{on.rank}", on.rank)]
            self.log_dict(dict(values[:: -1 if on.rank % 2 else 1]))

    (result,) = on.fitter().validate(Disorderly(), numbers(12, 2), verbose=False)
    assert result == {"a": 1, "b": 100} | {f"only_{rank}": rank for rank in range(on.ranks)}


def test_a_step_value_is_the_weighted_mean_across_ranks(on):
    class Stepwise(Averaging):
        def record(self, prefix, batch):
            self.log("value", batch.mean())

    logger = MemoryLogger()
    on.fit(Stepwise(), numbers(14, 3), log_every_n_steps=1, logger=logger)
    expected = [part.mean().item() for part in torch.arange(14.0).split(3 * on.ranks)]
    assert logger.column("value") == pytest.approx(expected if on.is_first else [])


def test_a_filler_that_runs_the_step_leaves_no_trace(on):
    class Manual(Averaging):
        automatic_optimization = False

        def __init__(self):
            super().__init__()
            self.register_buffer("batches", torch.tensor(0), persistent=False)

        def training_step(self, batch):
            self.batches += 1
            self.metric.update(batch)
            self.log("object", self.metric, on_step=False, on_epoch=True)
            self.minimize(super().training_step(batch), self.optimizers())

    module = Manual()
    fitter = on.fit(module, numbers(25, 4))
    assert fitter.callback_metrics["train_sum"] == 300
    assert fitter.callback_metrics["object"] == 12
    assert module.batches == len(range(on.rank, 7, on.ranks))


def test_all_ranks_decide_on_the_reduced_value(on):
    class Disagreeing(Regression):
        """The mean is best at the second step and epoch. Rank 0 alone improves for ever."""

        def score(self, time):
            own = time * (1 - on.ranks if on.rank == 0 else 1)
            return abs(time - 1) + 10.0 * own

        def training_step(self, batch):
            self.log("by_step", self.score(self.global_step))
            self.log("by_epoch", self.score(self.current_epoch), on_step=False, on_epoch=True)
            return self.loss(batch)

    saver = ModelCheckpoint("saved", monitor="by_step", every_n_train_steps=1)
    stopper = EarlyStopping("by_epoch", patience=2)
    fitter = on.fitter(max_epochs=9, callbacks=[saver, stopper])
    fitter.fit(Disagreeing(), loader(4 * on.ranks, 2))
    assert fitter.current_epoch == 4
    assert saver.best_model_path.endswith("epoch=0-step=2.ckpt")
    assert torch.load(saver.best_model_path, weights_only=True)["global_step"] == 2


@pytest.mark.parametrize(("count", "batch_size"), [(23, 2), (1, 4)])
def test_predict_returns_every_result_in_order_on_every_rank(on, count, batch_size):
    first, second = on.fitter().predict(Averaging(), [numbers(count, batch_size), numbers(5, 1)])
    assert torch.equal(torch.cat([part["twice"] for part in first]), torch.arange(count) * 2.0)
    assert [part["twice"].item() for part in second] == [0, 2, 4, 6, 8]


def test_evaluation_without_a_fit_uses_the_modules_weights(on):
    data = loader(11, 3)
    inputs, targets = data.dataset.tensors
    (result,) = on.fitter().test(Regression(), data, verbose=False)
    expected = (network()(inputs) - targets).square().mean().item()
    assert result == pytest.approx({"test_loss": expected}, rel=1e-5)


class Tally:
    def __init__(self):
        self.count = 0


class Collecting(Averaging):
    """Keeps what it sees in all the usual ways."""

    def __init__(self, manual=False):
        super().__init__()
        self.automatic_optimization = not manual
        self.outputs, self.by_name, self.tally = [], defaultdict(list), Tally()
        self.total, self.counts, self.moved = torch.zeros(()), np.zeros(1), 0
        self.generator, self.updates = random.Random(0), []

    def on_before_zero_grad(self, optimizer):
        self.updates.append("clear")

    def on_before_optimizer_step(self, optimizer):
        self.updates.append("step")

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.moved += len(batch)
        return batch

    def record(self, prefix, batch):
        self.outputs += batch.tolist()
        self.by_name["inputs"].append(batch)
        self.tally.count += len(batch)
        self.total += batch.sum().cpu()
        self.counts += len(batch)
        self.generator.random()

    def training_step(self, batch):
        loss = super().training_step(batch)
        return loss if self.automatic_optimization else self.minimize(loss, self.optimizers())

    def test_step(self, batch):
        Averaging.training_step(self, batch)

    predict_step = test_step


@several_ranks
@pytest.mark.parametrize("call", ["fit", "manual", "test", "predict"])
def test_nothing_of_a_filler_remains_on_the_module(on, call):
    module, data = Collecting(call == "manual"), numbers(2 * on.ranks + 1, 2)
    getattr(on.fitter(max_epochs=1), call.replace("manual", "fit"))(module, data)
    mine = list(data)[on.rank :: on.ranks]
    values = torch.cat(mine).tolist()
    assert module.outputs == values
    assert len(module.by_name["inputs"]) == len(mine)
    assert module.tally.count == module.counts[0] == module.moved == len(values)
    assert module.total == sum(values)
    assert len(module.updates) == (4 if call in ("fit", "manual") else 0)
    expected = random.Random(0)
    assert module.generator.random() == [expected.random() for _ in range(len(mine) + 1)][-1]


@several_ranks
@pytest.mark.parametrize("manual", [False, True])
def test_a_filler_takes_nothing_from_the_random_stream(on, manual):
    draws = []

    class Drawing(Regression):
        automatic_optimization = not manual

        def on_train_start(self):
            seed_everything(on.rank, verbose=False)

        def on_train_batch_end(self, *_):
            draws.append(self.drawn)

        def training_step(self, batch):
            self.drawn = noise()
            loss = self.loss(batch)
            return self.minimize(loss, self.optimizers()) if manual else loss

    on.fit(Drawing(), loader(on.ranks + 1, 1), max_epochs=2)
    seed_everything(on.rank, verbose=False)
    assert draws == [noise() for _ in range(2 if on.rank else 4)]


@several_ranks
@pytest.mark.parametrize("count", [1, 13])
def test_all_gather_in_a_step_gives_every_rank_each_sample_once(on, count):
    class Gathering(Regression):
        def on_test_start(self):
            self.own, self.numbers, self.tensors = [], [], []

        def test_step(self, batch):
            self.own += batch.tolist()
            self.keep(batch)

        def keep(self, batch):
            self.numbers += self.all_gather(batch).flatten().tolist()
            self.tensors.append({"twice": 2 * self.all_gather(batch).cpu()})

    module = Gathering()
    on.fitter().test(module, DataLoader(torch.arange(count), 1), verbose=False)
    assert module.own == list(range(on.rank, count, on.ranks))
    assert module.numbers == list(range(count))
    assert {type(each) for each in module.numbers} == {int}
    twice = torch.cat([each["twice"] for each in module.tensors])
    assert twice.flatten().tolist() == list(range(0, 2 * count, 2))


@several_ranks
def test_a_loss_over_gathered_rows_sees_no_filler(on):
    class Contrastive(Regression):
        def loss(self, batch):
            rows = self.all_gather(self(batch[0]), sync_grads=True)
            return rows.var() + 0 * rows[on.rank].sum()

    module, data = Contrastive(), loader(2 * on.ranks + 2, 2)
    on.fit(module, data, max_epochs=2)
    expected = plain_loop(on.windows(data) * 2, loss=lambda net, batch: net(batch[0]).var())
    assert_same_weights(module.net, expected, WITHIN)


@pytest.mark.parametrize("count", [3, 10])
def test_a_mean_from_an_epochs_last_hook_weighs_its_ranks_samples(on, count):
    class Joining(Averaging):
        def __init__(self):
            super().__init__()
            self.outputs = defaultdict(list)

        def record(self, prefix, batch):
            self.outputs[prefix].append(batch)

        def on_train_epoch_end(self):
            self.log("train", torch.cat(self.outputs["train_"]).mean())

        def on_validation_epoch_end(self):
            self.log(f"rank_{on.rank}", 0.1)
            self.log("val", torch.cat(self.outputs[""]).mean())

    fitter = on.fit(Joining(), numbers(13, 4), numbers(count, 8), num_sanity_val_steps=0)
    expected = {"train": 6, "val": (count - 1) / 2, "object": (count - 1) / 2}
    expected |= {f"rank_{rank}": 0.1 for rank in range(on.ranks)}
    assert fitter.reduced_metrics() == pytest.approx(expected)


@several_ranks
def test_a_rank_without_a_batch_does_not_leave_a_hook_in_which_the_others_wait(on):
    class Joining(Collecting):
        def on_test_epoch_end(self):
            self.all_gather(torch.cat(self.by_name["inputs"]))

    with pytest.raises((RuntimeError, ValueError), match="non-empty list"):
        on.fitter().test(Joining(), numbers(1, 1), verbose=False)


def scorers():
    """Metrics whose states are lists, change their shape, or stay apart until the end."""
    return {
        "auroc": torchmetrics.classification.BinaryAUROC(),
        "ranking": torchmetrics.retrieval.RetrievalMAP(),
        "pearson": torchmetrics.PearsonCorrCoef(),
        "explained": torchmetrics.ExplainedVariance(),
    }


def score(metrics, batch):
    values, labels = (batch * 0.37).sin().abs(), (batch % 3 == 0).long()
    metrics["auroc"].update(values, labels)
    metrics["ranking"].update(values, labels, batch.long() % 2)
    metrics["pearson"].update(values, batch)
    metrics["explained"].update(*(torch.stack([x, x * x], 1) for x in (values, batch)))


@pytest.mark.parametrize("batch_size", [4, 32])
def test_metric_objects_merge_ranks_with_fewer_batches_or_none(on, batch_size):
    class Scored(Regression):
        def on_test_start(self):
            self.logged, self.by_hand = (
                {name: each.to(self.device) for name, each in scorers().items()} for _ in range(2)
            )

        def test_step(self, batch):
            score(self.logged, batch)
            score(self.by_hand, batch)
            self.log_dict(self.logged)

        def on_test_epoch_end(self):
            with warnings.catch_warnings(action="ignore"):  # of a rank without an update
                self.log_dict({f"my_{name}": each.compute() for name, each in self.by_hand.items()})
            copy.deepcopy(self.by_hand)

    (result,) = on.fitter().test(Scored(), numbers(20, batch_size), verbose=False)
    plain = scorers()
    score(plain, torch.arange(20.0))
    for name, metric in plain.items():
        metric._to_sync = False
        expected = pytest.approx(metric.compute().item(), rel=1e-4)
        assert (result[name], result[f"my_{name}"]) == (expected, expected)


def test_one_metric_object_serves_training_and_several_loaders(on):
    class Sharing(Averaging):
        def record(self, prefix, batch):
            self.metric.update(batch)
            self.log("train", self.metric, on_step=False, on_epoch=True)

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.metric.update(batch)
            self.log("own", self.metric)
            self.log("ab"[dataloader_idx], self.metric, add_dataloader_idx=False)
            self.log("both", self.metric, add_dataloader_idx=False)

    fitter = on.fitter(max_epochs=2, val_check_interval=2)
    fitter.fit(Sharing(), numbers(101, 10), [numbers(3, 4), numbers(9, 2)])
    own = {"own/dataloader_idx_0": 1, "own/dataloader_idx_1": 4}
    assert fitter.reduced_metrics() == own | {"train": 50, "a": 1, "b": 4, "both": 3.25}
    first, second = fitter.validate(verbose=False)
    assert first == {"own/dataloader_idx_0": 1, "a": 1, "both": 3.25}
    assert second == {"own/dataloader_idx_1": 4, "b": 4, "both": 3.25}


def test_validation_does_not_change_the_trained_weights(on):
    class Drawing(Regression):
        def __init__(self):
            super().__init__(dropout=0.3)
            self.generator = torch.Generator().manual_seed(0)

        def loss(self, batch):
            private = torch.rand((), generator=self.generator).item()
            return super().loss(batch) * (1 + 0.1 * (noise() + private))

        def on_validation_end(self):
            noise()

    def trained(**options):
        seed_everything(0, verbose=False)
        data = loader(12, 2, shuffle=True), loader(6, 2)
        return weights(on.fit(Drawing(), *data, max_epochs=2, **options).model)

    assert_same_weights(trained(val_check_interval=1), trained(limit_val_batches=0))


class Sliced:
    def __init__(self, part):
        self.part = part


def test_predictions_hold_only_their_own_elements(on):
    class Slicing(Regression):
        def predict_step(self, batch):
            hidden = batch[:, None].repeat(1, 1000)
            return hidden[:, 0], Sliced(hidden.cpu()[:, 0])

    results = on.fitter().predict(Slicing(), numbers(12, 2))
    assert torch.cat([first for first, _ in results]).tolist() == list(range(12))
    for position, (first, second) in enumerate(results):
        assert first.untyped_storage().nbytes() == 8
        if position % on.ranks != on.rank:
            assert second.part.untyped_storage().nbytes() == 8
