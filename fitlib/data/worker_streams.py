"""The random streams of the workers that read a stream."""

import time
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data.dataloader import _DatasetKind

from fitlib.data import parts
from fitlib.data.checksums import checksum
from fitlib.data.libraries import drawn_from
from fitlib.process import seeds
from fitlib.process.seeds import PrivateGenerators, derive

#: In place of a rank's own seed, while the ranks compare their first batches.
UNDECIDED = -1
#: The rows of `counters`. New workers start from the last.
AT_PASS_START, NOW, AT_WORKER_START = range(3)
_MOST_COUNTERS = 64


def _shared(*shape: int) -> torch.Tensor:
    zeros: torch.Tensor = torch.zeros(shape, dtype=torch.int64, device="cpu").share_memory_()
    return zeros


class WorkerStreams:
    """A `worker_init_fn` that seeds a worker for each pass, and again after its first batch.

    It wraps the fetcher that a worker makes for each pass (tried with torch 2.13 and torchdata
    0.11). With `saved`, it adds the worker's generators to its data set's `state_dict`: torchdata's
    StatefulDataLoader keeps that state for each worker, but not their generators.
    """

    def __init__(self, reseeds: bool, saved: bool) -> None:
        self._reseeds, self._saved = reseeds, saved
        #: The pass's seed, the seed after the first batch or 0, and whether to renew the data set.
        self.seed, self.own_seed, self.renews = _shared(1), _shared(1), _shared(1)
        #: The private generators that the second seed is for too.
        self.aligned = PrivateGenerators()
        #: How far the data set's integers have counted, at each of the three moments.
        self.counters = _shared(3, _MOST_COUNTERS)
        #: Whether a worker's next pass would go on from where its last one was cut.
        self.keeps_position = _shared(1)
        self._fetched, self._ended, self._restored = 0, False, False

    def __call__(self, worker_id: int) -> None:
        info: Any = get_worker_info()
        found = parts.parts_of(info.dataset)
        self._id, self._memory = worker_id, parts.Memory(found)
        self._values = self._memory.values()
        self._carry_over = parts.CarryOver(info.dataset, self._memory)
        self._salted = [
            (generator := PrivateGenerators(each), checksum(generator.capture()))
            for each in drawn_from(self._memory.generators.each, found)
        ]
        integers = [key for key, value in self._values.items() if type(value) is int]
        self._integers = integers[:_MOST_COUNTERS]
        counted = zip(self._integers, self.counters[AT_WORKER_START].tolist(), strict=False)
        self._memory.put_back({key: self._values[key] + count for key, count in counted if count})
        if self._saved:
            self._extend_state(info.dataset)
        create: Any = _DatasetKind.create_fetcher
        ours = []

        def create_fetcher(kind: Any, dataset: Any, *rest: Any) -> Any:
            ours.append(dataset)
            if dataset is not ours[0]:  # the data set runs a loader of its own
                return create(kind, ours.pop(), *rest)
            if not self._restored:
                self._begin_pass()
            self._restored = False
            return self._watched(create(kind, dataset, *rest))

        _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]

    def _begin_pass(self) -> None:
        """Make the pass depend on its seed, and not on what a persistent worker has read."""
        self._fetched, self._ended, seed = 0, False, int(self.seed)
        seeds.seal(derive(seed, self._id))
        if self._reseeds:
            seeds.seed_host(derive(seed, self._id))
        if self.renews:
            self._memory.put_back({k: v for k, v in self._values.items() if type(v) is list})
            for generator, salt in self._salted:  # those that were equal in all workers stay so
                generator.seed(derive(seed, salt))
        self._report([AT_PASS_START, NOW])

    def _report(self, rows: list[int]) -> None:
        """Have the first worker tell the main process how far its integers have counted."""
        if self._id == 0:
            now, first = self._memory.values(), self._values
            counts = [now[k] - first[k] if type(now.get(k)) is int else 0 for k in self._integers]
            small = [count if 0 < count < 2**31 else 0 for count in counts]
            self.counters[rows, : len(small)] = torch.tensor(small, dtype=torch.int64, device="cpu")
            self.keeps_position.fill_(self._carry_over.is_kept)

    def _watched(self, fetcher: Any) -> Any:
        inner = fetcher.fetch

        def fetch(indices: Any) -> Any:
            if self._ended:  # torchdata asks a restored worker once more, and some start over
                raise StopIteration
            if self._fetched == 1:
                self._part_ways()
            self._fetched += 1
            try:
                with self._carry_over.first_read() if self._fetched == 1 else nullcontext():
                    return inner(indices)
            except StopIteration:
                fetcher.ended = True
                raise
            finally:
                self._ended = getattr(fetcher, "ended", False)
                if self._ended or self._fetched == 1:
                    self._report([NOW])

        fetcher.fetch = fetch
        return fetcher

    def _part_ways(self) -> None:
        while (own := int(self.own_seed)) == UNDECIDED:
            time.sleep(0.002)
        if own:
            seeds.seed_host(derive(own, self._id))
            seeds.seal(derive(own, self._id))
            self.aligned.seed(derive(own, self._id))

    def _extend_state(self, dataset: Any) -> None:
        own = (dataset.state_dict, dataset.load_state_dict) if parts.has_state(dataset) else None
        # An iterable without state is replayed, which any state would prevent.
        if not hasattr(dataset, "__dict__") or (isinstance(dataset, IterableDataset) and not own):
            return

        def state_dict() -> dict[str, Any]:
            between_passes = self._ended or not self._fetched
            return {
                "random": seeds.capture(),
                "generators": self._memory.generators.capture(),
                "place": (self._fetched, self._ended),
                "own": own[0]() if own else None,
                "attributes": parts.plain_attributes(dataset) if between_passes else None,
            }

        def load_state_dict(state: dict[str, Any]) -> None:
            seeds.restore(state["random"])
            self._memory.generators.restore(state.get("generators", []))
            (self._fetched, self._ended), self._restored = state.get("place", (2, False)), True
            if own:
                before = parts.attributes_of(dataset)
                own[1](state["own"])
                parts.cancel_pending_start(dataset, before, state.get("attributes"))

        vars(dataset).update(state_dict=state_dict, load_state_dict=load_state_dict)
