"""Saving in the background."""

import collections
import mmap
import os
import threading

import pytest
import torch
from torch import nn

from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter
from fitlib_strategies import AsyncCheckpointIO, TorchCheckpointIO
from fitlib_strategies.nested import tensors_in
from tests.checkpoint.runs import fit, plain_weights, steps_in


class Gated(TorchCheckpointIO):
    """Writes only once the gate is open, and notes the memory that it wrote from."""

    def __init__(self):
        self.gate, self.tensors = threading.Event(), []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        assert self.gate.wait(60)
        self.tensors.append(list(tensors_in(checkpoint)))
        super().save_checkpoint(checkpoint, path, storage_options)


def test_training_goes_on_and_the_file_holds_one_step():
    def release(fitter):
        if fitter.global_step == 7:
            assert not any(name.endswith(".ckpt") for name in os.listdir("out"))
            disk.gate.set()

    disk = Gated()
    saver = ModelCheckpoint("out", "{step}", save_top_k=-1, every_n_train_steps=4)
    fit([saver, {"on_window_end": release}], max_epochs=3, plugins=AsyncCheckpointIO(disk))
    assert steps_in("out") == {f"step={step}.ckpt": step for step in (4, 8, 12)}
    for step in (4, 8, 12):
        assert_same_weights(torch.load(f"out/step={step}.ckpt")["state_dict"], plain_weights(step))
    resumed = fit(ModelCheckpoint("new"), max_epochs=3, ckpt_path="out/step=4.ckpt")
    assert_same_weights(resumed.model, plain_weights(12))


def test_a_second_save_waits_and_then_reuses_the_one_snapshot():
    disk, weight, state = Gated(), torch.zeros(1 << 19), torch.zeros(1 << 20)
    background = AsyncCheckpointIO(disk)
    background.save_checkpoint({"weight": weight, "state": state}, "a")
    threading.Timer(0.2, disk.gate.set).start()
    background.save_checkpoint({"weight": weight.add_(1)}, "b")
    assert os.path.exists("a")
    background.save_checkpoint({"weight": weight.add_(1), "state": state}, "c")
    background.teardown()
    assert [torch.load(name)["weight"].unique().item() for name in "abc"] == [0, 1, 2]
    assert len({tensor.data_ptr() for tensors in disk.tensors for tensor in tensors}) == 2


def test_the_first_save_finds_its_memory_ready(monkeypatch):
    class Large(Regression):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 1 << 18), nn.Linear(1 << 18, 1))

    def mapping(*arguments, real=mmap.mmap):
        threads.append(threading.current_thread())
        return real(*arguments)

    threads = []
    monkeypatch.setattr(mmap, "mmap", mapping)
    fitter = quiet_fitter(max_steps=2, enable_checkpointing=True, plugins=AsyncCheckpointIO())
    module = Large()
    module.hparams.lr = 1e-9
    fitter.fit(module, loader())
    assert len(threads) == 6  # three large parameters and their momentum
    assert threading.main_thread() not in threads
    assert_same_weights(torch.load("checkpoints/last.ckpt")["state_dict"], module)


def test_every_kind_of_tensor_keeps_its_values_format_and_ties():
    large = torch.randn(4, 8, 128, 128)
    state = collections.OrderedDict(
        large=large,
        tied=large.detach(),
        channels_last=large.contiguous(memory_format=torch.channels_last),
        half=large.bfloat16(),
        part=large[1, ::2],
        expanded=torch.ones(1).expand(1 << 19),
        empty=torch.ones(0, 2),
        scalar=torch.tensor(True),
    )
    state._metadata = {"": {"version": 2}}
    background = AsyncCheckpointIO()
    for _ in range(2):
        background.save_checkpoint(state, "a")
    background.teardown()
    loaded = torch.load("a")
    assert_same_weights(loaded, state)
    assert loaded["tied"].data_ptr() == loaded["large"].data_ptr()
    assert loaded["large"].is_contiguous()
    assert loaded["channels_last"].is_contiguous(memory_format=torch.channels_last)
    assert loaded._metadata == state._metadata


@pytest.mark.parametrize(
    "notice", [lambda io: io.teardown(), lambda io: io.save_checkpoint({}, "b")]
)
def test_nothing_is_removed_after_a_failed_write(notice):
    disk = Gated()
    background = AsyncCheckpointIO(disk)
    torch.save({}, "old")
    background.save_checkpoint({}, "old/new")
    background.remove_checkpoint("old")
    disk.gate.set()
    with pytest.raises(OSError, match="Cannot write the checkpoint old/new"):
        notice(background)
    background.save_checkpoint({}, "later")
    background.teardown()
    assert sorted(os.listdir()) == ["later", "old"]


def test_an_error_stops_training_without_waiting_for_the_next_save():
    def save(fitter):
        if fitter.global_step == 1:
            fitter.save_checkpoint("file/a.ckpt")

    torch.save({}, "file")
    fitter = quiet_fitter(
        max_epochs=-1,
        max_time={"seconds": 60},
        callbacks={"on_window_end": save},
        plugins=AsyncCheckpointIO(),
    )
    with pytest.raises(OSError, match="file/a.ckpt"):
        fitter.fit(Regression(), loader())
    assert not fitter.should_stop


def test_fit_returns_when_all_is_written_and_so_does_a_later_save():
    disk = Gated()
    opener = {"on_fit_end": lambda fitter: threading.Timer(0.2, disk.gate.set).start()}
    saver = ModelCheckpoint("out", "model", save_last=True)
    fitter = fit([saver, opener], max_epochs=1, plugins=AsyncCheckpointIO(disk))
    assert steps_in("out") == {"model.ckpt": 4, "last.ckpt": 4}
    fitter.save_checkpoint("out/later.ckpt")
    assert steps_in("out")["later.ckpt"] == 4
