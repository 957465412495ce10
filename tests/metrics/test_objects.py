"""Metric objects across stages, loaders and checkpoints."""

import gc

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader
from torchmetrics import classification as scores
from torchmetrics import wrappers

from fitlib import Callback, FitModule
from fitlib.metrics import objects
from fitlib.testing.pool import run_on
from fitlib.testing.suite.toys import MemoryLogger, quiet_fitter
from fitlib.testing.target import Target

TRAIN, VAL = DataLoader(torch.arange(10.0), 2), DataLoader(torch.arange(100.0, 106), 2)


class Base(FitModule):
    def __init__(self):
        super().__init__()
        self.weight, self.mean = torch.nn.Parameter(torch.ones(())), torchmetrics.MeanMetric()

    def training_step(self, batch):
        self.train_on(batch)
        return self.weight * 0

    def train_on(self, batch):
        self.mean.update(batch)
        self.log("train", self.mean, on_step=False, on_epoch=True)

    def validation_step(self, batch):
        self.mean.update(batch)
        self.log("val", self.mean)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fitted(module, ckpt_path=None, **options):
    fitter = quiet_fitter(**{"max_epochs": 2} | options, logger=MemoryLogger())
    fitter.fit(module, TRAIN, VAL, ckpt_path=ckpt_path)
    return fitter


def test_an_object_that_training_only_calls_is_empty_for_validation_and_a_later_test():
    class Calling(Base):
        def train_on(self, batch):
            self.log("step", self.mean(batch))

    module = Calling()
    assert fitted(module).logger.column("val") == [102.5] * 2
    assert quiet_fitter().test(module, VAL, verbose=False) == [{"val": 102.5}]
    assert module.mean.compute() == 4.5


def test_an_object_that_both_stages_compute_by_hand_keeps_them_apart():
    class ByHand(Base):
        def train_on(self, batch):
            self.mean.update(batch)

        def on_validation_epoch_start(self):
            self.mean.reset()

        def validation_step(self, batch):
            self.mean.update(batch)

        def on_validation_epoch_end(self):
            self.log("val", self.mean.compute())

        def on_train_epoch_end(self):
            self.log("train", self.mean.compute())
            self.mean.reset()

    logger = fitted(ByHand(), val_check_interval=2).logger
    assert (logger.column("train"), logger.column("val")) == ([4.5] * 2, [102.5] * 4)


def test_hooks_can_read_another_stages_object_and_keep_a_best_value():
    class Reading(Base):
        def __init__(self):
            super().__init__()
            self.val_mean, self.best = torchmetrics.MeanMetric(), torchmetrics.MaxMetric()

        def validation_step(self, batch):
            self.val_mean.update(batch - self.current_epoch)

        def on_validation_epoch_end(self):
            self.best.update(1000 if self.fitter.sanity_checking else self.val_mean.compute())
            self.log("best", self.best.compute())
            if not self.fitter.sanity_checking:
                self.log("so_far", self.mean.compute())

        def on_train_epoch_end(self):
            self.log("val", self.val_mean.compute())
            self.val_mean.reset()

    logger = fitted(Reading()).logger
    assert logger.column("so_far") == logger.column("train") == [4.5] * 2
    assert (logger.column("val"), logger.column("best")) == ([102.5, 101.5], [102.5] * 2)


def test_what_was_put_in_before_a_test_counts():
    module = Base()
    module.mean.update(torch.zeros(6))
    assert quiet_fitter().test(module, VAL, verbose=False) == [{"val": 102.5 / 2}]


def test_an_evaluation_that_fails_leaves_its_objects_empty():
    def fail(fitter):
        raise KeyError("now")

    module = Base()
    with pytest.raises(KeyError):
        quiet_fitter(callbacks={"on_test_batch_end": fail}).test(module, TRAIN)
    assert quiet_fitter().test(module, VAL, verbose=False) == [{"val": 102.5}]


class Count:
    """A metric that is none of torchmetrics."""

    count = 0

    def update(self, values, labels):
        self.count += len(values)

    def compute(self):
        return self.count

    def reset(self):
        self.count = 0


KINDS = {
    "list": scores.BinaryAUROC,
    "unmerged": torchmetrics.PearsonCorrCoef,
    "composed": lambda: 2 * scores.BinaryAccuracy(),
    "wrapped": lambda: wrappers.MultioutputWrapper(torchmetrics.MeanSquaredError(), 1),
    "collection": lambda: torchmetrics.MetricCollection(
        [scores.BinaryRecall(), scores.BinaryPrecision()]
    ),
    "foreign": Count,
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_kind_of_object_serves_training_and_two_loaders(kind):
    def fed(metric, batch):
        pair = (batch * 0.7).sin().abs(), (batch % 3 == 0).long()
        if kind in ("unmerged", "wrapped"):
            pair = [each.float()[:, None] for each in pair]
        metric.update(*pair)
        return metric["BinaryPrecision"] if kind == "collection" else metric

    class Sharing(Base):
        def __init__(self):
            super().__init__()
            self.kept = {"metric": KINDS[kind]()}

        def record(self, name, batch):
            logged = fed(metric := self.kept["metric"], batch)
            if kind == "collection":
                self.log("other", metric["BinaryRecall"], on_step=False, on_epoch=True)
            self.log(name, logged, on_step=False, on_epoch=True)
            return logged

        def train_on(self, batch):
            self.record("train", batch)

        def validation_step(self, batch, batch_idx, dataloader_idx):
            logged = self.record("val", batch)
            if kind != "foreign":
                self.log("both", logged, add_dataloader_idx=False)

    other = DataLoader(torch.arange(20.0, 28), 2)
    fitter = quiet_fitter(max_epochs=2, val_check_interval=2)
    fitter.fit(Sharing(), TRAIN, [VAL, other])
    data = {"train": [TRAIN], "val/dataloader_idx_0": [VAL], "val/dataloader_idx_1": [other]}
    for name, parts in (data | ({} if kind == "foreign" else {"both": [VAL, other]})).items():
        expected = fed(KINDS[kind](), torch.cat([part.dataset for part in parts])).compute()
        assert fitter.callback_metrics[name] == pytest.approx(float(expected), rel=1e-4), name


def test_objects_resume_wherever_they_are_kept():
    class Holder:
        def __init__(self):
            self.total = torchmetrics.SumMetric()

    class Watching(Callback):
        def __init__(self):
            self.metrics = [torchmetrics.SumMetric()]

        def on_train_batch_end(self, fitter, module, outputs, batch, batch_idx):
            self.metrics[0].update(batch)
            self.log("callback", self.metrics[0], on_step=False, on_epoch=True)

    class Keeping(Base):
        def __init__(self):
            super().__init__()
            self.kept = {"holders": (Holder(),)}
            self.recent = wrappers.Running(torchmetrics.SumMetric(), window=3)

        def train_on(self, batch):
            metrics = {"holder": self.kept["holders"][0].total, "recent": self.recent}
            for metric in metrics.values():
                metric.update(batch)
            self.log_dict(metrics, on_step=False, on_epoch=True)

    fitted(Keeping(), max_steps=2, callbacks=[Watching()]).save_checkpoint("part.ckpt")
    logger = fitted(Keeping(), "part.ckpt", max_epochs=1, callbacks=[Watching()]).logger
    assert [logger.column(name) for name in ("holder", "callback", "recent")] == [[45], [45], [39]]


@pytest.mark.parametrize("kind", [torchmetrics.MaxMetric, torchmetrics.CatMetric])
def test_the_states_of_several_ranks_merge_into_one_that_can_go_on(kind):
    parts, whole, merged = [kind() for _ in range(3)], kind(), kind()
    for part, value in zip(parts, [1.0, 9.0], strict=False):
        part.update(value)
    objects.restore(merged, [objects.capture(part) for part in parts])
    merged.update(2.0)
    whole.update(torch.tensor([1.0, 9.0, 2.0]))
    assert merged.compute().tolist() == whole.compute().tolist()


class Correlating(Base):
    def __init__(self):
        super().__init__()
        self.pearson = torchmetrics.PearsonCorrCoef()

    def train_on(self, batch):
        self.pearson.update(batch, batch.sin())
        self.log("pearson", self.pearson, on_step=False, on_epoch=True)


def first_step(on, path):
    fitter = on.fitter(max_steps=1)
    fitter.fit(Correlating(), TRAIN)
    fitter.save_checkpoint(path)


def test_a_state_that_merges_only_at_the_end_survives_two_resumes_on_fewer_ranks(tmp_path):
    on, path = Target("ddp", 2), str(tmp_path / "two.ckpt")
    run_on(on, first_step, {"on": on, "path": path}, "first_step")
    fitted(Correlating(), path, max_steps=2).save_checkpoint("one.ckpt")
    logger = fitted(Correlating(), "one.ckpt").logger
    expected = torch.corrcoef(torch.stack([TRAIN.dataset, TRAIN.dataset.sin()]))[0, 1].item()
    assert logger.column("pearson") == pytest.approx([expected] * 2, rel=1e-4)


def test_a_long_validation_keeps_no_more_tensors_than_a_short_one():
    counts = []

    class Stepwise(Base):
        def validation_step(self, batch, batch_idx):
            self.log("value", self.mean(batch), on_step=True, on_epoch=True)
            if batch_idx in (110, 310):
                counts.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))

    gc.collect()
    quiet_fitter(log_every_n_steps=10**6).validate(Stepwise(), [torch.ones(1)] * 311, verbose=False)
    assert counts[1] <= counts[0]
