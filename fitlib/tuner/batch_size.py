"""Find the largest batch size that fits in memory, by training on it."""

import copy
import gc
import math
import types
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fitlib.bases.hooks import DataHooks
from fitlib.callback import Callback
from fitlib.data.parts import size_of
from fitlib.data.workers import rebuild
from fitlib.fitter import Fitter
from fitlib.loops.session import prepare_data
from fitlib.module import FitModule
from fitlib.process.console import say
from fitlib.tuner.trial import Job, run_trial
from fitlib_strategies import SingleDeviceStrategy
from fitlib_strategies.memory import capped, is_out_of_memory
from fitlib_strategies.parallel import ParallelStrategy
from fitlib_strategies.ranks import acting_as


@dataclass
class BatchSizeSearch:
    """Each rank tries a size by itself, so that a failure leaves none waiting. Then all agree."""

    fitter: Fitter
    job: Job
    mode: str
    steps: int
    start: int
    max_trials: int
    name: str
    margin: float
    most: int
    #: The samples per rank and update, which the size must divide.
    window: int | None
    memory_limit: int | None

    def __call__(self) -> int:
        with acting_as(self.fitter.global_rank):
            prepare_data(self.fitter.strategy, self.job.datamodule, self.job.module)
            return self._search()

    def _search(self) -> int:
        good, bad, size = 0, math.inf, self._allowed(self.start)
        for _ in range(self.max_trials):
            if self._fits(size):
                good = self._allowed(size)  # the trial may have shown the data to be smaller
            else:
                bad = size
            if not good:
                size = self._allowed(size // 2)
            elif bad == math.inf and self.mode != "halve":
                size = self._larger(good, 2 * good)
            elif self.mode == "binsearch":
                size = self._larger(good, (good + int(bad)) // 2)
            else:
                break
            if not good < size < bad:
                break
        if not good:
            raise MemoryError(
                f"Even a batch of {bad} does not fit in memory."
                + (" Raise max_trials, or lower init_val." if bad > 1 else "")
            )
        if self.mode == "binsearch" and bad != math.inf:
            return self._allowed(max(int(good * (1 - self.margin)), 1))
        return good

    def _allowed(self, size: int) -> int:
        """Round down to a size that may be chosen."""
        sizes = range(min(size, self.most), 0, -1)
        return next((each for each in sizes if (self.window or each) % each == 0), 0)

    def _larger(self, good: int, wanted: int) -> int:
        """Return an allowed size near `wanted` that is above `good`, if there is one."""
        sizes = range(wanted, min(self.most, self.window or wanted) + 1)
        candidates = (self._allowed(wanted), *(s for s in sizes if (self.window or s) % s == 0))
        return next((size for size in candidates if size > good), good)

    def _fits(self, size: int) -> bool:
        strategy = self.fitter.strategy
        watcher = _Steps(self.steps, strategy.group.size)
        failed = self._fails(size, watcher)
        gc.collect()
        if strategy.root_device.type != "cpu" and torch.accelerator.is_available():
            torch.accelerator.empty_cache()
        ranks = strategy.group.gather((failed, watcher.samples), "a trial of the batch size")
        if known := [samples for _, samples in ranks if samples is not None]:
            self.most = min(self.most, math.ceil(min(known) / len(ranks)))
        full = [str(rank) for rank, (fails, _) in enumerate(ranks) if fails]
        where = f" on rank {', '.join(full)}" if len(ranks) > 1 else ""
        say(f"A batch of {size} " + (f"runs out of memory{where}." if full else "fits."))
        return not full

    def _fails(self, size: int, watcher: "_Steps") -> bool:
        strategy, job = self.fitter.strategy, self.job.copied()
        if job.train is None:
            job.set(self.name, size)
        else:
            job.train = _resized(job.train, size)
        for owner in (job.module, job.datamodule):
            if owner is not None:  # it has run, and ranks must not run it side by side
                vars(owner)["prepare_data"] = types.MethodType(DataHooks.prepare_data, owner)
        sharers, device = self.fitter.num_devices, strategy.root_device
        if isinstance(strategy, ParallelStrategy):
            strategy = SingleDeviceStrategy(device)
            strategy.root_device = device
            strategy.precision_plugin = copy.deepcopy(self.fitter.precision_plugin)
        accumulate = self.window // size if self.window else self.fitter._rounds_per_window
        limit = self.fitter.limit_val_batches and self.steps
        try:
            with capped(device, self.memory_limit, sharers):
                run_trial(
                    *(self.fitter, strategy, job, self.job, watcher),
                    accumulate_grad_batches=accumulate,
                    batches_per_update=None,
                    limit_train_batches=1.0,
                    limit_val_batches=limit,
                    check_val_every_n_epoch=None,
                    val_check_interval=1,
                    on_out_of_memory="raise",
                )
        except _Enough:
            pass
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return True
        return False


class _Enough(Exception):
    """Ends a trial before any epoch does, as torchmetrics would then wait for the other ranks."""


class _Steps(Callback):
    """Lets some updates run and then some validation, with the optimizer's state in memory."""

    def __init__(self, steps: int, ranks: int) -> None:
        self._steps, self._ranks, self._windows = steps, ranks, 0
        self._buckets: list[Tensor] = []
        #: The size of the training set, if it has one.
        self.samples: int | None = None

    def on_train_start(self, fitter: Fitter, module: FitModule) -> None:
        self.samples = size_of(getattr(fitter.train_dataloader, "dataset", None))
        fitter.val_check_interval = 2**62
        if self._ranks > 1:  # DDP sends gradients from a copy
            self._buckets = [torch.zeros_like(p) for p in module.parameters() if p.requires_grad]

    def on_train_batch_start(
        self, fitter: Fitter, module: FitModule, batch: Any, batch_idx: int
    ) -> None:
        last = self._windows + 1 == self._steps or fitter.is_last_batch
        if last or fitter.global_step + 1 == fitter.max_steps:
            fitter.val_check_interval = 1

    def on_window_end(self, fitter: Fitter, module: FitModule) -> None:
        self._windows += 1
        if fitter.val_check_interval == 1 and not fitter.num_val_batches:
            raise _Enough

    def on_validation_batch_end(
        self,
        fitter: Fitter,
        module: FitModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        lengths = fitter.num_val_batches
        if dataloader_idx == len(lengths) - 1 and batch_idx + 1 >= lengths[-1]:
            raise _Enough

    def on_validation_epoch_end(self, fitter: Fitter, module: FitModule) -> None:
        raise _Enough  # the last loader was a short stream

    def on_exception(self, fitter: Fitter, module: FitModule, exception: BaseException) -> None:
        self._buckets = []


def _resized(loader: "DataLoader[Any]", size: int) -> "DataLoader[Any]":
    streamed = isinstance(loader.dataset, IterableDataset)
    kept = ["drop_last", "collate_fn", *([] if streamed else ["sampler"])]
    batching = {name: getattr(loader, name) for name in kept}
    return rebuild(loader, loader.dataset, batch_size=size, **batching)
