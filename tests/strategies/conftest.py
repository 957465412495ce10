"""Run each test that takes `on` on the conformance suite's ranks. Its file names the targets."""

from tests.conformance.conftest import pytest_pyfunc_call  # noqa: F401
