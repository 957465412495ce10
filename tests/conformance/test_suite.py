"""fitlib.testing, on all of fitlib's own strategies."""

from fitlib.testing import strategy_tests
from tests.conformance.targets import TARGETS, marks_of

TestPromises = strategy_tests(*TARGETS, marks=marks_of)
