"""Data sets that stand in for the user's and give whole batches, each with its count."""

import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader, get_worker_info

from fitlib.data.counting import count_samples
from fitlib.data.parts import layers, parts_of
from fitlib.process.seeds import PrivateGenerators, derive, seal, seed_host

_DRAW_NOTHING = (list, data.TensorDataset, data.Subset, data.ConcatDataset)
#: A batch's indices, and what its seed is derived from.
Ticket = tuple[list[Any], tuple[int, int]]


class StandIn:
    """Workers show the user's `dataset` in `get_worker_info()`, in the place of such a one."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self.dataset = loader.dataset
        self.collate: Callable[[Any], Any] = loader.collate_fn

    def _collated(self, samples: Any, asked: int) -> tuple[Any, int]:
        if not isinstance(samples, list):  # `__getitems__` has made a batch of them
            batch = self.collate(samples)
            return batch, count_samples(batch, asked)
        if self.collate is data.default_collate:
            return self.collate(samples), len(samples)
        given = samples.copy()  # it may change its list
        batch = self.collate(samples)
        return batch, count_samples(batch, len(given), given)


class Fetch(StandIn):
    """Loads one batch with the generators seeded for it, in whichever process that happens."""

    #: If set, the generators of the data set and its transforms are seeded too, with this.
    salt: int | None = None

    def __init__(self, loader: "DataLoader[Any]") -> None:
        super().__init__(loader)
        self._batched = loader.batch_sampler is not None
        stock = self.collate in (data.default_collate, data.default_convert)
        inner = layers(self.dataset)
        #: Whether it may draw. It must then run in a worker, or inside a `Scratch`.
        self.random = not (stock and all(type(layer) in _DRAW_NOTHING for layer in inner))
        #: Whether a batch has as many samples as indices.
        self.keeps_all = (self._batched and self.collate is data.default_collate) and not any(
            hasattr(layer, "__getitems__") and type(layer) is not data.Subset for layer in inner
        )
        self._generators: PrivateGenerators | None = None
        #: The data sets whose `state_dict` each worker has a copy of.
        self.in_workers: list[Any] = []
        #: By worker, the pickled states of those that a new worker starts from.
        self.states: dict[int, bytes] = {}

    def __getitem__(self, ticket: Ticket | None) -> tuple[Any, int | None, bytes | None]:
        """Give a batch, its count, and this worker's states if loading it has changed them."""
        if ticket is None:
            return None, None, None
        if saved := self.states.pop(_worker(), None):
            for dataset, state in zip(self.in_workers, pickle.loads(saved), strict=False):
                dataset.load_state_dict(state)
        before, batch, after = self._pickled(), self.load(*ticket), self._pickled()
        return *batch, None if after == before else after

    def load(self, indices: list[Any], seed: tuple[int, int]) -> tuple[Any, int | None]:
        if self.random:
            seed_host(own := derive(*seed))
            seal(own)
            if self.salt is not None:
                if self._generators is None:  # here, as `worker_init_fn` may make some
                    self._generators = PrivateGenerators(*parts_of(self.dataset, self.collate))
                self._generators.seed(derive(*seed, self.salt))
        try:
            if not self._batched:
                return self.collate(self.dataset[indices[0]]), None
            if fetch_many := getattr(self.dataset, "__getitems__", None):
                return self._collated(fetch_many(indices), len(indices))
            return self._collated([self.dataset[index] for index in indices], len(indices))
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(f"The data set raised StopIteration for {indices}.") from error

    def _pickled(self) -> bytes:
        return pickle.dumps([dataset.state_dict() for dataset in self.in_workers])


class Batches(StandIn, data.IterableDataset[Any]):
    """Gives each batch of a stream with its count, the samples read for it, and its worker."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        super().__init__(loader)
        self._size, self._drop_last = loader.batch_size, loader.drop_last
        #: The batch sizes that the next pass starts with, each with the number of batches that
        #: each worker had made at its end. A replay thus reads just what was read.
        self.earlier: list[tuple[int, list[int]]] = []
        #: A short last batch ends the data set one read before it ends the loader.
        self.drained = False

    def __iter__(self) -> Iterator[tuple[Any, int | None, int, int]]:
        sizes: list[int] = []
        for size, counts in self.earlier:
            sizes += [size] * (counts[_worker()] - len(sizes))
        self.earlier, self.drained = [], False
        return self._batches(iter(self.dataset), iter(sizes), _worker())

    def _batches(self, source: Iterator[Any], sizes: Iterator[int], worker: int) -> Iterator[Any]:
        if self._size is None:
            for sample in source:
                yield self.collate(sample), None, 1, worker
            self.drained = True
        while self._size is not None and not self.drained:
            size = next(sizes, self._size)
            samples = list(itertools.islice(source, size))
            self.drained, read = len(samples) < size, len(samples)
            if samples and not (self.drained and self._drop_last):
                yield *self._collated(samples, read), read, worker


def _worker() -> int:
    return 0 if (info := get_worker_info()) is None else info.id
