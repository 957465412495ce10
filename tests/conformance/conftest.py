"""Run each test that takes `on` once for every target, and there on every rank."""

import inspect
from pathlib import Path

import pytest
import torch

from tests.conformance.pool import ROOT, Pool
from tests.conformance.targets import TARGETS

_pools = {}


def pytest_generate_tests(metafunc):
    if "on" in metafunc.fixturenames:
        metafunc.parametrize("on", cases(metafunc, TARGETS))


def cases(metafunc, targets):
    several = metafunc.definition.get_closest_marker("several_ranks")
    only = metafunc.definition.get_closest_marker("only")
    found = []
    for target in targets:
        if only and not target.strategy.startswith(only.args):
            continue
        marks = [pytest.mark.xdist_group(str(target))]
        if target.accelerator == "cuda":
            few = torch.cuda.device_count() < target.ranks
            marks += [pytest.mark.gpu, pytest.mark.skipif(few, reason=f"needs {target.ranks} GPUs")]
        if target.ranks > 1 or not several:
            found.append(pytest.param(target, id=str(target), marks=marks))
    return found


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    target = pyfuncitem.funcargs.get("on")
    if target is None:
        return None
    case = pyfuncitem.name.replace(f"{target}-", "").replace(f"-{target}", "")
    refusal = target.refusal(case)
    if target.ranks == 1 and refusal is None and not target.environment:
        return None
    module = ".".join(Path(pyfuncitem.path).relative_to(ROOT).with_suffix("").parts)
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    key = (target.ranks, target.accelerator, *target.environment.items())
    if key not in _pools:
        _pools[key] = Pool(target.ranks, target.environment)
    if failures := _pools[key].run(module, pyfuncitem.originalname, arguments, refusal):
        _pools.pop(key).close()  # its ranks may be out of step
        pytest.fail("\n".join(failures), pytrace=False)
    return True


@pytest.fixture(scope="session", autouse=True)
def _close_pools():
    yield
    while _pools:
        _pools.popitem()[1].close()
