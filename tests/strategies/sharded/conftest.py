"""Run each test that takes `on` under the sharded strategies, on the conformance suite's ranks."""

from tests.conformance.conftest import cases, pytest_pyfunc_call  # noqa: F401
from tests.conformance.targets import TARGETS


def pytest_generate_tests(metafunc):
    if "on" in metafunc.fixturenames:
        names = ("fsdp", "deepspeed", "hsdp", "tensor_parallel")
        sharded = [each for each in TARGETS if each.strategy.startswith(names)]
        metafunc.parametrize("on", cases(metafunc, sharded))
