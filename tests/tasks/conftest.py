"""Run each test that takes `on` in one process and under DDP, with the conformance suite's ranks.

A test that is decorated with `also_sharded` runs under FSDP and ZeRO-3 too.
"""

import pytest
import torch

from tests.conformance.conftest import _close_pools, pytest_pyfunc_call  # noqa: F401
from tests.conformance.targets import TARGETS


def pytest_generate_tests(metafunc):
    if "on" not in metafunc.fixturenames:
        return
    wanted = {("cpu", 1), ("ddp", 2), ("cuda", 1)}
    if getattr(metafunc.function, "also_sharded", False):
        wanted |= {("fsdp", 2), ("deepspeed_stage_3", 2)}
    least = 2 if metafunc.definition.get_closest_marker("several_ranks") else 1
    cases = []
    for target in TARGETS:
        marks = [pytest.mark.xdist_group(str(target))]
        if target.accelerator == "cuda":
            few = torch.cuda.device_count() < target.ranks
            marks += [pytest.mark.gpu, pytest.mark.skipif(few, reason=f"needs {target.ranks} GPUs")]
        if (target.strategy, target.ranks) in wanted and target.ranks >= least:
            cases.append(pytest.param(target, id=str(target), marks=marks))
    metafunc.parametrize("on", cases)
