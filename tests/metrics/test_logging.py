"""`self.log` and `self.log_dict`."""

import numpy as np
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader
from torchmetrics import classification as scores

from fitlib import FitModule
from fitlib.testing.suite.toys import MemoryLogger, Regression, loader, quiet_fitter

#: Batches of 4, 4 and 2, whose means are 1.5, 5.5 and 8.5.
NUMBERS = DataLoader(torch.arange(10.0), 4)


class Logs(FitModule):
    def __init__(self, log):
        super().__init__()
        self.weight, self.logs = torch.nn.Parameter(torch.ones(())), log

    def training_step(self, batch):
        self.logs(self, batch)
        return self.weight * 0

    def test_step(self, batch):
        self.logs(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trained(log, **options):
    fitter = quiet_fitter(
        **{"max_epochs": 1, "log_every_n_steps": 1} | options, logger=MemoryLogger()
    )
    fitter.fit(Logs(log), NUMBERS)
    return fitter


def evaluated(log, data=NUMBERS):
    return quiet_fitter().test(Logs(log), data, verbose=False)


def mean(**options):
    return lambda module, batch: module.log("x", batch.mean(), **options)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, [(0, "x", 1.5), (1, "x", 5.5), (2, "x", 8.5)]),
        ({"on_step": False, "on_epoch": True}, [(2, "x", 4.5)]),
        (
            {"on_epoch": True, "sync_dist": True},
            [(0, "x_step", 1.5), (1, "x_step", 5.5), (2, "x_step", 8.5), (2, "x_epoch", 4.5)],
        ),
        ({"logger": False}, []),
    ],
)
def test_training_values_reach_the_logger(options, rows):
    logged = trained(mean(**options)).logger.rows
    assert logged == [(step, {"epoch": 0, name: value}) for step, name, value in rows]


def test_steps_are_logged_every_n_windows_across_epochs():
    logger = trained(mean(), max_epochs=2, log_every_n_steps=2).logger
    assert [(step, row["x"]) for step, row in logger.rows] == [(1, 5.5), (3, 1.5), (5, 8.5)]


def test_each_audience_sees_its_own_values():
    def log(module, batch):
        module.log("bar", 1, prog_bar=True, logger=False)
        module.log_dict({"a": 2, "b": 3}, on_epoch=True, on_step=False, rank_zero_only=True)

    fitter = trained(log)
    assert fitter.progress_bar_metrics == {"bar": 1}
    assert fitter.logged_metrics == {"a": 2, "b": 3}
    assert {k: v.item() for k, v in fitter.callback_metrics.items()} == {"bar": 1, "a": 2, "b": 3}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 4.5),
        ({"batch_size": 1}, 15.5 / 3),
        ({"batch_size": torch.tensor(7)}, 15.5 / 3),
        ({"reduce_fx": "sum"}, 15.5),
        ({"reduce_fx": torch.max}, 8.5),
        ({"reduce_fx": "min"}, 1.5),
    ],
)
def test_epoch_values_are_reduced_as_asked(options, expected):
    assert evaluated(mean(**options)) == [{"x": pytest.approx(expected)}]


@pytest.mark.parametrize(
    "one", [1, True, np.float32(1), np.ones(1), torch.ones(1, 1), torch.tensor(True)]
)
def test_any_single_number_can_be_logged(one):
    assert evaluated(lambda module, _: module.log("x", one)) == [{"x": 1.0}]


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (lambda m, batch: m.log("x", batch), r"has shape \(4,\)"),
        (lambda m, _: m.log("x", {"a": 1}), "Use self.log_dict"),
        (lambda m, _: m.log("x", "text"), "needs one real number"),
        (lambda m, _: m.log("x", None), "needs one real number"),
        (lambda m, _: m.log(1.0, "x"), "a name and then a value"),
        (lambda m, _: m.log_dict([1]), "takes a dict"),
        (mean(on_step=False, on_epoch=False), "needs on_step=True or on_epoch=True"),
        (mean(reduce_fx="median"), "Choose from: mean, sum, min, max"),
        (mean(batch_size=-1), "below 0"),
    ],
)
def test_a_wrong_call_is_explained(log, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluated(log)


def test_each_loader_has_its_own_names_unless_they_are_pooled():
    def log(module, batch):
        module.log("x", batch.mean())
        module.log("all", batch.mean(), add_dataloader_idx=False)

    assert evaluated(log, [NUMBERS, DataLoader(torch.full([10], 1.5), 3)]) == [
        {"x/dataloader_idx_0": 4.5, "all": 3.0},
        {"x/dataloader_idx_1": 1.5, "all": 3.0},
    ]


def test_a_value_named_step_takes_the_place_of_the_step():
    logger = trained(lambda m, batch: m.log_dict({"x": 1, "step": batch.max()})).logger
    assert [step for step, _ in logger.rows] == [3, 7, 9]


WORKS = """on_train_start on_train_epoch_start on_train_batch_start on_before_zero_grad
on_before_backward on_after_backward on_before_optimizer_step on_train_batch_end on_window_end
on_train_epoch_end on_validation_start on_validation_epoch_start on_validation_batch_start
on_validation_batch_end on_validation_epoch_end"""


def logging_from(hook):
    module = type("Mine", (Regression,), {hook: lambda self, *_: self.log("x", 3.0)})()
    fitter = quiet_fitter(max_epochs=1, logger=MemoryLogger(), log_every_n_steps=1)
    fitter.fit(module, loader(), loader())
    return fitter.logger.column("x")


@pytest.mark.parametrize("hook", WORKS.split())
def test_log_works_in_the_hooks_of_batches_and_epochs(hook):
    assert set(logging_from(hook)) == {3.0}


@pytest.mark.parametrize(
    "hook", ["setup", "on_fit_start", "on_validation_end", "on_train_end", "on_fit_end"]
)
def test_log_is_refused_elsewhere(hook):
    with pytest.raises(RuntimeError, match="does not work here"):
        logging_from(hook)


def test_log_without_a_fitter_warns():
    with pytest.warns(UserWarning, match="no Fitter is running"):
        Regression().log("x", 1.0)


def test_a_metric_object_gives_steps_and_epochs_and_is_reset():
    def log(module, batch):
        module.total = getattr(module, "total", None) or torchmetrics.SumMetric()
        module.total(batch)
        module.log("x", module.total, on_epoch=True)

    logger = trained(log, max_epochs=2).logger
    assert (logger.column("x_step"), logger.column("x_epoch")) == ([6, 22, 17] * 2, [45, 45])


@pytest.mark.parametrize("groups", [True, False])
@pytest.mark.parametrize("method", ["update", "forward"])
def test_a_collection_is_computed_over_each_epoch_alone(groups, method):
    class Scored(Regression):
        def __init__(self):
            super().__init__()
            members = {"precision": scores.BinaryPrecision(), "recall": scores.BinaryRecall()}
            self.scores = torchmetrics.MetricCollection(
                members, prefix="val_", compute_groups=groups
            )
            self.expected = []

        def on_validation_epoch_start(self):
            self.pairs = []

        def validation_step(self, batch):
            self.pairs.append(pair := (self(batch[0]) > 0, batch[1] > 0))
            getattr(self.scores, method)(*pair)
            self.log_dict(self.scores)

        def on_validation_epoch_end(self):
            said, true = (torch.cat(part) for part in zip(*self.pairs, strict=True))
            hits = (said & true).sum()
            self.expected.append((float(hits / said.sum()), float(hits / true.sum())))

    module, logger = Scored(), MemoryLogger()
    quiet_fitter(max_epochs=3, logger=logger).fit(module, loader(), loader(50, 8))
    logged = zip(logger.column("val_precision"), logger.column("val_recall"), strict=True)
    np.testing.assert_allclose(list(logged), module.expected[1:], rtol=1e-6)
    assert len(set(module.expected[1:])) > 1


def test_a_metric_with_several_values_is_explained():
    def log(module, batch):
        module.matrix = scores.BinaryConfusionMatrix()
        module.matrix.update(batch > 2, batch > 3)
        module.log("x", module.matrix)

    with pytest.raises(ValueError, match="one number is needed"):
        evaluated(log)
