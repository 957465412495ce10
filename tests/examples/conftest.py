import subprocess
import sys

import pytest

from tests.paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run_example():
    """Run an example as a user does, check its exit status, and return what it printed."""

    def run(name, *flags, status=0):
        command = [sys.executable, EXAMPLES / name, *map(str, flags)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=280)
        output = done.stdout + done.stderr
        assert done.returncode == status, output
        assert "Traceback" not in output
        assert "Warning" not in output
        return output

    return run
