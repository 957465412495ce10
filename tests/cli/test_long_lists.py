"""The work of reading a list grows with its length, and no faster."""

import cProfile
import pstats

from fitlib import FitModule
from fitlib.cli import FitCLI


class Labelled(FitModule):
    def __init__(self, labels: list[str]):
        super().__init__()
        self.labels = labels


def calls_to_read(count):
    labels = [f"label{n}" for n in range(count)]
    with cProfile.Profile() as profile:
        cli = FitCLI(Labelled, args={"model": {"labels": labels}}, run=False)
    assert cli.model.labels == labels
    return pstats.Stats(profile).total_calls


def test_twice_the_items_take_twice_the_calls(fitlib):
    _, none, few, many = map(calls_to_read, [1, 1, 150, 300])
    assert many - none < 2.3 * (few - none)
