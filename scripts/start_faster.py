"""Let every Python of a test environment spend less time on garbage. tox calls it.

The tests start hundreds of processes. The collector's searches among torch's objects, during the
import and at exit, take about a third of a short one's time.
"""

import sysconfig
from pathlib import Path

LINE = "import atexit, gc; gc.set_threshold(100_000); atexit.register(gc.freeze)\n"

if __name__ == "__main__":
    Path(sysconfig.get_path("purelib"), "start_faster.pth").write_text(LINE)
