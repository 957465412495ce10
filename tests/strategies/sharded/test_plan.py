"""`fitlib plan` foretells what a real job holds and sends."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fitlib import FitModule
from fitlib.cli.command import main
from fitlib_strategies import FSDPStrategy
from fitlib_strategies.sharded.usage import Usage

PLAN = {"net.*.0": "colwise", "net.*.2": "rowwise"}
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class Wide(FitModule):
    def __init__(self, width: int = 128, reads: bool = False):
        super().__init__()
        block = lambda: [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]  # noqa: E731
        self.net = nn.Sequential(*(nn.Sequential(*block()) for _ in range(4)))
        self.width, self.reads = width, reads

    def training_step(self, batch):
        loss = self.net(batch).float().square().mean()
        self.log("loss", loss.nonzero().sum() if self.reads else loss)
        return loss

    def train_dataloader(self):
        return [torch.ones(256, self.width)] * 16

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def config(name, mesh, precision="32-true", **model):
    strategy = {"class_path": "fitlib_strategies.FSDPStrategy", "init_args": mesh}
    fitter = {"strategy": strategy, "precision": precision, "devices": 8, "num_nodes": 128}
    model = {"class_path": f"{__name__}.Wide", "init_args": model}
    Path(name).write_text(json.dumps({"fitter": fitter, "model": model}))
    return name


def figures(text):
    rows = re.findall(r"^  (.+?) +([\d,.]+) (\w+)$", text, re.MULTILINE)
    return {name: float(number.replace(",", "")) * UNITS[unit] for name, number, unit in rows}


@pytest.mark.only("hsdp")
@pytest.mark.parametrize(
    ("mesh", "precision"),
    [
        ({"replicas": 2}, "bf16-mixed"),
        ({"tensor_parallel": 2, "tensor_parallel_plan": PLAN}, "32-true"),
    ],
)
def test_it_agrees_with_a_real_job(on, mesh, precision):
    usage, module = Usage(), Wide()
    with contextlib.ExitStack() as stack:

        def begin(fitter):
            if fitter.global_step == 0:
                usage.follow(each.shard.values for each in module.parameters())
                stack.enter_context(usage)
            usage.start_over()

        module.on_train_batch_start = lambda *_: begin(module.fitter)
        module.on_window_end = lambda: module.global_step == 2 and stack.close()
        on.fitter(strategy=FSDPStrategy(**mesh), precision=precision, max_steps=2).fit(module)
    if on.rank == 0:
        command = [sys.executable, "-m", "fitlib", "plan", config("a.json", mesh, precision)]
        alone = {k: v for k, v in os.environ.items() if "RANK" not in k and k != "WORLD_SIZE"}
        done = subprocess.run([*command, "--ranks", "4"], capture_output=True, text=True, env=alone)
        assert done.returncode == 0, done.stderr
        planned = figures(done.stdout)
        assert planned["peak"] == pytest.approx(usage.peak, rel=0.1)
        for kind, size in usage.bytes.items():
            (foretold,) = (each for name, each in planned.items() if name.endswith(kind))
            assert foretold == pytest.approx(size, rel=0.05), kind


def test_a_job_that_no_machine_could_hold_is_planned(capsys):
    main(["plan", config("a.json", {"replicas": 8}, width=2**15), "--ranks", "1024"])
    text = capsys.readouterr().out
    count = 4 * (8 * 2**30 + 5 * 2**15)
    assert f"{count:,} parameters" in text
    assert "8 replica(s) x 128 shard(s)" in text
    assert figures(text)["optimizer state"] == pytest.approx(8 * count / 128, rel=0.01)
    assert figures(text)["8 x all-gather"] == pytest.approx(2 * 4 * count, rel=0.01)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--ranks", "12"], "must divide the number of ranks, which is 12"),
        (["--ranks", "8", "--fitter.strategy", "ddp"], "Only FSDP"),
        (["--ranks", "8", "--model.reads", "true"], "reads a tensor's values"),
    ],
)
def test_what_cannot_be_planned_is_named(more, words, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["plan", config("a.json", {"replicas": 8}), *more])
    assert words in f"{stop.value}{capsys.readouterr().err}"
