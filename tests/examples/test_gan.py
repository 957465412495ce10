import io
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.examples.digits import printed, share_recognized


def updates_of_each_optimizer(samples):
    checkpoint = torch.load(Path(samples).parent / "checkpoints" / "last.ckpt")
    return [int(optimizer["state"][0]["step"]) for optimizer in checkpoint["optimizer_states"]]


def test_a_short_run_accumulates_in_bf16_and_begins_to_draw_the_right_digits(run_example):
    output = run_example("gan.py", "--epochs", 4, "--logger", "tensorboard")

    samples = printed("Samples", output)
    assert "bf16-mixed" in output
    assert updates_of_each_optimizer(samples) == [4 * 80 // 2] * 2  # 80 batches in an epoch
    assert share_recognized(samples) > 0.4  # chance is 0.1
    grids = EventAccumulator(str(Path(samples).parent), {"images": 0}).Reload().Images("samples")
    assert [grid.step for grid in grids] == [39, 79, 119, 159]
    assert share_recognized(io.BytesIO(grids[-1].encoded_image_string)) > 0.4


def test_two_processes_share_the_work_and_write_one_grid(run_example):
    flags = ["--strategy", "ddp", "--devices", 2, "--accumulate", 1, "--epochs", 4]
    samples = printed("Samples", run_example("gan.py", *flags))

    assert updates_of_each_optimizer(samples) == [4 * 80 // 2] * 2
    assert share_recognized(samples) > 0.4
