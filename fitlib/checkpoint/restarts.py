"""Bring a restarted script back to where it was: `Fitter(max_restarts=...)`.

The script makes its calls again. One that had finished is a *repeat*: it logs nothing, and a `fit`
only loads its end. The call that failed goes on in its own folder, from its own newest checkpoint.
"""

import ast
import contextlib
import dataclasses
import json
import linecache
import math
import pickle
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from fitlib.checkpoint import contents, folders
from fitlib.checkpoint.plain import fingerprint, shown
from fitlib.process import seeds
from fitlib.process.console import some_of, warn
from fitlib.process.snapshot import is_users
from fitlib.run_folder.choice import GUESSES
from fitlib.run_folder.files import checkpoints_in
from fitlib.state.call import Call
from fitlib.state.run import Run
from fitlib_strategies import CheckpointError
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location
from fitlib_strategies.launch import attempt
from fitlib_strategies.launch.children import started_by_fitlib

#: The keys of the calls that this process has made. The script has passed all earlier ones.
_made = [0]
#: For the calls that this process watches, what starts the timeout of their loops.
_arms: dict[Run, Callable[[], None]] = {}


@contextlib.contextmanager
def restartable(run: Run) -> Iterator[None]:
    """Surround the launch of a call. The first one puts the script under an agent."""
    wanted = 0 if run.settings.dry_run else run.settings.max_restarts
    if not wanted or (folder := attempt.supervise(wanted, lambda: _hand_over(run))) is None:
        yield
        return

    def progress() -> Hashable:
        if run.state.stage is None or run.busy_with == "resume":
            return None
        return run.progress.windows, len(run.progress.agenda), id(run.metrics.batch)

    def place() -> str:
        return f"in {run.state.fn} at step {run.progress.global_step}"

    run.call = _recall(run, None if started_by_fitlib() else folder)
    with attempt.watched(folder, run.strategy.timeout.total_seconds(), progress, place) as arm:
        _arms[run] = arm
        try:
            yield
        finally:
            del _arms[run]
    run.call.finished = True
    _keep(run.call)


def is_repeat(run: Run) -> bool:
    return run.call is not None and run.call.finished


def rejoin(run: Run, ckpt_path: Location | None) -> Location | None:
    """Agree on what is remembered, take the loggers back, and return what the call began with."""
    if (own := run.call) is None:
        return ckpt_path
    group, fit = run.strategy.group, run.state.fn == "fit"
    calls = group.gather(own, "what the job remembers")
    known = next((each for each in calls if each.loggers is not None), calls[0])
    run.call = call = dataclasses.replace(known, folder=own.folder)
    _made.append(call.key)
    if call.loggers is None:
        return ckpt_path
    if fit and not all(group.gather(call.end and storage.exists(call.end), "the end of a fit")):
        call.end, call.stopped, call.finished = None, False, False
    run.requests.stop |= call.stopped
    run.loggers_wait = call.finished
    for logger, (folder, state) in zip(run.loggers, call.loggers, strict=False):
        if hasattr(logger, "_rejoin"):  # a Tracker
            logger._rejoin(folder, trained=fit, muted=call.finished)
        if group.rank == 0 and not call.finished:
            logger.load_state_dict(state)
    return call.source if fit else ckpt_path


def note_start(run: Run) -> None:
    if (call := run.call) is not None and call.loggers is None:
        writes = run.strategy.group.rank == 0 and run.state.fn != "predict"
        loggers = [(each.log_dir, each.state_dict()) for each in run.loggers if writes]
        call.loggers = run.strategy.broadcast(loggers)
        call.source = run.ckpt_path
        _keep(call)


def note_shelves(run: Run) -> None:
    """Call it once the savers know their folders, which may have the time of day in their names."""
    if (call := run.call) is None or run.state.fn != "fit":
        return
    for saver in folders.savers(run) if run.strategy.group.rank == 0 else ():
        for shelf in {*map(saver._shelf, saver.resume_folders(run.fitter))} - call.shelves.keys():
            call.shelves[shelf] = max(checkpoints_in(*shelf).values(), default=0.0)
    call.shelves = run.strategy.broadcast(call.shelves)
    _keep(call)


def note_loop(run: Run) -> None:
    if run in _arms:
        _arms[run]()


def note_end(run: Run) -> None:
    """Save a `fit` as it has ended. The savers need not have, and a later one replaces theirs."""
    call, frozen = run.call, run.training.frozen
    if call is None or frozen is None or run.state.fn != "fit":
        return
    if call.end:  # a later save or `fit` needs these, which a repeat has not opened
        frozen.loop["fitlib"]["loggers"] = call.loggers_at_end
        return
    folder = next((shelf.folder for shelf in call.shelves), run.fitter.default_root_dir)
    path = run.strategy.broadcast(storage.join(folder, f".fit-{call.key}.end"))
    if call.folder is not None:
        attempt.remove_later(call.folder, path)
    with contextlib.suppress(OSError, CheckpointError):  # a restart would then train the rest again
        contents.save(run, [path], False, None, False)
        run.strategy.checkpoint_io.teardown()
    call.end, call.stopped = path, run.requests.reason_to_stop is not None
    call.loggers_at_end = run.strategy.broadcast(frozen.loop["fitlib"]["loggers"])
    _keep(call)


def _hand_over(run: Run) -> dict[str, str]:
    guesses = [logger._hand_over() for logger in run.loggers if hasattr(logger, "_hand_over")]
    return {GUESSES: json.dumps(dict(ChainMap(*guesses)))}


def _recall(run: Run, folder: Path | None) -> Call:
    """Find this call among those of earlier attempts. The script may skip work that it has done."""
    site, loops = [str(run.state.fn), type(run.module).__qualname__], []
    hints: set[tuple[str, Any]] = set()
    home = type(run.module).__module__.partition(".")[0]
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not (where := frame.f_globals.get("__name__", "")).startswith(("fitlib.", "contextlib")):
            site.append(linecache.getline(frame.f_code.co_filename, line).strip())
            hints |= _plain(frame.f_locals).items()
            loops += _round_of(frame, line) if is_users(where, home) else []
    hparams, ranks = folders.identity_of(run).hparams, run.strategy.group.size
    numbers = {name: text for name, text in hparams.items() if text and '"' not in text}
    digests = set(map(fingerprint, (*hints, *hparams.items())))
    counters = {(name, value) for name, value in hints if type(value) is int and value < 1000}
    new = Call(tuple(site), numbers, ranks, fingerprint(loops), digests, counters, folder)

    paths = sorted(folder.glob("call-*")) if folder else []
    kept: list[Call] = [pickle.loads(path.read_bytes()) for path in paths]
    here = [each for each in kept if each.site == new.site and each.key > _made[-1]]
    if all(each.finished for each in here):  # the script may have skipped them all
        here = [each for each in here if each.round == new.round]
    if all(each.finished for each in kept):  # it failed between calls, so this one may be new
        here = [each for each in here if each.counters == new.counters]
    if like := [each for each in here if each.numbers == numbers or each.ranks != new.ranks]:
        return min(like, key=lambda each: (each.round != new.round, len(each.hints ^ digests)))
    for failed in (each for each in here if not each.finished):
        changed = some_of(sorted(dict(numbers.items() ^ failed.numbers.items())))
        warn(f"The restarted script has another {changed}, so this is a new run.")
    return new


def _round_of(frame: FrameType, line: int) -> list[str]:
    """Describe the variables by which the loops around a line tell their rounds apart.

    They are the targets of a `for`, and what a `while` tests or sets before that line.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:  # the code was not compiled from that file
        return []
    heads: list[ast.AST] = []
    for node in ast.walk(tree):
        if getattr(node, "lineno", math.inf) <= line <= getattr(node, "end_lineno", 0):
            heads += [loop.target for loop in getattr(node, "generators", ())]
            if isinstance(node, ast.For):
                heads.append(node.target)
            elif isinstance(node, ast.While):
                earlier = (n for n in ast.walk(node) if isinstance(n, ast.Name) and n.lineno < line)
                heads += [node.test, *(n for n in earlier if isinstance(n.ctx, ast.Store))]
    names = {n.id for head in heads for n in ast.walk(head) if isinstance(n, ast.Name)}
    values = map(frame.f_locals.get, sorted(names))
    return [shown((each, _plain(getattr(each, "__dict__", {}))), most=None) for each in values]


def _plain(variables: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in variables.items() if type(value) in (int, str)}


def _keep(call: Call) -> None:
    if call.folder is not None:
        with storage.writing(call.folder / f"call-{call.key}") as file:
            pickle.dump(call, file)


def _draw_as_before(folder: Path) -> None:
    """A script that sets no seed must make the same `random_split` in every attempt."""
    if (saved := folder / "generators").exists():
        seeds.restore(pickle.loads(saved.read_bytes()))
    else:
        with storage.writing(saved) as file:
            pickle.dump(seeds.capture(), file)


if attempt.OWN_FOLDER is not None:
    _draw_as_before(attempt.OWN_FOLDER)
