"""The folder NAME.shards, which holds the ranks' files of the sharded checkpoint NAME."""

import contextlib
import os
from collections.abc import Container

from fitlib_strategies.io import storage

__all__ = ["SUFFIX", "rename", "sweep"]

SUFFIX = ".shards"


def sweep(path: str, keep: Container[str] = ()) -> None:
    """Delete the files that the checkpoint at `path` does not use, and then an empty folder."""
    folder = path + SUFFIX
    for name in (names := storage.children(folder)):
        if name not in keep:
            storage.remove(storage.join(folder, name))
    if names and not keep:
        found, name = storage.filesystem(folder)
        with contextlib.suppress(OSError):  # an object store has no folders
            found.rmdir(name)


def rename(source: str, target: str) -> None:
    """Rename a checkpoint of any kind. It knows its old folder, and so is whole at every moment."""
    storage.rename(source, target)
    for name in storage.children(source + SUFFIX):
        if storage.is_local(target):
            os.makedirs(target + SUFFIX, exist_ok=True)
        storage.rename(storage.join(source + SUFFIX, name), storage.join(target + SUFFIX, name))
