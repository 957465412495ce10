"""examples/gpt.py under each sharded strategy, against one process on the same batches."""

import contextlib
import io
import re
import sys
from unittest import mock

import pytest

from examples import gpt
from tests.strategies.launch.jobs import Job

SHORT = ["--steps", "30", "--width", "32", "--layers", "1", "--context", "32", "--lr", "0.02"]
ALONE = ["--strategy", "cpu", "--devices", "1", "--batch-size", "32"]


def run(*flags):
    argv = mock.patch.object(sys, "argv", ["gpt.py", *SHORT, *flags])
    with argv, contextlib.redirect_stdout(io.StringIO()) as output:
        gpt.main()
    return output.getvalue()


def validation_loss(output):
    return float(re.search(r"Validation loss: (\S+)", output)[1])


@pytest.mark.several_ranks
def test_changing_the_string_changes_no_result(on):
    output = run("--strategy", on.strategy, "--devices", "2")
    if on.rank == 0:
        alone = validation_loss(run(*ALONE, "--out", "alone"))
        assert validation_loss(output) == pytest.approx(alone, abs=2e-3)
        assert alone < 3.2  # guessing gives 4.6
        assert len(output.partition("Sample:\n")[2]) > 200


def test_as_a_script_it_starts_its_own_ranks_and_prints_once():
    flags = [*SHORT, "--strategy", "deepspeed_stage_3", "--devices", 2]
    output = Job(gpt.__file__, *flags, variables={"CUDA_VISIBLE_DEVICES": ""}).succeed().output
    assert validation_loss(output) == pytest.approx(validation_loss(run(*ALONE)), abs=2e-3)
    assert output.count("Sample:") == 1
    assert "Warning" not in output
