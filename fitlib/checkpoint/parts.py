"""Gather the parts of a checkpoint from a run and its ranks. Nothing here changes the run."""

import dataclasses
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from fitlib.checkpoint import numbers, settings
from fitlib.checkpoint.opening import FORMAT_VERSION
from fitlib.checkpoint.plain import ABSENT, Path, fingerprint, host_copy, pack, unpack
from fitlib.process import seeds
from fitlib.state.hooks import callback_keys
from fitlib.state.run import Run
from fitlib_strategies.nested import move_to_device
from fitlib_strategies.wide_buffers import plain


def counters(run: Run) -> dict[str, Any]:
    return {"epoch": run.progress.epoch, "global_step": run.progress.global_step}


def states(run: Run, weights: bool = True, optimizers: bool = True) -> dict[str, Any]:
    """Collect all that has a `state_dict`. The weights and optimizers' tensors may be spared."""
    callbacks = {key: each.state_dict() for key, each in callback_keys(run.callbacks).items()}
    state = {
        "optimizer_states": [
            run.strategy.optimizer_state(it) if optimizers else {"param_groups": it.param_groups}
            for it in run.training.optimizers
        ],
        "lr_schedulers": [config.scheduler.state_dict() for config in run.training.schedulers],
        "callbacks": {key: value for key, value in callbacks.items() if value},
    }
    for part in (run.strategy.precision_plugin, run.datamodule):
        if part is not None and (own := part.state_dict()):
            state[type(part).__qualname__] = own
    return state | {"state_dict": run.strategy.module_state(run.module) if weights else {}}


def loop_state(run: Run) -> dict[str, Any]:
    """Collect `checkpoint["fitlib"]`, with this rank's entry as the only one of `"ranks"`."""
    training, at = run.training, run.training.numbers_at
    mine = {
        "random": seeds.capture(run.strategy),
        "random_at_start": training.random_at.get("start"),
        "random_at_epoch": training.random_at.get("epoch"),
        "data": [feed.state_dict() for feed in run.data.feeds["train"]],
        "metrics": run.metrics.state_dict(run.module),
        "end_epoch": run.requests.end_epoch,
        "sizes_that_fit": dict(training.sizes_that_fit),
    }
    agenda = [tuple(task) for task in run.progress.agenda]
    return {
        "format_version": FORMAT_VERSION,
        "progress": dataclasses.asdict(run.progress) | {"agenda": agenda},
        "seed": run.seed,
        "random_at_setup": training.random_at["setup"],
        "loggers": [(type(each).__qualname__, each.state_dict()) for each in run.writing_loggers],
        "numbers": numbers.changes(run),
        "numbers_at_epoch": numbers.since(at.get("start", {}), at.get("epoch", {})),
        "first": training.first if "after" in training.first else None,
        "layout": settings.layout(run),
        "groups_at_epoch": training.groups_at_epoch,
        "steps_before": training.steps_before,
        "pace": training.pace and tuple(training.pace),
        "weights": {},
        "ranks": [move_to_device(mine, torch.device("cpu"))],
    }


def ranks(run: Run, checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """Gather all ranks' entries, each with the parts in which it differs from rank 0's."""
    group, (mine,) = run.strategy.data_group, checkpoint["fitlib"]["ranks"]
    if group.size == 1:
        return [mine]
    keys = {type(run.datamodule).__qualname__} & checkpoint.keys()
    parts: dict[Path, Any] = {(key,): checkpoint[key] for key in keys}
    parts |= {("callbacks", key): state for key, state in checkpoint["callbacks"].items()}
    parts |= {("fitlib", key): checkpoint["fitlib"][key] for key in ("numbers", "numbers_at_epoch")}
    for path, layer in run.module.named_modules():
        for name, buffer in layer.named_buffers(path, recurse=False):
            saved = name.rpartition(".")[2] not in layer._non_persistent_buffers_set
            if saved and not is_lazy(buffer):
                parts["fitlib", "weights", name] = plain(buffer)
    return with_own(run, group.gather(mine, "a checkpoint"), parts)


def with_own(
    run: Run, entries: list[dict[str, Any]], parts: dict[Path, Any]
) -> list[dict[str, Any]]:
    """Add to each rank's entry those of its parts that differ from rank 0's."""
    group = run.strategy.data_group
    marks = {path: fingerprint(value) for path, value in parts.items()}
    first = group.broadcast(marks, "a checkpoint")
    own = [(path, parts[path]) for path in parts if marks[path] != first.get(path)]
    own += [(path, ABSENT) for path in first.keys() - parts.keys() if path[0] == "callbacks"]
    # Packed, since a state may hold what cannot be pickled, which is for the save to report.
    gathered = unpack(group.gather(pack(host_copy(own)), "a checkpoint"), weights_only=False)
    pairs = zip(entries, gathered, strict=True)
    return [entry | {"own": entry.get("own", []) + theirs} for entry, theirs in pairs]
