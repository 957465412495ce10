"""Promise 3: every sample counts once, and all ranks get the same numbers."""

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from fitlib.callbacks import EarlyStopping, ModelCheckpoint
from fitlib.testing.suite.toys import MemoryLogger, Regression, loader, network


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
        assert logger.column(name) == ([value] * 2 if on.rank == 0 else [])


def test_values_are_reduced_by_name_whatever_order_or_subset_each_rank_logs(on):
    class Disorderly(Regression):
        def validation_step(self, batch):
            values = [("a", 1.0), ("b", 100.0), (f"only_{self.global_rank}", self.global_rank)]
            self.log_dict(dict(values[:: -1 if self.global_rank % 2 else 1]))

    (result,) = on.fitter().validate(Disorderly(), numbers(12, 2), verbose=False)
    assert result == {"a": 1, "b": 100} | {f"only_{rank}": rank for rank in range(on.ranks)}


def test_a_step_value_is_the_weighted_mean_across_ranks(on):
    class Stepwise(Averaging):
        def record(self, prefix, batch):
            self.log("value", batch.mean())

    logger = MemoryLogger()
    on.fitter(max_epochs=1, log_every_n_steps=1, logger=logger).fit(Stepwise(), numbers(14, 3))
    expected = [part.mean().item() for part in torch.arange(14.0).split(3 * on.ranks)]
    assert logger.column("value") == pytest.approx(expected if on.rank == 0 else [])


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

    module, fitter = Manual(), on.fitter(max_epochs=1)
    fitter.fit(module, numbers(25, 4))
    assert fitter.callback_metrics["train_sum"] == 300
    assert fitter.callback_metrics["object"] == 12
    assert module.batches == len(range(on.rank, 7, on.ranks))


def test_all_ranks_decide_on_the_reduced_value(on):
    class Disagreeing(Regression):
        """The mean is best at the second step and epoch. Rank 0 alone improves for ever."""

        def score(self, time):
            own = time * (1 - on.ranks if self.global_rank == 0 else 1)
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
