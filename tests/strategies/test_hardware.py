"""`accelerator` and `devices`, on a machine that torch is made to report."""

import types

import pytest
import torch

from fitlib import Fitter
from fitlib_strategies import Hardware, SingleDeviceStrategy


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        module = types.SimpleNamespace(device_count=lambda: count)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        monkeypatch.setattr(torch, "get_device_module", lambda _: module)

    return pretend


@pytest.mark.parametrize(
    ("devices", "indices"),
    [
        ("auto", [0, 1, 2]),
        (-1, [0, 1, 2]),
        ("-1", [0, 1, 2]),
        (2, [0, 1]),
        ("2", [0, 1]),
        ("2,", [2]),
        ("2, 0", [2, 0]),
        ([1], [1]),
    ],
)
def test_devices_are_a_count_or_indices(devices, indices, gpus):
    gpus(3)
    assert Hardware("gpu", devices).select() == [torch.device("cuda", i) for i in indices]


@pytest.mark.parametrize("devices", [0, "0", -2, True, 1.0, [], [0, 0], [-1], "all", None])
def test_other_devices_are_refused(devices):
    with pytest.raises(ValueError, match="Give a count of 1 or more"):
        Fitter(devices=devices)


@pytest.mark.parametrize(
    ("count", "options", "device"),
    [
        (0, {}, "cpu"),
        (2, {"devices": 1}, "cuda:0"),
        (2, {"devices": [1]}, "cuda:1"),
        (2, {"accelerator": "cpu"}, "cpu"),
        (2, {"strategy": "cpu"}, "cpu"),
        (2, {"strategy": "cuda"}, "cuda:0"),
        (2, {"strategy": SingleDeviceStrategy("cuda:1")}, "cuda:1"),
    ],
)
def test_the_fitter_takes_this_device(count, options, device, gpus):
    gpus(count)
    assert Fitter(**options).strategy.root_device == torch.device(device)


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (0, {"accelerator": "gpu"}, 'finds no such device here. Use "cpu"'),
        (0, {"strategy": "cuda"}, "finds no such device"),
        (1, {"strategy": "mps"}, 'Use "cuda"'),
        (0, {"accelerator": "cdua"}, 'Did you mean "cuda"'),
        (0, {"devices": [0]}, "CPUs have none"),
        (0, {"num_nodes": 0}, "num_nodes=0"),
        (1, {"devices": [1]}, "needs cuda:1, but this machine has 1"),
        (1, {"strategy": "cpu", "accelerator": "cuda"}, "Leave out one"),
        (2, {"strategy": "cuda", "devices": 2}, "runs on one device"),
    ],
)
def test_what_the_machine_cannot_give_is_explained(count, options, message, gpus):
    gpus(count)
    with pytest.raises(ValueError, match=message):
        Fitter(**options)
