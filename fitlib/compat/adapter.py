"""What fills the core's slot for another framework."""

import importlib
from collections.abc import Collection

from fitlib.compat import checkpoints, combined, hyperparameters, migration, spellings
from fitlib.compat.hosting import adoption, guests
from fitlib.compat.hosting.private_names import is_its_code, package_of
from fitlib.state import foreign

adopt_lightning = adoption.adopt_lightning


class _Lightning(foreign.Adapter):
    adopt = staticmethod(guests.adopt)
    serving = staticmethod(guests.serving)
    loaders = staticmethod(combined.for_loops)
    export = staticmethod(hyperparameters.export)
    load = staticmethod(checkpoints.load)
    convert = staticmethod(checkpoints.convert)
    begin_resume = staticmethod(checkpoints.begin_resume)
    finish_resume = staticmethod(checkpoints.finish_resume)

    def advice(self, given: object) -> str | None:
        if isinstance(given, str):
            return migration.ARGUMENTS.get(given)
        if any(map(is_its_code, type(given).__mro__)):
            return "That is Lightning's class: import fitlib's in its place."
        return None

    def owns(self, kind: type) -> bool:
        return is_its_code(kind) or kind.__module__.startswith("fitlib.compat.")

    def dead_hook(self, name: str) -> str | None:
        return migration.HOOKS.get(name)

    def check_hooks(self, thing: object, hooks: Collection[str]) -> None:
        title = type(thing).__name__
        for name in hooks:
            if problem := migration.outdated_signature(getattr(thing, name)):
                raise TypeError(f"{title}.{name} {problem}")
        if not package_of(type(thing)) and (uncalled := migration.uncalled_override(thing)):
            raise TypeError(
                f"{title}.{uncalled} overrides a method that only Lightning's class has, so it "
                f"would never be called. Derive {title} from that class, which a Fitter takes "
                "too, or override a hook."
            )


def install() -> None:
    """Fill the slot, and let fitlib's packages answer to Lightning's names."""
    foreign.adapter = _Lightning()
    for package in map(importlib.import_module, migration.MISSING_NAMES):
        vars(package)["__getattr__"] = migration.names_missing_from(package.__name__)
    spellings.install()
