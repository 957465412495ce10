"""What every rank has a copy of, and keeps equal to rank 0's."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fitlib_strategies.distributed.process_group import ProcessGroup
from fitlib_strategies.distributed.reducer import in_buckets

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def require_same_layout(tensors: Iterable[Tensor], group: ProcessGroup) -> None:
    tensors = list(tensors)
    if any(map(is_lazy, tensors)):
        raise ValueError(
            "Lazy layers would get other weights on each rank. Run one batch through the "
            "module first."
        )
    layouts = group.distinct([(t.shape, t.dtype) for t in tensors], "the module's layout")
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise ValueError(
                f"The module has other parameters or buffers on rank {rank} than on rank 0. "
                "All ranks must build the same module."
            )


def broadcast(
    tensors: Iterable[Tensor],
    group: ProcessGroup,
    purpose: str,
    bucket_bytes: int = 25 << 20,
    source: int = 0,
) -> None:
    """Overwrite tensors with those of the group's rank `source`."""
    with torch.no_grad(), group.waiting(purpose):
        for bucket in in_buckets([t for t in tensors if not t.is_sparse], bucket_bytes):
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            dist.broadcast(flat.view(torch.uint8), group=group.carrier_of(flat), group_src=source)
            pieces = flat.split([tensor.numel() for tensor in bucket])
            for tensor, piece in zip(bucket, pieces, strict=True):
                if group.rank != source:
                    tensor.copy_(piece.view(tensor.shape))


def replicated(module: nn.Module, group: ProcessGroup, buffers: bool = True) -> list[Tensor]:
    """Return the weights and saved buffers that all ranks have in one shape. All must call it."""
    saved = module.state_dict(keep_vars=True) if buffers else {}
    own: dict[str, Tensor] = dict(module.named_parameters())
    own |= {name: each for name, each in module.named_buffers() if name in saved}
    mine = {name: (each.shape, each.dtype) for name, each in own.items()}
    ranks = group.distinct(mine, "the end of whole_weights, or of a short window")
    return [own[name] for name in own if all(theirs.get(name) == mine[name] for theirs in ranks)]


class SharedBuffers:
    """The buffers that a checkpoint holds. With `sync_batchnorm`, batch norm spans all ranks."""

    def __init__(self, module: nn.Module, sync_batchnorm: bool) -> None:
        self._plain_norms = [
            (parent, name, child)
            for parent in module.modules()
            for name, child in parent.named_children()
            if sync_batchnorm and isinstance(child, _BATCH_NORMS)
        ]
        for parent, name, norm in self._plain_norms:
            setattr(parent, name, nn.SyncBatchNorm.convert_sync_batchnorm(norm))
        saved = module.state_dict(keep_vars=True).keys()
        buffers = [name.rpartition(".") for name, _ in module.named_buffers() if name in saved]
        self._owners = [(module.get_submodule(path), name) for path, _, name in buffers]
        self._layouts = [(buffer.shape, buffer.dtype) for buffer in self.current()]

    def current(self) -> list[Tensor]:
        return [getattr(owner, name) for owner, name in self._owners]

    def alike(self, group: ProcessGroup) -> list[Tensor]:
        """Return those of one shape on all ranks. A cache that grew apart is its rank's own."""
        if not (buffers := self.current()):
            return []
        now = [None if each is None else (each.shape, each.dtype) for each in buffers]
        changes = {i: layout for i, layout in enumerate(now) if layout != self._layouts[i]}
        everyones = group.distinct(changes, "the shapes of the buffers")
        apart = {
            index
            for index in set().union(*everyones)
            if any(theirs.get(index, self._layouts[index]) != now[index] for theirs in everyones)
        }
        return [each for i, each in enumerate(buffers) if i not in apart and each is not None]

    def close(self) -> None:
        for parent, name, norm in self._plain_norms:  # they share their weights and statistics
            setattr(parent, name, norm.train(getattr(parent, name).training))
