"""Keep the run's `goodput.json` up to date from a thread, so that a kill loses little of it."""

import contextlib
import threading
import time
from collections.abc import Iterator

from fitlib.loops.logs import folders_of
from fitlib.run_folder import goodput
from fitlib.run_folder.folder import RunFolder
from fitlib.state.run import Run
from fitlib_strategies.io import storage

#: The pause between two writes is this share of the time so far, within these bounds in seconds.
_SHARE, _SHORTEST, _LONGEST = 0.02, 0.1, 30.0


@contextlib.contextmanager
def recorded(run: Run) -> Iterator[None]:
    """Surround the training. Trouble with the file stops no run."""
    with contextlib.ExitStack() as each:
        for folder in folders_of(run):
            each.enter_context(_recorded_in(folder, run))
        yield


@contextlib.contextmanager
def _recorded_in(folder: RunFolder, run: Run) -> Iterator[None]:
    earlier: list[goodput.Start] = []
    with contextlib.suppress(Exception):
        earlier = goodput.read(folder)
    times, began, done = run.times, time.time(), threading.Event()
    # After a restart, starting began where the last start was last seen to come along.
    called = times.called if run.call is None else run.call.key / 1e9
    starting = max(began - max([called, *(each.seen_at for each in earlier[-1:])]), 0)
    first, shown = run.progress.windows, None

    def counters() -> dict[str, float]:
        return times.spent | {"waiting for data": run.data.seconds}

    def write(anyway: bool = False) -> None:
        nonlocal shown
        if shown == (shown := run.progress.windows) and not anyway:  # it may be hanging
            return
        seconds = {kind: spent - before[kind] for kind, spent in counters().items()}
        now = time.time()
        seconds |= {"training": max(now - began - sum(seconds.values()), 0), "starting": starting}
        start = goodput.Start(now, first, shown, seconds, times.compared, [*times.late.items()])
        with contextlib.suppress(Exception):
            if RunFolder.at(folder.path).id:  # or it is not fitlib's, or has been deleted
                goodput.write(folder, [*earlier, start])

    def keep_writing() -> None:
        least = _SHORTEST if storage.is_local(folder.path) else _LONGEST
        while not done.wait(min(max((time.time() - began) * _SHARE, least), _LONGEST)):
            write()

    before = counters()
    write()
    (thread := threading.Thread(target=keep_writing, name="fitlib-goodput", daemon=True)).start()
    ended = False
    try:
        yield
        ended = True
    finally:
        done.set()
        thread.join(_LONGEST)
        write(anyway=ended or run.requests.agreed_signal is not None)
