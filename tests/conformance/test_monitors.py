"""Monitors and uploads see the whole module, wherever its parts are."""

import os
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch

from fitlib.callbacks import (
    DeviceStatsMonitor,
    GradientNormMonitor,
    ModelCheckpoint,
    ThroughputMonitor,
    WeightHistograms,
)
from fitlib.loggers import CSVLogger
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, samples


def test_monitors_agree_with_a_plain_loop_though_the_last_window_is_uneven(on):
    size, count = 2 * on.ranks, 2 * on.ranks + 2
    monitors = [GradientNormMonitor(2), WeightHistograms("*.0.weight", every_n_steps=2)]
    monitors += [DeviceStatsMonitor(), ThroughputMonitor(length_fn=lambda batch: batch[0].numel())]
    fitter = on.fitter(
        max_epochs=1,
        log_every_n_steps=1,
        gradient_clip_val=0.01,
        logger=CSVLogger("logs"),
        callbacks=monitors,
    )
    fitter.fit(Regression(), loader(count, 2))

    plain, (inputs, targets) = Regression(), samples(count).tensors
    optimizer, totals, firsts = plain.configure_optimizers(), [], []
    for batch in zip(inputs.split(size), targets.split(size), strict=True):
        optimizer.zero_grad()
        plain.loss(batch).backward()
        firsts.append(torch.cat([p.grad.flatten() for p in plain.net[0].parameters()]).norm())
        totals.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.01))
        optimizer.step()

    rows = pandas.read_csv(f"{fitter.log_dir}/metrics.csv").groupby("step").first()
    np.testing.assert_allclose(rows["grad_norm/total"], totals, rtol=1e-4)
    np.testing.assert_allclose(rows["grad_norm/net.0"], firsts, rtol=1e-4)
    seconds = rows["throughput/step_seconds"] + rows["throughput/data_wait_seconds"]
    np.testing.assert_allclose(rows["throughput/samples_per_sec"] * seconds, [size, 2])
    np.testing.assert_allclose(rows["throughput/tokens_per_sec"] * seconds, [4 * size, 8])
    assert (rows["memory/host_gib"] > 0.05).all()
    [file] = Path(fitter.log_dir).glob("media/**/*.csv")
    assert file.parts[-3:] == ("weights", "net.0.weight", "00000001.csv")
    counts, edges = np.histogram(plain.net[0].weight.detach().double(), 64)
    histogram = pandas.read_csv(file)
    assert histogram["count"].tolist() == counts.tolist()
    np.testing.assert_allclose(histogram["from"], edges[:-1], atol=1e-5)


def test_an_uploaded_checkpoint_resumes_when_its_original_is_gone(on):
    def fit(ckpt_path=None, **options):
        fitter, module = on.fitter(max_epochs=2, **options), Regression()
        fitter.fit(module, loader(4 * on.ranks, 2), ckpt_path=ckpt_path)
        return module

    saver = ModelCheckpoint("saved", "{step}")
    unbroken = fit(logger=CSVLogger("logs", log_model="all"), callbacks=saver)
    assert not os.path.exists("saved/step=2.ckpt")
    uploaded = "logs/lightning_logs/version_0/artifacts/checkpoints/step=2.ckpt"
    assert_same_weights(fit(uploaded), unbroken)


@pytest.mark.only("tensor_parallel")
def test_a_batch_that_processes_share_counts_once_in_the_throughput(on):
    monitor = ThroughputMonitor(every_n_steps=1)
    logged = on.fit(Regression(), loader(4, 2), callbacks=[monitor]).logged_metrics
    seconds = logged["throughput/step_seconds"] + logged["throughput/data_wait_seconds"]
    assert logged["throughput/samples_per_sec"] * seconds == pytest.approx(4)
