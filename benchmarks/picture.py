"""Draw the README's picture: one run of the GPT example that changes strategy as it goes.

    python benchmarks/picture.py [docs/images/run.png]

It needs the `test` extra and matplotlib. Both runs take 32 sequences in each update.
"""

import csv
import json
import math
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from matplotlib import pyplot

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "gpt.py"
MODEL = ["--steps", "800", "--width", "64", "--context", "32", "--lr", "0.01", "--resume"]
#: Each strategy, its ranks, and the update after which it gets SIGTERM.
LEGS = [("deepspeed_stage_3", 2, 200), ("fsdp", 2, 400), ("ddp", 2, 600), ("cpu", 1, math.inf)]


def losses(folder: str) -> dict[int, float]:
    path = Path(folder, "lightning_logs/version_0/metrics.csv")
    rows = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
    return {int(row["step"]): float(row["train_loss"]) for row in rows if row.get("train_loss")}


def updates(folder: str) -> int:
    path = Path(folder, "lightning_logs/version_0/goodput.json")
    return json.loads(path.read_text())["starts"][-1]["last"] if path.exists() else 0


def train(folder: str, strategy: str, ranks: int, until: float) -> dict[int, float]:
    place = ["--strategy", strategy, "--devices", str(ranks), "--batch-size", str(32 // ranks)]
    with subprocess.Popen([sys.executable, EXAMPLE, *MODEL, *place, "--out", folder]) as process:
        while process.poll() is None and updates(folder) < until:
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)  # nothing, if it has ended
    if process.returncode not in (0, 128 + signal.SIGTERM):
        sys.exit(f"The run under {strategy} has failed.")
    return losses(folder)


def main() -> None:
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as moved:
        unbroken, drawn = train(plain, "cpu", 1, math.inf), {}
        figure, axes = pyplot.subplots(figsize=(7.5, 3), layout="constrained")
        axes.plot(*zip(*unbroken.items(), strict=True), color="0.6", label="one process, unbroken")
        for strategy, ranks, until in LEGS:
            new = {k: v for k, v in train(moved, strategy, ranks, until).items() if k not in drawn}
            axes.plot(
                list(new), list(new.values()), "o", ms=4, label=f"{strategy}, {ranks} rank(s)"
            )
            drawn |= new
    axes.set(xlabel="update", ylabel="training loss")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "docs/images/run.png", dpi=110)
    apart = {step: abs(drawn[step] - loss) for step, loss in unbroken.items()}
    print(f"First over 1e-5 at update {next((k for k, v in apart.items() if v > 1e-5), None)}")
    print(f"Largest difference: {max(apart.values()):.1e}")


if __name__ == "__main__":
    main()
