"""`fit`, `validate`, `test` and `predict`, as each rank runs them."""

import dataclasses
from typing import Any

import torch
from torch.optim import LBFGS

from fitlib.bases.modules import ModuleBase
from fitlib.checkpoint import restore
from fitlib.loops import agenda, loaders
from fitlib.loops.automatic import AutomaticOptimization
from fitlib.loops.compiled import compiled_step
from fitlib.loops.evaluate import evaluate
from fitlib.loops.graphed import capture_training
from fitlib.loops.manual import ManualOptimization
from fitlib.loops.session import log_hyperparameters, prepare, session, set_up, split_streams
from fitlib.loops.train import Optimization, reason_to_stop, train
from fitlib.metrics.epoch import EpochMetrics
from fitlib.process import seeds
from fitlib.process.console import say, some_of, warn
from fitlib.process.signals import exception_for
from fitlib.progress import Progress
from fitlib.state.hooks import overrides
from fitlib.state.optimizers import read_configuration
from fitlib.state.run import Run
from fitlib_strategies.base import RunFacts
from fitlib_strategies.io.storage import Location
from fitlib_strategies.parameters import parameters_of

__all__ = ["check_methods", "run_evaluation", "run_fit"]

DATA = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


def check_methods(run: Run, fn: str) -> None:
    """Say what the module lacks for this call, before any work is done."""
    kind, title = DATA[fn], type(run.module).__name__
    needed = [loaders.STEPS[kind], *(["configure_optimizers"] if fn == "fit" else [])]
    if fn == "predict" and overrides(run.module, "forward"):
        needed = []
    for name in needed:
        if not overrides(run.module, name):
            arguments = "self, batch, batch_idx" if name.endswith("_step") else "self"
            raise TypeError(f"{title} has no {name}, which {fn} needs. Define {name}({arguments}).")
    if not loaders.has_data(run, kind):
        raise ValueError(
            f"{fn} has no data. Pass a loader, as in {fn}(module, loader), or define "
            f"{kind}_dataloader() on {title} or on a FitDataModule."
        )


def run_fit(run: Run, ckpt_path: Location | None, weights_only: bool) -> None:
    with (
        run.requests.signal.listening(run.strategy.group.local_rank == 0),
        session(run) as cleanup,
        torch.enable_grad(),
    ):
        run.progress = _counting_on(run.progress if ckpt_path is None else Progress())
        _leave_eval_mode(run.module)
        checkpoint = prepare(run, ckpt_path, weights_only)
        as_loaded = restore.copy_containers(checkpoint)  # hooks may edit the other
        set_up(run, checkpoint)
        if checkpoint is not None:
            restore.callbacks(run, checkpoint)
        run.optimization = optimization = _set_up_optimizers(run)
        if isinstance(optimization, ManualOptimization):
            cleanup.enter_context(optimization.seeing_bare_calls())
        run.hooks.call("on_fit_start")
        log_hyperparameters(run)

        if loaders.feeds(run, "train"):
            run.strategy.check(_facts(run))
            if loaders.feeds(run, "val"):
                loaders.validation_interval(run)
                if checkpoint is None and run.settings.num_sanity_val_steps:
                    _sanity_check(run)
            _start_training(run, checkpoint, as_loaded)
            del checkpoint, as_loaded  # as large as the model and its optimizer together
            reason = train(run, optimization)
            if run.module.automatic_optimization:
                run.module.zero_grad()
            with run.metrics.closed():
                run.hooks.call("on_train_end")
            say(f"Training stopped: {reason}.")
        run.state.stage = run.metrics.epoch = None
        run.hooks.call("on_fit_end")
    if run.requests.signal.number:  # it came when all was done and saved, and is owed its status
        raise exception_for(run.requests.signal.number)


def run_evaluation(
    run: Run, ckpt_path: Location | None, weights_only: bool, collect: bool = False
) -> list[Any]:
    fn = str(run.state.fn)
    with session(run):
        set_up(run, prepare(run, ckpt_path, weights_only))
        run.strategy.setup_optimizers([], manual=False)
        if fn != "predict":
            log_hyperparameters(run)
        if not loaders.feeds(run, DATA[fn]):
            return []
        split_streams(run)
        return evaluate(run, fn, collect=collect)


def _counting_on(done: Progress) -> Progress:
    """A second `fit` counts on from the first. An epoch that was interrupted begins again."""
    anew: dict[str, Any] = {"batches": 0, "in_epoch": False, "data_ended": False, "agenda": []}
    return dataclasses.replace(done, **anew, loaded_in_epoch=done.epoch, scores_seen={})


def _leave_eval_mode(module: ModuleBase) -> None:
    """Undo an `eval()` of the whole module, as was made to look at its outputs."""
    if (before := module._in_eval_before) is not None and not any(
        m.training for m in module.modules()
    ):
        for (
            name,
            layer,
        ) in module.named_modules():  # parents first, and through overrides of `train`
            if layer.training == (name in before):
                layer.train(name not in before)


def _set_up_optimizers(run: Run) -> Optimization:
    manual = not run.module.automatic_optimization
    run.training.optimizers, run.training.schedulers = read_configuration(
        run.module.configure_optimizers(), manual
    )
    scaled = run.strategy.precision_plugin.loss_scale is not None
    if scaled and any(isinstance(optimizer, LBFGS) for optimizer in run.training.optimizers):
        raise ValueError(
            'LBFGS cannot skip an overflow in mid-step, which "16-mixed" needs. '
            'Use precision="bf16-mixed" or "32-true".'
        )
    run.strategy.setup_optimizers(run.training.optimizers, manual)
    step = compiled_step(run, "training_step")
    optimization = ManualOptimization(run, step) if manual else AutomaticOptimization(run, step)
    if run.settings.cuda_graph:
        capture_training(run, optimization)
    return optimization


def _facts(run: Run) -> RunFacts:
    settings, loader = run.settings, run.data.loaders["train"]
    size = getattr(loader, "batch_size", None)
    return RunFacts(
        settings.accumulate_grad_batches,
        settings.gradient_clip_val,
        settings.gradient_clip_algorithm,
        batch_sizes=[] if size is None else [size],
    )


def _sanity_check(run: Run) -> None:
    """Validate on a few batches, and leave no trace in the metrics or the random stream."""
    feeds, steps = run.data.feeds["val"], run.settings.num_sanity_val_steps
    limits = [feed.limit for feed in feeds]
    for feed in feeds if steps > 0 else ():
        feed.limit = min(steps, feed.limit or steps)
    with seeds.preserved(run.strategy):
        run.state.stage = "sanity_check"
        run.hooks.call("on_sanity_check_start")
        evaluate(run, "sanity_check")
        run.hooks.call("on_sanity_check_end")
    run.metrics.clear()
    for feed, limit in zip(feeds, limits, strict=True):
        feed.limit = limit


def _start_training(run: Run, checkpoint: dict[str, Any] | None, as_loaded: Any) -> None:
    _warn_of_eval_mode(run)
    split_streams(run)
    run.state.stage, run.metrics.epoch = "train", EpochMetrics()
    if checkpoint is None:
        if run.progress.windows and reason_to_stop(run):
            warn(
                f"This Fitter has trained before, and {reason_to_stop(run)}. "
                "Raise the limit, or build a new Fitter."
            )
        run.hooks.call("on_train_start")
    else:
        restore.training(run, checkpoint, as_loaded, lambda: loaders.reload(run))
    agenda.plan(run, "agree")


def _warn_of_eval_mode(run: Run) -> None:
    trained = {p for p in parameters_of(*run.training.optimizers) if p.requires_grad}
    names = [
        name or type(module).__name__
        for name, module in run.module.named_modules()
        if not module.training and any(p in trained for p in module.parameters(recurse=False))
    ]
    if names:
        shown = some_of(names, 3)
        warn(
            f"Training starts with trainable modules in eval mode: {shown}. Dropout and batch norm "
            "will not train there. Call .train() on them, or freeze them if it is meant."
        )
