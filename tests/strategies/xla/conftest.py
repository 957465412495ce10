"""A test that takes `on` runs in that target's processes, as in the conformance suite."""

import os

import pytest

from tests.conformance.conftest import pytest_pyfunc_call  # noqa: F401
from tests.examples.conftest import run_example  # noqa: F401


@pytest.fixture
def own_variables():
    """Strategies set variables, which other tests must not see."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
