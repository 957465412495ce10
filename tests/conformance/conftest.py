"""Hooks for other folders' conftests: run each test that takes `on` on every rank of a target."""

import inspect

import pytest

from fitlib.testing.pool import run_on
from tests.conformance.targets import TARGETS, MeshTarget, marks_of


def pytest_generate_tests(metafunc):
    if "on" in metafunc.fixturenames and metafunc.cls is None:  # the suite brings its own
        metafunc.parametrize("on", cases(metafunc, TARGETS))


def cases(metafunc, targets):
    least = 2 if metafunc.definition.get_closest_marker("several_ranks") else 1
    only = metafunc.definition.get_closest_marker("only")
    targets = [each for each in targets if only or not isinstance(each, MeshTarget)]
    return [
        pytest.param(target, id=str(target), marks=marks_of(target))
        for target in targets
        if target.ranks >= least and target.strategy.startswith(only.args if only else "")
    ]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "on" not in pyfuncitem.funcargs or pyfuncitem.cls is not None:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    run_on(arguments["on"], pyfuncitem.obj, arguments, pyfuncitem.name)
    return True
