"""Put a run's state into a checkpoint. Nothing here may change the run."""

from collections.abc import Sequence
from typing import Any

from fitlib.checkpoint import base_weights, folders, parts, stopping
from fitlib.checkpoint.credentials import concealed, withheld
from fitlib.checkpoint.opening import BUILT_AGAIN, FORMAT_VERSION, HYPERPARAMETERS
from fitlib.checkpoint.plain import fingerprint, host_copy, pack
from fitlib.hparams import as_dict
from fitlib.process import seeds
from fitlib.process.console import warn
from fitlib.state import foreign
from fitlib.state.run import Run
from fitlib_strategies import CheckpointError, Group
from fitlib_strategies.launch.cluster import precompiling


def save(
    run: Run, paths: Sequence[str], weights_only: bool, storage_options: Any, trainable_only: bool
) -> None:
    """Write a checkpoint now, or as soon as the window or validation under way has ended."""
    if precompiling():
        return
    request = (list(paths), weights_only, storage_options, trainable_only)
    running = run.state.status == "running"
    if run.busy_with is not None and running:
        run.requests.saves.append(request)
        # The weights are final here, and the caller may expect a file. The exact one replaces it.
        if run.busy_with in ("window end", "validation") and run.strategy.group.size == 1:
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


def of_this_rank(run: Run) -> dict[str, Any]:
    """Return a checkpoint of the running `fit` that lacks what only other ranks hold."""
    with seeds.preserved(run.strategy):
        checkpoint = _resumable(run)
        _call_hooks(run, checkpoint)
    return checkpoint


def recall(run: Run) -> dict[str, Any]:
    """Return a checkpoint of a `fit` that has ended, for the next one. No rank waits here."""
    frozen = run.training.frozen
    assert frozen is not None
    with seeds.preserved(run.strategy):
        checkpoint = _resumable(run)
        checkpoint["state_dict"] = host_copy(checkpoint["state_dict"])
        trained = checkpoint["state_dict"] | checkpoint["fitlib"]["weights"]
        _call_hooks(run, checkpoint)
    checkpoint["callbacks"] = host_copy(checkpoint["callbacks"])
    length = run.data.feeds["train"][0].length()
    checkpoint["fitlib"] |= {"weights": trained, "shapes": frozen.shapes, "length": length}
    try:
        run.training.nonfinite.check(Group())
    except FloatingPointError:  # it has reached their state
        checkpoint["optimizer_states"] = None
    return checkpoint


def _write(
    run: Run,
    paths: list[str],
    weights_only: bool,
    storage_options: Any,
    trainable_only: bool,
    exact: bool,
) -> None:
    alone = run.state.status == "interrupted" and run.requests.agreed_signal is None
    if alone and run.strategy.group.size > 1:
        raise RuntimeError("After an error the ranks are not in step, so nothing can be saved.")
    run.training.nonfinite.check(run.strategy.group)
    with run.times.timing("saving"):
        folders.require_held(run)
        with seeds.preserved(run.strategy):  # whatever the hooks draw
            checkpoint = _assemble(run, weights_only, exact)
        if trainable_only:
            base_weights.leave_out(run, checkpoint)
        checkpoint = run.strategy.store_shards(checkpoint, paths, weights_only, storage_options)
        if run.strategy.group.rank == 0:
            for logger in run.loggers if run.state.status != "finished" else ():
                logger.save()
            needed = "optimizer_states" in checkpoint
            packed = {key: _packed(key, value, needed) for key, value in checkpoint.items()}
            foreign.adapter.export(packed, run)
            run.strategy.checkpoint_io.save_copies(packed, paths, storage_options)


def _assemble(run: Run, weights_only: bool, exact: bool) -> dict[str, Any]:
    frozen = run.training.frozen
    if weights_only or (frozen is None and "train" not in run.data.feeds):
        checkpoint = {"fitlib": {"format_version": FORMAT_VERSION}, **parts.counters(run)}
        checkpoint["state_dict"] = run.strategy.module_state(run.module)
        _call_hooks(run, checkpoint)
        return checkpoint

    checkpoint = _resumable(run, exact)
    added, state = _call_hooks(run, checkpoint), checkpoint["fitlib"]
    if frozen is None:
        state["ranks"] = parts.ranks(run, checkpoint)
    if run.optimization is not None and len(state["ranks"]) > 1:  # the ranks are still in `fit`
        resumed = checkpoint | state.get("hooked", {})
        state["ranks"] = parts.with_own(run, state["ranks"], {(k,): resumed[k] for k in added})
    for key, value in list(state.get("hooked", {}).items()):
        if fingerprint(value) == fingerprint(checkpoint.get(key)):
            del state["hooked"][key]
    if "current_model_state" in checkpoint:  # where a weight average keeps the trained weights
        checkpoint["current_model_state"].update(state["weights"])
        state["weights"] = {}
    return checkpoint


def _resumable(run: Run, exact: bool = True) -> dict[str, Any]:
    """Collect this rank's state before the saving hooks: now, or as of the loop's stop."""
    if run.training.frozen is None:  # the loop comes first, while the generators are the run's
        loop = parts.loop_state(run) | {"exact": exact}
        checkpoint = {"fitlib": loop, **parts.counters(run), **parts.states(run)}
    else:
        checkpoint = stopping.undo(run, parts.states(run))
    # In manual optimization, the user may be accumulating across windows.
    if not run.module.automatic_optimization and run.busy_with != "window":
        checkpoint["fitlib"]["gradients"] = run.strategy.gradient_state(run.module)
    return checkpoint


def _call_hooks(run: Run, checkpoint: dict[str, Any]) -> list[str]:
    """Add the hyperparameters, and let the hooks add what they like. Return the keys of that."""
    for prefix, owner in (("", run.module), ("datamodule_", run.datamodule)):
        if owner is not None and owner.hparams:
            checkpoint[f"{prefix}hyper_parameters"] = as_dict(owner.hparams)
        if owner is not None and owner._hparams_name is not None:
            checkpoint[f"{prefix}hparams_name"] = owner._hparams_name
    known = {*checkpoint, "current_model_state"}
    run.hooks.call("on_save_checkpoint", checkpoint)
    return [key for key in checkpoint if key not in known]


def _packed(key: str, value: Any, needed: bool) -> Any:
    """Pack one key's value. If a resume has `needed` it, refuse what could never come back."""

    def packed(part: Any, where: str) -> Any:
        def complain(thing: Any) -> None:
            if key in HYPERPARAMETERS or (key in BUILT_AGAIN and callable(thing)):
                return
            problem = f"{where} holds a {type(thing).__qualname__} object"
            if needed and pack(thing)["parts"][1] is None:
                raise CheckpointError(
                    f"Cannot save: {problem}, which cannot be pickled, so no run could resume "
                    "from the file. Leave it out of the state, and build it in __init__."
                )
            warn(
                f"{problem}, so resuming will need weights_only=False. Save plain values, arrays "
                "and tensors instead."
            )

        return pack(part, complain)

    if key in HYPERPARAMETERS and isinstance(value, dict):
        return pack(withheld(value))
    where = f'checkpoint["{key}"]'
    if key == "callbacks":
        return concealed({name: packed(v, f'{where}["{name}"]') for name, v in value.items()})
    return packed(value, where) if key == "state_dict" else concealed(packed(value, where))
