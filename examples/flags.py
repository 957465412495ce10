"""The flags that the examples of ready-made modules share."""

import argparse
from typing import Any


def flag_parser(description: str | None, epochs: int | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--strategy", default="auto", help='such as "ddp" (default: auto)')
    parser.add_argument("--devices", default="auto", help="how many (default: auto)")
    parser.add_argument("--precision", default="32-true", help="(default: 32-true)")
    parser.add_argument("--limit", type=int, help="use at most this many batches of each loader")
    parser.add_argument("--out", help="the folder for lightning_logs/ (default: the working one)")
    if epochs is not None:
        parser.add_argument("--epochs", type=int, default=epochs, help=f"(default: {epochs})")
        parser.add_argument("--resume", action="store_const", const="last", help="go on training")
    return parser


def fitter_options(flags: argparse.Namespace) -> dict[str, Any]:
    return {
        "strategy": flags.strategy,
        "devices": flags.devices,
        "precision": flags.precision,
        "default_root_dir": flags.out,
        "max_epochs": getattr(flags, "epochs", None),
        **{f"limit_{stage}_batches": flags.limit for stage in ("train", "val", "test")},
    }
