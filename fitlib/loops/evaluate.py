"""The one loop that validates, tests and predicts."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from fitlib.data.feed import Batch, Feed, require_one_order
from fitlib.data.sources import empty_loader
from fitlib.data.window import in_loader_order, next_window
from fitlib.loops import loaders, uneven
from fitlib.loops.batches import bind_step, bind_transfer
from fitlib.loops.compiled import compiled_step
from fitlib.loops.gathering import names_used
from fitlib.loops.side_effects import as_filler
from fitlib.loops.splitting import evaluate_in_parts, require_retries
from fitlib.metrics.stages import SetAside
from fitlib.process import seeds
from fitlib.process.console import note
from fitlib.process.snapshot import reach
from fitlib.state.run import Run
from fitlib_strategies import RankError
from fitlib_strategies.nested import alone, map_tensors
from fitlib_strategies.reading import read_tensors

#: For each stage, its kind of data and the word in its hooks' names.
STAGES = {
    "sanity_check": ("val", "validation"),
    "validate": ("val", "validation"),
    "test": ("test", "test"),
    "predict": ("predict", "predict"),
}
#: Unread values take memory, so they are read after this many batches at the latest.
_MOST_ROWS = 100
#: Names of calls that the other ranks would wait in, if one left a hook early.
_COLLECTIVES = {"all_gather", "all_gather_object", "all_reduce", "barrier", "broadcast", "compute"}
_COLLECTIVES |= {"distributed", "dist", "strategy"}


def evaluate(
    run: Run, stage: str, finish: Callable[[], None] | None = None, collect: bool = False
) -> list[Any]:
    """Run a stage's loaders, and return each one's metrics, or with `collect` its outputs.

    `finish` takes the place of calling the stage's last hook.
    """
    word, hooks, metrics = STAGES[stage][1], run.hooks, run.metrics
    feeds = loaders.feeds(run, STAGES[stage][0])
    with _in_stage(run, stage, word), _without_gradients(run):
        others = SetAside(run.module, word, training=metrics.epoch)
        with _own_stream(run), metrics.evaluating(log=stage != "predict"):
            try:
                results = _run_epoch(run, stage, feeds, others, collect)
            finally:
                if metrics.epoch is not None:
                    metrics.epoch.reset_objects()
                others.end(trial=stage == "sanity_check")
        with metrics.closed():
            finish() if finish is not None else hooks.call(f"on_{word}_end")
    return results


def set_modes(module: torch.nn.Module, in_eval: Container[str]) -> None:
    """Put the layers of these names in eval mode, and all others in train mode."""
    for name, layer in module.named_modules():  # parents first, through overrides of `train`
        if layer.training == (name in in_eval):
            layer.train(name not in in_eval)


def _run_epoch(
    run: Run, stage: str, feeds: list[Feed], others: SetAside, collect: bool
) -> list[Any]:
    word, hooks, metrics, epoch = STAGES[stage][1], run.hooks, run.metrics, run.metrics.epoch
    hooks.call(f"on_{word}_start")
    hooks.call(f"on_{word}_epoch_start")
    others.before_steps()
    outputs = []
    for loader_idx, feed in enumerate(feeds):
        metrics.loader_idx = loader_idx if len(feeds) > 1 else None
        outputs.append(_run_loader(run, stage, feed, loader_idx, collect))
        if epoch is not None:
            epoch.end_loader(loader_idx)
    metrics.batch = metrics.loader_idx = None
    others.after_steps(epoch, metrics.group)
    if epoch is None:
        hooks.call(f"on_{word}_epoch_end")
        return outputs

    metrics.read_epoch(run.module)
    if all(epoch.samples[loader_idx] for loader_idx in range(len(feeds))):
        hooks.call(f"on_{word}_epoch_end")
    else:
        _close_without_data(run, f"on_{word}_epoch_end")
    meters = metrics.read_epoch(run.module)
    if stage != "sanity_check":
        run.write_log(meters, max(run.progress.windows - 1, 0))
    return [epoch.of_loader(meters, loader_idx) for loader_idx in range(len(feeds))]


def _run_loader(run: Run, stage: str, feed: Feed, loader_idx: int, collect: bool) -> list[Any]:
    (kind, word), hook, metrics = STAGES[stage], uneven.bind_batch_hooks(run), run.metrics
    name, several = loaders.STEPS[kind], len(run.data.feeds[kind]) > 1
    taken = bind_step(run, name, ["batch", "batch_idx", "dataloader_idx"], optional=not several)
    step, transfer, group = _step(run, name), bind_transfer(run), run.strategy.data_group
    batch_start, batch_end = f"on_{word}_batch_start", f"on_{word}_batch_end"
    collected: list[Any] = []
    rows: list[Any] = []

    feed.begin(run.progress.epoch)
    for batch_idx in itertools.count():
        window = next_window(feed, 1, Batch.samples, run.lockstep)
        if batch_idx == 0 and not window.round_weights:
            raise empty_loader(feed.options.name)
        run.apart = run.apart or any(ranks < group.size for ranks in window.round_ranks)
        for batch in window.batches:
            metrics.batch = batch
            if not batch.filler:
                metrics.count_samples()
            with as_filler(run) if batch.filler else contextlib.nullcontext():
                arguments = (transfer(batch.data, loader_idx), batch_idx, loader_idx)
                hook(batch_start, *arguments)
                outputs = step(*arguments[:taken])
                hook(batch_end, outputs, *arguments)
            if collect and not batch.filler:
                collected.append(map_tensors(read_tensors(outputs), alone))
        if window.round_weights:
            rows.append(metrics.steps)
            metrics.steps = {}
        if window.last or len(rows) == min(run.settings.log_every_n_steps, _MOST_ROWS):
            _log_rows(run, stage, rows)
        if window.last:
            break
    require_one_order(feed.options, group.gather(feed.mark(), "a loader's end"))
    if run.apart:
        uneven.meet_again(run)
    return in_loader_order(group.gather(collected, "the predictions")) if collect else []


def _close_without_data(run: Run, name: str) -> None:
    """Call an epoch's last hook on a rank that has had no batch, and so has no outputs to join.

    A fault that has another cause shows on the ranks that have had batches.
    """
    for key, hook in run.hooks.receivers[name].items():
        try:
            hook()
        except (ArithmeticError, LookupError, RuntimeError, ValueError) as error:
            used = names_used(run.module, getattr(run.module, name)) if key == "module" else None
            if used is None or used & _COLLECTIVES or isinstance(error, RankError):
                error.add_note(
                    f"Rank {run.strategy.group.rank} has had no batch of some loader. Let {name} "
                    "cope with empty lists, or lower the batch size until every rank gets one."
                )
                raise
            note(f"{name} ended early, as this rank has had no batch: {error!r}")


def _step(run: Run, name: str) -> Callable[..., Any]:
    if name not in run.steps:
        step: Callable[..., Any]
        step = functools.partial(run.strategy.run_step, compiled_step(run, name))
        if run.settings.on_out_of_memory == "split":
            require_retries(run)
            step = functools.partial(evaluate_in_parts, run, step)
        if run.settings.cuda_graph:
            from fitlib.loops.graphed import captured_evaluation

            step = captured_evaluation(run, name, step)
        run.steps[name] = step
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


@contextlib.contextmanager
def _own_stream(run: Run) -> Iterator[None]:
    """Within a `fit`, draw from a random stream apart, which leaves that of training as it is."""
    if run.state.fn != "fit":
        yield
        return
    private = seeds.PrivateGenerators(*reach(run.module).values())
    states = private.capture()
    with seeds.preserved(run.strategy):
        rank, batches = run.strategy.data_group.rank, run.progress.total_batches
        seeds.seed_host(seed := seeds.derive(run.seed, "validation", batches, rank))
        if run.strategy.root_device.type != "cpu":
            torch.manual_seed(seed)
        yield
    private.restore(states)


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
