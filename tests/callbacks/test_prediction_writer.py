"""Predictions go to a file in the loader's order, and are not kept in memory."""

import json
import os
import weakref

import pandas as pd
import pytest
from torch.utils.data import DataLoader

from fitlib.callbacks import (
    PredictionWriter,
)
from fitlib.testing.suite.toys import (
    Regression,
    quiet_fitter,
)


class Describing(Regression):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        words = [f'ü "{int(number)}"\n' for number in batch]
        return {"word": words, "pair": (batch, batch[:, None].expand(-1, 2).bfloat16())}


def test_predictions_are_written_in_order_as_json_lines(on):
    fitter = on.fitter(callbacks=PredictionWriter("new folder/out [1].jsonl"))
    loaders = [DataLoader(range(101), 2), DataLoader(range(1), 2)]
    assert fitter.predict(Describing(), loaders, return_predictions=False) is None

    assert sorted(os.listdir("new folder")) == ["out [1]-0.jsonl", "out [1]-1.jsonl"]
    for index, count in enumerate([101, 1]):
        found = pd.read_json(f"new folder/out [1]-{index}.jsonl", lines=True).to_dict("records")
        assert found == [{"word": f'ü "{i}"\n', "pair": [i, [i, i]]} for i in range(count)]


def test_the_writer_keeps_no_prediction_in_memory_and_a_failure_keeps_the_old_file():
    alive = []

    class Counting(Regression):
        def predict_step(self, batch, batch_idx):
            assert sum(each() is not None for each in alive) <= 1
            outputs = batch * 1.5 if batch_idx < 20 else object()
            alive.extend([weakref.ref(outputs)] if batch_idx < 20 else [])
            return outputs

    fitter = quiet_fitter(callbacks=PredictionWriter("out.jsonl"))
    fitter.predict(Counting(), DataLoader(range(40), 2), return_predictions=False)
    with pytest.raises(TypeError, match="no item for each sample"):
        fitter.predict(Counting(), DataLoader(range(50), 2), return_predictions=False)
    assert os.listdir() == ["out.jsonl"]
    with open("out.jsonl") as file:
        assert list(map(json.loads, file)) == [1.5 * i for i in range(40)]


def test_a_name_of_another_format_is_refused():
    with pytest.raises(ValueError, match="must end in .jsonl"):
        PredictionWriter("out.csv")
