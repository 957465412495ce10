"""The values of one epoch."""

import math
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor, nn

from fitlib.metrics import objects
from fitlib.metrics.meter import Meter, Value, merge_by_name
from fitlib.metrics.objects import Gathered
from fitlib.process.snapshot import Snapshot
from fitlib_strategies import Group
from fitlib_strategies.reading import is_traced, read_numbers

#: What stands between a name and the number of its loader.
SUFFIX = "/dataloader_idx_"
#: The weight of a rank without a batch. Its value counts only if no other rank has one.
_NEXT_TO_NOTHING = 2.0**-60


@dataclass
class EpochMetrics:
    """What a training or evaluation epoch has logged with `on_epoch`."""

    meters: dict[str, Meter] = field(default_factory=dict)
    #: torchmetrics objects by name. They compute the value, and their meter says where it goes.
    objects: dict[str, tuple[Any, Meter]] = field(default_factory=dict)
    #: Their values, once computed. The user may reset an object right after that.
    computed: dict[str, Meter] = field(default_factory=dict)
    #: Every such object that was logged in any way, by id, to reset at the end.
    to_reset: dict[int, Any] = field(default_factory=dict)
    #: By name, the loaders whose batches have logged it, if there are several.
    loaders: dict[str, set[int]] = field(default_factory=dict)
    #: This rank's samples by loader, and whether the ranks have read all of theirs.
    samples: Counter[int] = field(default_factory=Counter)
    ended: bool = False
    #: After a resume on fewer ranks, the objects' states that can be merged only at the end.
    unmerged: list[tuple[str, Gathered]] = field(default_factory=list)
    #: The module's metric objects by path, once the epoch has been reduced.
    found: dict[str, Any] | None = None
    #: By object and loader, what it held when that loader ended.
    _by_loader: dict[int, dict[int, Snapshot]] = field(default_factory=dict)
    #: Values with their meter and weight, on a device where adding them up would compile.
    _unread: list[tuple[Meter, Value, Value]] = field(default_factory=list)
    #: What lets the objects' results say which way is better, while the closing hooks run.
    _marks: ExitStack = field(default_factory=ExitStack)

    def add(self, name: str, value: Value, weight: Value) -> None:
        if is_traced(value) or is_traced(weight):
            self._unread.append((self.meters[name], value, weight))
        else:
            self.meters[name].add(value, weight)

    def read(self) -> None:
        """Add up on the host what has been set aside."""
        unread, self._unread = self._unread, []
        numbers = iter(read_numbers([number for _, *pair in unread for number in pair]))
        for meter, _, _ in unread:
            meter.add(next(numbers), next(numbers))

    def end_loader(self, loader_idx: int) -> None:
        """Set aside what the logged objects hold, so that the next loader finds them empty."""
        logged = {
            id(metric): metric
            for name, (metric, _) in self.objects.items()
            if loader_idx in self.loaders.get(name, ())
            # Without torchmetrics' states there is no merging, so such an object pools by itself.
            and (SUFFIX in name or objects.with_state({name: metric}))
        }
        for key, metric in logged.items():
            self._by_loader.setdefault(key, {})[loader_idx] = Snapshot(metric)
        objects.reset(logged.values())

    def rank_weight(self, name: str, value: Value) -> float:
        """Weigh this rank's value of a name that is logged outside any batch."""
        if not self.ended:
            return 1.0
        loader = name.rpartition(SUFFIX)[2]
        one = SUFFIX in name and loader.isdecimal()
        samples = self.samples[int(loader)] if one else self.samples.total()
        return samples or (0.0 if math.isnan(value) else _NEXT_TO_NOTHING)

    def reduce(self, module: nn.Module, group: Group) -> dict[str, Meter]:
        """Return the values across all ranks. Every rank must call it, and may do so again."""
        self.read()
        self.ended = group.size > 1
        if self.found is None or group.size > 1:  # another rank may name an object that is new
            self.found = objects.find(module, foreign=group.size > 1)
        found = self.found
        while self.unmerged:
            path, part = self.unmerged.pop()
            objects.restore(found[path], [objects.capture(found[path]), {"": part}], final=True)
        local = {name: meter.on_host() for name, meter in self.meters.items()}
        wanted = self._paths(found, strict=group.size > 1)
        ranks = group.gather((local, wanted, self.loaders), "the epoch's metrics")
        for _, theirs, loaders in ranks:
            for name, numbers in loaders.items():
                self.loaders.setdefault(name, set()).update(numbers)
            for name, (path, meter) in theirs.items():
                if name not in self.objects:  # computing is a collective, also without a batch
                    self._adopt(found[path], name, meter)
        for name in sorted(self.objects):
            metric, meter = self.objects.pop(name)
            self._fill(metric, self.loaders.get(name, ()))
            meter.total, meter.weight = _scalar(name, objects.compute(metric, group)), 1.0
            meter.empty, self.computed[name] = False, meter
        for key, parts in self._by_loader.items():  # the closing hooks find all in there
            self._fill(self.to_reset[key], parts)
        self._by_loader = {}
        objects.sync_over(group, found)  # for those that the hooks compute
        objects.mark_results(found, self._marks)
        return merge_by_name(meters for meters, _, _ in ranks) | self.computed

    def of_loader(self, meters: dict[str, Meter], loader_idx: int) -> dict[str, float]:
        """Pick what a loader's batches have logged, and what the hooks have for it or for all."""
        return {
            name: meter.result()
            for name, meter in meters.items()
            if loader_idx in self.loaders.get(name, [loader_idx])
            and (SUFFIX not in name or name.endswith(f"{SUFFIX}{loader_idx}"))
        }

    def reset_objects(self) -> None:
        self._marks.close()
        objects.reset(self.to_reset.values())

    def state_dict(self, module: nn.Module) -> dict[str, Any]:
        self.read()
        paths = self._paths(found := objects.find(module) if self.to_reset else {})
        return {
            "meters": {name: asdict(meter.on_host()) for name, meter in self.meters.items()},
            "computed": {name: asdict(meter) for name, meter in self.computed.items()},
            "objects": {name: (path, asdict(meter)) for name, (path, meter) in paths.items()},
            "to_reset": [path for path, each in found.items() if id(each) in self.to_reset],
            "samples": self.samples.total(),
            "ended": self.ended,
            "unmerged": list(self.unmerged),
        }

    @classmethod
    def from_states(cls, module: nn.Module, states: list[dict[str, Any]]) -> "EpochMetrics":
        """Rebuild an epoch that holds what some ranks had."""
        epoch = cls(merge_by_name(_meters(state["meters"]) for state in states))
        present = objects.find(module)
        for state in states:
            epoch.computed |= _meters(state["computed"])
            epoch.unmerged += [pair for pair in state.get("unmerged", ()) if pair[0] in present]
            epoch.samples[0] += state.get("samples", 0)
            epoch.to_reset |= {id(m): m for path, m in present.items() if path in state["to_reset"]}
            for name, (path, meter) in state["objects"].items():
                if path in present:
                    epoch._adopt(present[path], name, Meter(**meter))
        return epoch

    def _paths(self, found: dict[str, Any], strict: bool = False) -> dict[str, tuple[str, Meter]]:
        """Give each logged object's path, by which other ranks and restarts find it."""
        paths, named = {id(each): path for path, each in found.items()}, {}
        for name, (metric, meter) in self.objects.items():
            if id(metric) in paths:
                named[name] = paths[id(metric)], meter
            elif strict:
                raise ValueError(
                    f'The metric logged as "{name}" must be kept on the module or on a callback, '
                    "so that every rank can find it."
                )
        return named

    def _adopt(self, metric: Any, name: str, meter: Meter) -> None:
        self.objects[name], self.to_reset[id(metric)] = (metric, meter), metric

    def _fill(self, metric: Any, loaders: Collection[int]) -> None:
        """Give an object what some loaders had put into it."""
        if (parts := self._by_loader.get(id(metric))) is None:
            return
        captures = []
        for loader_idx in sorted(parts.keys() & loaders):
            parts[loader_idx].restore()
            captures.append(objects.capture(metric))
        if len(captures) != 1:
            objects.restore(metric, captures, final=True)


def _meters(state: dict[str, Any]) -> dict[str, Meter]:
    return {name: Meter(**fields) for name, fields in state.items()}


def _scalar(name: str, value: Any) -> float:
    if isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value)
    raise ValueError(
        f'The metric logged as "{name}" computes {value!r}, but one number is needed. '
        "Call its compute() when the epoch ends, and log the parts by name."
    )
