"""DeepSpeed's ZeRO: stage 1 shards the optimizer's state, 2 also gradients, and 3 also weights."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fitlib_strategies import gradients
from fitlib_strategies.base import RunFacts
from fitlib_strategies.hardware import Hardware
from fitlib_strategies.parameters import parameters_of, with_gradient_on_any_rank
from fitlib_strategies.precision import DoublePrecision, HalfPrecision
from fitlib_strategies.sharded import weights, zero_config, zero_engine
from fitlib_strategies.sharded.gathered import half_layers_widen, in_torchscript, vectors_of_norms
from fitlib_strategies.sharded.shard import Shard
from fitlib_strategies.sharded.steps import Root, Steps
from fitlib_strategies.sharded.strategy import ShardedStrategy
from fitlib_strategies.sharded.tensors import PLAIN_BACKWARD
from fitlib_strategies.sharded.zero_engine import FlatEngine, PartitionedEngine
from fitlib_strategies.sharded.zero_layers import HalfWeights

T = TypeVar("T")


class DeepSpeedStrategy(ShardedStrategy):
    """`"deepspeed"` and its named stages: ZeRO, on DeepSpeed's engine.

    The engine shards, gathers and reduces. The Fitter accumulates, scales and clips, and your own
    optimizers and schedulers step. It needs the `deepspeed` extra.

    | In the config | What happens |
    |---|---|
    | `zero_optimization`, `communication_data_type`, `data_types`, logging | The engine gets it. |
    | `gradient_accumulation_steps`, `gradient_clipping`, the batch sizes | It is checked. |
    | `fp16.enabled`, `bf16.enabled`, `optimizer` | It is checked. |
    | `scheduler` | Its `params` must be `"auto"`, and the module's scheduler takes its place. |
    | `fp16.loss_scale`, `initial_scale_power`, `loss_scale_window` | It sets fp16's loss scale. |
    | `fp16.hysteresis`, `consecutive_hysteresis`, `min_loss_scale` | It sets how that falls. |
    | NVMe, quantization, MiCS, leaf modules, anything else that is not off | It is refused. |

    A checked value must be `"auto"`, or agree with the Fitter, the loader or
    `configure_optimizers`. Bucket and threshold sizes that are `"auto"` or absent follow the
    model's size.

    Under mixed precision, stages 1 and 2 run on fp32 weights under autocast, as DDP does. With
    `"bf16": {"enabled": true}` or `"fp16"` in the config they run on half matrices, which hooks
    then find too. Stage 3 has half matrices only inside a layer's call, and keeps norms' vectors
    whole and in fp32. `"bf16-true"` and `"16-true"` run on half weights.

    The optimizer always steps on fp32 weights, which checkpoints and the returned module have too.
    Buffers and the sum of a window's gradients are fp32 as well. Parameters outside the optimizers
    have no fp32 twin, and nor has a frozen base: that of a peft model, or one in a narrower type
    than the weights that train. A parameter that joins an optimizer in mid-run has neither a twin
    nor a sharded gradient. To avoid that, give it to the optimizer from the start, frozen.

    The engine waits for the device in each backward pass at stage 3 or with `overlap_comm`, and
    while stage 3 learns the order of the layers. At stage 2, a step with `checkpoint(...,
    use_reentrant=True)` holds whole gradients until its backward pass ends.

    Args:
        stage: 1 shards the optimizer's state, 2 the gradients too, and 3 also the weights. The
            default is the config's, or 2.
        offload_optimizer: Keep the optimizer's state on the CPU. The default is the config's.
        offload_parameters: Keep the weights there too, at stage 3. The default is the config's.
        config: A DeepSpeed config, as a dict or a JSON file.
        state_dict_type: `"sharded"` has each rank write its part of a checkpoint. `"full"` writes
            one ordinary file, which rank 0's host must hold, and allows `AsyncCheckpointIO`. The
            default is `"sharded"`, and `"full"` for Lightning's modules, whose loaders need that.
        timeout: How long a rank waits for the others.
        process_group_backend: What carries tensors. The default goes by the device.
    """

    _engine: FlatEngine | PartitionedEngine | None
    title = "DeepSpeed"
    compilable = False

    def __init__(
        self,
        *,
        stage: int | None = None,
        offload_optimizer: bool | None = None,
        offload_parameters: bool | None = None,
        config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        state_dict_type: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        process_group_backend: str | None = None,
    ) -> None:
        super().__init__(timeout, process_group_backend, state_dict_type)
        self.config = zero_config.read_config(config or {})
        self.stage = zero_config.merge(self.config, stage, offload_optimizer, offload_parameters)
        self.lockstep, self._shards_weights = self.stage > 1, self.stage == 3
        self._half_weights: HalfWeights | None = None
        #: Gradients that lie in a buffer of the engine, which its next backward pass overwrites.
        self._borrowed: set[Tensor] = set()

    def configure(self, hardware: Hardware) -> None:
        super().configure(hardware)
        zero_engine.import_deepspeed(self.root_device)

    def check(self, facts: RunFacts) -> None:
        zero_config.check_against(self.config, facts, self.precision_plugin, self.group.size)

    def building(self, module: nn.Module) -> AbstractContextManager[Any]:
        return super().building(module) if self.stage == 3 else contextlib.nullcontext()

    def setup_module(self, module: nn.Module) -> None:
        if isinstance(self.precision_plugin, DoublePrecision):
            raise ValueError('DeepSpeed runs in fp32, bf16 or fp16, and not in "64-true".')
        # The engine starts with the optimizers. Until then the weights keep their shapes and type.
        self._prepare(module, convert=False)
        if self.stage < 3:
            self._born_sharded = False
            for parameter in module.parameters():
                self._bring(parameter)

    def setup_optimizers(self, optimizers: Sequence[Optimizer], manual: bool) -> None:
        assert self._module is not None
        module, trained, plugin = self._module, self._trained(optimizers), self.precision_plugin
        true = isinstance(plugin, HalfPrecision)
        # Under mixed precision, whole weights stay fp32 as they do elsewhere.
        halved = true or self.stage == 3 or zero_config.asks_for_half(self.config)
        half = getattr(plugin, "dtype", None) if halved and trained else None
        apart = vectors_of_norms(module) if half and not true else set()
        if apart.issuperset(trained):
            half, apart = None, set()
        apart |= in_torchscript(module)
        trained = [each for each in trained if each not in apart]
        config = zero_config.for_engine(self.config, module, half, self.group.size)
        if isinstance(plugin, HalfPrecision):
            with weights.as_plain_pieces(module.parameters()):
                self._half_weights = HalfWeights(module, trained, plugin.dtype)
        if self.stage == 3:
            self._engine = engine = PartitionedEngine(self._keeper, trained, half)
            for parameter in filter(apart.__contains__, module.parameters()):
                self._bring(parameter)
            sharded = [each for each in module.parameters() if each not in apart]
            engine.start(module, sharded, self._bring, half if true else None, config)
            self._steps = Steps(engine, engine.root, module, engine.doubles, engine.keep)
        elif trained:
            self._engine = flat = FlatEngine(self._keeper, trained, half)
            flat.start(config)
            owners = [m for m in module.modules() if list(m.parameters(recurse=False))]
            owners = [each for each in owners if not isinstance(each, torch.jit.ScriptModule)]
            if half and not true:
                half_layers_widen(owners, self.root_device)
            if self.stage == 2:
                self._steps = Steps(flat, Root(module), module, owners)
        self._started()
        super().setup_optimizers(optimizers, manual or not trained)

    def _trained(self, optimizers: Sequence[Optimizer]) -> list[Tensor]:
        assert self._module is not None
        zero_config.check_optimizers(self.config, optimizers)
        owned = set(parameters_of(*optimizers)) - _frozen_base(self._module)
        trained = {name: each for name, each in self._module.named_parameters() if each in owned}
        allowed = (torch.float32, getattr(self.precision_plugin, "dtype", None))
        for name, parameter in trained.items():
            if parameter.dtype not in allowed:
                raise ValueError(
                    f'"{name}" is {parameter.dtype}, which DeepSpeed cannot train with '
                    f'precision="{self.precision_plugin.precision}". Convert it to float32.'
                )
        return list(trained.values())

    def run_step(self, step: Callable[..., T], *args: Any) -> T:
        # The engine starts a step with a collective, and manual steps may have parted the ranks.
        if self.stage == 3 and self._steps and self._elementwise and not self._steps.anchored_on:
            self.group.distinct(None, "the start of a step")
        if isinstance(self._engine, PartitionedEngine):
            self._engine.release_kept()
        return super().run_step(step, *args)

    # Gradients. Once they are reduced, the engine has none.

    def backward(
        self,
        loss: Tensor,
        propagate: Callable[..., None],
        final: bool,
        only: Sequence[Tensor] | None = None,
    ) -> None:
        if self._steps is None:
            self._make_local()
            super().backward(loss, propagate, final, only)
            return
        plans = self._steps.compare(loss, only) if self.group.size > 1 or self.stage == 2 else []
        # The engine needs the gradients in one order on all ranks, and each of them once.
        if self.stage == 2 and (len(set(plans)) > 1 or any(p and p.reentrant for p in plans)):
            earlier = self._take_reduced()
            self._steps.backward(loss, propagate, only)
            self._reduce_local(earlier)
        else:
            self._steps.require_one_plan(plans)
            with self._reducing():
                self._steps.backward(loss, propagate, only)

    def skip_backward(self) -> None:
        assert self._steps is not None
        plans = self._steps.compare(None, None)
        plan = self._steps.require_one_plan(plans) if self.stage == 3 else None
        with self._reducing() if plan else contextlib.nullcontext():
            self._steps.imitate(plan, any_order=False)
        if self.stage == 2 and any(plans):
            self._reduce_local(self._take_reduced())

    def sync_gradients(self, parameters: Sequence[Tensor], weight: float) -> float:
        if not isinstance(self._engine, FlatEngine):
            return super().sync_gradients(parameters, weight)
        local = any(type(each.grad) is Tensor for each in self._engine.trained)
        total, any_local = self.group.sum([weight, local], "the gradients")
        if any_local:
            self._make_local()
            self._reduce_local({})
        if any(each.requires_grad and each not in self._shards for each in parameters):
            super().sync_gradients(parameters, weight)
        return total

    @contextlib.contextmanager
    def _reducing(self) -> Iterator[None]:
        assert self._engine is not None
        earlier = self._take_reduced()
        if isinstance(self._engine, PartitionedEngine):
            self._engine.gather_kept()
        elif any(parameter.grad is not None for parameter in self._engine.trained):
            raise RuntimeError(PLAIN_BACKWARD)
        with self._engine.reducing():
            yield
        self._attach(earlier)

    def _take_reduced(self) -> dict[Tensor, Tensor]:
        """The next ones are added to them in fp32."""
        reduced, borrowed, self._borrowed = super()._take_reduced(), self._borrowed, set()
        return {p: each.to(torch.float32, copy=p in borrowed) for p, each in reduced.items()}

    def _attach(self, earlier: dict[Tensor, Tensor]) -> None:
        assert self._engine is not None
        new, borrowed = self._engine.gradients()
        both = [each for each in earlier if each in new]
        gradients.add([earlier[each] for each in both], [new[each] for each in both])
        self._borrowed = new.keys() - earlier.keys() if borrowed else set()
        self._put_reduced(new | earlier)

    def _make_local(self) -> None:
        """Turn reduced gradients into whole ones of which they are the mean across ranks."""
        for parameter, values in self._take_reduced().items():
            parameter.grad = local = torch.zeros_like(parameter)
            self._shards[parameter].within(local).copy_(values * self.group.size)

    def _reduce_local(self, earlier: dict[Tensor, Tensor]) -> None:
        """Reduce whole gradients, whichever parameters each rank has them for."""
        assert isinstance(self._engine, FlatEngine)
        used = with_gradient_on_any_rank(self._engine.trained, self.group)
        self._engine.reduce_local(
            {each: torch.zeros_like(each) if each.grad is None else each.grad for each in used}
        )
        self._attach(earlier)

    def _stop_engine(self, connected: bool) -> dict[Tensor, Shard]:
        shards = super()._stop_engine(connected)
        if self._half_weights is not None:
            self._half_weights.restore(shards)
        self._half_weights, self._borrowed = None, set()
        if self.stage == 3 or connected:
            return shards
        for parameter in shards:  # every rank has the weights that the module ran on
            parameter.data = parameter.data.to("cpu", torch.float32, copy=True)
        return {}


def _frozen_base(module: nn.Module) -> set[Tensor]:
    """Find the frozen weights under adapters. Other frozen ones may be thawed later."""
    adapted = [layer for layer in module.modules() if hasattr(layer, "peft_config")]
    width = min((each.itemsize for each in module.parameters() if each.requires_grad), default=0)
    base: set[Tensor] = {each for layer in adapted for each in layer.parameters()}
    base.update(each for each in module.parameters() if each.itemsize < width)
    return {each for each in base if not each.requires_grad}
