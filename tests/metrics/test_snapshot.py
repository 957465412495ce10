"""The way back to what a module's attributes held."""

from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fitlib.process.snapshot import Snapshot


def test_containers_and_records_come_back_as_the_same_objects():
    module = nn.Sequential(nn.Linear(1, 1))
    kept = [Counter(a=1), deque([1, 2], maxlen=2), {1}, SimpleNamespace(count=0), module]
    module[0].kept = kept
    snapshot = Snapshot(module)
    kept[0].update("ab")
    kept[1].append(3)
    kept[2].add(2)
    kept[3].count += 1
    module[0].kept, module.new = None, 1
    snapshot.restore()
    assert module[0].kept is kept
    assert kept[:4] == [Counter(a=1), deque([1, 2]), {1}, SimpleNamespace(count=0)]
    assert not hasattr(module, "new")


@pytest.mark.parametrize("inference", [False, True])
def test_writes_into_tensors_are_undone_and_the_rest_is_not_touched(inference):
    module = nn.Module()
    module.outside = torch.zeros(2)
    with torch.inference_mode(inference):
        module.inside, module.array = torch.zeros(2), np.zeros(2)
        module.unwritable = torch.zeros(1).expand(3)
        snapshot = Snapshot(module)
        for each in (module.outside, module.inside, module.array):
            each += 1
        snapshot.restore()
    assert [each.tolist() for each in (module.outside, module.inside, module.array)] == [[0, 0]] * 3


def test_a_buffer_that_grew_comes_back_with_the_attribute_that_describes_it():
    module = nn.Module()
    module.length, module.table = 2, nn.Buffer(torch.ones(2))
    snapshot = Snapshot(module)
    module.length, module.table = 5, torch.ones(5)
    snapshot.restore()
    assert module.length == len(module.table) == 2


def test_what_follows_the_updates_stays():
    class Average:
        updates = 0

        def state_dict(self):
            return vars(self)

    module = nn.Linear(1, 1, bias=False)
    module.listed, module.average = list(module.parameters()), Average()
    snapshot = Snapshot(module)
    nn.init.constant_(module.weight, 7)
    module.average.updates += 1
    snapshot.restore()
    assert (module.weight.item(), module.average.updates) == (7, 1)
