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
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from fitlib_strategies import gradients
from fitlib_strategies.advice import require
from fitlib_strategies.sharded.shard import Shard
from fitlib_strategies.sharded.steps import Root
from fitlib_strategies.sharded.zero_guards import Partitioned

__all__ = ["LATER_ATTRIBUTES", "Engine", "FlatEngine", "PartitionedEngine", "import_deepspeed"]

#: The starts of the names that stage 3 gives to layers while it runs.
LATER_ATTRIBUTES = ("ds_", "applied_pre_backward", "_external_params", "_ds_")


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


class Engine:
    """What the stages share. `trained` are the parameters that have fp32 weights in the engine."""

    def __init__(self, trained: list[Tensor], half: torch.dtype | None, device: torch.device):
        self.deepspeed = import_deepspeed(device)
        self.trained, self.half, self.device = trained, half, device
        #: This rank's part of each parameter that is sharded.
        self.shards: dict[Tensor, Shard] = {}
        #: The parameters that the latest backward pass has reached.
        self.reached: set[Tensor] = set()
        self.started = False
        self.engine: Any = None
        self.zero: Any = None
        self._undo = contextlib.ExitStack()

    def _initialize(self, model: nn.Module, config: dict[str, Any]) -> None:
        frozen = [each for each in self.trained if not each.requires_grad]
        for parameter in frozen:  # or the engine would leave them out for good
            parameter.requires_grad = True
        with self._environment():
            optimizer = _StandIn(self.trained) if self.trained else None
            self.engine, *_ = self.deepspeed.initialize(
                model=model, optimizer=optimizer, config=config
            )
        self.zero = self.engine.optimizer
        self._undo.callback(self.engine.destroy)
        # Its hooks reduce only inside `reducing`, and never end a backward pass by themselves.
        self.engine._running_engine_backward = self.zero._coalesce_grad_reduction = True
        for parameter in self.trained:
            self._undo.enter_context(parameter.register_post_accumulate_grad_hook(self.reached.add))
        for parameter in frozen:
            parameter.requires_grad = False

    @contextlib.contextmanager
    def _environment(self) -> Iterator[None]:
        """Point DeepSpeed to this process group and device, and keep it from chatting."""
        groups, logger = self.deepspeed.utils.groups, self.deepspeed.utils.logger
        level = logger.level
        if "LOCAL_RANK" not in os.environ:  # the first process has started the others itself
            self._undo.callback(os.environ.pop, "LOCAL_RANK")
        else:
            self._undo.callback(os.environ.update, LOCAL_RANK=os.environ["LOCAL_RANK"])
        if self.device.index is not None or "LOCAL_RANK" not in os.environ:
            os.environ["LOCAL_RANK"] = str(self.device.index or 0)  # it takes this for the device
        logger.setLevel(max(level, logging.ERROR))
        if self.device.type == "cpu":  # it asks for fast kernels, but torch has slow ones too
            self.deepspeed.get_accelerator().is_fp16_supported = lambda: True
        groups._WORLD_GROUP = dist.group.WORLD  # its own copy would outlive a failure
        self._undo.callback(groups._release_process_group_references)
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
            self.engine._backward_epilogue()
        finally:
            self.zero._coalesce_grad_reduction = True

    def close(self) -> None:
        comm = self.deepspeed.comm
        get_rank, comm.get_rank = comm.get_rank, lambda *_: 0  # a failure has ended the group
        try:
            self._undo.close()
        finally:
            comm.get_rank = get_rank

    def gradients(self) -> tuple[dict[Tensor, Tensor], bool]:
        """Return the parts of what was just reduced, in fp32, and whether they are borrowed."""
        raise NotImplementedError

    def settle(self) -> None:
        """Take into the shards what the user has changed in the weights that the module runs on."""
        raise NotImplementedError

    def publish(self) -> None:
        """Let the module run on the shards' new values."""
        raise NotImplementedError

    def _clear_gradients(self) -> None:
        raise NotImplementedError


def _paired(master: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """Take the engine's fp32 weights and those that the module runs on. In fp32, one will do."""
    if (master.dtype, master.device) == (live.dtype, live.device):
        master.data = live.data
    return master.detach(), live.detach()


def _take_changes(master: Tensor, live: Tensor) -> None:
    if master.data_ptr() != live.data_ptr():
        live = live.detach().to(master.device)
        torch.where(live == master.to(live.dtype), master, live, out=master)


class FlatEngine(Engine):
    """Stages 1 and 2: every rank has all weights, as views of one flat tensor."""

    def start(self, config: dict[str, Any]) -> None:
        exact = {each: each.data.cpu() for each in self.trained} if self.half else {}
        self._initialize(nn.ParameterList(self.trained), config)
        self._master, self._live = _paired(
            self.zero.single_partition_of_fp32_groups[0],
            self.zero.parallel_partitioned_bit16_groups[0][dist.get_rank()],
        )
        self._offsets = {}
        for parameter in self.trained:
            start = offset = length = 0
            if (mapping := parameter._hp_mapping) is not None:  # type: ignore[attr-defined]
                start, length = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
                offset = mapping.hp_fragment_address.start
            self._offsets[parameter] = part = slice(int(offset), int(offset + length))
            self.shards[parameter] = shard = Shard(parameter.shape, int(start), self._master[part])
            if mapping is not None:  # its view would keep the copy that `_paired` has let go
                mapping.hp_fragment = shard.values
            if exact:
                shard.values.copy_(exact.pop(parameter).view(-1)[shard.start : shard.stop])
        self.started = True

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
        _take_changes(self._master, self._live)

    def publish(self) -> None:
        self.zero.update_lp_params()


class PartitionedEngine(Engine):
    """Stage 3: a layer's weights are gathered for its calls."""

    def start(self, root: Root, bring: Callable[[Tensor], None], config: dict[str, Any]) -> None:
        trained, exact = set(self.trained), {}
        with self._environment():
            sharder = self.deepspeed.zero.Init(
                config_dict_or_path=config, mem_efficient_linear=False
            )
        # torch's own would keep each gathered weight for the backward pass, through a view of it.
        self._undo.callback(setattr, nn.functional, "linear", nn.functional.linear)
        if config["zero_optimization"].get("memory_efficient_linear", True):
            nn.functional.linear = self.deepspeed.runtime.zero.linear.zero3_linear_wrap
        for parameter in root.parameters():
            bring(parameter)
            whole = parameter.data
            if parameter in trained:
                parameter.data = whole.to(self.half or torch.float32)
            sharder._convert_to_zero_parameters([parameter])
            own = parameter.ds_tensor  # type: ignore[attr-defined]
            start = min(dist.get_rank() * own.numel(), whole.numel())
            values = whole.view(-1)[start : start + own.numel()]
            self.shards[parameter] = Shard(whole.shape, start, own.data[: values.numel()])
            if parameter in trained and self.half:
                exact[parameter] = values.to("cpu", copy=True)
        self._initialize(root, config)
        self._offload = self.zero.parameter_offload if self.trained else self.zero
        self._pairs = []
        if self.trained:
            flats = self.zero.fp32_partitioned_groups_flat, self.zero.fp16_partitioned_groups_flat
            self._pairs = [_paired(*pair) for pair in zip(*flats, strict=True)]
        for parameter in root.parameters():
            shard, source = self.shards[parameter], parameter.ds_tensor.data  # type: ignore[attr-defined]
            if parameter in trained:
                source, _ = self.zero._get_fp32_opt_state_partition(parameter, False)
            shard.values = source.detach()[: shard.values.numel()]
            if parameter in exact:
                shard.values.copy_(exact.pop(parameter))
            if type(parameter) is nn.Parameter:
                parameter.__class__ = Partitioned
                self._undo.callback(setattr, parameter, "__class__", nn.Parameter)
        self.started = True

    def gradients(self) -> tuple[dict[Tensor, Tensor], bool]:
        find = functools.partial(
            self.zero._get_fp32_grad_state_partition, release_swap_buffers=False
        )
        parts = {each: find(each)[0][: self.shards[each].values.numel()] for each in self.reached}
        if self.half and not self.zero.offload_optimizer:
            copies = {each: torch.empty_like(self.shards[each].values) for each in parts}
            gradients.copy(list(copies.values()), list(parts.values()))
            return copies, False
        return parts, True

    def _clear_gradients(self) -> None:
        self.zero.zero_grad()

    def settle(self) -> None:
        gathered: Sequence[Any] = [p for p in self._offload.persistent_parameters if p.numel()]
        if gathered:  # small parameters stay whole, and so may have been changed in place
            shards = [self.shards[each] for each in gathered]
            own = [
                p.ds_tensor.data[: s.values.numel()] for p, s in zip(gathered, shards, strict=True)
            ]
            new = [p.data.view(-1)[s.start : s.stop] for p, s in zip(gathered, shards, strict=True)]
            gradients.copy(own, new)
        for master, live in self._pairs:
            _take_changes(master, live)

    def publish(self) -> None:
        self._offload.partition_all_parameters()
        if self.trained:
            for number in range(len(self._pairs)):
                self.zero._reassign_or_swap_out_partitioned_parameters(number)
            self.zero._post_step(set())
