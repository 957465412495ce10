"""The folder NAME.shards, which holds the ranks' files of the sharded checkpoint NAME."""

import contextlib
import os
from collections.abc import Container

from fitlib_strategies.io import storage

__all__ = ["SUFFIX", "begin", "clear_unfinished", "rename", "sweep"]

SUFFIX = ".shards"
_UNFINISHED = ".unfinished"


def begin(path: str, token: str) -> None:
    """Mark the files that begin with `token` as unfinished, until the `sweep` after their save."""
    with storage.writing(storage.join(path + SUFFIX, token + _UNFINISHED)):
        pass


def clear_unfinished(folder: str, depth: int = 0) -> None:
    """Delete the shards of saves that were cut off. No live run may be writing there.

    Only the mark tells them from those of a checkpoint that has been renamed.
    """
    for file in storage.files_below(folder, depth + 1):
        shards, name = os.path.split(file)
        path = shards.removesuffix(SUFFIX)
        if name.endswith(_UNFINISHED) and path != shards and not storage.exists(path):
            storage.remove_partial_files(shards)
            token = name.removesuffix(_UNFINISHED)
            sweep(path, [each for each in storage.children(shards) if not each.startswith(token)])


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
