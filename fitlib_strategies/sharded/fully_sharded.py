"""A module under torch's `fully_shard`, with all uses of its private names (tried: 2.11, 2.13).

Importing this file takes a second, so it is done late.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from fitlib_strategies.distributed.process_group import ProcessGroup
from fitlib_strategies.nested import map_tensors, tensors_in
from fitlib_strategies.sharded.shard import Shard
from fitlib_strategies.sharded.steps import Root

__all__ = ["FullySharded", "gradient_like", "shard_of"]


def shard_of(tensor: Tensor, group: ProcessGroup) -> Shard | None:
    """Return this rank's rows of a tensor that is sharded over `group`."""
    if not isinstance(tensor, DTensor):
        return None
    rows = tensor.shape[0]
    first_row = min(group.rank * -(-rows // group.size), rows)
    start = first_row * tensor.shape[1:].numel()
    return Shard(tensor.shape, start, tensor._local_tensor.detach().view(-1))


def gradient_like(parameter: Tensor, values: Tensor) -> Tensor:
    assert isinstance(parameter, DTensor)
    local = values.view(parameter._local_tensor.shape)
    return DTensor(local, parameter._spec, requires_grad=False)


class FullySharded:
    """Shards the units, and then the rest of the module unless `rest_whole` is set.

    `bring` makes a parameter whole just before its unit is sharded. Scalars are never sharded.
    """

    def __init__(self, module: nn.Module, group: ProcessGroup) -> None:
        self.root, self._group = Root(module), group
        #: For each of the user's parameters, the one that has taken its place in the module.
        self.current: dict[Tensor, Tensor] = {}
        #: For each of those, the tensor that stands for it in autograd's graph.
        self.leaves: dict[Tensor, Tensor] = {}
        self.replicated: list[Tensor] = []
        self.rest: list[nn.Module] = []
        self._units: list[Any] = []

    def shard(
        self,
        units: Sequence[nn.Module],
        bring: Callable[[Tensor], None],
        rest_whole: bool,
        device: torch.device,
        offload: bool,
        **options: Any,
    ) -> None:
        options["mesh"] = DeviceMesh.from_group(self._group.device_group, device.type)
        if offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type != "cpu")
        for unit in [*units, self.root]:
            own = {name: p for name, p in unit.named_parameters() if p not in self.leaves}
            for name, parameter in list(own.items()):
                bring(parameter)
                if parameter.dim() == 0 or (rest_whole and unit is self.root):
                    self.replicated.append(own.pop(name))
                    self.current[parameter] = self.leaves[parameter] = parameter
            if unit is self.root:
                # The rest stays gathered until the backward pass, which needs it first.
                options["reshard_after_forward"] = False
                rest = set(own.values())
                self.rest = [m for m in unit.module.modules() if rest.intersection(m.parameters())]
            unit.register_forward_hook(_without_views)
            fully_shard(unit, ignored_params=set(self.replicated), **options)  # type: ignore[arg-type]
            self._units.append(unit)
            for name, parameter in own.items():
                self.current[parameter] = sharded = unit.get_parameter(name)
                self.leaves[sharded] = sharded
                parameter.data = parameter.new_empty(0, device="cpu")
        with torch.no_grad():
            self.root(lambda: None, None)  # FSDP takes whatever is called first for the root
        self._find_leaves()

    def _find_leaves(self) -> None:
        self.reshard()
        for unit in self._units:
            sharded = list(unit.parameters())
            unit.unshard()
            pairs = zip(sharded, unit.parameters(), strict=True)
            self.leaves |= {each: leaf for each, leaf in pairs if leaf is not each}
            unit.reshard()

    def reshard(self) -> None:
        """Free whatever is gathered. It would be out of date after a change to the shards."""
        for unit in self._units:
            unit.reshard()

    def finish_backward(self) -> None:
        """Reduce what FSDP overlooks: a unit's second pass under reentrant checkpointing."""
        if any(leaf.grad is not None for each, leaf in self.leaves.items() if leaf is not each):
            self._units[-1]._get_fsdp_state()._root_post_backward_final_callback()
        self.reshard()

    def forget(self) -> None:
        """Let the layers be sharded again by a later call."""
        for unit in self._units:
            _composable_state._module_state_mapping.pop(unit, None)


def _without_views(layer: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place operation on a view would drop the hook that gathers for the backward pass."""
    if any(each.requires_grad and each._base is not None for each in tensors_in(output)):
        return map_tensors(output, lambda each: each if each._base is None else each.clone())
    return None
