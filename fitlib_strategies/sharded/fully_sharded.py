"""A module under torch's `fully_shard`, with all uses of its private names (tried: 2.9, 2.13).

The module keeps the user's own parameters. FSDP's take their place only while they are gathered.
Importing this file takes a second, so it is done late.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.distributed import _composable_state
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from fitlib_strategies.nested import map_tensors, tensors_in
from fitlib_strategies.sharded import splitting
from fitlib_strategies.sharded.gathered import (
    Gathered,
    half_layers_widen,
    in_torchscript,
    vectors_of_norms,
)
from fitlib_strategies.sharded.keeper import Engine, Keeper
from fitlib_strategies.sharded.mesh import Mesh
from fitlib_strategies.sharded.shard import Shard, take_changes
from fitlib_strategies.sharded.steps import Root
from fitlib_strategies.sharded.tensors import set_aside

_Bring = Callable[[Tensor], None]
_Split = Mapping[nn.Module, str]


class FullySharded(Engine):
    """Shards a module unit by unit, and enters each parameter's part in `shards`.

    `bring` makes a parameter whole just before its unit is sharded. Scalars are never sharded.
    """

    offload = False
    policy: MixedPrecisionPolicy | None = None
    #: Without a policy, the type in which to gather what autocast would convert anyway.
    half: torch.dtype | None = None

    def __init__(self, keeper: Keeper, module: nn.Module, mesh: Mesh) -> None:
        super().__init__(keeper)
        self.root = Root(module)
        self._layout, self._mesh = mesh, mesh.device_mesh(keeper.group, keeper.device)
        #: The units that this step's backward pass goes through twice, so that they stay gathered.
        self.kept: set[nn.Module] = set()
        self._replicated: set[Any] = set()
        self._states: dict[nn.Module, Any] = {}
        self._held: dict[Tensor, Any] = {}
        self._seen: set[Tensor] = set()
        self._halves: list[nn.Module] = []

    def shard(self, unit: nn.Module, bring: _Bring, split: _Split, reshards: bool) -> None:
        own = self._bring(unit, bring)
        self._replicate(list(filter(in_torchscript(unit).__contains__, own.values())))
        mine = set(own.values()) - self._replicated
        layers = [each for each in unit.modules() if not mine.isdisjoint(each.parameters(False))]
        half = self.half if unit is not self.root and all(map(_is_converted, layers)) else None
        whole = vectors_of_norms(unit) if half else set()
        self._replicate([p for p in own.values() if p.dim() == 0 or p in whole])
        own = {name: each for name, each in own.items() if each not in self._replicated}
        self._halves += layers if half else ()
        for layer in layers:
            if split.get(layer, splitting.SUMMED) != splitting.SUMMED:
                splitting.split(layer, split[layer], self._mesh["tensor"])

        options: dict[str, Any] = {"reshard_after_forward": reshards}
        if self.offload:
            options["offload_policy"] = CPUOffloadPolicy(self.device.type != "cpu")
        if half or self.policy:
            converting = MixedPrecisionPolicy(half, torch.float32, cast_forward_inputs=False)
            options["mp_policy"] = self.policy or converting
        axes = tuple(axis for axis in self._mesh.mesh_dim_names if axis != "tensor")
        unit.register_forward_hook(_without_views)
        fully_shard(unit, mesh=self._mesh[axes], ignored_params=self._replicated, **options)
        self._states[unit] = state = unit._get_fsdp_state()  # type: ignore[operator]
        # Or a later call could not shard it again.
        self.undo.callback(_composable_state._module_state_mapping.pop, unit, None)
        held = {each.sharded_param: each for group in _groups(state) for each in group.fsdp_params}
        # FSDP notes the type of a unit's gradients only once, and only from what trains then.
        one_type = len({each.dtype for each in held}) == 1
        for name, parameter in own.items():
            sharded = unit.get_parameter(name)
            could_train = one_type and sharded.is_floating_point()
            sharded.requires_grad = parameter.requires_grad or could_train
            self._seen.add(sharded)
            self.hold(parameter, held[sharded])

    def hold(self, parameter: Tensor, held: Any) -> None:
        """Let a parameter stand for FSDP's shard of it."""
        self._held[parameter], self.shards[parameter] = held, self._shard_of(held.sharded_param)
        set_aside(parameter, self.shards[parameter], self.keeper)

    def finish(self, bring: _Bring, split: _Split, rest_whole: bool) -> None:
        """Shard what is in no unit, unless `rest_whole` is set, and start FSDP."""
        if rest_whole:
            self._replicate(list(self._bring(self.root, bring).values()))
        # The rest stays gathered until the backward pass, which needs it first.
        self.shard(self.root, bring, split, reshards=False)
        self._states[self.root]._lazy_init()  # or whatever is called first is taken for the root
        for parameter, held in self._held.items():
            self.shards[parameter].values = held.sharded_param._local_tensor.detach().view(-1)
            self.leaves[parameter] = _leaf_of(held, self._mesh["shard"].size(), self.device)
            _stand_in(parameter, held, self.shards[parameter])
        half_layers_widen(self._halves, self.device)
        for layer in (each for each, style in split.items() if style == splitting.SUMMED):
            for parameter in filter(self.leaves.__contains__, layer.parameters()):
                self._sum_gradient_across_split(self.leaves[parameter])

    def refresh(self, parameter: Tensor) -> None:
        """Make a gathered weight follow a change to its shards."""
        if self._held[parameter].sharded_state.name == "UNSHARDED":
            leaf, whole = self.leaves[parameter], self.keeper.gather(self.shards[parameter])
            if isinstance(leaf, DTensor):
                mesh, placements = leaf.device_mesh, leaf.placements
                whole = distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()
            getattr(leaf, "_local_tensor", leaf).data.copy_(whole)
        self._order_streams()

    def settle(self) -> None:
        """Free whatever is gathered. It would be out of date after a change to the shards."""
        for group in _groups(*self._states.values()):
            group.reshard()

    def end_without_backward(self) -> None:
        """FSDP notes each call for the backward pass, which is what would clear those notes."""
        self.settle()
        self._states[self.root]._comm_ctx.post_forward_order.clear()
        for group in _groups(*self._states.values()):
            group._post_forward_indices.clear()

    def publish(self, changed: Sequence[Tensor]) -> None:
        super().publish(changed)
        self._order_streams()

    def begin_backward(self, reduced: Mapping[Tensor, Tensor]) -> None:
        """Hand FSDP the gradients that it is to add to."""
        for parameter, values in reduced.items():
            sharded = self._held[parameter].sharded_param
            local = values.view(sharded._local_tensor.shape)
            sharded.grad = DTensor(local, sharded._spec, requires_grad=False)
        for unit, state in self._states.items() if self.kept else ():
            if unit in self.kept or unit is self.root:
                for group in _groups(state):
                    group.unshard()
                    group.wait_for_unshard()
                    group.reshard_after_backward = False

    def end_backward(self) -> dict[Tensor, Tensor]:
        """Return this rank's parts of the reduced gradients."""
        # FSDP overlooks a unit's second pass, as under reentrant checkpointing.
        if any(held.unsharded_param.grad is not None for held in self._held.values()):
            self._states[self.root]._root_post_backward_final_callback()
        for group in _groups(*self._states.values()):
            group.reshard_after_backward = True
            group.reshard()
        reduced = {}
        for parameter, held in self._held.items():
            if (gradient := held.sharded_param.grad) is not None:
                reduced[parameter], held.sharded_param.grad = gradient._local_tensor.view(-1), None
        return reduced

    def _bring(self, unit: nn.Module, bring: _Bring) -> dict[str, Tensor]:
        own: dict[str, Tensor] = {n: p for n, p in unit.named_parameters() if p not in self._seen}
        for parameter in own.values():
            bring(parameter)
        return own

    def _replicate(self, parameters: Sequence[Tensor]) -> None:
        self._replicated.update(parameters)
        self._seen.update(parameters)
        self.leaves |= {each: each for each in parameters}

    def _shard_of(self, tensor: Any) -> Shard:
        """A rank has its tensor-parallel block's share of the rows."""
        group, shape = self.keeper.group, tensor.shape
        sizes, at = self._layout.sizes(group.size), self._layout.position(group)
        placement = tensor.placements[-1] if "tensor" in tensor.device_mesh.mesh_dim_names else None
        dimension = getattr(placement, "dim", None)
        rows, first, width, columns = shape[0], 0, shape[1:].numel(), None
        if dimension == 0:
            rows //= sizes["tensor"]
            first = at["tensor"] * rows
        elif dimension == 1:
            width //= sizes["tensor"]
            columns = slice(at["tensor"] * width, (at["tensor"] + 1) * width)
        first += min(at["shard"] * -(-rows // sizes["shard"]), rows)
        spare = at["replica"] > 0 or (dimension is None and at["tensor"] > 0)
        values = tensor._local_tensor.detach().view(-1)
        return Shard(shape, first * width, values, ("rows", dimension), spare, columns)

    def _sum_gradient_across_split(self, leaf: Tensor) -> None:
        def summed(gradient: Tensor) -> Tensor:
            total = gradient.clone(memory_format=torch.contiguous_format)
            torch.distributed.all_reduce(total, group=self._mesh["tensor"].get_group())
            return total

        trainable, leaf.requires_grad = leaf.requires_grad, True  # a frozen one takes no hook
        self.undo.enter_context(leaf.register_hook(summed))
        leaf.requires_grad = trainable

    def _order_streams(self) -> None:
        """Have the next gather wait for what has just changed the shards."""
        state = self._states[self.root]
        for stream in (
            state._comm_ctx.all_gather_copy_in_stream,
            state._comm_ctx.all_gather_stream,
        ):
            stream.wait_stream(state._device_handle.current_stream())


def _leaf_of(held: Any, shards: int, device: torch.device) -> Tensor:
    """Have FSDP make the tensor that it will gather into, without gathering anything yet."""
    (part,) = held.all_gather_inputs
    held.init_all_gather_outputs([part.numel()], [part.dtype], shards, device)
    held.init_unsharded_param()
    held.free_unsharded_param()
    leaf: Tensor = held.unsharded_param
    return leaf


def _stand_in(parameter: Tensor, held: Any, shard: Shard) -> None:
    """Have FSDP put the user's parameter back as it frees a weight, and keep changes to that."""
    leaf, gather, free, version = held.unsharded_param, held.to_unsharded, held.to_sharded, 0
    if type(leaf) is nn.Parameter:
        leaf.__class__ = Gathered

    def to_unsharded() -> None:
        nonlocal version
        with DisableTorchFunctionSubclass():
            held.sharded_param.requires_grad = parameter.requires_grad
        gather()
        version = leaf._version

    def to_sharded() -> None:
        if (isinstance(leaf, Gathered) and leaf.take_mark()) or leaf._version != version:
            take_changes(shard, leaf.full_tensor() if isinstance(leaf, DTensor) else leaf)
        if leaf.requires_grad != held.sharded_param.requires_grad:
            parameter.requires_grad = leaf.requires_grad
        free()
        held._setattr_on_modules(parameter)

    held.to_unsharded, held.to_sharded = to_unsharded, to_sharded
    held.reset_sharded_param = lambda: None  # it would look for its own in the module
    held._setattr_on_modules(parameter)


def _groups(*states: Any) -> list[Any]:
    """Up to torch 2.11 a unit has at most one group of parameters."""
    lists = [getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] for s in states]
    return [group for groups in lists for group in groups if group is not None]


def _is_converted(layer: nn.Module) -> bool:
    """Whether autocast would use the layer's matrices in half precision."""
    wide = any(each.dtype is torch.float64 for each in layer.parameters(recurse=False))
    return not (wide or isinstance(layer, (nn.Embedding, nn.EmbeddingBag)))


def _without_views(layer: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place operation on a view would drop the hook that gathers for the backward pass."""
    if any(each.requires_grad and each._base is not None for each in tensors_in(output)):
        return map_tensors(output, lambda each: each if each._base is None else each.clone())
    return None
