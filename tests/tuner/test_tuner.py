"""The batch size finder, the learning rate finder and the dry run."""

import gc
import random
import re
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanSquaredError

import fitlib.tuner
from fitlib import FitDataModule, seed_everything
from fitlib.tasks import Supervised
from fitlib.testing.suite.oracle import chunks, joined, mse, plain_loop
from fitlib.testing.suite.test_windows import Tagger, tagged
from fitlib.testing.suite.toys import (
    Augmented,
    Regression,
    assert_same_weights,
    loader,
    network,
    quiet_fitter,
    samples,
)
from fitlib.tuner import dry_run
from tests.checks import SGD, also_sharded
from tests.data.test_resuming_loaders import Counting, InPlace

# Untouched pages cost no time. Half a unit is more than the 64 MB that malloc may hold in reserve.
UNIT = 160 << 20
LIMIT = int(22.5 * UNIT)


class Tuner(fitlib.tuner.Tuner):
    def scale_batch_size(self, *args, **options):
        """The collection of garbage after each trial need not visit all that tests import."""
        gc.freeze()
        try:
            return super().scale_batch_size(*args, **options)
        finally:
            gc.unfreeze()


class Hungry(Regression):
    """Really allocates some units of memory for each sample, where it is told to."""

    def __init__(self, batch_size=1, units=1, where="forward", count=200):
        super().__init__()
        self.batch_size, self.units, self.where, self.count = batch_size, units, where, count
        self.error = MeanSquaredError()  # computing it is a collective

    def allocate(self, where, batch):
        if where == self.where:
            size = len(batch[0]) * self.units * UNIT
            torch.empty(size, dtype=torch.uint8, device=self.device)

    def training_step(self, batch, batch_idx):
        self.allocate("forward", batch)
        if self.global_step > 0:
            self.allocate("after an update", batch)
        self.error.update(self(batch[0]), batch[1])
        self.log("error", self.error, on_step=False, on_epoch=True)
        loss = self.loss(batch)
        loss.register_hook(lambda _: self.allocate("backward", batch))
        return loss

    def validation_step(self, batch, batch_idx):
        self.allocate("validation", batch)

    def train_dataloader(self):
        return loader(self.count, self.batch_size)

    val_dataloader = train_dataloader


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 16),
        ({"init_val": 100}, 12),
        ({"mode": "halve", "init_val": 80}, 20),
        ({"mode": "halve", "init_val": 7}, 7),
        ({"mode": "binsearch", "margin": 0}, 22),
        ({"mode": "binsearch", "margin": 0.1}, 19),
        ({"mode": "binsearch", "max_val": 11}, 11),
        ({"max_trials": 2}, 4),
    ],
)
def test_the_finder_meets_real_allocation_failures(options, expected):
    module, before = Hungry(), resource.getrlimit(resource.RLIMIT_DATA)
    found = Tuner(quiet_fitter()).scale_batch_size(module, memory_limit=LIMIT, **options)
    assert found == module.batch_size == expected
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


@pytest.mark.parametrize("where", ["backward", "after an update", "validation"])
def test_all_ranks_agree_when_only_the_last_runs_out(on, where):
    module = Hungry(units=2 if on.rank == on.ranks - 1 else 1, where=where, count=30)
    fitter = on.fitter(max_epochs=1)
    found = Tuner(fitter).scale_batch_size(module, init_val=4, memory_limit=LIMIT)
    assert found == module.batch_size == 8
    fitter.fit(module)
    assert fitter.global_step == 4 // on.ranks


def test_a_cap_from_outside_is_met_too():
    used = int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + LIMIT, before[1]))
    try:
        assert Tuner(quiet_fitter()).scale_batch_size(Hungry(), init_val=8) == 16
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_without_a_cap_a_cpu_stays_within_the_free_memory():
    free = int(re.search(r"MemTotal:\s*(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024
    limits = []
    module = Hungry(count=4)
    module.on_train_start = lambda: limits.append(resource.getrlimit(resource.RLIMIT_DATA)[0])
    assert Tuner(quiet_fitter()).scale_batch_size(module, init_val=3) == 4  # all the data
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    assert 0 < max(limits) < used + free


@pytest.mark.parametrize(("mode", "start"), [("halve", 60), ("binsearch", 1)])
def test_accumulation_keeps_the_effective_batch(on, mode, start):
    module, fitter = Hungry(count=240), on.fitter(max_epochs=1)
    options = {"effective_batch_size": 120, "memory_limit": LIMIT, "steps_per_trial": 1}
    size = Tuner(fitter).scale_batch_size(module, mode=mode, init_val=start, margin=0, **options)
    assert size == (15 if mode == "halve" else 20)
    assert size * fitter.accumulate_grad_batches * on.ranks == 120
    fitter.fit(module)
    assert_same_weights(module.net, plain_loop(chunks(list(loader(240, 120)), 1)), within=1e-5)


def test_trials_do_not_split_and_a_fixed_window_keeps_the_effective_batch(on):
    fitter = on.fitter(max_epochs=1, batches_per_update=4, on_out_of_memory="split")
    options = {"effective_batch_size": 120, "memory_limit": LIMIT, "steps_per_trial": 1}
    size = Tuner(fitter).scale_batch_size(Hungry(count=240), mode="halve", init_val=60, **options)
    assert (size, fitter.batches_per_update, fitter.accumulate_grad_batches) == (15, 8, 1)


def test_a_data_module_or_a_plain_loader_is_resized_and_data_is_prepared_once():
    class Data(FitDataModule):
        prepared = 0

        def __init__(self, size):
            self.save_hyperparameters()

        def prepare_data(self):
            Data.prepared += 1

        def train_dataloader(self):
            return loader(200, self.hparams.size)

    tuner, data = Tuner(quiet_fitter()), Data(1)
    tuner.scale_batch_size(Hungry(), datamodule=data, batch_arg_name="size", memory_limit=LIMIT)
    assert (data.hparams.size, Data.prepared) == (16, 1)
    assert tuner.scale_batch_size(Hungry(), loader(200, shuffle=True), memory_limit=LIMIT) == 16


def test_the_finder_names_what_stops_it():
    tuner = Tuner(quiet_fitter())
    with pytest.raises(MemoryError, match="Even a batch of 1 "):
        tuner.scale_batch_size(Hungry(units=30), memory_limit=LIMIT)
    with pytest.raises(TypeError, match="NoneType"):  # any other error is the user's to see
        tuner.scale_batch_size(Hungry(units=None))
    with pytest.raises(ValueError, match='has "size"'):
        tuner.scale_batch_size(Hungry(), batch_arg_name="size")
    with pytest.raises(TypeError, match="only a DataLoader"):
        tuner.scale_batch_size(Hungry(), list(loader()))
    with pytest.raises(ValueError, match='Did you mean "halve"'):
        tuner.scale_batch_size(Hungry(), mode="half")
    with pytest.raises(ValueError, match="whole parameters"):
        Tuner(quiet_fitter(strategy="fsdp", accelerator="cpu")).scale_batch_size(Hungry())


def test_tuning_leaves_weights_optimizer_and_random_state_untouched(on):
    def train(tune):
        seed_everything(3, verbose=False)
        model = nn.Sequential(nn.BatchNorm1d(4), network(dropout=0.2))
        task = Supervised(model, F.mse_loss, torch.optim.Adam(model.parameters()))
        generator = torch.Generator().manual_seed(1)
        data = DataLoader(Augmented(32), 4, shuffle=True, generator=generator)
        calls = []
        fitter = on.fitter(max_epochs=2, precision="16-mixed", callbacks={"setup": calls.append})
        if tune:
            Tuner(fitter).scale_batch_size(task, data, loader(), init_val=4, max_trials=2)
            Tuner(fitter).lr_find(task, data, min_lr=1e-4, num_training=25, update_attr=False)
        assert (calls, fitter.global_step) == ([], 0)
        fitter.fit(task, data)
        draws = (float(torch.rand(())), np.random.rand(), random.random())
        return task, draws, fitter.precision_plugin.state_dict()

    tuned, plain = train(True), train(False)
    assert_same_weights(tuned[0], plain[0])
    assert tuned[1:] == plain[1:]


@pytest.mark.parametrize("sampler", [Counting, InPlace])
def test_tuning_leaves_what_a_sampler_remembers_untouched(sampler):
    data = DataLoader(samples(10), 5, sampler=sampler())
    Tuner(quiet_fitter()).lr_find(Regression(), data, min_lr=1e-3, num_training=15)
    dry_run(train=data)
    assert (data.sampler.indices, getattr(data.sampler, "passes", 0)) == (list(range(10)), 0)


@also_sharded
def test_the_rate_finder_records_the_losses_of_a_plain_loop(on):
    module, fitter = Regression(), on.fitter(accumulate_grad_batches=2 // on.ranks)
    curve = Tuner(fitter).lr_find(module, loader(32, 16), min_lr=1e-4, max_lr=100, num_training=40)

    net, rates, losses = network(), curve.results["lr"], []
    optimizer, batch = SGD(net.parameters()), joined(list(loader(32, 16)))
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        losses.append(mse(net, batch).item())
        plain_loop([[batch]], net, optimizer=optimizer)
    assert rates == pytest.approx(np.geomspace(1e-4, 100, 40)[: len(rates)])
    assert curve.results["raw_loss"] == pytest.approx(losses, rel=1e-3)
    assert len(rates) < 40  # it has stopped at the divergence
    assert 0.01 < module.hparams.lr == curve.suggestion() < 0.5
    assert_same_weights(module.net, network())


def test_the_rate_finder_records_a_mean_over_labels_at_its_true_size():
    data, tuner = tagged([6, 6]), Tuner(quiet_fitter(accumulate_grad_batches=2))
    with pytest.warns(UserWarning, match="did not fall"):
        curve = tuner.lr_find(Tagger(), data, max_lr=1e-7, num_training=3, update_attr=False)
    assert curve.results["raw_loss"] == pytest.approx([Tagger().loss(joined(data)).item()] * 3)


def test_the_suggested_rate_reaches_a_task_and_is_plotted():
    schedule = lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, 1, 1)  # noqa: E731
    task, fitter = (
        Supervised(network(), F.mse_loss, SGD, scheduler=schedule),
        quiet_fitter(max_steps=3),
    )
    curve = Tuner(fitter).lr_find(task, loader(64, 64), min_lr=1e-5, max_lr=10, num_training=60)
    fitter.fit(task, loader())
    assert fitter.optimizers[0].param_groups[0]["lr"] == pytest.approx(curve.suggestion())

    figure = curve.plot(suggest=True)
    figure.savefig("curve.png")
    _, smoothed, point = figure.axes[0].lines
    assert list(smoothed.get_ydata()) == curve.results["loss"]
    assert list(point.get_xdata()) == [curve.suggestion()]
    assert Image.open("curve.png").size == (640, 480)


def test_the_rate_finder_names_what_stops_it():
    tuner, model = Tuner(quiet_fitter()), network()
    with pytest.warns(UserWarning, match="no rate is suggested"):
        assert tuner.lr_find(Regression(), loader(), num_training=5).suggestion() is None
    with pytest.raises(ValueError, match="no rate to set"):
        tuner.lr_find(Regression(), loader(), attr_name="rate")
    with pytest.raises(ValueError, match="original's parameters"):
        tuner.lr_find(Supervised(model, F.mse_loss, lambda _: SGD(model.parameters())), loader())
    once = iter(list(loader()))
    with pytest.raises(ValueError, match="read only once"):
        tuner.lr_find(Regression(), once)
    assert len(list(once)) == 4
    assert_same_weights(model, network())


class Damaged(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 17:
            raise OSError("17.png is truncated")
        return samples(40)[index]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dry_run_names_the_batch_at_which_fit_would_fail(workers, capsys):
    data, seen = DataLoader(Damaged(), 3, shuffle=True, num_workers=workers), []
    state = torch.get_rng_state()
    train, first, second = dry_run(train=data, val={"a": loader(10), "b": lambda: iter(loader())})
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(OSError, match="truncated"):
        quiet_fitter(max_epochs=1, callbacks={"on_window_end": seen.append}).fit(Regression(), data)

    assert (train.batches, train.culprits, type(train.error)) == (len(seen), [17], OSError)
    assert (first.name, first.batches, first.samples, first.error) == ("val[a]", 3, 10, None)
    assert (second.batches, second.samples) == (4, 16)
    printed = capsys.readouterr().out
    assert f"train fails at batch {len(seen)}, on the sample(s) [17]" in printed
    assert "17.png is truncated" in printed
    assert re.search(rf"val\[a\] +3 +10 +[\d.]+ +{3 / first.seconds:,.1f} .* ok", printed)


def test_a_dry_run_walks_every_loader_of_a_module_and_never_runs_the_model():
    calls = []

    class Module(Regression):
        forward = None

        def prepare_data(self):
            calls.append("prepare")

        def setup(self, stage):
            calls.append(stage)

        def train_dataloader(self):
            return lambda: iter(lambda: torch.ones(2), None)  # endless

        def test_dataloader(self):
            return [loader(), DataLoader([torch.ones(1), torch.ones(2)], 2)]

        def predict_dataloader(self):
            return None

    reports = dry_run(Module(), max_batches=5)
    assert calls == ["prepare", "fit", "test", "predict"]
    found = [(each.name, each.batches, each.indices, each.error is None) for each in reports]
    assert found == [
        ("train", 5, [], True),
        ("test[0]", 4, [], True),
        ("test[1]", 0, [0, 1], False),
        ("predict", 0, [], False),
    ]
    with pytest.raises(TypeError, match=r"dry_run\(train=loader\)"):
        dry_run(loader())
