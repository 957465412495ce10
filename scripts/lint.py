"""Run every static check, and fail if any of them fails. tox calls it, with fitlib installed."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONFIG = str(ROOT / "pyproject.toml")


def main() -> None:
    # Only the installed package has callbacks/ and loggers/ inside fitlib/. From an empty folder,
    # mypy and import-linter find that one and not the checkout.
    with tempfile.TemporaryDirectory() as elsewhere:
        packages = ["-p", "fitlib", "-p", "fitlib_strategies"]
        cache = ["--cache-dir", str(Path(sys.prefix) / "mypy_cache")]
        checks = [
            (ROOT, ["ruff", "check", "."]),
            (ROOT, ["ruff", "format", "--check", "."]),
            (elsewhere, ["mypy", "--config-file", CONFIG, *cache, *packages]),
            (elsewhere, ["lint-imports", "--no-cache", "--no-logo", CONFIG]),
        ]
        failed = []
        for folder, command in checks:
            print("$", *command, flush=True)
            if subprocess.call(command, cwd=folder):
                failed.append(" ".join(command))
    if failed:
        sys.exit("Failed:\n  " + "\n  ".join(failed))


if __name__ == "__main__":
    main()
