"""What fills the core's slot for another framework."""

import importlib
from collections.abc import Collection

from fitlib.compat import checkpoints, migration
from fitlib.state import foreign

__all__ = ["install"]

_PACKAGES = ("lightning.", "pytorch_lightning.")


class _Lightning(foreign.Adapter):
    load = staticmethod(checkpoints.load)
    convert = staticmethod(checkpoints.convert)
    begin_resume = staticmethod(checkpoints.begin_resume)
    finish_resume = staticmethod(checkpoints.finish_resume)

    def advice(self, given: object) -> str | None:
        if isinstance(given, str):
            return migration.ARGUMENTS.get(given)
        if any(kind.__module__.startswith(_PACKAGES) for kind in type(given).__mro__):
            return "That is Lightning's class: import fitlib's in its place."
        return None

    def dead_hook(self, name: str) -> str | None:
        return migration.HOOKS.get(name)

    def check_hooks(self, thing: object, hooks: Collection[str]) -> None:
        for name in hooks:
            if problem := migration.outdated_signature(getattr(thing, name)):
                raise TypeError(f"{type(thing).__name__}.{name} {problem}")


def install() -> None:
    """Fill the slot, and let fitlib's packages say what to use for the names that they lack."""
    foreign.adapter = _Lightning()
    for package in migration.MISSING_NAMES:
        vars(importlib.import_module(package))["__getattr__"] = migration.names_missing_from(
            package
        )
