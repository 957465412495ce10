"""Put a Fitter in the place of Lightning's Trainer, for code that builds the Trainer itself."""

import functools
import importlib
import importlib.util
import os
import runpy
import sys
from collections.abc import Sequence
from typing import Any

from fitlib.compat import configs
from fitlib.compat.hosting import private_names
from fitlib.compat.hosting.private_names import is_lightnings
from fitlib.compat.hosting.trainer import AsTrainer
from fitlib.process.console import say


def adopt_lightning() -> None:
    """Make Lightning's `Trainer` a Fitter, for libraries and scripts that build it themselves.

    Call it once, before or after their imports. From then on `Trainer` in `lightning`,
    `lightning.pytorch` and `pytorch_lightning` is a Fitter, and so is each subclass of it. `Tuner`
    becomes fitlib's. The default logger and checkpoint callback stay Lightning's, since libraries
    look for them. `fitlib run train.py` does the same for a script that you do not change.

    Raises:
        ModuleNotFoundError: If Lightning is not installed.
        RuntimeError: If this version of Lightning lacks a private name that fitlib needs.
    """
    from fitlib.tuner import Tuner

    found = [p for p in private_names.PACKAGES if importlib.util.find_spec(p.partition(".")[0])]
    if not found:
        raise ModuleNotFoundError("Lightning is not installed, so there is no Trainer to replace.")
    packages = [importlib.import_module(name) for name in found]
    if not (packages := [each for each in packages if not issubclass(each.Trainer, AsTrainer)]):
        return
    for package in packages:
        private_names.check_version(package.__name__)
    for package in packages:
        _replace(package.Trainer, _trainer_for(package))
        _replace(importlib.import_module(f"{package.__name__}.tuner").Tuner, Tuner)
    say("Lightning's Trainer is now a fitlib Fitter.")


def run_script(path: str, arguments: Sequence[str]) -> None:
    """Run a script as `python` would, on fitlib. Ranks that it starts repeat the whole command."""
    adopt_lightning()
    sys.argv[:] = [path, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    runpy.run_path(os.path.abspath(path), run_name="__main__")


def _replace(old: Any, new: type) -> None:
    for subclass in old.__subclasses__():
        subclass.__bases__ = tuple(new if base is old else base for base in subclass.__bases__)
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for name in [name for name, value in list(names.items()) if value is old]:
            names[name] = new


def _trainer_for(lightning: Any) -> Any:
    original = lightning.Trainer

    class Trainer(AsTrainer):
        """A Fitter with the signature, and the default logger and saver, of Lightning's Trainer."""

        @functools.wraps(original.__init__)  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            own = type(self).__mro__[: type(self).__mro__.index(Trainer)]
            for name in (name for kind in own for name in vars(kind) if name in vars(original)):
                if name.startswith("_") and not name.startswith("__"):
                    raise TypeError(
                        f"{type(self).__name__}.{name} overrides a part of Lightning's own loops, "
                        "which fitlib does not run. Put the work into a callback."
                    )
            options = configs.without_defaults("Trainer", options)
            super().__init__(**options | _defaults(lightning, options))

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _blank, (_Adoption(), type(self)), vars(self)

    Trainer.__module__, Trainer.__qualname__ = original.__module__, original.__qualname__
    return Trainer


class _Adoption:
    """A spawned rank unpickles this first, so that the Trainer's name means the same there."""

    def __reduce__(self) -> Any:
        return adopt_lightning, ()


def _blank(_: object, kind: type) -> object:
    return object.__new__(kind)


def _defaults(lightning: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Libraries look for these by class, and call what only they have."""
    given = options.get("callbacks") or []
    callbacks = list(given) if isinstance(given, (list, tuple)) else [given]
    saves = any(is_lightnings(c, "Checkpoint") or hasattr(c, "resume_folders") for c in callbacks)
    if not saves and options.get("enable_checkpointing") is not False:
        callbacks.append(lightning.callbacks.ModelCheckpoint())
    defaults: dict[str, Any] = {"callbacks": callbacks}
    boards = map(importlib.util.find_spec, ("tensorboard", "tensorboardX"))
    if options.get("logger") in (None, True) and any(boards):
        root = options.get("default_root_dir") or os.getcwd()
        defaults["logger"] = lightning.loggers.TensorBoardLogger(root)
    return defaults
