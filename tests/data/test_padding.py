import collections

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from fitlib import PadToLengths


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.integers(0, 16), min_size=1, max_size=5))
def test_it_is_torchs_padding_carried_on_to_the_least_length_that_fits(sizes):
    rows = [torch.randn(size, 2) for size in sizes]
    length = min(n for n in (4, 8, 16) if n >= max(sizes))
    expected = pad_sequence([*rows, torch.zeros(length, 2)], True, -1)[:-1]
    assert torch.equal(PadToLengths([16, 4, 8], -1)(rows), expected)


def test_a_tokenizers_dicts_get_labels_that_the_loss_ignores_also_in_workers():
    samples = [
        {"input_ids": [5, 6, 7], "labels": np.array([1]), "kind": 3, "text": "a"},
        {"input_ids": [], "labels": np.array([2, 3]), "kind": 4, "text": "b"},
    ]
    (batch,) = DataLoader(samples, 2, collate_fn=PadToLengths([2, 4]), num_workers=1)
    assert batch["input_ids"].tolist() == [[5, 6, 7, 0], [0, 0, 0, 0]]
    assert batch["input_ids"].dtype == torch.int64
    assert batch["labels"].tolist() == [[1, -100, -100, -100], [2, 3, -100, -100]]
    assert (batch["kind"].tolist(), batch["text"]) == ([3, 4], ["a", "b"])


def test_fields_that_values_leaves_out_keep_their_shape():
    Pair = collections.namedtuple("Pair", ["features", "tokens"])
    batch = PadToLengths([2], {1: 9})([Pair([1, 2, 3], [1]), Pair([4, 5, 6], [2, 3])])
    assert batch.features.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert batch.tokens.tolist() == [[1, 9], [2, 3]]


@pytest.mark.parametrize(
    ("arguments", "sample", "words"),
    [
        ([64], None, "lengths=64 must list"),
        ([[0, 4]], None, "integers of 1 or more"),
        ([[4], "0"], None, "must be a number"),
        ([[2]], {"ids": [1, 2, 3]}, "'ids' of a sample has length 3"),
        ([[2], {"id": 0}], {"ids": [1]}, r"names 'id'.*\['ids'\]"),
        ([[2]], "text", "a sample is 'text'"),
    ],
)
def test_bad_input_is_named(arguments, sample, words):
    with pytest.raises((ValueError, TypeError), match=words):
        PadToLengths(*arguments)([sample])
