"""The generative examples train under every strategy, with nothing changed but the string."""

import pytest

from tests.examples.digits import printed, share_recognized

heavy = pytest.mark.heavy
OTHERS = [
    *(pytest.param(name, 2, marks=heavy) for name in ("ddp", "fsdp")),
    *(pytest.param(f"deepspeed_stage_{stage}", 2, marks=heavy) for stage in (2, 3)),
    pytest.param("xla", 1, marks=[pytest.mark.xla, pytest.mark.exhaustive]),
]


@pytest.mark.parametrize(("strategy", "devices"), [("cpu", 1), *OTHERS])
def test_the_diffusion_model_begins_to_draw_the_right_digits(run_example, strategy, devices):
    output = run_example(
        "diffusion.py", "--epochs", 4, "--strategy", strategy, "--devices", devices
    )
    assert share_recognized(printed("Samples", output)) > 0.4  # chance is 0.1


@pytest.mark.parametrize(("strategy", "devices"), [pytest.param("cpu", 1, marks=heavy), *OTHERS])
def test_so_does_a_gan_with_a_gradient_penalty(run_example, strategy, devices):
    flags = ["--loss", "wgan-gp", "--precision", "32-true", "--accumulate", 1, "--epochs", 4]
    output = run_example("gan.py", *flags, "--strategy", strategy, "--devices", devices)
    assert share_recognized(printed("Samples", output)) > 0.4
