"""Keep what one stage has put into metric objects out of another stage's values."""

from torch import nn

from fitlib.metrics import objects
from fitlib.metrics.epoch import EpochMetrics
from fitlib.process.snapshot import Snapshot
from fitlib_strategies import Group


class SetAside:
    """For one evaluation, the metric objects that another stage has filled.

    They are empty while its steps run. Those that the steps do not use are back before its closing
    hooks, which may want to read them. The others come back at its end.
    """

    def __init__(self, module: nn.Module, stage: str, training: EpochMetrics | None) -> None:
        logged = {} if training is None else training.to_reset
        self._module, self._stage, self._all = module, stage, objects.find(module, bool(logged))
        if training is not None:
            objects.claim(self._all, "train")
        stateful = objects.with_state(self._all).values()
        self._empty = [each for each in stateful if not objects.is_filled(each)]
        self._earlier = {
            path: Snapshot(metric)
            for path, metric in self._all.items()
            if id(metric) in logged
            or (objects.stage_of(metric) not in (None, stage) and objects.is_filled(metric))
        }
        self._as_hooks_left: dict[str, Snapshot] = {}

    def before_steps(self) -> None:
        self._as_hooks_left = {path: Snapshot(self._all[path]) for path in self._earlier}
        objects.reset(self._all[path] for path in self._earlier)

    def after_steps(self, epoch: EpochMetrics | None, group: Group) -> None:
        logged = {} if epoch is None else epoch.to_reset
        mine = [p for p, each in self._all.items() if id(each) in logged or objects.is_filled(each)]
        used = {path for paths in group.gather(mine, "the metrics in use") for path in paths}
        for path in self._earlier.keys() - used:
            del self._earlier[path]
            self._as_hooks_left[path].restore()

    def end(self, trial: bool) -> None:
        """Bring the rest back. What a `trial` run has filled is emptied again."""
        objects.reset(filter(objects.is_filled, self._empty if trial else ()))
        for snapshot in self._earlier.values():
            snapshot.restore()
        objects.claim(objects.find(self._module, foreign=False), self._stage)
