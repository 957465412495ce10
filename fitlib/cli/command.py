"""The `fitlib` command. Only those that read a config need jsonargparse."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import signal
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import fitlib
from fitlib import cli
from fitlib.cli import doctor, export, inspection
from fitlib.cli.mistakes import ConfigError, reporting
from fitlib.cli.stored import open_stored
from fitlib.compat.hosting.adoption import run_script
from fitlib.process.console import forgiving, shorten
from fitlib_strategies.advice import did_you_mean, require
from fitlib_strategies.secrets import scrub

RUNS = {
    "fit": "Train from a config, or continue the run in a folder.",
    "validate": "Run validation_step on all batches.",
    "test": "Run test_step on all batches.",
    "predict": "Run predict_step on all batches, and save the results.",
}
_PLAN = {"plan": "Estimate what a rank of a large FSDP job holds and sends, without running it."}
_TOOLS = {
    "runs": "List the runs below folders, with their scores and the settings that differ.",
    "report": "Write one page that compares the runs below folders.",
    "inspect": "Verify a checkpoint, and show what it holds.",
    "export": "Write a checkpoint's weights as safetensors, or its module as a program.",
    "doctor": "Say which devices, strategies and loggers work here, and why others do not.",
}


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    first = words[0] if words else "--help"
    if first == "run" and words[1:2] not in ([], ["-h"], ["--help"]):
        if not Path(words[1]).exists():
            raise SystemExit(f'fitlib: error: There is no script "{words[1]}".')
        run_script(words[1], words[2:])  # its errors and its exit status are its own
        return
    try:
        with reporting("fitlib"), forgiving(), _plain_warnings():
            if first in (*_TOOLS, "run", "-h", "--help", "--version"):
                options = _parser().parse_args(words or [first])
                print(options.run(options), flush=True)
            elif first in (*RUNS, *_PLAN) or first.startswith("-"):
                _use_config(words)
            else:
                raise _unknown_command(first, [*RUNS, "run", *_PLAN, *_TOOLS])
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None


def _use_config(words: list[str]) -> None:
    if "" not in sys.path:  # as for `python -m`, so that class paths find local files
        sys.path.insert(0, "")
    if words[0] in _PLAN:
        require("jsonargparse", "cli")
        print(importlib.import_module("fitlib.cli.plan").plan(words[1:]), flush=True)
    else:
        cli.FitCLI(args=words, parser_kwargs={"prog": "fitlib"})


def take_command(words: list[str], commands: Collection[str], program: str) -> str:
    """Remove the command from the words of a `FitCLI`. Configs may come before it."""
    position = 0
    while words[position:] and words[position].partition("=")[0] in ("-c", "--config"):
        position += 1 if "=" in words[position] else 2
    word = words[position] if words[position:] else ""
    if word in commands:
        return words.pop(position)
    if word in ("-h", "--help"):
        listed = "".join(f"  {name:10}{RUNS.get(name, '')}\n" for name in commands)
        print(f"usage: {program} COMMAND [CONFIG | FOLDER] [--key value ...]\n\n{listed}")
        print("Each command has its own --help.")
        raise SystemExit(0)
    if word and not word.startswith("-"):
        raise _unknown_command(word, commands)
    raise ConfigError(f"A command must come first. Choose from: {', '.join(commands)}.")


def _unknown_command(word: str, commands: Collection[str]) -> ConfigError:
    hint = did_you_mean(word, commands)
    if word in ("resume", "continue", "train"):
        hint = " Use `fit CONFIG` to train, and `fit FOLDER` to continue a run."
    return ConfigError(f'There is no command "{word}".{hint} Choose from: {", ".join(commands)}.')


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """A warning points at the user's line that led to it, and here there may be none."""
    usual, entry = warnings.formatwarning, getattr(sys.modules["__main__"], "__file__", None)

    def worded(message: Any, category: Any, filename: str, *place: Any, **more: Any) -> str:
        if filename == entry:
            return f"fitlib: warning: {message}\n"
        return usual(message, category, filename, *place, **more)

    warnings.formatwarning = worded
    try:
        yield
    finally:
        warnings.formatwarning = usual


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fitlib", epilog="Each command has its own --help.")
    parser.add_argument("--version", action="version", version=f"fitlib {fitlib.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=text, description=text)
        for name, text in (RUNS | _PLAN | _TOOLS).items()
    }
    for name, run in zip(_TOOLS, (_runs, _report, _inspect, export.export, _doctor), strict=True):
        parsers[name].set_defaults(run=run)
    text = "Run a script that was written for Lightning, with a Fitter as its Trainer."
    add = commands.add_parser("run", help=text, description=text).add_argument
    add("script", help="A Python file.")
    add("arguments", nargs=argparse.REMAINDER, help="The script's own arguments.")
    for add in (parsers["runs"].add_argument, parsers["report"].add_argument):
        add("folders", nargs="*", metavar="FOLDER", help="Or a URL. The default is lightning_logs.")
        add("--sort", metavar="METRIC", help="Rank the runs by their best value of this metric.")
        add("--mode", choices=["min", "max"], help="Which value of that metric is best.")
    add = parsers["report"].add_argument
    add("--output", "-o", default="report.html", help="The page to write. Default: %(default)s.")
    add("--metrics", nargs="+", default=[], metavar="METRIC", help="Show only these.")
    for name, which in {"inspect": "last", "export": "best, or else its last"}.items():
        add = parsers[name].add_argument
        add("checkpoint", help=f"A file or a URL. A folder stands for its {which}.")
        text = "false lets the file run code as it is loaded."
        add("--weights_only", type=str.lower, choices=["true", "false"], default="true", help=text)
    for each in (parsers["inspect"], parsers["doctor"]):
        each.add_argument("--json", action="store_true", help="Print JSON.")
    parsers["inspect"].add_argument("--tensors", action="store_true", help="List each tensor.")
    add = parsers["export"].add_argument
    add("output", help="The file to write: .safetensors, .onnx, or .pt2 for torch.export.")
    add("--module", help="For a program: the module's class path, or a config that builds it.")
    add("--prefix", default="", help="Keep only this submodule, and drop its name from the keys.")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="Convert floating tensors.")
    add("--overwrite", action="store_true", help="Replace the output if it exists.")
    return parser


def _listed(options: argparse.Namespace) -> fitlib.Runs:
    if options.mode and not options.sort:
        raise ConfigError("--mode needs a metric. Name it with --sort.")
    if not (runs := fitlib.runs(*options.folders)):
        places = scrub(", ".join(options.folders or ["lightning_logs"]))
        raise FileNotFoundError(f"There are no training runs in {places}.")
    return runs.ranked(options.sort, options.mode) if options.sort else runs


def _runs(options: argparse.Namespace) -> str:
    return str(_listed(options))


def _report(options: argparse.Namespace) -> str:
    path = (runs := _listed(options)).report(options.output, options.metrics)
    return f"Wrote {scrub(shorten(path))}, with {len(runs):,} run{'s' * (len(runs) > 1)}."


def _inspect(options: argparse.Namespace) -> str:
    facts = inspection.describe(open_stored(options.checkpoint, options.weights_only == "true"))
    return _as_json(facts) if options.json else inspection.as_text(facts, options.tensors)


def _doctor(options: argparse.Namespace) -> str:
    findings = list(doctor.examine())
    facts = {"versions": doctor.versions(), "findings": [*map(dataclasses.asdict, findings)]}
    return _as_json(facts) if options.json else doctor.as_text(findings)


def _as_json(values: Any) -> str:
    """JSON has no NaN and no infinity, so they become text."""
    return json.dumps(json.loads(json.dumps(values), parse_constant=str), indent=2)
