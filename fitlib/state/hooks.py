"""Bind the hooks of a call once, so that the loops pay only for those that are overridden."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from fitlib.bases.hooks import DataHooks, ModuleHooks
from fitlib.callback import CALLBACK_HOOKS, Callback
from fitlib.datamodule import FitDataModule
from fitlib.module import FitModule
from fitlib.wiring.spelling import check_spelling

__all__ = ["Hooks", "callback_keys", "fit_arguments", "overrides"]


def _public(kind: type) -> list[str]:
    return [name for name, value in vars(kind).items() if name[0] != "_" and callable(value)]


_STATE = ["state_dict", "load_state_dict"]
_DATA_HOOKS = _public(DataHooks)
_MODULE_HOOKS = [
    *_DATA_HOOKS,
    *_public(ModuleHooks),
    *("training_step", "validation_step", "test_step", "predict_step", "loss_weight"),
    *("configure_optimizers", "configure_gradient_clipping"),
    *("optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
]
_EVENTS = [*CALLBACK_HOOKS, "on_validation_model_zero_grad"]
_EVENTS += ["on_validation_model_train", "on_test_model_train"]

#: The epoch's end for callbacks that monitor it, which comes after the module's.
MONITORS_EPOCH_END = "on_train_epoch_end/monitors"


def overrides(thing: object, name: str) -> bool:
    """Whether a module, data module or callback has a hook of its own by that name."""
    base = next(
        (kind for kind in (FitModule, FitDataModule, Callback) if isinstance(thing, kind)), None
    )
    method = getattr(thing, name, None)
    if not callable(method) or not hasattr(base, name):
        return False
    return getattr(method, "__func__", method) is not getattr(base, name)


def callback_keys(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Name each callback by its `state_key`, with a number for those that share one."""
    named: dict[str, Callback] = {}
    for callback in callbacks:
        key, number = callback.state_key, 1
        while key in named or key in ("module", "datamodule"):
            number += 1
            key = f"{callback.state_key}#{number}"
        named[key] = callback
    return named


def fit_arguments(function: Callable[..., Any], offered: int, optional: int = 0) -> int:
    """Count the arguments to pass, of which the last `optional` go only to who requires them."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return offered - optional
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = sum(p.default is p.empty for p in positional)
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return max(
        required, offered - optional if takes_any else min(len(positional), offered - optional)
    )


class Hooks:
    """The receivers of every hook, in the order in which they are called."""

    def __init__(
        self,
        fitter: object,
        module: FitModule,
        datamodule: FitDataModule | None,
        callbacks: Sequence[Callback],
    ) -> None:
        check_spelling(module, FitModule, _MODULE_HOOKS)
        if datamodule is not None:
            check_spelling(datamodule, FitDataModule, _DATA_HOOKS + _STATE)
        for callback in callbacks:
            check_spelling(callback, Callback, [*CALLBACK_HOOKS, *_STATE])
        _refuse_iterator_steps(module)

        self.receivers: dict[str, dict[str, Callable[..., Any]]] = {MONITORS_EPOCH_END: {}}
        owners = {"datamodule": datamodule, **callback_keys(callbacks), "module": module}
        for name in _EVENTS:
            self.receivers[name] = {}
            for key, owner in owners.items():
                if overrides(owner, name):
                    self._bind(name, key, owner, (fitter, module))

    def call(self, name: str, *args: Any) -> Any:
        """Call a hook on all who override it, and return the module's result."""
        result = None
        for key, function in self.receivers[name].items():
            returned = function(*args)
            if key == "module":
                result = returned
        return result

    def _bind(self, name: str, key: str, owner: Any, leading: tuple[object, ...]) -> None:
        is_callback = isinstance(owner, Callback)
        function = getattr(owner, name)
        base = Callback if is_callback else FitModule if key == "module" else FitDataModule
        expected = list(inspect.signature(getattr(base, name)).parameters)[1:]
        taken = fit_arguments(function, len(expected))
        least = len(expected) - (expected[-1:] == ["dataloader_idx"])
        if not least <= taken <= len(expected):
            raise TypeError(
                f"{type(owner).__name__}.{name} takes the wrong arguments. "
                f"Define it as {name}({', '.join(['self', *expected])})."
            )
        if taken < len(expected):
            function = functools.partial(_without_last, function)
        if is_callback:
            function = functools.partial(function, *leading)
            if name == "on_train_epoch_end" and owner.monitors:
                name = MONITORS_EPOCH_END
        self.receivers[name][key] = function


def _refuse_iterator_steps(module: FitModule) -> None:
    """Lightning passes an iterator to a step whose argument has this name. fitlib would not."""
    for name in ("training_step", "validation_step", "test_step", "predict_step"):
        code = getattr(inspect.unwrap(getattr(module, name)), "__code__", None)
        if code is not None and "dataloader_iter" in code.co_varnames[: code.co_argcount]:
            raise TypeError(
                f"{type(module).__name__}.{name} takes dataloader_iter, but the Fitter fetches "
                f"the batches. Define it as {name}(self, batch, batch_idx)."
            )


def _without_last(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args[:-1])
