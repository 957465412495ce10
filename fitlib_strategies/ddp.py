"""Data parallelism: every rank has the whole module, and gradients are averaged."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import cast

from torch import Tensor, nn
from torch.optim import Optimizer

from fitlib_strategies.cuda_graphs.recorder import Capturable
from fitlib_strategies.distributed import replicas
from fitlib_strategies.distributed.process_group import ProcessGroup
from fitlib_strategies.distributed.reducer import Reducer
from fitlib_strategies.hardware import Hardware
from fitlib_strategies.io.background import DefaultOnCUDA
from fitlib_strategies.nested import tensors_in
from fitlib_strategies.parallel import ParallelStrategy
from fitlib_strategies.parameters import parameters_of, sparse_weights, with_gradient_on_any_rank

_KEPT_REDUCERS = 4  # each holds a copy of its gradients


class DDPStrategy(ParallelStrategy, Capturable):
    """`"ddp"`: every rank has the whole module, and their gradients are averaged.

    Ranks get rank 0's weights at the start. Sparse gradients are averaged too, and stay sparse for
    `nn.Embedding` and `nn.EmbeddingBag`. The average is over `data_group`, which a subclass may
    make a subgroup.

    Args:
        timeout: How long a rank waits for the others, `prepare_data` included.
        process_group_backend: What carries tensors. The default is NCCL on CUDA, gloo on the CPU,
            and torch's default on other accelerators.
        start_method: `"popen"` runs the script again for each other rank. `"fork"` is
            `"ddp_notebook"`, and `"spawn"` is `"ddp_spawn"`.
        bucket_cap_mb: Gradients travel in buckets of this size, once per window, during its last
            backward pass. With fillers or manual optimization they travel after it.
        broadcast_buffers: Give all ranks rank 0's saved buffers after each window. A buffer whose
            shape differs between ranks, such as a cache that grows, stays each rank's own.
        find_unused_parameters: Unused parameters are always handled, whichever is given.
        lockstep: Let a rank that has run out of data run the step on a borrowed batch. Set it if
            your steps call `torch.distributed` themselves.
    """

    def __init__(
        self,
        *,
        timeout: timedelta = timedelta(minutes=30),
        process_group_backend: str | None = None,
        start_method: str = "popen",
        bucket_cap_mb: float = 25,
        broadcast_buffers: bool = True,
        find_unused_parameters: bool = True,
        lockstep: bool = False,
    ) -> None:
        super().__init__(
            timeout=timeout, process_group_backend=process_group_backend, start_method=start_method
        )
        self.bucket_bytes = int(bucket_cap_mb * 2**20)
        self.broadcast_buffers = broadcast_buffers
        self.lockstep = lockstep
        self._unchosen_io = self.checkpoint_io
        self._forget_module()

    def _forget_module(self) -> None:
        self._reducers: dict[tuple[int, ...], Reducer] = {}
        self._overlapped: list[Optimizer] = []
        self._buffers: replicas.SharedBuffers | None = None
        self._sparse: set[Tensor] = set()
        self._replicated: set[Tensor] = set()

    def configure(self, hardware: Hardware) -> None:
        super().configure(hardware)
        if self.root_device.type == "cuda" and self.checkpoint_io is self._unchosen_io:
            self.checkpoint_io = DefaultOnCUDA()

    def setup_module(self, module: nn.Module) -> None:
        replicas.require_same_layout(tensors_in(module.state_dict(keep_vars=True)), self.group)
        super().setup_module(module)
        self._buffers = replicas.SharedBuffers(module, self.sync_batchnorm)
        self.lockstep |= any(isinstance(each, nn.SyncBatchNorm) for each in module.modules())
        self._sparse = set(sparse_weights(module).values())
        self._replicated = set(module.parameters())
        self._broadcast([*module.parameters(), *self._buffers.current()], "the initial weights")

    def setup_optimizers(self, optimizers: Sequence[Optimizer], manual: bool) -> None:
        super().setup_optimizers(optimizers, manual)
        others = [p for p in parameters_of(*optimizers) if p not in self._replicated]
        replicas.require_same_layout(others, self.group)
        self._broadcast(others, "the initial weights")
        self._overlapped = [] if manual else list(optimizers)

    def teardown(self, module: nn.Module) -> None:
        for reducer in self._reducers.values():
            reducer.close()
        if self._buffers is not None:
            self._buffers.close()
        self._forget_module()
        super().teardown(module)

    def backward(
        self,
        loss: Tensor,
        propagate: Callable[..., None],
        final: bool,
        only: Sequence[Tensor] | None = None,
    ) -> None:
        if final and self._overlapped:
            with self._reducer(parameters_of(*self._overlapped)).overlapping():
                propagate(loss)
        else:
            super().backward(loss, propagate, final, only)

    def sync_gradients(self, parameters: Sequence[Tensor], weight: float) -> float:
        if not self._overlapped:  # nothing has left yet, so send only what any rank has
            parameters = with_gradient_on_any_rank(parameters, self.data_group)
        total = self._reducer(parameters).finish(weight)
        for parameter in filter(self._sparse.__contains__, parameters if self._sparse else ()):
            self._sync_sparse(parameter)
        return total

    def end_window(self, module: nn.Module) -> None:
        # Now, so that validation and checkpoints see one module, and a save changes nothing.
        if self.broadcast_buffers and self._buffers is not None:
            self._broadcast(self._buffers.alike(self.group), "the buffers")

    def align_weights(self, module: nn.Module, source: int) -> None:
        if self.group.connected:
            tensors = replicas.replicated(module, self.group, self.broadcast_buffers)
            self._broadcast([each.data for each in tensors], "the weights", source)

    def _reducer(self, parameters: Iterable[Tensor]) -> Reducer:
        """Find the reducer of the trainable parameters, which change when layers are unfrozen."""
        trainable = [p for p in parameters if p.requires_grad and p not in self._sparse]
        key = tuple(map(id, trainable))
        if key not in self._reducers:
            if len(self._reducers) >= (1 if self._overlapped else _KEPT_REDUCERS):
                self._reducers.pop(next(iter(self._reducers))).close()
            group = cast("ProcessGroup", self.data_group)
            self._reducers[key] = Reducer(trainable, group, self.bucket_bytes)
        return self._reducers[key]

    def _sync_sparse(self, parameter: Tensor) -> None:
        """Average on the host, since NCCL has no sparse collectives."""
        mine = None if parameter.grad is None else parameter.grad.cpu()
        grads = [
            grad for grad in self.data_group.gather(mine, "a sparse gradient") if grad is not None
        ]
        grads.sort(key=lambda grad: grad.is_sparse)  # torch adds sparse to dense, not the reverse
        if grads:
            total = sum(grads[1:], grads[0]) / self.data_group.size
            parameter.grad = total.to(parameter.device)

    def _broadcast(self, tensors: list[Tensor], purpose: str, source: int = 0) -> None:
        replicas.broadcast(tensors, self.group, purpose, self.bucket_bytes, source)
