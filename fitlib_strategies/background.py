"""Saving while training goes on."""

import collections
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fitlib_strategies.checkpoint_io import CheckpointIO, TorchCheckpointIO
from fitlib_strategies.nested import map_tensors

__all__ = ["AsyncCheckpointIO"]

_Layout = tuple[torch.Size, torch.dtype]


class AsyncCheckpointIO(CheckpointIO):
    """Copies a checkpoint to host memory, and lets another IO write it from a thread.

    There is one snapshot at most: a save first waits for the one before, and then reuses its
    memory. Work is done in order and stops at a failure, so no old checkpoint is removed unless
    its successor is safe.
    """

    def __init__(self, checkpoint_io: CheckpointIO | None = None) -> None:
        self.checkpoint_io = checkpoint_io or TorchCheckpointIO()
        self._thread: ThreadPoolExecutor | None = None
        self._latest: Future[None] | None = None
        self._buffers: dict[_Layout, list[Tensor]] = {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str, storage_options: Any = None
    ) -> None:
        self.save_copies(checkpoint, [path], storage_options)

    def save_copies(
        self, checkpoint: dict[str, Any], paths: Sequence[str], storage_options: Any = None
    ) -> None:
        self._wait()
        snapshot = self._snapshot(checkpoint)
        save = self.checkpoint_io.save_copies
        self._queue(functools.partial(save, snapshot, list(paths), storage_options))

    def load_checkpoint(self, path: str, weights_only: bool = True) -> dict[str, Any]:
        self._wait()
        return self.checkpoint_io.load_checkpoint(path, weights_only)

    def remove_checkpoint(self, path: str) -> None:
        self._queue(functools.partial(self.checkpoint_io.remove_checkpoint, path))

    def poll(self) -> None:
        if self._latest is not None and self._latest.done():
            self._wait()

    def teardown(self) -> None:
        try:
            self._wait()
        finally:
            if self._thread is not None:
                self._thread.shutdown(wait=False)
            self._thread, self._buffers = None, {}
        self.checkpoint_io.teardown()

    def _queue(self, work: Callable[[], None]) -> None:
        before = self._latest

        def unless_failed() -> None:
            if before is not None:
                before.result()
            work()

        self._thread = self._thread or ThreadPoolExecutor(1, "fitlib-checkpoints")
        self._latest = self._thread.submit(unless_failed)

    def _wait(self) -> None:
        if self._latest is not None:
            error = self._latest.exception()
            self._latest = None
            if error is not None:
                raise error

    def _snapshot(self, checkpoint: dict[str, Any]) -> Any:
        # Fresh memory costs more than the copy itself, since each page must be faulted in.
        spare, self._buffers = self._buffers, collections.defaultdict(list)
        copies: dict[tuple[Any, ...], Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            if tensor.layout is not torch.strided or tensor.is_quantized:
                return tensor.detach().to("cpu", copy=True)
            layout = (tensor.shape, tensor.dtype)
            view = (tensor.device, tensor.data_ptr() or id(tensor), tensor.stride(), layout)
            if view not in copies:  # tied weights are stored once
                reused = spare.get(layout)
                buffer = reused.pop() if reused else torch.empty_like(tensor, device="cpu")
                self._buffers[layout].append(buffer)
                copies[view] = buffer.copy_(tensor.detach())
            return copies[view]

        with torch.inference_mode(False):
            return map_tensors(checkpoint, copy)
