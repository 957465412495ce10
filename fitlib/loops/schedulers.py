"""Step the learning rate schedulers of automatic optimization."""

from fitlib.metrics.logged import never_logged
from fitlib.process.console import warn
from fitlib.state.optimizers import SchedulerConfig
from fitlib.state.run import Run

__all__ = ["step"]


def step(run: Run, interval: str, plateau: bool | None = None) -> None:
    """Step those of one interval that are due: all, or only those that do or do not monitor."""
    progress = run.progress
    updated = progress.global_step > 0 and progress.updated_in_epoch == progress.epoch
    if not (updated and run.module.automatic_optimization):
        return
    count = progress.global_step if interval == "step" else progress.epoch + 1
    for config in run.schedulers:
        if config.interval != interval or count % config.frequency:
            continue
        if not config.reduce_on_plateau and not plateau:
            run.module.lr_scheduler_step(config.scheduler, None)
        elif config.reduce_on_plateau and plateau is not False:
            _step_on_monitor(run, config)


def _step_on_monitor(run: Run, config: SchedulerConfig) -> None:
    values, monitor = run.metrics.agreed(), str(config.monitor)
    if monitor in values:
        run.module.lr_scheduler_step(config.scheduler, values[monitor])
    elif not run.awaits_first_validation:
        message = f"{type(config.scheduler).__name__}: {never_logged(monitor, values)}"
        if config.strict:
            raise ValueError(message)
        warn(message)
