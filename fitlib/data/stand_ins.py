"""What fitlib puts around a DataLoader's data set, so that reading it can be taken up again."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from fitlib.data.feed import has_state
from fitlib.data.workers import Wrapper
from fitlib.process import seeds

__all__ = ["RandomStateInWorkers", "Watched"]


class Watched(Wrapper, IterableDataset[Any]):
    """Notices its data set's end, and seeds a persistent worker anew for each epoch."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.seed = torch.tensor(0, device="cpu").share_memory_()
        #: A short last batch ends the data set one read before it ends the loader.
        self.drained = False

    def __iter__(self) -> Iterator[Any]:
        if (info := get_worker_info()) is not None:
            seeds.seed_host(seeds.derive(int(self.seed), info.id))
        self.drained = False
        return self._watch(iter(self.dataset))

    def _watch(self, samples: Iterator[Any]) -> Iterator[Any]:
        yield from samples
        self.drained = True


class RandomStateInWorkers:
    """A `worker_init_fn` that adds the worker's generators to its data set's `state_dict`.

    torchdata's StatefulDataLoader keeps that state for each worker, but not their generators.
    """

    def __init__(self, users: Callable[[int], None] | None) -> None:
        self._users = users

    def __call__(self, worker_id: int) -> None:
        if self._users is not None:
            self._users(worker_id)
        info: Any = get_worker_info()
        dataset = info.dataset
        own = (dataset.state_dict, dataset.load_state_dict) if has_state(dataset) else None
        # An iterable without state is replayed, which any state would prevent.
        if not hasattr(dataset, "__dict__") or (isinstance(dataset, IterableDataset) and not own):
            return

        def state_dict() -> dict[str, Any]:
            return {"random": seeds.capture(), "own": own[0]() if own else None}

        def load_state_dict(state: dict[str, Any]) -> None:
            seeds.restore(state["random"])
            if own:
                own[1](state["own"])

        vars(dataset).update(state_dict=state_dict, load_state_dict=load_state_dict)
