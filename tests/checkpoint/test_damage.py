"""What a user sees of a real checkpoint that has been damaged."""

import os
import random
from pathlib import Path

import pytest
import torch

from fitlib import CheckpointError
from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter
from tests.checkpoint.runs import fit, plain_weights

LAST = Path("out/last.ckpt")


def saver():
    return ModelCheckpoint("out", "best", "score", save_last=True)


@pytest.fixture(autouse=True)
def _a_run(_own_folder_and_seed):
    fit(saver(), [1.0, 2.0])


def flipped(data, position, bit=0):
    changed = bytearray(data)
    changed[position] ^= 1 << bit
    return bytes(changed)


def backdated(data):
    """Flip the bit that makes the first digit of the seal's time a zero."""
    return flipped(data, data.rindex(b"time=01") + 6)


def test_any_flipped_bit_is_found():
    data, chance = LAST.read_bytes(), random.Random(0)
    for _ in range(300):
        LAST.write_bytes(flipped(data, chance.randrange(len(data)), chance.randrange(8)))
        with pytest.raises(CheckpointError, match="last.ckpt: it is damaged"):
            Regression.load_from_checkpoint(LAST)


def test_any_truncation_is_found():
    size = LAST.stat().st_size
    for length in sorted({*range(1, size, 211), *range(size - 100, size)}, reverse=True):
        os.truncate(LAST, length)
        with pytest.raises(CheckpointError, match="last.ckpt: it is truncated"):
            Regression.load_from_checkpoint(LAST)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("<html>Sign in</html>"),
        lambda path: torch.save([1, 2], path),
        lambda path: torch.save({"weight": torch.ones(1)}, path),
    ],
)
def test_another_kind_of_file_is_no_checkpoint(write):
    write(LAST)
    with pytest.raises(CheckpointError, match="last.ckpt: it is not a checkpoint"):
        fit(saver(), [1.0], ckpt_path=LAST)


@pytest.mark.parametrize("ckpt_path", [LAST, "last"])
def test_a_newer_format_is_refused_and_not_passed_over(ckpt_path):
    checkpoint = torch.load(LAST)
    checkpoint["fitlib"]["format_version"] += 1
    torch.save(checkpoint, LAST)
    with pytest.raises(CheckpointError, match="last.ckpt: it has the newer format .*Upgrade"):
        fit(saver(), [1.0], ckpt_path=ckpt_path)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:999], lambda data: b"", lambda data: flipped(data, 999), backdated],
)
def test_last_falls_back_with_a_warning(damage):
    LAST.write_bytes(damage(LAST.read_bytes()))
    with pytest.warns(UserWarning, match="Cannot load .*last.ckpt.* Falling back to .*best.ckpt"):
        fitter = fit(saver(), [1.0, 2.0, 3.0], ckpt_path="last")
    assert_same_weights(fitter.model, plain_weights(12))
    assert fit(saver(), [1.0, 2.0, 3.0], ckpt_path="last").ckpt_path == str(LAST.absolute())


def test_last_does_not_start_fresh_when_every_file_is_damaged():
    for path in LAST.parent.iterdir():
        os.truncate(path, 999)
    with pytest.raises(CheckpointError, match="best.ckpt.*leave out ckpt_path"):
        fit(saver(), [1.0], ckpt_path="last")


@pytest.mark.parametrize("damage", [lambda data: data[:999], backdated])
@pytest.mark.parametrize("ckpt_path", ["last", "out"])
def test_only_fit_falls_back(damage, ckpt_path):
    LAST.write_bytes(damage(LAST.read_bytes()))
    with pytest.raises(CheckpointError, match="Cannot load .*last.ckpt"):
        quiet_fitter(callbacks=[saver()]).test(Regression(), loader(), ckpt_path=ckpt_path)
    with pytest.warns(UserWarning, match="Falling back"):
        assert fit(saver(), [1.0, 2.0], ckpt_path=ckpt_path).ckpt_path.endswith("best.ckpt")
