"""One graph for each step, compiled once, and a warning with the cause where it is not."""

import re
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fitlib import PadToLengths
from fitlib.callbacks import LearningRateMonitor, ModelCheckpoint
from fitlib.loggers import CSVLogger
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter
from tests.strategies.xla.probes import count, targets

pytestmark = pytest.mark.xla


class Scheduled(Regression):
    """Its width gives it graphs that no earlier run has compiled."""

    def __init__(self, width, manual=False):
        super().__init__()
        self.automatic_optimization = not manual
        self.net = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.1), nn.Linear(width, 1))

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        self.log("worst", batch[1].max(), reduce_fx="max", on_step=False, on_epoch=True)
        return loss if self.automatic_optimization else self.minimize(loss, self.optimizers())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=101)
        by_step = {"scheduler": schedule, "interval": "step"}
        return [optimizer], [by_step] if self.automatic_optimization else []


@targets("xla", "xla_spmd", "xla_fsdp")
def test_100_steps_with_a_schedule_and_logging_compile_no_more_often_than_10(on):
    def compilations(steps, width):
        fitter = on.fitter(
            max_steps=steps,
            gradient_clip_val=0.5,
            log_every_n_steps=7,
            logger=CSVLogger("logs"),
            enable_progress_bar=True,
            callbacks=[LearningRateMonitor(), ModelCheckpoint(every_n_train_steps=30)],
        )
        before = count("CompileTime")
        fitter.fit(Scheduled(width), loader(92, 4))
        return count("CompileTime") - before

    # The long run comes first, so that it cannot profit from the other's graphs.
    assert 0 < compilations(100, width=22) <= compilations(10, width=26) <= 3


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_batch_is_one_graph_and_values_are_read_at_log_points_only(manual, accumulate):
    seen = []

    def note(fitter):
        seen.append([count("ExecuteTime"), count("TransferFromDeviceTime")])

    quiet_fitter(
        strategy="xla",
        max_steps=11,
        accumulate_grad_batches=accumulate,
        gradient_clip_val=0.5,
        log_every_n_steps=5,
        logger=CSVLogger("logs"),
        enable_progress_bar=True,
        callbacks={"on_window_end": note},
    ).fit(Scheduled(8, manual), loader(160, 4))
    graphs, reads = torch.tensor(seen).diff(dim=0).T.tolist()
    assert graphs == [accumulate] * 10
    assert [step for step, read in enumerate(reads, 2) if read] == [5, 10]


def test_an_evaluation_batch_is_one_graph_that_is_compiled_once():
    before = count("ExecuteTime"), count("CompileTime")
    quiet_fitter(strategy="xla").test(Scheduled(14), loader(240, 4), verbose=False)
    assert (count("ExecuteTime") - before[0], count("CompileTime") - before[1]) == (60, 1)


@targets("xla_spmd")
def test_predictions_that_lie_on_several_devices_are_read_without_compiling(on):
    class Predicting(Regression):
        def predict_step(self, batch):
            return {"guess": self(batch[0]), "truth": batch[1]}

    module, fitter, data = Predicting(), on.fitter(), loader(75, 5)
    before, results = count("CompileTime"), fitter.predict(module, data)
    assert count("CompileTime") - before <= 1
    inputs, targets = data.dataset.tensors
    torch.testing.assert_close(torch.cat([r["guess"] for r in results]), module(inputs))
    assert torch.equal(torch.cat([r["truth"] for r in results]), targets)


class Summing(Regression):
    def __init__(self, pick=lambda values, batch_idx: values):
        super().__init__()
        self.net, self.pick = nn.Linear(1, 1, bias=False), pick

    def training_step(self, batch, batch_idx):
        return self.pick(batch["values"], batch_idx).mean() * self.net.weight.sum()


def warnings_of(module, data):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quiet_fitter(strategy="xla", max_epochs=1).fit(module, data)
    return [str(each.message) for each in caught if each.category is UserWarning]


def ragged():
    return [{"label": torch.ones(()), "values": torch.ones(n)} for n in range(3, 20)]


def test_a_changing_shape_is_named_once():
    (warning,) = warnings_of(Summing(), DataLoader(ragged()))
    assert "compiled training_step 13 times" in warning
    assert "batch['values'] keeps changing: (1, 3), (1, 4), (1, 5)" in warning
    assert "PadToLengths" in warning


def test_padding_to_a_few_lengths_ends_the_compiling():
    before = count("CompileTime")
    assert not warnings_of(Summing(), DataLoader(ragged() * 2, collate_fn=PadToLengths([24, 30])))
    assert count("CompileTime") - before <= 2


def test_a_host_read_is_named_with_its_line():
    def pick(values, batch_idx):
        return values[: int(values[0])]

    (warning,) = warnings_of(
        Summing(pick), [{"values": torch.full((40,), n + 2.0)} for n in range(16)]
    )
    place = re.escape(f"{__file__}:{pick.__code__.co_firstlineno + 1}")
    assert re.search(rf"reads a value on the host, in __int__ at {place},", warning)


def test_a_python_value_is_the_cause_that_remains():
    module = Summing(lambda values, batch_idx: values[batch_idx:])
    (warning,) = warnings_of(module, [{"values": torch.ones(41)}] * 16)
    assert "a Python value that changes" in warning
