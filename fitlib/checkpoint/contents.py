"""Put a run's state into a checkpoint. Nothing here may change the run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from fitlib.callback import Checkpoint
from fitlib.checkpoint.opening import FORMAT_VERSION, HYPERPARAMETERS
from fitlib.checkpoint.plain import pack, snapshot
from fitlib.process import seeds
from fitlib.process.console import warn
from fitlib.state.hooks import callback_keys
from fitlib.state.run import Run
from fitlib_strategies.launch.cluster import precompiling
from fitlib_strategies.nested import move_to_device

__all__ = ["freeze", "save", "write_waiting"]


def save(run: Run, paths: Sequence[str], weights_only: bool, storage_options: Any) -> None:
    """Write a checkpoint now, or as soon as the window or validation under way has ended."""
    if precompiling():
        return
    request = (list(paths), weights_only, storage_options)
    running = run.state.status == "running"
    if run.busy_with is not None and running:
        run.requests.saves.append(request)
        # The weights are final here, and the caller may expect a file. The exact one replaces it.
        if run.busy_with != "window" and run.strategy.group.size == 1:
            _write(run, *request, exact=run.busy_with == "window end")
    else:
        _write(run, *request, exact=run.busy_with in (None, "window end"))
    if not running:
        run.strategy.checkpoint_io.teardown()
        if run.state.status == "finished":
            run.strategy.barrier("a checkpoint")


def write_waiting(run: Run) -> None:
    """Write what any rank has asked for in the meantime."""
    ranks = run.strategy.group.gather(run.requests.saves, "a checkpoint")
    requests, run.requests.saves = [request for asked in ranks for request in asked], []
    for position, request in enumerate(requests):
        if request not in requests[:position]:
            _write(run, *request, exact=True)


def freeze(run: Run) -> None:
    """Fix the loop's part of all later checkpoints, now that the loop stops."""
    frozen: dict[str, Any] = {"fitlib": _loop_state(run)}
    if run.progress.in_epoch:
        frozen |= _counters(run) | _small_state(run)
        frozen["param_groups"] = [param_group_settings(each) for each in run.training.optimizers]
    run.training.frozen = snapshot(frozen)


def param_group_settings(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def _write(
    run: Run, paths: list[str], weights_only: bool, storage_options: Any, exact: bool
) -> None:
    alone = run.state.status == "interrupted" and run.requests.agreed_signal is None
    if alone and run.strategy.group.size > 1:
        raise RuntimeError("After an error the ranks are not in step, so nothing can be saved.")
    run.training.nonfinite.check(run.strategy.group)
    with seeds.preserved(run.strategy):  # whatever the hooks draw
        checkpoint = _assemble(run, weights_only, exact)
    checkpoint = run.strategy.store_shards(checkpoint, paths, weights_only, storage_options)
    if run.strategy.group.rank == 0:
        for logger in run.loggers if run.state.status != "finished" else ():
            logger.save()
        packed = {key: _packed(key, value) for key, value in checkpoint.items()}
        run.strategy.checkpoint_io.save_copies(packed, paths, storage_options)


def _assemble(run: Run, weights_only: bool, exact: bool) -> dict[str, Any]:
    module, strategy = run.module, run.strategy
    checkpoint: dict[str, Any] = {"fitlib": {"format_version": FORMAT_VERSION}, **_counters(run)}
    resumable = not weights_only and (run.training.frozen is not None or "train" in run.data.feeds)
    if resumable:  # first, while the random state is still the run's
        checkpoint["fitlib"] = _loop_state(run) if run.training.frozen is None else {}
        checkpoint["optimizer_states"] = [
            strategy.optimizer_state(o) for o in run.training.optimizers
        ]
        checkpoint |= _small_state(run)
        _apply_frozen(run, checkpoint)
        checkpoint["fitlib"] = checkpoint["fitlib"] | {
            "exact": exact or run.training.frozen is not None
        }
        if not module.automatic_optimization:  # the user may be accumulating across windows
            checkpoint["fitlib"]["gradients"] = strategy.gradient_state(module)
    checkpoint["state_dict"] = strategy.module_state(module)
    for prefix, owner in (("", module), ("datamodule_", run.datamodule)):
        if owner is not None and owner.hparams:
            checkpoint[f"{prefix}hyper_parameters"] = dict(owner.hparams)
        if owner is not None and owner._hparams_name is not None:
            checkpoint[f"{prefix}hparams_name"] = owner._hparams_name
    run.hooks.call("on_save_checkpoint", checkpoint)
    return checkpoint


def _counters(run: Run) -> dict[str, Any]:
    return {"epoch": run.progress.epoch, "global_step": run.progress.global_step}


def _small_state(run: Run) -> dict[str, Any]:
    callbacks = {key: each.state_dict() for key, each in callback_keys(run.callbacks).items()}
    state = {
        "lr_schedulers": [config.scheduler.state_dict() for config in run.training.schedulers],
        "callbacks": {key: value for key, value in callbacks.items() if value},
    }
    for part in (run.strategy.precision_plugin, run.datamodule):
        if part is not None and (own := part.state_dict()):
            state[type(part).__qualname__] = own
    return state


def _loop_state(run: Run) -> dict[str, Any]:
    mine = {
        "random": seeds.capture(run.strategy),
        "random_at_epoch": run.training.random_at.get("epoch"),
        "data": [feed.state_dict() for feed in run.data.feeds["train"]],
        "metrics": run.metrics.state_dict(run.module),
    }
    agenda = [tuple(task) for task in run.progress.agenda]
    return {
        "format_version": FORMAT_VERSION,
        "progress": dataclasses.asdict(run.progress) | {"agenda": agenda},
        "seed": run.seed,
        "random_at_setup": run.training.random_at["setup"],
        "loggers": [(type(each).__qualname__, each.state_dict()) for each in run.writing_loggers],
        "ranks": run.strategy.data_group.gather(
            move_to_device(mine, torch.device("cpu")), "a checkpoint"
        ),
    }


def _apply_frozen(run: Run, checkpoint: dict[str, Any]) -> None:
    frozen, live = dict(run.training.frozen or {}), checkpoint["callbacks"]
    for state, groups in zip(
        checkpoint["optimizer_states"], frozen.pop("param_groups", ()), strict=False
    ):
        pairs = zip(state["param_groups"], groups, strict=False)
        state["param_groups"] = [now | then for now, then in pairs]
    checkpoint |= frozen
    # These describe files, which the closing hooks have really written or removed.
    savers = {k for k, each in callback_keys(run.callbacks).items() if isinstance(each, Checkpoint)}
    checkpoint["callbacks"] = checkpoint["callbacks"] | {k: live[k] for k in savers & live.keys()}


def _packed(key: str, value: Any) -> Any:
    def complain(thing: Any) -> None:
        if key not in HYPERPARAMETERS and not (key == "lr_schedulers" and callable(thing)):
            warn(
                f'checkpoint["{key}"] holds a {type(thing).__qualname__} object, so resuming will '
                "need weights_only=False, and the object must be picklable. Save plain values, "
                "arrays and tensors instead."
            )

    return pack(value, complain)
