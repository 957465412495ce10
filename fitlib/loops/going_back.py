"""Keep a run's state between two windows in memory, and go back to it while the run is live."""

import dataclasses
from collections.abc import Callable, Collection

from fitlib.checkpoint import contents, numbers, restore
from fitlib.checkpoint.plain import copy_containers, host_copy
from fitlib.data import sources
from fitlib.data.feed import Feed
from fitlib.process import seeds
from fitlib.process.snapshot import Snapshot
from fitlib.state import foreign
from fitlib.state.run import Run


class Setback(BaseException):
    """Raised on all ranks to leave the training loop, which starts again after `go_back`."""

    def __init__(self, go_back: Callable[[], None]) -> None:
        self.go_back = go_back


class KeptState:
    """This rank's part of a checkpoint, on the host. Take it just before a window is fetched."""

    def __init__(self, run: Run) -> None:
        self._run, (feed,) = run, run.data.feeds["train"]
        if feed.epoch != run.progress.epoch:  # so that there is a place in this epoch to seek
            feed.begin(run.progress.epoch)
        self._checkpoint = host_copy(contents.of_this_rank(run))
        self._numbers, self._attributes = numbers.capture(run), Snapshot(run.module)
        self._requests = copy_containers(vars(run.requests))
        del self._requests["agreed_signal"]

    def restore(self, callbacks: Collection[str]) -> None:
        """Go back, with the callbacks of these keys. Data that cannot be read again goes on."""
        run, now, (feed,) = self._run, self._run.progress, self._run.data.feeds["train"]
        # A copy, since an optimizer takes over the tensors that it loads.
        checkpoint = restore.as_opened(run, host_copy(self._checkpoint))
        (mine,), ranks = checkpoint["fitlib"]["ranks"], run.strategy.data_group.size

        self._attributes.restore()
        numbers.go_back(run, self._numbers)
        run.module.on_load_checkpoint(checkpoint)
        restore.weights_and_datamodule(run, checkpoint)
        restore.callbacks(run, checkpoint, only=callbacks)
        restore.progress(run, checkpoint)
        for parameter in run.parameters():
            parameter.grad = None
        restore.optimizers(run, checkpoint)
        for graphs in run.graphs.values():  # they would step the optimizer's old tensors
            graphs.forget_graphs()
        run.metrics.resume(run.module, [mine["metrics"]] * ranks)
        vars(run.requests).update(copy_containers(self._requests))
        run.metrics.batch = run.busy_with = run.training.frozen = None

        run.progress.seconds = now.seconds
        if feed.one_shot or run.settings.restart_epoch_on_resume:
            for name in ("windows", "batches", "total_batches"):
                setattr(run.progress, name, getattr(now, name))
        else:
            _reopened(run, feed).resume(mine["data"] * ranks, run.progress.epoch, anew=False)
        seeds.restore(mine["random"], run.strategy)


def _reopened(run: Run, feed: Feed) -> Feed:
    """Put a new feed of the same loaders in a used one's place, as a second `fit` does."""
    feed.close()
    source = foreign.adapter.loaders(run.data.loaders["train"], "train")
    new = sources.training_feed(source, dataclasses.replace(feed.options, epoch=run.progress.epoch))
    new.limit, new.earlier, feed.earlier = feed.limit, feed, None
    run.data.feeds["train"] = [new]
    return new
