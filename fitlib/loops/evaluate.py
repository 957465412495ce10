"""The one loop that validates, tests and predicts."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fitlib.data.feed import Batch, Feed, require_one_order
from fitlib.data.sources import empty_loader
from fitlib.data.window import in_loader_order, next_window, warn_if_ranks_read_the_same
from fitlib.loops import loaders
from fitlib.loops.batches import bind_step, bind_transfer, discarding_side_effects
from fitlib.loops.compiled import compiled_step
from fitlib.loops.graphed import captured_evaluation
from fitlib.metrics.meter import Meter
from fitlib.state.run import Run
from fitlib_strategies.reading import read_tensors

__all__ = ["evaluate"]

#: For each stage, its kind of data and the word in its hooks' names.
STAGES = {
    "sanity_check": ("val", "validation"),
    "validate": ("val", "validation"),
    "test": ("test", "test"),
    "predict": ("predict", "predict"),
}


def evaluate(
    run: Run, stage: str, finish: Callable[[], None] | None = None, collect: bool = False
) -> list[Any]:
    """Run a stage's loaders, and return each one's metrics, or with `collect` its outputs.

    `finish` takes the place of calling the stage's last hook.
    """
    kind, word = STAGES[stage]
    feeds, hooks, metrics = loaders.feeds(run, kind), run.hooks, run.metrics
    results: list[Any] = []
    with _in_stage(run, stage, word), _without_gradients(run):
        with metrics.evaluating(log=stage != "predict"):
            hooks.call(f"on_{word}_start")
            hooks.call(f"on_{word}_epoch_start")
            for loader_idx, feed in enumerate(feeds):
                metrics.suffix = f"/dataloader_idx_{loader_idx}" if len(feeds) > 1 else ""
                results.append(_run_loader(run, stage, feed, loader_idx, collect))
            metrics.batch, metrics.suffix = None, ""
            if (epoch := metrics.epoch) is not None:
                metrics.read_epoch(run.module)
            hooks.call(f"on_{word}_epoch_end")
            if epoch is not None:
                meters = metrics.read_epoch(run.module)
                results = [_of_loader(meters, loader_idx) for loader_idx in range(len(feeds))]
                if stage != "sanity_check":
                    run.write_log(meters, max(run.progress.windows - 1, 0))
                with torch.inference_mode(False):
                    epoch.reset_objects()
        with metrics.closed():
            finish() if finish is not None else hooks.call(f"on_{word}_end")
    return results


def _run_loader(run: Run, stage: str, feed: Feed, loader_idx: int, collect: bool) -> list[Any]:
    (kind, word), hooks, metrics = STAGES[stage], run.hooks, run.metrics
    name, several = loaders.STEPS[kind], len(run.data.feeds[kind]) > 1
    taken = bind_step(run, name, ["batch", "batch_idx", "dataloader_idx"], optional=not several)
    step, transfer, group = _step(run, name), bind_transfer(run), run.strategy.data_group
    batch_start, batch_end = f"on_{word}_batch_start", f"on_{word}_batch_end"
    collected: list[Any] = []
    rows: list[Any] = []

    feed.begin(run.progress.epoch)
    for batch_idx in itertools.count():
        window = next_window(feed, 1, Batch.samples, run.lockstep)
        if batch_idx == 0:
            if not window.round_weights:
                raise empty_loader(feed.options.name)
            warn_if_ranks_read_the_same(feed)
        for batch in window.batches:
            metrics.batch, data = batch, transfer(batch.data, loader_idx)
            arguments = (data, batch_idx, loader_idx)
            if batch.filler:
                with discarding_side_effects(run):
                    step(*arguments[:taken])
                continue
            hooks.call(batch_start, *arguments)
            outputs = step(*arguments[:taken])
            hooks.call(batch_end, outputs, *arguments)
            if collect:
                collected.append(read_tensors(outputs))
        if window.round_weights:
            rows.append(metrics.steps)
            metrics.steps = {}
        if window.last or len(rows) == run.settings.log_every_n_steps:
            _log_rows(run, stage, rows)
        if window.last:
            break
    require_one_order(feed.options, group.gather(feed.mark(), "a loader's end"))
    return in_loader_order(group.gather(collected, "the predictions")) if collect else []


def _step(run: Run, name: str) -> Callable[..., Any]:
    if name not in run.steps:
        step = functools.partial(run.strategy.run_step, compiled_step(run, name))
        run.steps[name] = captured_evaluation(run, name, step) if run.settings.cuda_graph else step
    return run.steps[name]


def _log_rows(run: Run, stage: str, rows: list[Any]) -> None:
    """Read the values that batches have logged with `on_step`."""
    for meters in run.metrics.read_steps(rows):
        run.metrics.show(meters)
        if stage != "sanity_check":
            step = run.progress.evaluated.get(stage, 0)
            run.progress.evaluated[stage] = step + 1
            run.write_log(meters, step)
    rows.clear()


def _of_loader(meters: dict[str, Meter], loader_idx: int) -> dict[str, float]:
    return {
        name: meter.result()
        for name, meter in meters.items()
        if "/dataloader_idx_" not in name or name.endswith(f"/dataloader_idx_{loader_idx}")
    }


@contextlib.contextmanager
def _in_stage(run: Run, stage: str, word: str) -> Iterator[None]:
    """Switch to eval mode, and afterwards give every submodule the mode that it had."""
    modes = [(module, module.training) for module in run.module.modules()]
    before, run.state.stage = run.state.stage, stage
    try:
        getattr(run.module, f"on_{word}_model_eval")()
        yield
    finally:
        run.state.stage = before
        for module, training in modes:  # parents first, and through any override of `train`
            if module.training != training:
                module.train(training)
    if word != "predict":
        run.hooks.call(f"on_{word}_model_train")


def _without_gradients(run: Run) -> contextlib.AbstractContextManager[Any]:
    # A tensor that validation caches in inference mode could not be used for training.
    # A capture must see the operators inside composite ones, which that mode hides.
    allowed = run.settings.inference_mode and run.strategy.inference_mode
    if allowed and run.state.fn != "fit" and not run.settings.cuda_graph:
        return torch.inference_mode()
    return torch.no_grad()
