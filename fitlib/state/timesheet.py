"""Where a call's time goes, and which ranks keep the others waiting."""

import contextlib
import time
from collections.abc import Iterator

from fitlib_strategies import Group
from fitlib_strategies.launch.world import work_clock

#: A rank is late in a window if it works longer than the others, by this share and these seconds.
_SHARE, _SECONDS = 0.1, 0.002
#: The windows that ranks compare at a time.
_AT_A_TIME = 100


class Timesheet:
    def __init__(self) -> None:
        self.called = time.time()
        self.spent = {"saving": 0.0, "validating": 0.0}
        #: The windows in which the ranks were compared, and those in which this one was late.
        self.compared = self._late = 0
        #: The latter by rank, for the ranks that have at some time been late in most windows.
        self.late: dict[int, int] = {}
        #: What this rank has worked in each window since, and where the last one ended.
        self._took: list[float] = []
        self._window: int | None = None
        self._busy = 0.0

    @contextlib.contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        """A save within a validation counts only as saving."""
        began = self._clock()
        with work_clock.stopped():
            yield
        self.spent[kind] += self._clock() - began

    def note(self, window: int, group: Group) -> None:
        """Every rank of several calls it between windows. Waiting for the others is no work."""
        busy = work_clock.read()
        if self._window not in (None, window):
            self._took.append(busy - self._busy)
        self._window, self._busy = window, busy
        if len(self._took) == _AT_A_TIME:
            self.compare(group)

    def compare(self, group: Group) -> None:
        """It takes only sums, but for the one time when a rank turns out to be slow."""
        took, self._took = self._took, []
        if not took:
            return
        for own, total in zip(took, group.sum(took, "the ranks' times"), strict=True):
            usual = (total - own) / (group.size - 1)
            self._late += own > usual + max(usual * _SHARE, _SECONDS)
        compared = self.compared + len(took)
        is_new = self._late > compared / 2 and group.rank not in self.late
        mine = [self._late if rank == group.rank else 0 for rank in self.late]
        any_new, *counts = group.sum([is_new, *mine], "the ranks that are late")
        late = dict(zip(self.late, map(int, counts), strict=True))
        if any_new:
            ranks = group.gather(self._late if is_new else 0, "the names of the slow ranks")
            late |= {rank: count for rank, count in enumerate(ranks) if count}
        self.compared, self.late = compared, late

    def _clock(self) -> float:
        return time.perf_counter() - sum(self.spent.values())
