import pytest

from tests.examples.digits import printed

SHORT = ["--steps", 40, "--width", 32, "--layers", 1, "--context", 32, "--lr", 0.02]


def validation_loss(output):
    return float(printed("Validation loss", output).split()[0])


def test_changing_the_string_changes_no_result(run_example):
    alone = run_example("gpt.py", *SHORT, "--strategy", "cpu", "--batch-size", 32)
    assert validation_loss(alone) < 3  # guessing gives 4.6, and the letters' frequencies 3.1
    assert len(alone.partition("Sample:\n")[2]) > 200
    for strategy in ("fsdp", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3"):
        output = run_example("gpt.py", *SHORT, "--strategy", strategy, "--devices", 2)
        assert validation_loss(output) == pytest.approx(validation_loss(alone), abs=2e-3)
        assert output.count("Sample:") == 1
