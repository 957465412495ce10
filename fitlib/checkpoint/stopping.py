"""Keep the state in which the loop has stopped, since that is where a resume goes on.

The hooks that close a run still change things: they end an epoch that was cut short, or swap
weights. So the loop is frozen before them, and later checkpoints undo what they have done. What the
user changes after the call stays.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from types import NoneType
from typing import Any

import numpy as np
from torch import Tensor

from fitlib.callback import Checkpoint
from fitlib.checkpoint import numbers, parts, settings
from fitlib.checkpoint.plain import ABSENT, Path, copy_containers, fingerprint, host_copy, overlay
from fitlib.process import seeds
from fitlib.state.hooks import callback_keys, is_built_in
from fitlib.state.run import Frozen, Run

_AT_THE_END = ("on_train_end", "on_fit_end", "teardown")
_IN_AN_EPOCH = (
    "on_validation_start",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_validation_model_train",
    "on_train_epoch_end",
)


def freeze(run: Run, error: BaseException | None = None) -> None:
    """Every rank calls it as the loop stops. After an error, each is on its own."""
    in_step = error is None or run.requests.agreed_signal is not None
    closes_epoch = error is None and run.progress.in_epoch
    hooks = ("on_exception",) if error else _AT_THE_END + (_IN_AN_EPOCH if closes_epoch else ())
    weights = run.hooks.may_change_state(*hooks)  # if not, the copies are spared
    if in_window := run.busy_with in ("fetch", "window"):
        run.data.feeds["train"][0].give_up_window()
    with seeds.preserved(run.strategy):  # whatever the hooks draw
        loop = parts.loop_state(run)
        state = {"fitlib": loop} | parts.states(run, weights, optimizers=weights and closes_epoch)
    if in_step:
        loop["ranks"] = parts.ranks(run, state)
    lost_window = in_window or len(loop["ranks"]) < run.strategy.data_group.size
    loop |= {"exact": run.busy_with in (None, "fetch"), "lost_window": lost_window}
    run.training.frozen = Frozen(
        host_copy({"fitlib": loop, **parts.counters(run)}),
        host_copy(_parts(run, state, attributes=weights)),
        settings.shapes(run),
    )


def keep_weights(run: Run) -> None:
    """Call it before an evaluation loads other weights, which a later `fit` must not go on from."""
    if (frozen := run.training.frozen) is not None:
        live = _parts(run, parts.states(run))
        kept = {path: frozen.parts.get(path, ABSENT) for path in _changed(run, frozen, live)}
        weights = {p: v for p, v in live.items() if p[0] == "state_dict" and p not in kept}
        frozen.parts, frozen.left = host_copy(weights) | kept, None


@contextlib.contextmanager
def settling(run: Run) -> Iterator[None]:
    """Surround the strategy's teardown. Let go of all that the closing hooks have left alone."""
    frozen = run.training.frozen
    if frozen is None or frozen.left is not None:
        yield
        return

    def live() -> dict[Path, Any]:
        weights = any(path[0] == "state_dict" for path in frozen.parts)
        optimizers = any(path[::2] == ("optimizer_states", "state") for path in frozen.parts)
        return _parts(run, parts.states(run, weights, optimizers))

    try:
        changed = _changed(run, frozen, live(), together=run.state.finished)
        frozen.parts = {path: frozen.parts.get(path, ABSENT) for path in changed}
    finally:
        yield
    frozen.left = {p: fingerprint(v) for p, v in live().items() if p in frozen.parts}
    if run.state.fn == "fit":
        numbers.remember(run)
        settings.remember(run)


def undo(run: Run, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint as of the stop. `state_dict` stays, with the old weights beside it."""
    frozen = run.training.frozen
    assert frozen is not None
    changed = _changed(run, frozen, _parts(run, checkpoint), run.state.status == "running")
    checkpoint = {**checkpoint, **copy_containers(frozen.loop)}
    for path in changed:
        if path[0] == "state_dict":
            checkpoint["fitlib"]["weights"][path[1]] = frozen.parts[path]
        elif path[0] != "attributes":
            part = copy_containers(frozen.parts.get(path, ABSENT))
            checkpoint = overlay(checkpoint, path, part)
    attributes = {path[1:]: frozen.parts[path] for path in changed if path[0] == "attributes"}
    checkpoint["fitlib"]["hooked"] = _added_with(run, attributes, checkpoint)
    return checkpoint


def _parts(run: Run, state: dict[str, Any], attributes: bool = False) -> dict[Path, Any]:
    """Cut a checkpoint into the parts that are undone one by one.

    The `attributes` are the numbers, lists and dicts of those whose own hook may save them. They
    are also added if the frozen state has any.
    """
    # The state of savers describes files, which the closing hooks have really written or removed.
    savers = {k for k, each in callback_keys(run.callbacks).items() if isinstance(each, Checkpoint)}
    found: dict[Path, Any] = {("state_dict", k): v for k, v in state["state_dict"].items()}
    found |= {("callbacks", k): v for k, v in state["callbacks"].items() if k not in savers}
    found |= {("lr_schedulers", i): each for i, each in enumerate(state["lr_schedulers"])}
    names = (type(each).__qualname__ for each in (run.strategy.precision_plugin, run.datamodule))
    found |= {(name,): state[name] for name in names if name in state}
    for i, optimizer in enumerate(state["optimizer_states"]):
        if "state" in optimizer:
            found["optimizer_states", i, "state"] = optimizer["state"]
        for number, group in enumerate(optimizer["param_groups"]):
            place = ("optimizer_states", i, "param_groups", number)
            found |= {(*place, k): v for k, v in group.items() if k not in settings.NO_SETTINGS}
    frozen = run.training.frozen
    if attributes or (frozen and any(path[0] == "attributes" for path in frozen.parts)):
        for key, owner in _saving_by_hook(run).items():
            names = vars(owner).keys() - numbers.INTERNAL
            own = {("attributes", key, name): vars(owner)[name] for name in names}
            found |= {path: value for path, value in own.items() if _is_data(value)}
    return found


def _changed(run: Run, frozen: Frozen, live: dict[Path, Any], together: bool = False) -> list[Path]:
    """Find the parts that the closing hooks have changed, and the user has not since."""
    if frozen.left is not None:
        return [p for p, mark in frozen.left.items() if p in live and mark == fingerprint(live[p])]
    groups = {path[:4] for path in frozen.parts if "param_groups" in path[2:3]}
    known = [path for path in live if path in frozen.parts or path[:4] in groups]
    changed = {p for p in known if fingerprint(live[p]) != fingerprint(frozen.parts.get(p, ABSENT))}
    if together and run.strategy.reads_shards:  # all ranks must store the same tensors
        changed = changed.union(*run.strategy.group.gather(changed, "the state at the stop"))
    return [path for path in known if path in changed]


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict, set, deque):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    is_weight = isinstance(value, Tensor) and value.requires_grad
    return not is_weight and isinstance(value, (NoneType, int, float, str, Tensor, np.ndarray))


def _saving_by_hook(run: Run) -> dict[str, Any]:
    owners, hooks = callback_keys(run.callbacks) | {"module": run.module}, run.hooks.receivers
    saving = owners.keys() & hooks["on_save_checkpoint"]
    return {key: owners[key] for key in saving if not is_built_in(type(owners[key]))}


def _added_with(
    run: Run, attributes: dict[Path, Any], checkpoint: dict[str, Any]
) -> dict[str, Any]:
    """Return what the saving hooks add if their owners have these attributes."""
    owners, scratch = _saving_by_hook(run), copy_containers(checkpoint) if attributes else {}
    now = {(key, name): vars(owners[key])[name] for key, name in attributes}
    try:
        for (key, name), value in attributes.items():
            vars(owners[key])[name] = host_copy(value)
        for key in dict.fromkeys(key for key, _ in attributes):
            run.hooks.receivers["on_save_checkpoint"][key](scratch)
    finally:
        for (key, name), value in now.items():
            vars(owners[key])[name] = value
    return {key: value for key, value in scratch.items() if key not in checkpoint}
