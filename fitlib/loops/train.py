"""The training loop.

Training is a row of windows, each of which makes one update. Whatever else is due after a window
(logging, hooks, validation, the end of an epoch) goes on the agenda in `Progress`. A checkpoint
holds that agenda, and so a resumed run takes up the very next task.

`step.py` has what happens to a batch, and `update.py` what happens to the gradients.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from fitlib.checkpoint import stopping
from fitlib.data.feed import Batch
from fitlib.data.sources import empty_loader
from fitlib.data.window import Window, next_fixed_window, next_window
from fitlib.loops import agenda, agreement, schedulers
from fitlib.loops.automatic import AutomaticOptimization
from fitlib.loops.batches import bind_transfer, bind_weigh
from fitlib.loops.manual import ManualOptimization
from fitlib.loops.side_effects import as_filler
from fitlib.loops.uneven import bind_batch_hooks, meet_again
from fitlib.progress import Task
from fitlib.state.run import Run
from fitlib.state.settings import Settings

Optimization = AutomaticOptimization | ManualOptimization


def train(run: Run, optimization: Optimization) -> str:
    """Train until there is a reason to stop, and return it."""
    progress, weigh, transfer = run.progress, bind_weigh(run), bind_transfer(run)
    hook = bind_batch_hooks(run)
    with frozen_on_error(run), agreement.riding_along(run):
        while True:
            agenda.run_due_tasks(run)
            if (reason := reason_to_stop(run)) is not None:
                break
            if not progress.in_epoch:
                agenda.plan_epoch_start(run)
                continue
            run.window = fetch_window(run, weigh, optimization.needs_fillers or run.lockstep)
            if run.window.round_weights:
                train_window(run, optimization, transfer, hook)
            else:  # a stream shows its end only when it is read again
                agenda.plan_epoch_end(run)

    # An epoch that is cut short still gets its closing hooks. A later resume must not see them.
    stopping.freeze(run)
    if progress.in_epoch:
        agenda.plan_early_end(run)
        agenda.run_due_tasks(run)
    return reason


@contextlib.contextmanager
def frozen_on_error(run: Run) -> Iterator[None]:
    """If a signal or an error stops the loop, keep that state for a save or a second `fit`."""
    try:
        yield
    except BaseException as error:
        signal, between_windows = run.requests.signal, run.busy_with in ("fetch", "validation")
        if signal.broke_off_read and between_windows and run.strategy.group.size == 1:
            run.requests.agreed_signal = signal.number  # the last window's state is whole
        if run.busy_with == "validation":  # it is still owed
            run.progress.agenda.insert(1, Task("validate"))
        with contextlib.suppress(*[] if run.requests.agreed_signal else [Exception]):
            stopping.freeze(run, error)  # the first error is the one to report
        raise


def train_window(
    run: Run, optimization: Optimization, transfer: Callable[..., Any], hook: Callable[..., Any]
) -> None:
    window, progress, metrics = run.window, run.progress, run.metrics
    run.busy_with, metrics.stamp = "window", progress.windows
    run.apart = window.round_ranks[-1] < run.strategy.data_group.size
    optimization.begin_window()

    batch_end = None  # the last batch's hook waits for the update
    for batch in window.batches:
        metrics.batch, batch_idx = batch, progress.batches + batch.position
        if batch.filler:
            outputs, data = train_filler(run, optimization, batch, transfer, hook)
        elif hook("on_train_batch_start", data := transfer(batch.data, 0), batch_idx) != -1:
            outputs = optimization.train_batch(batch, data)
        elif drop_rest(run, batch.position, fill=optimization.needs_fillers or run.lockstep):
            outputs, data = train_filler(run, optimization, batch, transfer)
        else:
            break
        if batch is window.batches[-1]:
            batch_end = (outputs, data, batch_idx)
        else:
            hook("on_train_batch_end", outputs, data, batch_idx)
        batch.data = data = None  # accumulation is there to save the device's memory
        del outputs

    if optimization.end_window():
        progress.global_step += 1
        progress.updated_in_epoch = progress.epoch
        if run.training.schedulers:
            schedulers.step(run, "step")
    progress.windows += 1
    progress.batches += len(window.round_weights)
    progress.total_batches += agenda.counted_batches(run)
    agenda.plan_window_end(run)

    run.busy_with = "window end"
    if batch_end is not None:
        hook("on_train_batch_end", *batch_end)
    if run.apart:
        meet_again(run, sum(not batch.filler for batch in window.batches))
    run.busy_with = None


def reason_to_stop(run: Run) -> str | None:
    """Apply the limits. All ranks come to the same answer."""
    limit = limit_at(run.settings, run.progress.epoch, run.progress.global_step)
    asked = run.requests.reason_to_stop
    return limit or (asked if asked and may_stop(run) else None)


def limit_at(settings: Settings, epoch: int, step: int) -> str | None:
    if 0 <= settings.max_steps <= step:
        return f"max_steps={settings.max_steps} is reached"
    if settings.max_epochs is not None and 0 <= settings.max_epochs <= epoch:
        return f"max_epochs={settings.max_epochs} is reached"
    return None


def may_stop(run: Run) -> bool:
    settings, progress = run.settings, run.progress
    epochs, steps = settings.min_epochs or 0, settings.min_steps or 0
    return progress.epoch >= epochs and progress.global_step >= steps


def fetch_window(run: Run, weigh: Callable[[Batch], float], fill: bool) -> Window:
    progress, (feed,) = run.progress, run.data.feeds["train"]
    began, run.busy_with = time.perf_counter(), "fetch"
    if feed.epoch != progress.epoch:
        feed.begin(progress.epoch)
    if feed.options.per_update is None:
        window = next_window(feed, run.settings.accumulate_grad_batches, weigh, fill)
    else:
        window = next_fixed_window(feed, progress.batches, weigh, fill)
    run.data.seconds += time.perf_counter() - began
    if not window.round_weights and progress.batches == 0:
        raise empty_loader(f"In epoch {progress.epoch}, {feed.options.name}")
    run.busy_with = None
    return window


def train_filler(
    run: Run,
    optimization: Optimization,
    batch: Batch,
    transfer: Callable[..., Any],
    hook: Callable[..., Any] | None = None,
) -> tuple[dict[str, Any], Any]:
    """Keep step with the ranks that have a batch. Return the outputs and the data."""
    with as_filler(run):
        data = transfer(batch.data, 0)
        if hook is not None:
            hook("on_train_batch_start", data, run.batch_idx)
        return optimization.train_batch(batch, data), data


def drop_rest(run: Run, position: int, fill: bool) -> bool:
    """End the epoch before this batch, as its hook has asked. Say if the rest are fillers now."""
    run.requests.end_epoch = True
    if fill and run.strategy.data_group.size > 1:
        for batch in run.window.batches[position:]:
            batch.weight, batch.filler = 0.0, True
        return True
    del run.window.batches[position:]
    return False


def is_last_batch(run: Run) -> bool:
    """Whether this rank has no batch left in the epoch. A stream is read ahead to tell."""
    if run.optimization is None or run.busy_with not in ("window", "window end"):
        return run.progress.data_ended
    (feed,), batch = run.data.feeds["train"], run.metrics.batch
    last = (0 if batch is None else batch.position) >= len(run.window.batches) - 1
    last = last and feed.exhausted(peek=True)
    manual = isinstance(run.optimization, ManualOptimization) and run.optimization.in_step
    if manual and not feed.shared:  # it moves schedulers on the answer, so all must share it
        return not run.strategy.data_group.sum([not last], "is_last_batch")[0]
    return last
