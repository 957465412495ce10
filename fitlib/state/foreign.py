"""The core's one slot for what knows another framework. `fitlib/__init__.py` fills it."""

from collections.abc import Collection
from typing import Any

from fitlib.state.run import Run
from fitlib_strategies import CheckpointIO

__all__ = ["Adapter", "adapter"]


class Adapter:
    """Stands between the core and foreign objects and files. This base knows of none."""

    def advice(self, given: object) -> str | None:
        """Say what to use in the place of a foreign object, or of an argument of that name."""
        return None

    def dead_hook(self, name: str) -> str | None:
        """If the other framework has or had a hook of this name, say what takes its place."""
        return None

    def check_hooks(self, thing: object, hooks: Collection[str]) -> None:
        """Refuse hooks that expect other arguments than they would get."""

    def load(self, io: CheckpointIO, path: str) -> dict[str, Any] | None:
        """Open a foreign checkpoint that the safe loader has refused, still running no code."""
        return None

    def convert(self, checkpoint: dict[str, Any]) -> None:
        """Turn a foreign checkpoint into format 1, as far as that can be done without a run."""

    def begin_resume(self, checkpoint: dict[str, Any], run: Run) -> None:
        """Add what a resume reads before the module is set up."""

    def finish_resume(self, checkpoint: dict[str, Any], run: Run) -> None:
        """Add the rest, now that the optimizers and loaders exist."""


adapter = Adapter()
