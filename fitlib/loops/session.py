"""What every call of the Fitter does before and after its loop."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import torch

from fitlib.bases.hooks import DataHooks
from fitlib.bases.modules import ModuleBase
from fitlib.callback import Checkpoint
from fitlib.checkpoint import base_weights, folders, restarts, restore, stopping
from fitlib.checkpoint.credentials import remember_from
from fitlib.checkpoint.finding import load_requested
from fitlib.logger import Logger
from fitlib.loops import loaders, logs
from fitlib.process import seeds
from fitlib.process.console import forgiving, say, warn
from fitlib.progress import Progress
from fitlib.recording.parameters import without_credentials
from fitlib.run_folder.folder import RunFolder
from fitlib.state import foreign
from fitlib.state.hooks import overrides
from fitlib.state.run import Run
from fitlib_strategies import Strategy
from fitlib_strategies.io.storage import Location
from fitlib_strategies.ranks import acting_as
from fitlib_strategies.secrets import scrub_error


@contextlib.contextmanager
def running(run: Run) -> Iterator[contextlib.ExitStack]:
    """However the call ends, finish the checkpoints, close the loggers and stop the workers.

    What is put on the stack that it yields ends with the call.
    """
    run.state.status, run.metrics.group = "running", run.strategy.data_group
    outcome = "failed"
    cleanup = contextlib.ExitStack()  # each of its parts runs, even if another one fails
    cleanup.enter_context(foreign.adapter.serving(run))
    remember_from(run.module, run.datamodule, run.settings, *run.callbacks, *run.loggers)
    cleanup.enter_context(forgiving())
    cleanup.enter_context(acting_as(run.strategy.group.rank))
    cleanup.callback(folders.free, run)
    cleanup.enter_context(logs.listening(run))
    try:
        with _torch_flags(run), contextlib.ExitStack() as stack:
            yield stack
        restarts.note_end(run)
        run.hooks.call("teardown", run.state.fn)
        run.strategy.checkpoint_io.teardown()
        folders.free(run, logs=False)
        run.strategy.barrier("the end of the call")  # rank 0's files are there for all to read
        run.state.status, outcome = "finished", "success"
    except BaseException as error:
        run.state.status = "interrupted"
        scrub_error(error)
        _on_exception(run, error)
        if isinstance(error, KeyboardInterrupt) or run.requests.agreed_signal:
            outcome = "interrupted"
        raise
    finally:
        with cleanup:
            cleanup.callback(_hand_back, run)
            cleanup.callback(logs.finish, run, outcome, sys.exception())
            cleanup.callback(run.strategy.checkpoint_io.teardown)
            cleanup.callback(loaders.close_feeds, run)
            for graphs in run.graphs.values():  # they hold memory on the device
                cleanup.callback(graphs.release)
            run.steps, run.loggers_wait = {}, False
            run.state.stage = run.optimization = run.metrics.epoch = run.metrics.batch = None


def prepare(run: Run, ckpt_path: Location | None, weights_only: bool) -> dict[str, Any] | None:
    """Prepare the data, the seed and the loggers, and return the checkpoint to start from."""
    # Here, on each rank, since pickling the run for a spawned one drops these links.
    run.module._run = run
    if run.datamodule is not None:
        run.datamodule.fitter = run.fitter
    prepare_data(run.strategy, run.datamodule, run.module)

    checkpoint = load_requested(run, restarts.rejoin(run, ckpt_path), weights_only)
    if run.memory is not None and checkpoint is not None:  # a second fit, restarted
        run.progress, run.data.earlier = Progress(), None
    elif run.memory is not None:
        checkpoint = restore.as_opened(run, run.memory)
    resumed = run.memory = None
    if run.state.fn == "fit" and checkpoint is not None:
        checkpoint = restore.for_this_rank(run, checkpoint)
        resumed = checkpoint["fitlib"]
    _share_seed(run, resumed)
    if resumed is not None and not restarts.is_repeat(run):
        _choose_logs(run, resumed)
    if run.state.fn != "predict" and not run.loggers_wait:
        progress = resumed and resumed["progress"]  # a converted checkpoint gets its own later
        logs.start(run, progress["windows"] if progress else 0)
    folders.settle(run)
    restarts.note_start(run)
    return checkpoint


def open_logs(run: Run, trains: bool) -> None:
    """Open loggers that have waited, unless their run has finished and would only be rewritten."""
    if not run.loggers_wait or restarts.is_repeat(run):
        return
    group = run.strategy.group
    statuses = (RunFolder(str(logger.log_dir)).status() for logger in run.loggers)
    if trains or group.broadcast(group.rank == 0 and set(statuses) != {"finished"}, "the logs"):
        run.loggers_wait = False
        logs.start(run, run.progress.windows)
        log_hyperparameters(run)


def prepare_data(strategy: Strategy, *owners: DataHooks | None) -> None:
    """Call that hook on one rank of each machine, or on one in all, while the others wait."""
    group = strategy.group
    for owner in owners:
        if owner is not None and overrides(owner, "prepare_data"):
            if (group.local_rank if owner.prepare_data_per_node else group.rank) == 0:
                owner.prepare_data()
            strategy.barrier("prepare_data")


def set_up(run: Run, checkpoint: dict[str, Any] | None) -> None:
    """Bring the module to its device, with the checkpoint's weights."""
    module = run.module
    run.hooks.call("setup", run.state.fn)
    if overrides(module, "configure_model"):
        with run.strategy.building(module):
            module.configure_model()
    if checkpoint is not None:
        module.on_load_checkpoint(checkpoint)
    base_weights.note(run, checkpoint)
    for each in module.modules():
        if isinstance(each, ModuleBase):
            each._run = run  # a FitModule inside another may log too
    run.strategy.precision_plugin.adapt(module, run.strategy.root_device)
    run.strategy.setup_module(module)
    if checkpoint is not None:
        restore.weights_and_datamodule(run, checkpoint)
    restarts.note_shelves(run)


def split_streams(run: Run) -> None:
    """Give each data rank a random stream of its own. Rank 0 goes on with the one that all had."""
    if (rank := run.strategy.data_group.rank) > 0:
        seed = seeds.derive(_draw_seed(), rank)
        seeds.seed_host(seed)
        torch.manual_seed(seed)


def log_hyperparameters(run: Run) -> None:
    """Where the data module has another value under one of the module's names, log both."""
    data, own = (
        dict(each.hparams) if each is not None and each._log_hyperparams else {}
        for each in (run.datamodule, run.module)
    )
    clashing = [name for name in data if name in own and repr(data[name]) != repr(own[name])]
    values = data | own | {f"datamodule.{name}": data[name] for name in clashing}
    for logger in run.writing_loggers:
        if values:
            logger.log_hyperparams(without_credentials(values))
        logger.log_graph(run.module)


def _choose_logs(run: Run, resumed: dict[str, Any]) -> None:
    """Loggers that go on in the run's own folder wait, so that a refused resume leaves no trace."""

    def own_folder(logger: Logger) -> str | None:
        if not hasattr(logger, "continue_in") or (path := logger.log_dir) is None:
            return None  # only a Tracker opens by itself if a hook uses it
        is_own = run.ckpt_path is None or RunFolder.at(path).is_source_of({"fitlib": resumed})
        return path if is_own else None

    restore.loggers(run, resumed)
    group = run.strategy.group
    folders = group.broadcast(list(map(own_folder, run.writing_loggers)), "the loggers' run")
    run.loggers_wait = bool(folders) and all(folders)
    if run.loggers_wait and group.rank > 0:
        for logger, folder in zip(run.loggers, folders, strict=False):
            getattr(logger, "continue_in", bool)(folder)


def _hand_back(run: Run) -> None:
    with stopping.settling(run):
        run.strategy.teardown(run.module)
    run.strategy.precision_plugin.release()


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _share_seed(run: Run, resumed: dict[str, Any] | None) -> None:
    """Start all ranks, and any restart, from one state, so that `random_split` agrees."""
    group = run.strategy.group
    if resumed is not None:
        seeds.restore(resumed["random_at_setup"])
    elif group.size > 1:
        seeds.restore(group.broadcast(seeds.capture(), "the seed"))
    if run.state.fn == "fit":
        run.training.random_at = {"setup": seeds.capture()}
        run.seed = torch.initial_seed() if resumed is None else resumed["seed"]
    else:
        run.seed = _draw_seed()  # another for each call, as test-time augmentation needs


def _on_exception(run: Run, error: BaseException) -> None:
    if run.requests.agreed_signal is not None:
        saves = any(isinstance(callback, Checkpoint) for callback in run.callbacks)
        note = "" if saves else " Checkpointing is off, so nothing is saved."
        say(
            f"Got {signal.Signals(run.requests.agreed_signal).name}, and stopped at step "
            f"{run.progress.global_step}.{note}"
        )
        run.hooks.call("on_exception", error)
        run.strategy.checkpoint_io.teardown()
        folders.free(run, logs=False)
        run.strategy.barrier("the last checkpoint")
        return
    run.strategy.group.abandon(error)
    for key, hook in run.hooks.receivers["on_exception"].items():
        try:
            hook(error)
        except Exception as second:  # the first error is the one to report
            warn(f"on_exception of {key} failed too: {second}")


@contextlib.contextmanager
def _torch_flags(run: Run) -> Iterator[None]:
    """Apply `deterministic`, `benchmark` and `detect_anomaly` for the length of the call."""
    settings, cudnn = run.settings, torch.backends.cudnn
    with contextlib.ExitStack() as undo:
        if settings.deterministic is not None:
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            warn_only = settings.deterministic == "warn"
            torch.use_deterministic_algorithms(bool(settings.deterministic), warn_only=warn_only)
        if settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if settings.benchmark is not None or settings.deterministic:
            undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = bool(settings.benchmark)
        if settings.detect_anomaly:
            undo.enter_context(torch.autograd.set_detect_anomaly(True))
        yield
