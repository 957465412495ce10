"""What happens between windows: which tasks are planned, and what each does."""

import functools
from collections.abc import Callable

from fitlib.checkpoint import contents, replay
from fitlib.loops import agreement, loaders, schedulers
from fitlib.loops.evaluate import evaluate, set_modes
from fitlib.metrics.epoch import EpochMetrics
from fitlib.process import seeds
from fitlib.process.signals import exception_for
from fitlib.progress import Task
from fitlib.state.hooks import MONITORS_EPOCH_END
from fitlib.state.run import Run

_EPOCHS_WITHOUT_UPDATE = 100
_CLOSING = ("read_epoch", "on_train_epoch_end", "read_epoch", MONITORS_EPOCH_END)


def run_due_tasks(run: Run, until: int = 0) -> None:
    """Work through the agenda, until that many tasks are left."""
    agenda = run.progress.agenda
    while len(agenda) > until:
        name, receiver = agenda.pop(0)
        if name in _TASKS:
            _TASKS[name](run)
        elif not receiver:  # one task for each, so that a save knows who has not been called yet
            agenda[:0] = [Task(name, key) for key in run.hooks.receivers[name]]
        elif (hook := run.hooks.receivers[name].get(receiver)) is not None:
            if name == "on_validation_end":  # what it draws must not change the training
                hook = seeds.preserved(run.strategy)(hook)
            hook()


def plan(run: Run, *names: str) -> None:
    run.progress.agenda += map(Task, names)


def plan_epoch_start(run: Run) -> None:
    progress, every = run.progress, run.settings.reload_dataloaders_every_n_epochs
    replay.note_epoch_start(run)
    if every and progress.epoch - progress.loaded_in_epoch >= every:
        loaders.reload(run)
    progress.in_epoch = True
    run.training.random_at["epoch"] = seeds.capture(run.strategy)
    plan(run, "on_train_epoch_start", "agree")


def plan_window_end(run: Run) -> None:
    if run.progress.windows % run.settings.log_every_n_steps == 0:
        plan(run, "log_steps")
    run.progress.agenda += _after_every_window(*run.hooks.receivers["on_window_end"])
    due = bool(run.data.feeds["val"]) and _passed_interval(run)
    if run.window.last:
        plan_epoch_end(run, due)
    elif due:
        plan(run, "validate", "step_plateau_schedulers", "agree")
    elif run.training.schedulers and any(c.reduce_on_plateau for c in run.training.schedulers):
        plan(run, "step_plateau_schedulers")


@functools.lru_cache(maxsize=1)
def _after_every_window(*receivers: str) -> tuple[Task, ...]:
    return (*(Task("on_window_end", key) for key in receivers), Task("agree"))


def plan_epoch_end(run: Run, validation_due: bool = False) -> None:
    run.progress.data_ended = True
    plan(run, "epoch_schedulers")
    if validation_due or (_validates_this_epoch(run) and loaders.validation_interval(run) is None):
        plan(run, "validate")
    plan(run, "step_plateau_schedulers", *_CLOSING, "plateau_schedulers", "next_epoch", "agree")


def plan_early_end(run: Run) -> None:
    """Close an epoch that a limit or a request has cut short. Its schedulers do not step."""
    progress = run.progress
    asked = run.requests.reason_to_stop is not None or run.settings.fast_dev_run
    if asked and _validates_this_epoch(run) and progress.validated_at != progress.total_batches:
        plan(run, "validate")
    plan(run, *_CLOSING, "next_epoch", "agree")


def counted_batches(run: Run) -> int:
    """Count the window's batches as limits and intervals do: those of one rank, or of all."""
    ranks = run.window.round_ranks
    return len(ranks) if run.settings.batches_per_update is None else sum(ranks)


def _validates_this_epoch(run: Run) -> bool:
    every = run.settings.check_val_every_n_epoch
    return bool(run.data.feeds["val"]) and (every is None or (run.progress.epoch + 1) % every == 0)


def _passed_interval(run: Run) -> bool:
    """Whether the window has reached a multiple of `val_check_interval`."""
    if not _validates_this_epoch(run) or (interval := loaders.validation_interval(run)) is None:
        return False
    settings, batches = run.settings, counted_batches(run)
    before = run.progress.batches - len(run.window.round_ranks)
    if settings.check_val_every_n_epoch is None:
        before = run.progress.total_batches - batches
    elif settings.batches_per_update is not None:
        before = before // run.rounds_per_window * settings.batches_per_update
    return (before + batches) // interval > before // interval


# The tasks. Checkpoints store their names.


def _log_steps(run: Run) -> None:
    run.training.nonfinite.check(run.strategy.group)
    run.write_log(run.metrics.show_steps(), run.progress.windows - 1)


def _agree(run: Run) -> None:
    if (wishes := agreement.agree(run)) is None:
        return
    if wishes.end_epoch and not run.progress.data_ended:
        plan_epoch_end(run)
    if wishes.save:
        contents.write_waiting(run)
    if wishes.signal:
        run.requests.agreed_signal = wishes.signal
        raise exception_for(wishes.signal)


def _validate(run: Run) -> None:
    progress = run.progress
    run.training.nonfinite.check(run.strategy.group)
    if run.module.automatic_optimization:
        run.module.zero_grad()  # the next window would, and validation can use the memory
    run.hooks.call("on_validation_model_zero_grad")

    def finish() -> None:
        later = len(progress.agenda)
        progress.validated_at, run.busy_with = progress.total_batches, None
        progress.agenda.insert(0, Task("on_validation_end"))
        run_due_tasks(run, until=later)

    # `evaluate` leaves eval mode itself. The task is for a run that resumes from in between.
    progress.in_eval = [name for name, each in run.module.named_modules() if not each.training]
    progress.agenda.insert(0, Task("leave_validation"))
    run.busy_with = "validation"
    with run.times.timing("validating"):
        evaluate(run, "validate", finish)
    progress.agenda.remove(Task("leave_validation"))
    progress.in_eval = []


def _leave_validation(run: Run) -> None:
    in_eval, run.progress.in_eval = set(run.progress.in_eval), []
    set_modes(run.module, in_eval)
    run.hooks.call("on_validation_model_train")


def _read_epoch(run: Run) -> None:
    run.training.nonfinite.check(run.strategy.group)
    run.metrics.show_steps()
    run.metrics.read_epoch(run.module)


def _next_epoch(run: Run) -> None:
    settings, progress, metrics = run.settings, run.progress, run.metrics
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


_TASKS: dict[str, Callable[[Run], None]] = {
    "log_steps": _log_steps,
    "agree": _agree,
    "validate": _validate,
    "leave_validation": _leave_validation,
    "epoch_schedulers": functools.partial(schedulers.step, interval="epoch"),
    "step_plateau_schedulers": functools.partial(schedulers.step_on_scores, interval="step"),
    "read_epoch": _read_epoch,
    "plateau_schedulers": schedulers.after_epoch,
    "next_epoch": _next_epoch,
}
