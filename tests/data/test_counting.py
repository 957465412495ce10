"""A batch weighs the samples that it really holds."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

from fitlib import FitModule
from fitlib.testing.suite.oracle import WITHIN, plain_loop
from fitlib.testing.suite.toys import Regression, assert_same_weights, quiet_fitter, samples


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Foreign(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def weights_of(loader):
    found = []

    class Weighing(FitModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def loss_weight(self, batch):
            found.append(super().loss_weight(batch))
            return found[-1]

        def training_step(self, batch):
            return self.weight + 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet_fitter(max_epochs=1).fit(Weighing(), loader)
    return found


def readable(rows):
    return [row for row in rows if row is not None]


def graphs(rows):
    nodes = torch.cat(rows)
    return {"x": nodes[:, None], "edge_index": torch.zeros(2, 9), "y": nodes}


@dataclass
class Record:
    inputs: torch.Tensor


ROWS = list(torch.ones(7, 4))
HOLES = [None, *ROWS[:5], None]
SEQUENCES = [torch.ones(length) for length in (2, 3, 3, 1, 6, 5, 2)]
GAPS = [None, *SEQUENCES[1:]]
WORDS = ["a", "b", "", "c", "d", "e", ""]


@pytest.mark.parametrize("source", [list, Stream])
@pytest.mark.parametrize(
    ("items", "collate", "expected"),
    [
        (HOLES, lambda rows: torch.stack(readable(rows)), [3, 2]),
        (HOLES, lambda rows: Record(torch.stack(readable(rows))), [3, 2]),
        (HOLES, lambda rows: (torch.ones(9), np.stack(readable(rows))), [3, 2]),
        (ROWS, lambda rows: torch.stack(rows[1:]), [3, 2]),
        (ROWS, lambda rows: {"table": torch.ones(5), "x": torch.stack(rows)}, [4, 3]),
        (ROWS, list, [4, 3]),
        (ROWS, lambda rows: None, [0, 0]),
        (WORDS, lambda rows: [word.upper() for word in rows if word], [3, 2]),
        (WORDS, default_collate, [4, 3]),
        (SEQUENCES, pad_sequence, [4, 3]),
        (GAPS, lambda rows: pad_sequence(readable(rows)), [3, 3]),
        (SEQUENCES, lambda rows: (pad_sequence(rows[1:]), torch.ones(len(rows) - 1)), [3, 2]),
        (SEQUENCES, lambda rows: pack_sequence(rows, enforce_sorted=False), [4, 3]),
        (SEQUENCES, lambda rows: torch.cat(rows)[None], [4, 3]),
        (SEQUENCES, lambda rows: ([row * 2 for row in rows], "padding"), [4, 3]),
        (SEQUENCES, graphs, [4, 3]),
    ],
)
def test_what_collate_fn_makes_of_its_samples(source, items, collate, expected):
    assert weights_of(DataLoader(source(items), 4, collate_fn=collate)) == expected


@pytest.mark.parametrize("kind", [DataLoader, Foreign])
def test_batches_that_are_unwrapped(kind):
    batches = [(torch.ones(count, 4), torch.ones(count)) for count in (5, 2)]
    assert weights_of(kind(batches, 1, collate_fn=lambda rows: rows[0])) == [5, 2]


def test_a_subclass_gives_time_major_batches():
    assert weights_of(Foreign(SEQUENCES, 4, collate_fn=pad_sequence)) == [4, 3]


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        (["a", "b", "c"], 3),
        ({"text": ["a", "b", "c"], "ids": [[1], [2, 3], [4]]}, 3),
        ((["a", "b", "c"], [0, 1, 0]), 3),
        ({"x": np.ones((3, 2)), "y": torch.ones(3), "table": torch.ones(5)}, 3),
        ((torch.ones(9, 3, 2), torch.ones(3)), 3),
        (7, 1),
    ],
)
def test_batches_that_come_ready_made(batch, expected):
    assert weights_of(lambda: iter([batch])) == [expected]


def test_dropped_samples_give_the_update_of_those_that_are_left(on):
    items = [None if index in (0, 1, 2, 9) else row for index, row in enumerate(samples(16))]
    loader = DataLoader(items, 4, collate_fn=lambda rows: default_collate(readable(rows)))
    module = Regression()
    on.fitter(max_epochs=1, accumulate_grad_batches=4 // on.ranks).fit(module, loader)
    assert_same_weights(module.net, plain_loop([list(loader)]), WITHIN)
