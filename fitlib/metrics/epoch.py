"""The values of one epoch."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor, nn

from fitlib.metrics.meter import Meter, Value, merge_by_name
from fitlib_strategies import Group
from fitlib_strategies.reading import is_traced, read_numbers

__all__ = ["EpochMetrics"]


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
    #: Values with their meter and weight, on a device where adding them up would compile.
    _unread: list[tuple[Meter, Value, Value]] = field(default_factory=list)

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

    def reduce(self, module: nn.Module, group: Group) -> dict[str, Meter]:
        """Return the values across all ranks. Every rank must call it, and may do so again."""
        self.read()
        local = {name: meter.on_host() for name, meter in self.meters.items()}
        wanted = self._paths(module) if group.size > 1 else {}
        ranks = group.gather((local, wanted), "the epoch's metrics")
        for _, theirs in ranks:  # computing is a collective, also for a rank that had no batch
            for name, (path, meter) in theirs.items():
                if name not in self.objects:
                    self._adopt(module, name, path, meter)
        for name in sorted(self.objects):
            metric, meter = self.objects.pop(name)
            meter.total, meter.weight, meter.empty = _scalar(name, metric.compute()), 1.0, False
            self.computed[name] = meter
        return merge_by_name(meters for meters, _ in ranks) | self.computed

    def reset_objects(self) -> None:
        for metric in self.to_reset.values():
            metric.reset()

    def state_dict(self, module: nn.Module) -> dict[str, Any]:
        self.read()
        paths = {id(each): path for path, each in module.named_modules()}
        return {
            "meters": {name: asdict(meter.on_host()) for name, meter in self.meters.items()},
            "computed": {name: asdict(meter) for name, meter in self.computed.items()},
            "objects": {
                name: (paths[id(metric)], asdict(meter))
                for name, (metric, meter) in self.objects.items()
                if id(metric) in paths
            },
            "to_reset": [paths[key] for key in self.to_reset if key in paths],
        }

    @classmethod
    def from_states(cls, module: nn.Module, states: list[dict[str, Any]]) -> "EpochMetrics":
        """Rebuild a epoch that holds what some ranks had."""
        epoch = cls(merge_by_name(_meters(state["meters"]) for state in states))
        present = dict(module.named_modules())
        for state in states:
            epoch.computed |= _meters(state["computed"])
            epoch.to_reset |= {
                id(present[p]): present[p] for p in state["to_reset"] if p in present
            }
            for name, (path, meter) in state["objects"].items():
                if path in present:
                    epoch._adopt(module, name, path, Meter(**meter))
        return epoch

    def _paths(self, module: nn.Module) -> dict[str, tuple[str, Meter]]:
        paths = {id(each): path for path, each in module.named_modules()}
        for name, (metric, _) in self.objects.items():
            if id(metric) not in paths:
                raise ValueError(
                    f'The metric logged as "{name}" must be an attribute of the module, or be in '
                    "a ModuleList or ModuleDict of it, so that every rank can find it."
                )
        return {name: (paths[id(metric)], meter) for name, (metric, meter) in self.objects.items()}

    def _adopt(self, module: nn.Module, name: str, path: str, meter: Meter) -> None:
        metric = module.get_submodule(path)
        self.objects[name], self.to_reset[id(metric)] = (metric, meter), metric


def _meters(state: dict[str, Any]) -> dict[str, Meter]:
    return {name: Meter(**fields) for name, fields in state.items()}


def _scalar(name: str, value: Any) -> float:
    if isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value)
    raise ValueError(
        f'The metric logged as "{name}" computes {value!r}, but one number is needed. '
        "Call its compute() when the epoch ends, and log the parts by name."
    )
