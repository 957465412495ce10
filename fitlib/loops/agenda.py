"""What happens between windows: which tasks are planned, and what each does."""

import functools
import time
from collections.abc import Callable
from datetime import timedelta

from fitlib.checkpoint import contents
from fitlib.data.feed import require_one_order
from fitlib.data.window import Window
from fitlib.loops import loaders, schedulers
from fitlib.loops.evaluate import evaluate
from fitlib.metrics.epoch import EpochMetrics
from fitlib.process import seeds
from fitlib.process.signals import STOP_SIGNALS, exception_for
from fitlib.progress import Task
from fitlib.state.hooks import MONITORS_EPOCH_END
from fitlib.state.run import Run

__all__ = ["plan_early_end", "plan_epoch_end", "plan_epoch_start", "plan_window_end", "settle"]

_EPOCHS_WITHOUT_UPDATE = 100
_CLOSING = ("read_epoch", "on_train_epoch_end", "read_epoch", MONITORS_EPOCH_END)


def settle(run: Run, until: int = 0) -> None:
    """Work through the agenda, until that many tasks are left."""
    agenda = run.progress.agenda
    while len(agenda) > until:
        name, receiver = agenda.pop(0)
        if name in _CHORES:
            _CHORES[name](run)
        elif not receiver:  # one task for each, so that a save knows who has not been called yet
            agenda[:0] = [Task(name, key) for key in run.hooks.receivers[name]]
        elif (hook := run.hooks.receivers[name].get(receiver)) is not None:
            hook()


def plan(run: Run, *names: str) -> None:
    run.progress.agenda += map(Task, names)


def plan_epoch_start(run: Run) -> None:
    progress, every = run.progress, run.fitter.reload_dataloaders_every_n_epochs
    if every and progress.epoch - progress.loaded_in_epoch >= every:
        loaders.reload(run)
    progress.in_epoch = True
    run.random_at["epoch"] = seeds.capture(run.strategy)
    plan(run, "on_train_epoch_start", "agree")


def plan_window_end(run: Run, window: Window) -> None:
    if run.progress.windows % run.fitter.log_every_n_steps == 0:
        plan(run, "log_steps")
    run.progress.agenda += _after_every_window(*run.hooks.receivers["on_window_end"])
    due = bool(run.feeds["val"]) and _passed_interval(run, len(window.round_weights))
    if window.last:
        plan_epoch_end(run, due)
    elif due:
        plan(run, "validate", "agree")


@functools.lru_cache(maxsize=1)
def _after_every_window(*receivers: str) -> tuple[Task, ...]:
    return (*(Task("on_window_end", key) for key in receivers), Task("agree"))


def plan_epoch_end(run: Run, validation_due: bool = False) -> None:
    run.progress.data_ended = True
    plan(run, "epoch_schedulers")
    if validation_due or (_validates_this_epoch(run) and loaders.validation_interval(run) is None):
        plan(run, "validate")
    plan(run, *_CLOSING, "plateau_schedulers", "next_epoch", "agree")


def plan_early_end(run: Run) -> None:
    """Close an epoch that a limit or a request has cut short. Its schedulers do not step."""
    progress, asked = run.progress, run.stopping is not None or run.fitter.fast_dev_run
    if asked and _validates_this_epoch(run) and progress.validated_at != progress.total_batches:
        plan(run, "validate")
    plan(run, *_CLOSING, "next_epoch", "agree")


def _validates_this_epoch(run: Run) -> bool:
    every = run.fitter.check_val_every_n_epoch
    return bool(run.feeds["val"]) and (every is None or (run.progress.epoch + 1) % every == 0)


def _passed_interval(run: Run, batches: int) -> bool:
    """Whether the last `batches` batches reached a multiple of `val_check_interval`."""
    if not _validates_this_epoch(run) or (interval := loaders.validation_interval(run)) is None:
        return False
    across_epochs = run.fitter.check_val_every_n_epoch is None
    done = run.progress.total_batches if across_epochs else run.progress.batches
    return done // interval > (done - batches) // interval


# Chores


def _log_steps(run: Run) -> None:
    run.nonfinite.check(run.strategy.group)
    (meters,) = run.metrics.read_steps([run.metrics.steps])
    run.metrics.steps = {}
    run.metrics.show(meters)
    run.write_log(meters, run.progress.windows - 1)


def _agree(run: Run) -> None:
    """Turn the wishes of single ranks into decisions of all."""
    settings, progress, now = run.fitter, run.progress, time.monotonic()
    progress.seconds, run.clock = progress.seconds + now - run.clock, now
    run.metrics.batch = None
    run.strategy.checkpoint_io.poll()
    limit = settings.max_time
    late = isinstance(limit, timedelta) and progress.seconds >= limit.total_seconds()
    wishes = [settings.should_stop, late, run.wants_epoch_end, bool(run.waiting_saves)]
    (feed,), group = run.feeds["train"], run.strategy.group
    if group.size == 1 and not (any(wishes) or run.signal.number):
        run.stopping = None
        return
    wishes += [run.signal.number == number for number in STOP_SIGNALS]
    if group.size > 1:
        ranks, marks = zip(*group.gather((wishes, feed.mark()), "a window's end"), strict=True)
        require_one_order(feed.options, list(marks))
        wishes = [any(each) for each in zip(*ranks, strict=True)]
    stop, out_of_time, end_epoch, save, *signals = wishes

    settings.should_stop, run.wants_epoch_end = bool(stop or out_of_time), False
    run.stopping = "should_stop was set" if stop else None
    if out_of_time:
        run.stopping = f"max_time={limit} is reached"
    if end_epoch and not progress.data_ended:
        plan_epoch_end(run)
    if save:
        contents.write_waiting(run)
    if any(signals):
        run.received_signal = next(n for n, got in zip(STOP_SIGNALS, signals, strict=True) if got)
        raise exception_for(run.received_signal)


def _validate(run: Run) -> None:
    run.nonfinite.check(run.strategy.group)
    if run.module.automatic_optimization:
        run.module.zero_grad()  # the next window would, and validation can use the memory
    run.hooks.call("on_validation_model_zero_grad")

    def finish() -> None:
        progress, later = run.progress, len(run.progress.agenda)
        progress.validated_at, run.busy_with = progress.total_batches, None
        progress.agenda.insert(0, Task("on_validation_end"))
        settle(run, until=later)

    run.busy_with = "validation"
    evaluate(run, "validate", finish)


def _read_epoch(run: Run) -> None:
    run.nonfinite.check(run.strategy.group)
    run.metrics.show(*run.metrics.read_steps([run.metrics.steps]))
    run.metrics.read_epoch(run.module)


def _next_epoch(run: Run) -> None:
    settings, progress, metrics = run.fitter, run.progress, run.metrics
    run.write_log(metrics.read_epoch(run.module), max(progress.windows - 1, 0))
    for logger in run.writing_loggers:
        logger.save()
    assert metrics.epoch is not None
    metrics.epoch.reset_objects()
    metrics.epoch, metrics.steps = EpochMetrics(), {}
    progress.epoch, progress.batches = progress.epoch + 1, 0
    progress.in_epoch = progress.data_ended = False

    endless = settings.max_epochs in (None, -1) and settings.max_time is None
    idle = progress.epoch - progress.updated_in_epoch
    if endless and settings.max_steps != -1 and idle > _EPOCHS_WITHOUT_UPDATE:
        raise RuntimeError(
            f"No optimizer has stepped for {_EPOCHS_WITHOUT_UPDATE} epochs, so max_steps="
            f"{settings.max_steps} would never be reached. Does training_step return its loss?"
        )


_CHORES: dict[str, Callable[[Run], None]] = {
    "log_steps": _log_steps,
    "agree": _agree,
    "validate": _validate,
    "epoch_schedulers": functools.partial(schedulers.step, interval="epoch", plateau=False),
    "read_epoch": _read_epoch,
    "plateau_schedulers": functools.partial(schedulers.step, interval="epoch", plateau=True),
    "next_epoch": _next_epoch,
}
