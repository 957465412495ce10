"""Run each test that takes `on` in one process and under DDP, with the conformance suite's ranks.

A test that is decorated with `also_sharded` runs under FSDP and ZeRO-3 too.
"""

from tests.conformance.conftest import cases, pytest_pyfunc_call  # noqa: F401
from tests.conformance.targets import Target

WHOLE = [Target("cpu"), Target("ddp", 2), Target("cuda", accelerator="cuda")]
SHARDED = [Target("fsdp", 2), Target("deepspeed_stage_3", 2)]


def pytest_generate_tests(metafunc):
    if "on" in metafunc.fixturenames:
        sharded = SHARDED if getattr(metafunc.function, "also_sharded", False) else []
        metafunc.parametrize("on", cases(metafunc, WHOLE + sharded))
