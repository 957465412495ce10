"""Loaders of every kind over the numbers below a count, and a run that notes what it gets.

A sample is its number and some noise. Other ranks import this file.
"""

import io
import json
import os
import random
import tarfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from fitlib import FitModule, seed_everything
from fitlib.testing.pool import run_on
from fitlib.testing.target import Target

warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata calls it


def noisy(number):
    return {"id": int(number), "noise": float(torch.rand(())) + np.random.rand() + random.random()}


def of_this_worker(numbers):
    info = get_worker_info()
    return numbers if info is None else numbers[info.id :: info.num_workers]


class Numbers(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return noisy(index)


class Jitter:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __call__(self, sample):
        return sample | {"noise": self.generator.random()}


class Transformed(Numbers):
    def __init__(self, count):
        self.count, self.transforms = count, [Jitter()]
        self.transforms[0].generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.transforms[0](noisy(index))


class Shuffled(IterableDataset):
    def __init__(self, numbers):
        self.numbers = list(numbers)

    def __iter__(self):
        mine = of_this_worker(self.numbers)
        return map(noisy, random.sample(mine, len(mine)))


class Sized(Shuffled):
    def __len__(self):
        return len(self.numbers)


class InPlace(Shuffled):
    def __iter__(self):
        if get_worker_info() is None:
            random.shuffle(self.numbers)
        return map(noisy, of_this_worker(self.numbers))


class CountsEpochs(Shuffled):
    epoch = -1

    def __iter__(self):
        self.epoch += 1
        order = random.Random(self.epoch).sample(self.numbers, len(self.numbers))
        return map(noisy, of_this_worker(order))


class OwnGenerator(Shuffled):
    def __init__(self, numbers):
        self.numbers, self.generator = list(numbers), random.Random(7)

    def __iter__(self):
        return map(noisy, of_this_worker(self.generator.sample(self.numbers, len(self.numbers))))


class Cursor(Shuffled):
    """Starts over after its end."""

    position = 0

    def __iter__(self):
        mine = of_this_worker(self.numbers)
        while self.position < len(mine):
            self.position += 1
            yield noisy(mine[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Bookmarked(Cursor):
    """Starts its next pass at a loaded position, and any other at the front."""

    start = 0

    def __iter__(self):
        mine, self.position, self.start = of_this_worker(self.numbers), self.start, 0
        while self.position < len(mine):
            self.position += 1
            yield noisy(mine[self.position - 1])

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


class Finishing(DataLoader):
    def _get_iterator(self):
        return Renamed(super()._get_iterator())


class Renamed:
    def __init__(self, iterator):
        self.iterator = iterator

    def __iter__(self):
        return self

    def __next__(self):
        batch = next(self.iterator)
        return {"id": batch["id"], "noise": -batch["noise"]}

    def _reset(self, loader):
        self.iterator._reset(loader)


def hugging_face(count):
    import datasets

    return datasets.Dataset.from_dict({"id": range(count)}).to_iterable_dataset(num_shards=6)


def with_noise(stream):
    return stream.map(lambda row: noisy(row["id"]))


def by_node(stream, rank, ranks):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(stream, rank, ranks)


def write_tars(count):
    for shard in range(6):
        with tarfile.open(f"shard-{shard}.tar", "w") as tar:
            for number in range(shard, count, 6):
                info, text = tarfile.TarInfo(f"{number}.cls"), str(number).encode()
                info.size = len(text)
                tar.addfile(info, io.BytesIO(text))


def tars(split=False):
    import webdataset

    options = {"nodesplitter": webdataset.split_by_node} if split else {}
    files = webdataset.WebDataset("shard-{0..5}.tar", shardshuffle=6, **options)
    return files.shuffle(8).decode().map(lambda sample: noisy(sample["cls"]))


def web_loader(stream, **options):
    import webdataset

    return webdataset.WebLoader(stream, **options)


def share(count, rank, ranks):
    return range(rank, count, ranks)


#: Each is called with the count, the rank, the number of ranks, and DataLoader's options.
WHOLE = {
    "shuffle": lambda n, r, w, **o: DataLoader(Numbers(n), shuffle=True, **o),
    "transform": lambda n, r, w, **o: DataLoader(Transformed(n), shuffle=True, **o),
    "distributed sampler": lambda n, r, w, **o: DataLoader(
        Numbers(n), sampler=DistributedSampler(Numbers(n), w, r), **o
    ),
    "subclass": lambda n, r, w, **o: Finishing(Numbers(n), shuffle=True, **o),
    "stream": lambda n, r, w, **o: DataLoader(Shuffled(range(n)), **o),
    "sized stream": lambda n, r, w, **o: DataLoader(Sized(range(n)), **o),
    "shuffles in place": lambda n, r, w, **o: DataLoader(InPlace(range(n)), **o),
    "counts epochs": lambda n, r, w, **o: DataLoader(CountsEpochs(range(n)), **o),
    "own generator": lambda n, r, w, **o: DataLoader(OwnGenerator(range(n)), **o),
    "cursor": lambda n, r, w, **o: DataLoader(Cursor(range(n)), **o),
    "bookmark": lambda n, r, w, **o: DataLoader(Bookmarked(range(n)), **o),
    "function": lambda n, r, w, **o: DataLoader(Shuffled(range(n)), **o).__iter__,
    "torchdata": lambda n, r, w, **o: StatefulDataLoader(Transformed(n), shuffle=True, **o),
    "torchdata stream": lambda n, r, w, **o: StatefulDataLoader(Shuffled(range(n)), **o),
    "torchdata cursor": lambda n, r, w, **o: StatefulDataLoader(Cursor(range(n)), **o),
    "torchdata bookmark": lambda n, r, w, **o: StatefulDataLoader(Bookmarked(range(n)), **o),
    "hf": lambda n, r, w, **o: DataLoader(with_noise(hugging_face(n)), **o),
    "hf shuffled": lambda n, r, w, **o: DataLoader(
        with_noise(hugging_face(n).shuffle(1, buffer_size=8, max_buffer_input_shards=1)), **o
    ),
    "hf unseeded": lambda n, r, w, **o: DataLoader(
        with_noise(hugging_face(n).shuffle(buffer_size=8, max_buffer_input_shards=1)), **o
    ),
    "hf torchdata": lambda n, r, w, **o: StatefulDataLoader(with_noise(hugging_face(n)), **o),
    "hf shuffled torchdata": lambda n, r, w, **o: StatefulDataLoader(
        with_noise(hugging_face(n).shuffle(1, buffer_size=8)), **o
    ),
    "web": lambda n, r, w, **o: DataLoader(tars(), **o),
    "web loader": lambda n, r, w, **o: web_loader(tars(), **o),
}
#: These give each rank its part, so that the place in an epoch belongs to one number of ranks.
PARTS = {
    "own subset": lambda n, r, w, **o: DataLoader(
        Subset(Numbers(n), share(n, r, w)), shuffle=True, **o
    ),
    "own stream": lambda n, r, w, **o: DataLoader(Shuffled(share(n, r, w)), **o),
    "own sized stream": lambda n, r, w, **o: DataLoader(Sized(share(n, r, w)), **o),
    "own cursor": lambda n, r, w, **o: DataLoader(Cursor(share(n, r, w)), **o),
    "own torchdata": lambda n, r, w, **o: StatefulDataLoader(Cursor(share(n, r, w)), **o),
    "hf by node": lambda n, r, w, **o: DataLoader(
        with_noise(by_node(hugging_face(n).shuffle(1, buffer_size=8), r, w)), **o
    ),
    "web by node": lambda n, r, w, **o: DataLoader(tars(split=True), **o),
    "web loader by node": lambda n, r, w, **o: web_loader(tars(split=True), **o),
}
KINDS = WHOLE | PARTS


@dataclass(frozen=True)
class Data:
    kind: str
    count: int = 24
    batch_size: int = 2
    workers: int = 0
    persistent: bool = False

    def loader(self, rank=0, ranks=1):
        if self.kind.startswith("web") and not os.path.exists("shard-5.tar"):
            write_tars(self.count)
        options = {"num_workers": self.workers, "persistent_workers": self.persistent}
        return KINDS[self.kind](self.count, rank, ranks, batch_size=self.batch_size, **options)


class Noting(FitModule):
    def __init__(self, data):
        super().__init__()
        self.data, self.seen, self.weight = data, [], torch.nn.Parameter(torch.zeros(()))

    def train_dataloader(self):
        return self.data.loader(self.global_rank, self.fitter.world_size)

    def training_step(self, batch):
        pairs = zip(batch["id"].tolist(), batch["noise"].tolist(), strict=True)
        self.seen += [(self.current_epoch, self.global_rank, *pair) for pair in pairs]
        return self.weight + 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_on_this_rank(on, data, ckpt_path, options):
    seed_everything(0 if ckpt_path is None else 99, verbose=False)
    module, fitter, refusal = Noting(data), on.fitter(**options), None
    try:
        fitter.fit(module, ckpt_path=ckpt_path)
        fitter.save_checkpoint("stop.ckpt")
    except Exception as error:
        if "would skip or repeat" not in str(error):
            raise
        refusal = str(error)
    Path(f"seen-{on.rank}.json").write_text(json.dumps([module.seen, refusal]))


def fit(ranks, data, resume=False, **options):
    """Return (epoch, rank, number, noise) of each sample, and the words of a refusal."""
    on = Target("ddp" if ranks > 1 else "cpu", ranks)
    arguments = {"data": data, "ckpt_path": "stop.ckpt" if resume else None, "options": options}
    run_on(on, fit_on_this_rank, {"on": on, **arguments}, "fit")
    results = [json.loads(Path(f"seen-{rank}.json").read_text()) for rank in range(ranks)]
    return [tuple(sample) for seen, _ in results for sample in seen], results[0][1]
