"""Devices and systems that no test machine has, each played by the nearest thing."""

import os
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from fitlib import Fitter
from fitlib_strategies import hardware, transfer
from fitlib_strategies.io import background, storage
from fitlib_strategies.launch.children import can_fork
from tests.paths import ROOT

TORCH_TPU = """
import os, sys, types, torch

def device_count():
    assert sys._getframe(1).f_globals["__name__"].startswith("torch."), "TorchTPU refuses this"
    return 4

def set_tpu_launch_env(*, nnodes, nproc_per_node):
    print("prepared", nnodes, nproc_per_node)
    os.environ.update(pod)

torch.utils.rename_privateuse1_backend("tpu")
torch._register_device_module("tpu", types.SimpleNamespace(device_count=device_count))
sys.modules["torch.tpu.distributed"] = sys.modules[__name__]
os.environ["PJRT_DEVICE"], pod = "TPU", {}
from fitlib import Fitter
for options in ({"devices": 1, "accelerator": "tpu"}, {"strategy": "xla"}, {}):
    strategy = Fitter(**options).strategy
    print(type(strategy).__name__, strategy.root_device, strategy.group.rank, strategy.group.size)
    if "strategy" in options:
        pod = {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "a.invalid", "MASTER_PORT": "1"}
"""


def test_torchtpus_device_gets_the_ordinary_strategies():
    done = subprocess.run(
        [sys.executable, "-c", TORCH_TPU], cwd=ROOT, capture_output=True, text=True, timeout=240
    )
    assert done.stdout.splitlines() == [
        "SingleDeviceStrategy tpu 0 1",
        "prepared None 4",
        "DDPStrategy tpu 0 4",
        "prepared None 4",
        "DDPStrategy tpu 4 8",
    ], done.stderr


def test_a_device_without_float64_gets_float32(monkeypatch):
    monkeypatch.setattr(transfer, "has_float64", lambda device: False)
    batch = torch.utils.data.default_collate([{"weight": 0.5, "label": 3}])
    moved = transfer.copy_ahead(batch, torch.device("meta"))
    assert (moved["weight"].dtype, moved["label"].dtype) == (torch.float32, torch.int64)


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_64_true_is_refused_there_when_the_fitter_is_built(kind, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: mock.Mock(has_fp64=False))
    with pytest.raises(ValueError, match=f'"{kind}:0" has no float64'):
        Fitter(precision="64-true")
    hardware.has_float64.cache_clear()


def test_a_large_batch_leaves_an_object_with_its_own_to_to_move_itself(monkeypatch):
    class Text(NamedTuple):
        values: torch.Tensor
        lengths: torch.Tensor

        def to(self, device):
            return Text(self.values.to(device), self.lengths)

    to = torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, **_: to(tensor, "meta"))
    monkeypatch.setattr(torch.Tensor, "record_stream", mock.Mock())
    monkeypatch.setattr(transfer, "_side_stream", mock.Mock())
    with mock.patch.multiple(torch.cuda, current_stream=mock.Mock(), set_stream=mock.Mock()):
        batch = [torch.ones(1 << 20), Text(torch.ones(3), torch.ones(1))]
        image, text = transfer.copy_ahead(batch, torch.device("cuda", 0))
    assert [each.is_meta for each in (image, *text)] == [True, True, False]


def test_a_snapshot_pins_just_its_bytes_until_it_is_dropped(monkeypatch):
    runtime = mock.Mock()
    with mock.patch.multiple(
        torch.cuda, cudart=lambda: runtime, device=mock.MagicMock(), check_error=mock.Mock()
    ):
        layout = torch.Size([3, 100_000]), (1, 3), torch.float32, torch.device("cuda", 0)
        buffer = background._allocate(layout)
    runtime.cudaHostRegister.assert_called_once_with(address := buffer.data_ptr(), 1_200_000, 1)
    assert (buffer.shape, buffer.stride()) == layout[:2]
    runtime.cudaHostUnregister.assert_not_called()
    del buffer
    runtime.cudaHostUnregister.assert_called_once_with(address)


def test_no_ranks_are_forked_where_the_copy_could_not_use_its_device(monkeypatch):
    notebook = os.getpid()
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: os.getpid() != notebook)
    assert not can_fork(torch.device("cuda"))
    assert can_fork(torch.device("cpu")) or torch.accelerator.device_count()


LAPTOP = """
import sys, torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
_setup_privateuseone_for_python_backend()  # any device gives autograd its threads, as a Mac's does
sys.ps1 = ">>> "
from fitlib.testing.suite.oracle import *
from fitlib.testing.suite.toys import *
for _ in range(2):
    module = Regression()
    fitter = quiet_fitter(strategy="ddp_notebook", accelerator="cpu", devices=2, max_epochs=1)
    fitter.fit(module, loader(37, 3))
    assert_same_weights(module.net, plain_loop(chunks(list(loader(37, 3)), 2)), WITHIN)
"""


@pytest.mark.heavy
def test_a_notebook_fits_twice_on_a_machine_with_an_accelerator():
    done = subprocess.run(
        [sys.executable, "-c", LAPTOP], cwd=ROOT, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr


def test_on_windows_a_save_waits_for_a_reader_of_the_old_file(monkeypatch):
    refusals, replace = [PermissionError()], os.replace

    def as_on_windows(source, target):
        if refusals:
            raise refusals.pop()
        replace(source, target)

    monkeypatch.setattr(storage, "sys", mock.Mock(platform="win32"))
    monkeypatch.setattr(os, "replace", as_on_windows)
    with storage.writing("file") as file:
        file.write(b"new")
    assert (os.listdir(), refusals) == (["file"], [])
