"""`fit`, `validate`, `test` and `predict`, as each rank runs them."""

import functools
import itertools
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import LBFGS

from fitlib.bases.modules import ModuleBase
from fitlib.callback import Checkpoint
from fitlib.checkpoint import numbers, replay, restarts, restore, settings, stopping
from fitlib.checkpoint.plain import copy_containers
from fitlib.loops import agenda, agreement, estimate, goodput, loaders, session
from fitlib.loops.automatic import AutomaticOptimization
from fitlib.loops.compiled import compiled_step
from fitlib.loops.evaluate import evaluate, set_modes
from fitlib.loops.going_back import Setback
from fitlib.loops.manual import ManualOptimization
from fitlib.loops.splitting import require_retries, train_in_parts
from fitlib.loops.train import (
    Optimization,
    frozen_on_error,
    limit_at,
    may_stop,
    reason_to_stop,
    train,
)
from fitlib.metrics.epoch import EpochMetrics
from fitlib.process import seeds
from fitlib.process.console import say, some_of, warn
from fitlib.process.signals import exception_for
from fitlib.progress import Progress
from fitlib.state.hooks import callback_keys, overrides
from fitlib.state.optimizers import read_configuration
from fitlib.state.run import Pace, Run
from fitlib_strategies.base import RunFacts
from fitlib_strategies.io.storage import Location
from fitlib_strategies.parameters import parameters_of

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
        session.running(run) as cleanup,
        torch.enable_grad(),
    ):
        checkpoint = session.prepare(run, ckpt_path, weights_only)
        as_loaded = copy_containers(checkpoint)  # hooks may edit the other
        _set_up_training(run, checkpoint, cleanup)
        run.optimization = optimization = _optimization(run)
        if isinstance(optimization, ManualOptimization):
            cleanup.enter_context(optimization.seeing_bare_calls())
        run.hooks.call("on_fit_start")
        session.log_hyperparameters(run)

        if loaders.feeds(run, "train"):
            run.settings.check_window()  # they may have been set since the Fitter was built
            run.strategy.check(_facts(run))
            _start_training(run, checkpoint, as_loaded)
            del checkpoint, as_loaded  # as large as the model and its optimizer together
            trains = _finish_what_was_due(run)
            if trains:
                cleanup.enter_context(goodput.recorded(run))
            restarts.note_loop(run)
            reason = None
            while reason is None:
                try:
                    reason = train(run, optimization)
                except Setback as setback:
                    setback.go_back()
            run.times.compare(run.strategy.group)
            if run.module.automatic_optimization:
                run.module.zero_grad()
            with run.metrics.closed():
                run.hooks.call("on_train_end")
            say(f"Training stopped: {reason}." if trains else f"Nothing was trained: {reason}.")
        else:
            say("Nothing was trained: limit_train_batches is 0.")
        run.state.stage = run.metrics.epoch = None
        run.hooks.call("on_fit_end")
    if run.requests.signal.number:  # it came when all was done and saved, and is owed its status
        raise exception_for(run.requests.signal.number)


def limit_reached(fitted: Run) -> str | None:
    """Name the limit that leaves a `fit` which has finished nothing more to train."""
    if (frozen := fitted.training.frozen) is None or not fitted.state.finished:
        return None
    return limit_at(fitted.settings, frozen.loop["epoch"], frozen.loop["global_step"])


def run_evaluation(
    run: Run, ckpt_path: Location | None, weights_only: bool, collect: bool = False
) -> list[Any]:
    fn = str(run.state.fn)
    with session.running(run):
        if (checkpoint := session.prepare(run, ckpt_path, weights_only)) is not None:
            stopping.keep_weights(run)
        session.set_up(run, checkpoint)
        del checkpoint
        run.strategy.setup_optimizers([], manual=False)
        if fn != "predict":
            session.log_hyperparameters(run)
        if not loaders.feeds(run, DATA[fn]):
            return []
        session.split_streams(run)
        restarts.note_loop(run)
        return evaluate(run, fn, collect=collect)


def _set_up_training(run: Run, checkpoint: dict[str, Any] | None, cleanup: ExitStack) -> None:
    """Set up the module and its optimizers as the first start did, also if they have been used."""
    _leave_eval_mode(run.module)
    if checkpoint is not None:
        state = checkpoint["fitlib"]
        run.training.steps_before = state.get("steps_before", 0)
        if state.get("pace"):
            run.training.earlier_pace = Pace(*state["pace"]), Progress(**state["progress"])
        if run.ckpt_path is None:
            say(f"Going on from the last fit, at step {checkpoint['global_step']}.")
        as_left, edited = numbers.capture(run), numbers.rewind(run)
        cleanup.callback(_put_back_if_refused, run, as_left)
        for key in edited if run.ckpt_path is None else ():
            state["numbers"].pop(key, None)
    numbers.reach(run, "entry")
    session.set_up(run, checkpoint)
    numbers.reach(run, "setup")
    if checkpoint is None:
        _configure_optimizers(run)
        return
    restore.callbacks(run, checkpoint)
    done, run.progress = run.progress, Progress()
    _configure_optimizers(run)
    if run.ckpt_path is None and not restore.has_like_optimizers(run, checkpoint):
        say("The optimizers are not like those of the last fit, so they start anew.")
        checkpoint["optimizer_states"], run.progress = None, done
        run.training.steps_before = done.global_step
        kept = {k: v for k, v in state["numbers"].items() if not k[0].startswith("optimizer ")}
        state["numbers"] = kept
        numbers.put(run, {key: value for key, (value, *_) in kept.items()})
        _configure_optimizers(run)


def _put_back_if_refused(run: Run, as_left: numbers.Numbers) -> None:
    if run.training.frozen is None:
        numbers.go_back(run, as_left)


def _configure_optimizers(run: Run) -> None:
    manual = not run.module.automatic_optimization
    run.training.optimizers, run.training.schedulers = read_configuration(
        run.module.configure_optimizers(), manual
    )


def _leave_eval_mode(module: ModuleBase) -> None:
    """Undo an `eval()` of the whole module, as was made to look at its outputs."""
    before = module._in_eval_before
    if before is not None and not any(layer.training for layer in module.modules()):
        set_modes(module, before)


def _optimization(run: Run) -> Optimization:
    manual = not run.module.automatic_optimization
    scaled = run.strategy.precision_plugin.loss_scale is not None
    if scaled and any(isinstance(optimizer, LBFGS) for optimizer in run.training.optimizers):
        raise ValueError(
            'LBFGS cannot skip an overflow in mid-step, which "16-mixed" needs. '
            'Use precision="bf16-mixed" or "32-true".'
        )
    run.strategy.setup_optimizers(run.training.optimizers, manual)
    run.training.first = settings.describe(run)
    step = compiled_step(run, "training_step")
    optimization = ManualOptimization(run, step) if manual else AutomaticOptimization(run, step)
    if run.settings.on_out_of_memory == "split":
        require_retries(run)
        assert isinstance(optimization, AutomaticOptimization)
        whole = optimization.forward_backward
        optimization.forward_backward = functools.partial(train_in_parts, run, whole)
    if run.settings.cuda_graph:
        from fitlib.loops.graphed import capture_training

        capture_training(run, optimization)
    return optimization


def _facts(run: Run) -> RunFacts:
    loader = run.data.loaders["train"]
    size = getattr(loader, "batch_size", None)
    return RunFacts(
        run.rounds_per_window,
        run.settings.gradient_clip_val,
        run.settings.gradient_clip_algorithm,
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
    if validates := bool(loaders.feeds(run, "val")):
        loaders.validation_interval(run)
    numbers.reach(run, "given")
    run.training.given, run.training.pace = settings.as_given(run), estimate.pace(run)
    if validates and checkpoint is None and run.settings.num_sanity_val_steps:
        _sanity_check(run)
    _warn_of_eval_mode(run)
    if (total := run.settings.batches_per_update or 0) in range(1, run.strategy.data_group.size):
        warn(f"With batches_per_update={total}, only {total} rank(s) get a batch for each update.")
    session.split_streams(run)
    run.state.stage, run.metrics.epoch = "train", EpochMetrics()
    if checkpoint is None:
        replay.start(run)
    else:
        replay.resume(run, checkpoint, as_loaded, lambda: loaders.reload(run))
    agenda.plan(run, "agree")


def _finish_what_was_due(run: Run) -> bool:
    """Work off the agenda that the run starts with, and say whether there is anything to train."""
    progress, due = run.progress, {task.name for task in run.progress.agenda}
    limit = limit_at(run.settings, progress.epoch + ("next_epoch" in due), progress.global_step)
    wish = run.requests.stop or agreement.is_late(run)
    asked = any(run.strategy.group.gather(wish, "the start of training"))
    stops = limit or (may_stop(run) and (asked or run.requests.reason_to_stop))
    session.open_logs(run, trains="validate" in due or not stops)
    with frozen_on_error(run):
        agenda.run_due_tasks(run)
    trains = reason_to_stop(run) is None
    session.open_logs(run, trains)
    while run.postponed and not run.loggers_wait:
        run.postponed.pop(0)()
    if not trains:  # the files hold this state already, or else it is untrained
        savers = [k for k, c in callback_keys(run.callbacks).items() if isinstance(c, Checkpoint)]
        for receivers, key in itertools.product(run.hooks.receivers.values(), savers):
            receivers.pop(key, None)
    return trains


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
