"""The monitors' arithmetic, on a clock that the test moves."""

import math
import re
import time
from pathlib import Path

import pytest
import torch

from fitlib.callbacks import (
    DeviceStatsMonitor,
    GradientNormMonitor,
    TextReport,
    ThroughputMonitor,
    WeightHistograms,
)
from fitlib.testing.suite.toys import MemoryLogger, Regression, loader, quiet_fitter


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


def timed_fit(clock, monitor, flops_per_batch=None):
    """A batch of 4 takes 1 s to load and 3 s to train on, and validation takes 100 s."""

    class Slow(Regression):
        def training_step(self, batch, batch_idx):
            clock[0] += 3
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            clock[0] += 100

    def collate(items):
        clock[0] += 1
        return torch.utils.data.default_collate(items)

    module, logger = Slow(), MemoryLogger()
    module.flops_per_batch = flops_per_batch
    options = {"accumulate_grad_batches": 2, "log_every_n_steps": 3, "callbacks": monitor}
    fitter = quiet_fitter(max_epochs=3, logger=logger, **options)
    fitter.fit(module, loader(collate_fn=collate), loader())
    return {name.removeprefix("throughput/"): logger.column(name) for name in logger.rows[0][1]}


def test_throughput_tells_steps_from_waiting_and_leaves_validation_out(clock):
    monitor = ThroughputMonitor(
        length_fn=lambda batch: torch.tensor(10), flops_per_token=6, peak_flops=60
    )
    assert timed_fit(clock, monitor) == {
        "epoch": [1, 2],
        "samples_per_sec": [1, 1],
        "tokens_per_sec": [2.5, 2.5],
        "step_seconds": [6, 6],
        "data_wait_seconds": [2, 2],
        "data_wait_share": [0.25, 0.25],
        "flops_per_sec": [15, 15],
        "mfu": [0.25, 0.25],
    }


def test_the_modules_count_of_flops_gives_no_mfu_without_a_peak(clock):
    with pytest.warns(UserWarning, match="no MFU.*peak_flops"):
        values = timed_fit(clock, ThroughputMonitor(lambda batch: 8), flops_per_batch=20)
    assert (values["flops_per_sec"], values["samples_per_sec"]) == ([5, 5], [2, 2])
    assert "mfu" not in values


def test_each_optimizer_has_its_own_norm():
    class Two(Regression):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            first, second = self.optimizers()
            self.minimize(self.net[0].bias.sum(), first)
            self.minimize(3 * self.net[3].bias.sum(), second)

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[n].parameters(), 0.1) for n in (0, 3)]

    logger, monitor = MemoryLogger(), GradientNormMonitor(-1, every_n_steps=3)
    quiet_fitter(max_epochs=1, logger=logger, callbacks=monitor).fit(Two(), loader())
    expected = {"total_0": math.sqrt(8), "net.0.bias": math.sqrt(8), "total_1": 3, "net.3.bias": 3}
    named = {f"grad_norm/{name}": value for name, value in expected.items()}
    assert logger.rows == [(2, pytest.approx({"epoch": 0, **named}))]


def test_the_report_has_fresh_values_and_goes_to_the_text_log(capsys):
    class Counting(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            self.log("seen", self.global_step + 1)

    callbacks = [TextReport(3, only=["seen", "val", "memory/host"]), DeviceStatsMonitor(3)]
    fitter = quiet_fitter(max_epochs=2, logger=True, callbacks=callbacks)
    fitter.fit(Counting(), loader(), loader())
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Step")]
    assert len(lines) == 4
    pace = r"[\d.e+]+ steps/s, \d+:\d\d:\d\d left"
    assert re.fullmatch(rf"Step 3/8, epoch 0, {pace}: memory/host_gib=[\d.]+ seen=3", lines[0])
    assert re.fullmatch(r"Step 4/8, epoch 0, validated: .*val_loss=[\d.]+ seen=4", lines[1])
    assert all(line in Path(fitter.log_dir, "rank_0.log").read_text() for line in lines)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ThroughputMonitor(32), "function of the batch"),
        (lambda: ThroughputMonitor(flops_per_token=6), "needs length_fn"),
        (lambda: ThroughputMonitor(peak_flops=0), "above 0"),
        (lambda: TextReport(0), "1 or more"),
        (lambda: GradientNormMonitor(-2), "-1 or more"),
        (lambda: WeightHistograms("net.0.wieght"), 'Did you mean "net.0.weight"'),
    ],
)
def test_bad_settings_fail_before_step_one(build, message):
    module = Regression()
    with pytest.raises((TypeError, ValueError), match=message):
        quiet_fitter(max_epochs=1, callbacks=build()).fit(module, loader())
    assert module.global_step == 0


@pytest.mark.gpu
def test_device_memory_is_that_of_cuda():
    held = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    fitter = quiet_fitter(strategy="cuda", max_steps=1, callbacks=DeviceStatsMonitor(1))
    fitter.fit(Regression(), loader())
    names = ["allocated", "reserved", "total"]
    values = [fitter.logged_metrics[f"memory/{name}_gib"] for name in names]
    assert held.nbytes / 2**30 <= values[0] <= values[1] < values[2]
