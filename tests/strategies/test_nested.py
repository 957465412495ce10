"""Batches of any nesting. The meta device shows what has moved."""

import collections
import dataclasses
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from fitlib_strategies.nested import map_tensors, move_to_device, tensors_in

META = torch.device("meta")
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: object
    count: int = dataclasses.field(default=0, init=False)


class Rows(list): ...


NESTINGS = [
    (lambda t: [t, "text", None], lambda b: b[0]),
    (lambda t: (1, {"a": [t]}), lambda b: b[1]["a"][0]),
    (lambda t: Pair(1, t), lambda b: b.second),
    (lambda t: Record(Record(t)), lambda b: b.value.value),
    (lambda t: Rows([t]), lambda b: b[0]),
    (lambda t: collections.OrderedDict(a=t), lambda b: b["a"]),
    (lambda t: collections.defaultdict(list, a=t), lambda b: b["a"]),
    (lambda t: collections.UserDict(a=t), lambda b: b["a"]),
    (lambda t: collections.UserList([t]), lambda b: b[0]),
    (lambda t: collections.deque([t], maxlen=2), lambda b: b[0]),
    (lambda t: types.MappingProxyType({"a": t}), lambda b: b["a"]),
    (lambda t: types.SimpleNamespace(a=[t]), lambda b: b.a[0]),
    (lambda t: torch.return_types.max([t, 0]), lambda b: b.values),
]


@pytest.mark.parametrize(("wrap", "reach"), NESTINGS)
def test_tensors_are_reached_and_the_original_is_left_alone(wrap, reach):
    batch = wrap(tensor := torch.ones(2))
    moved = move_to_device(batch, META)
    assert (type(moved), reach(moved).device) == (type(batch), META)
    assert reach(map_tensors(batch, torch.sum)) == 2
    assert reach(batch) is tensor
    assert [id(found) for found in tensors_in(batch)] == [id(tensor)]


def test_objects_move_through_their_own_to_without_blocking_if_they_can():
    class Returns:
        def to(self, device, non_blocking=False):
            return device, non_blocking

    class InPlace:
        def to(self, device):
            self.device = device

    returned, kept, kind = move_to_device([Returns(), InPlace(), Returns], META)
    assert (returned, kept.device, kind) == ((META, True), META, Returns)
    assert move_to_device(Returns(), torch.device("cpu"))[1] is False


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    moved = move_to_device({"text": pack_sequence([torch.ones(2)])}, META)["text"]
    assert (moved.data.device, moved.batch_sizes.device.type) == (META, "cpu")
