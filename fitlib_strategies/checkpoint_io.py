"""How checkpoints reach storage and come back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from fitlib_strategies import archive, storage
from fitlib_strategies.archive import DamagedCheckpointError

__all__ = ["CheckpointIO", "TorchCheckpointIO"]


class CheckpointIO(ABC):
    """The part of a strategy that stores checkpoints. Replace it with `Fitter(plugins=...)`.

    Rank 0 saves and removes, and every rank loads. A save must be all or nothing, and must raise
    if it fails. A checkpoint is nested dicts, lists and tuples of tensors and plain values. Its
    tensors may be the live weights, which change once the call has returned.
    """

    @abstractmethod
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str, storage_options: Any = None
    ) -> None:
        """Write one checkpoint."""

    @abstractmethod
    def load_checkpoint(self, path: str, weights_only: bool = True) -> dict[str, Any]:
        """Read one checkpoint onto the CPU. Raise `DamagedCheckpointError` if it is not whole."""

    @abstractmethod
    def remove_checkpoint(self, path: str) -> None:
        """Delete one checkpoint, if it is there."""

    def save_copies(
        self, checkpoint: dict[str, Any], paths: Sequence[str], storage_options: Any = None
    ) -> None:
        """Write one checkpoint under several names, in this order."""
        for path in paths:
            self.save_checkpoint(checkpoint, path, storage_options)

    def poll(self) -> None:  # noqa: B027
        """Raise the error of work that failed in the background. Called after each window."""

    def teardown(self) -> None:  # noqa: B027
        """Finish all work, and raise if any of it failed. The object may be used again."""


class TorchCheckpointIO(CheckpointIO):
    """One sealed `torch.save` file per checkpoint, at a local path or an fsspec URL."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str, storage_options: Any = None
    ) -> None:
        try:
            with storage.writing(path, storage_options) as file:
                archive.write(checkpoint, file)
        except OSError as error:
            message = f"Cannot write the checkpoint {path}: {error.strerror or error}"
            raise (OSError(error.errno, message) if error.errno else OSError(message)) from error

    def load_checkpoint(self, path: str, weights_only: bool = True) -> dict[str, Any]:
        try:
            with storage.reading(path) as file:
                contents = archive.read(file, path, weights_only)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"There is no checkpoint at {path}.") from error
        except IsADirectoryError:
            raise IsADirectoryError(f"{path} is a folder. Name a checkpoint file in it.") from None
        if not isinstance(contents, dict):
            raise DamagedCheckpointError(
                f"Cannot load {path}: it is not a checkpoint, but a {type(contents).__name__}."
            )
        return contents

    def remove_checkpoint(self, path: str) -> None:
        storage.remove(path)
