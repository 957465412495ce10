"""DeepSpeed's engine, driven from outside. Only this file uses its private names (tried: 0.20.3).

The engine gets a stand-in for the optimizer, and never steps. It shards, gathers and reduces, and
keeps the fp32 weights that the user's optimizers then step on.
"""

import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from fitlib_strategies import gradients
from fitlib_strategies.advice import require
from fitlib_strategies.launch.world import work_clock
from fitlib_strategies.sharded.gathered import Gathered
from fitlib_strategies.sharded.keeper import Engine, Keeper
from fitlib_strategies.sharded.shard import Shard, take_changes
from fitlib_strategies.sharded.steps import Root
from fitlib_strategies.sharded.tensors import set_aside
from fitlib_strategies.sharded.zero_layers import Double


def import_deepspeed(device: torch.device) -> ModuleType:
    if device.type == "cpu":  # it chooses once, at its import
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    with contextlib.ExitStack() as undo:
        if "mlflow" not in sys.modules:  # its autotuner would import that, which has telemetry
            sys.modules["mlflow"] = None  # type: ignore[assignment]
            undo.callback(sys.modules.pop, "mlflow")
        deepspeed = require("deepspeed", "deepspeed")
    if (chosen := deepspeed.get_accelerator().device_name()) != device.type:
        raise ValueError(
            f"DeepSpeed has chosen the device {chosen} for this process, but the Fitter runs on "
            f"{device.type}. Set DS_ACCELERATOR={device.type} before DeepSpeed is imported."
        )
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for a minute
    warnings.filterwarnings("ignore", "`torch.distributed.(all_gather_into|reduce_scatter)_tensor`")
    return deepspeed


class _StandIn(Optimizer):
    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})


class _ZeRO(Engine):
    """What the stages share. `trained` are the parameters that have fp32 weights in the engine."""

    def __init__(self, keeper: Keeper, trained: list[Tensor], half: torch.dtype | None) -> None:
        super().__init__(keeper)
        self.deepspeed, self.trained, self.half = import_deepspeed(self.device), trained, half
        #: The parameters that the latest backward pass has reached.
        self.reached: set[Tensor] = set()

    def _initialize(self, model: nn.Module, config: dict[str, Any]) -> None:
        trained = [self.leaves.get(each, each) for each in self.trained]
        frozen = [each for each in trained if not each.requires_grad]
        for parameter in frozen:  # or the engine would leave them out for good
            parameter.requires_grad = True
        with self._environment():
            optimizer = _StandIn(trained) if trained else None
            self.engine, *_ = self.deepspeed.initialize(
                model=model, optimizer=optimizer, config=config
            )
        self.zero = self.engine.optimizer
        self.undo.callback(self._destroy)
        # Its hooks reduce only inside `reducing`, and never end a backward pass by themselves.
        self.engine._running_engine_backward = self.zero._coalesce_grad_reduction = True
        for parameter, twin in zip(self.trained, trained, strict=True):
            note = functools.partial(lambda own, _: self.reached.add(own), parameter)
            self.undo.enter_context(twin.register_post_accumulate_grad_hook(note))
        for parameter in frozen:
            parameter.requires_grad = False

    @contextlib.contextmanager
    def _environment(self) -> Iterator[None]:
        """Point DeepSpeed to this process group and device, and keep it from chatting."""
        groups, logger = self.deepspeed.utils.groups, self.deepspeed.utils.logger
        level = logger.level
        if "LOCAL_RANK" not in os.environ:  # the first process has started the others itself
            self.undo.callback(os.environ.pop, "LOCAL_RANK")
        else:
            self.undo.callback(os.environ.update, LOCAL_RANK=os.environ["LOCAL_RANK"])
        if self.device.index is not None or "LOCAL_RANK" not in os.environ:
            os.environ["LOCAL_RANK"] = str(self.device.index or 0)  # it takes this for the device
        logger.setLevel(max(level, logging.ERROR))
        if self.device.type == "cpu":  # it asks for fast kernels, but torch has slow ones too
            self.deepspeed.get_accelerator().is_fp16_supported = lambda: True
        groups._WORLD_GROUP = dist.group.WORLD  # its own copy would outlive a failure
        self.undo.callback(groups._release_process_group_references)
        try:
            self.deepspeed.init_distributed(dist_init_required=False, verbose=False)
            yield
        finally:
            logger.setLevel(level)

    @contextlib.contextmanager
    def reducing(self) -> Iterator[None]:
        """Surround a backward pass that all ranks make alike. No parameter may have a `grad`."""
        self.reached.clear()
        self._clear_gradients()
        self.zero.clear_backward_seen_flag()
        self.zero._coalesce_grad_reduction = False
        try:
            self.engine._backward_prologue()
            yield
            with work_clock.stopped():
                self.engine._backward_epilogue()
        finally:
            self.zero._coalesce_grad_reduction = True

    def _destroy(self) -> None:
        # A failure may have ended the group.
        with mock.patch.object(self.deepspeed.comm, "get_rank", return_value=0):
            self.engine.destroy()

    def gradients(self) -> tuple[dict[Tensor, Tensor], bool]:
        """Return the parts of what was just reduced, in fp32, and whether they are borrowed."""
        raise NotImplementedError

    def _clear_gradients(self) -> None:
        self.zero.zero_grad()


def _paired(master: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """Take the engine's fp32 weights and those that the module runs on. In fp32, one will do."""
    if (master.dtype, master.device) == (live.dtype, live.device):
        master.data = live.data
    return master.detach(), live.detach()


class FlatEngine(_ZeRO):
    """Stages 1 and 2: every rank has all weights, as views of one flat tensor."""

    def start(self, config: dict[str, Any]) -> None:
        exact = {each: each.data.cpu() for each in self.trained} if self.half else {}
        self._initialize(nn.ParameterList(self.trained), config)
        master, live = _paired(
            self.zero.single_partition_of_fp32_groups[0],
            self.zero.parallel_partitioned_bit16_groups[0][dist.get_rank()],
        )
        self._offsets, self._is_copy = {}, master.data_ptr() != live.data_ptr()
        #: How often each weight had been written to when its shard last agreed with it.
        self._versions: dict[Tensor, int] = {}
        for parameter in self.trained:
            start = offset = length = 0
            if (mapping := parameter._hp_mapping) is not None:  # type: ignore[attr-defined]
                start, length = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
                offset = mapping.hp_fragment_address.start
            self._offsets[parameter] = part = slice(int(offset), int(offset + length))
            shard = Shard(parameter.shape, int(start), master[part], len(self._offsets))
            self.shards[parameter] = shard
            if mapping is not None:  # its view would keep the copy that `_paired` has let go
                mapping.hp_fragment = shard.values
            if exact:
                shard.values.copy_(exact.pop(parameter).view(-1)[shard.start : shard.stop])
            if type(parameter) is nn.Parameter:
                parameter.__class__ = Gathered
                self.undo.callback(setattr, parameter, "__class__", nn.Parameter)

    def reduce_local(self, gradients: dict[Tensor, Tensor]) -> None:
        """Reduce whole gradients. All ranks give those of the same parameters, in one order."""
        with self.reducing():
            while gradients:
                parameter, gradient = gradients.popitem()
                parameter.grad = gradient
                del gradient  # the engine frees it
                self.reached.add(parameter)
                self.zero.process_gradients(parameter, 0)

    def gradients(self) -> tuple[dict[Tensor, Tensor], bool]:
        zero = self.zero
        if zero.cpu_offload:
            zero._wait_for_offload_copies()
            flat = zero.single_partition_of_fp32_groups[0].grad
        else:
            flat = torch.cat([part.view(-1) for part in zero.averaged_gradients[0]]).float()
            self._clear_gradients()
        return {each: flat[self._offsets[each]] for each in self.reached}, zero.cpu_offload

    def _clear_gradients(self) -> None:
        zero = self.zero
        zero.zero_grad()
        zero._release_preflattened_grad_buffers()
        zero.micro_step_id, zero.averaged_gradients[0], zero.all_grad_tensors[0] = -1, None, None
        if zero.cpu_offload:
            zero._offload_accumulated_param_ids = set()
            zero._offload_partition_only_param_ids = set()
            zero._offload_unpublished_param_ids = set()
            zero.reset_cpu_buffers()

    def settle(self) -> None:
        for parameter in self.trained if self._is_copy else ():
            marked = not isinstance(parameter, Gathered) or parameter.take_mark()
            if marked or parameter._version != self._versions.get(parameter):
                take_changes(self.shards[parameter], parameter)
                self._versions[parameter] = parameter._version

    def refresh(self, parameter: Tensor) -> None:
        parameter.data.copy_(self.keeper.gather(self.shards[parameter]))

    def publish(self, changed: Sequence[Tensor]) -> None:
        self.zero.update_lp_params()
        super().publish(changed)
        self._versions = {each: each._version for each in self.trained}


class PartitionedEngine(_ZeRO):
    """Stage 3: a layer's weights are gathered for its calls."""

    def start(
        self,
        module: nn.Module,
        parameters: Collection[Tensor],
        bring: Callable[[Tensor], None],
        seen_as: torch.dtype | None,
        config: dict[str, Any],
    ) -> None:
        """Shard `parameters`. The user's code finds the trained ones in the type `seen_as`."""
        trained = set(self.trained)
        with self._environment():
            sharder = self.deepspeed.zero.Init(
                config_dict_or_path=config, mem_efficient_linear=False
            )
        # torch's own would keep each gathered weight for the backward pass, through a view of it.
        self.undo.callback(setattr, nn.functional, "linear", nn.functional.linear)
        if config["zero_optimization"].get("memory_efficient_linear", True):
            nn.functional.linear = self._linear_that_frees(nn.functional.linear)
        for parameter in parameters:
            bring(parameter)
            whole = exact = parameter.data
            if parameter in trained:
                whole, exact = whole.to(self.half or torch.float32), whole.float()
            self.leaves[parameter] = twin = nn.Parameter(whole, parameter.requires_grad)
            sharder._convert_to_zero_parameters([twin])
            part = twin.ds_tensor.data  # type: ignore[attr-defined]
            start = min(dist.get_rank() * len(part), whole.numel())
            values = exact.view(-1)[start : start + len(part)]
            # Only a trained weight's fp32 digits have to wait somewhere for the engine to start.
            values = values.to("cpu", copy=True) if parameter in trained else part[: len(values)]
            self.shards[parameter] = shard = Shard(whole.shape, start, values, "even")
            set_aside(parameter, shard, self.keeper, seen_as if parameter in trained else None)

        self.doubles = {
            layer: Double(layer, self.leaves, trained, self._take_changes)
            for layer in module.modules()
            if any(each in self.leaves for each in layer.parameters(recurse=False))
        }
        self.root = Root(nn.ModuleList(self.doubles.values()))
        self._initialize(self.root, config)
        self._offload = self.zero.parameter_offload if self.trained else self.zero
        if self.trained:
            flats = self.zero.fp32_partitioned_groups_flat, self.zero.fp16_partitioned_groups_flat
            for pair in zip(*flats, strict=True):
                _paired(*pair)
        for parameter, held in self.leaves.items():
            shard, source = self.shards[parameter], held.ds_tensor.data  # type: ignore[attr-defined]
            if parameter in trained:
                source, _ = self.zero._get_fp32_opt_state_partition(held, False)
            shard.values = source.detach()[: shard.values.numel()].copy_(shard.values)
        self._kept: set[nn.Module] = set()
        for name in ("pre_sub_module_backward_function", "post_sub_module_backward_function"):
            hook = functools.partial(self._unless_kept, getattr(self._offload, name))
            setattr(self._offload, name, hook)

    def keep(self, layer: nn.Module) -> None:
        """Keep a layer gathered for this step, since the engine expects one backward pass."""
        self._kept.add(self.doubles[layer])
        self.gather_kept()

    def gather_kept(self) -> None:
        for double in filter(self._kept.__contains__, self.doubles.values()):
            for twin in double.parameters():
                self._wait_for(twin)
                twin.is_external_param = True  # type: ignore[attr-defined]
                twin.all_gather()  # type: ignore[attr-defined]

    def release_kept(self) -> None:
        while self._kept:
            for twin in self._kept.pop().parameters():
                twin.is_external_param = False  # type: ignore[attr-defined]

    def gradients(self) -> tuple[dict[Tensor, Tensor], bool]:
        parts = {}
        for each in self.reached:
            part, _ = self.zero._get_fp32_grad_state_partition(self.leaves[each], False)
            parts[each] = part[: self.shards[each].values.numel()]
        if self.half and not self.zero.offload_optimizer:
            copies = {each: torch.empty_like(self.shards[each].values) for each in parts}
            gradients.copy(list(copies.values()), list(parts.values()))
            return copies, False
        return parts, True

    def refresh(self, parameter: Tensor) -> None:
        twin: Any = self.leaves[parameter]
        self._wait_for(twin)
        self._copy_to_engine(parameter)
        if twin.ds_status.name == "AVAILABLE":
            twin.data.copy_(self.keeper.gather(self.shards[parameter]))

    def publish(self, changed: Sequence[Tensor]) -> None:
        super().publish(changed)
        self._offload.partition_all_parameters()
        if self.trained:
            for number in range(len(self.zero.fp32_partitioned_groups_flat)):
                self.zero._reassign_or_swap_out_partitioned_parameters(number)
            self.zero._post_step(set())
        self._order_streams()

    def _take_changes(self, parameter: Tensor) -> None:
        take_changes(self.shards[parameter], self.leaves[parameter])
        self._copy_to_engine(parameter)

    def _copy_to_engine(self, parameter: Tensor) -> None:
        values = self.shards[parameter].values
        self.leaves[parameter].ds_tensor.data[: values.numel()].copy_(values)  # type: ignore[attr-defined]
        self._order_streams()

    def _order_streams(self) -> None:
        """The engine gathers on a stream of its own, which would not wait for a change."""
        if (stream := self._offload._DeepSpeedZeRoOffload__allgather_stream) is not None:
            stream.wait_stream(self.deepspeed.get_accelerator().current_stream())

    def _wait_for(self, twin: Tensor) -> None:
        if twin in (on_their_way := self.root.ds_inflight_param_registry):  # type: ignore[operator]
            on_their_way.pop(twin).wait()  # type: ignore[operator, union-attr]

    def _unless_kept(self, hook: Callable[[nn.Module], None], double: nn.Module) -> None:
        if double not in self._kept:
            hook(double)

    def _linear_that_frees(self, plain: Any) -> Any:
        freeing = self.deepspeed.runtime.zero.linear.zero3_linear_wrap

        def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
            return (freeing if hasattr(weight, "ds_id") else plain)(input, weight, bias)

        return linear
