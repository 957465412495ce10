"""The training loop.

Training is a row of windows, each of which makes one update. Whatever else is due after a window
(logging, hooks, validation, the end of an epoch) goes on the agenda in `Progress`. A checkpoint
holds that agenda, and so a resumed run takes up the very next task.
"""

import time

from fitlib.checkpoint import contents
from fitlib.data.sources import empty_loader
from fitlib.data.window import Window, next_window, warn_if_ranks_read_the_same
from fitlib.loops import agenda, schedulers
from fitlib.loops.batches import discarding_side_effects
from fitlib.loops.optimization import Optimization
from fitlib.state.run import Run

__all__ = ["train"]


def train(run: Run, optimization: Optimization) -> str:
    """Train until there is a reason to stop, and return it."""
    progress = run.progress
    while True:
        agenda.settle(run)
        if (reason := reason_to_stop(run)) is not None:
            break
        if not progress.in_epoch:
            agenda.plan_epoch_start(run)
        elif (window := fetch_window(run, optimization)).round_weights:
            train_window(run, optimization, window)
        else:  # a stream shows its end only when it is read again
            agenda.plan_epoch_end(run)

    # An epoch that is cut short still gets its closing hooks. A later resume must not see them.
    contents.freeze(run)
    if progress.in_epoch:
        agenda.plan_early_end(run)
        agenda.settle(run)
    return reason


def reason_to_stop(run: Run) -> str | None:
    """Apply the limits. All ranks come to the same answer."""
    settings, progress = run.fitter, run.progress
    if 0 <= settings.max_steps <= progress.global_step:
        return f"max_steps={settings.max_steps} is reached"
    if settings.max_epochs is not None and 0 <= settings.max_epochs <= progress.epoch:
        return f"max_epochs={settings.max_epochs} is reached"
    too_early = progress.epoch < (settings.min_epochs or 0)
    too_early |= progress.global_step < (settings.min_steps or 0)
    return None if too_early else run.stopping


def fetch_window(run: Run, optimization: Optimization) -> Window:
    progress, (feed,) = run.progress, run.feeds["train"]
    began = time.perf_counter()
    if feed.epoch != progress.epoch:
        feed.begin(progress.epoch)
        if optimization.graphs is not None:
            optimization.graphs.begin_epoch()
    fill = optimization.needs_fillers or run.lockstep
    window = next_window(feed, run.fitter.accumulate_grad_batches, optimization.weigh, fill)
    run.data_seconds += time.perf_counter() - began
    if not window.round_weights and progress.batches == 0:
        raise empty_loader(f"In epoch {progress.epoch}, {feed.options.name}")
    if progress.total_batches == 0:
        warn_if_ranks_read_the_same(feed)
    return window


def train_window(run: Run, optimization: Optimization, window: Window) -> None:
    progress, hooks, metrics = run.progress, run.hooks, run.metrics
    run.busy_with, metrics.stamp = "window", progress.windows
    optimization.begin_window(window)

    train_batch = optimization.replay_batch if optimization.graphs else optimization.train_batch
    batch_end = None  # the last batch's hook waits for the update
    for position, batch in enumerate(window.batches):
        batch_idx = progress.batches + position
        optimization.position, optimization.batch_idx, metrics.batch = position, batch_idx, batch
        batch.data = optimization.transfer(batch.data, 0)
        if not batch.filler and hooks.call("on_train_batch_start", batch.data, batch_idx) == -1:
            drop_rest(run, optimization, position)
            if position == len(window.batches):
                break
        if batch.filler:
            with discarding_side_effects(run):
                optimization.train_batch(batch)
            continue
        outputs = train_batch(batch)
        if batch is window.batches[-1]:
            batch_end = (outputs, batch.data, batch_idx)
        else:
            hooks.call("on_train_batch_end", outputs, batch.data, batch_idx)

    if optimization.end_window():
        progress.global_step += 1
        progress.updated_in_epoch = progress.epoch
        if run.schedulers:
            schedulers.step(run, "step")
    progress.windows += 1
    progress.batches += len(window.round_weights)
    progress.total_batches += len(window.round_weights)
    agenda.plan_window_end(run, window)

    run.busy_with = "window end"
    if batch_end is not None:
        hooks.call("on_train_batch_end", *batch_end)
    run.busy_with = None


def drop_rest(run: Run, optimization: Optimization, position: int) -> None:
    """End the epoch before this batch, as `on_train_batch_start` has asked."""
    run.wants_epoch_end = True
    batches = optimization.window.batches
    if run.strategy.group.size > 1 and (optimization.needs_fillers or run.lockstep):
        for batch in batches[position:]:
            batch.weight, batch.filler = 0.0, True
    else:
        del batches[position:]
