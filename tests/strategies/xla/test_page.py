import pytest
import torch

from tests.docs.test_manual_pages import run_code_in

pytestmark = pytest.mark.xla


def test_the_pages_program_learns():
    fitter = run_code_in("docs/xla.md")
    assert (fitter.model.scores.weight.argmax(1) == torch.arange(50) % 2).float().mean() > 0.9
