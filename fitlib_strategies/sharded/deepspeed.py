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
from fitlib_strategies.precision import DoublePrecision
from fitlib_strategies.sharded import pieces, weights, zero_config, zero_engine
from fitlib_strategies.sharded.half_weights import HalfWeights
from fitlib_strategies.sharded.shard import Shard
from fitlib_strategies.sharded.steps import Root, Steps
from fitlib_strategies.sharded.strategy import ShardedStrategy
from fitlib_strategies.sharded.zero_engine import FlatEngine, PartitionedEngine
from fitlib_strategies.sharded.zero_guards import ShardedGradient

__all__ = ["DeepSpeedStrategy"]

T = TypeVar("T")


class DeepSpeedStrategy(ShardedStrategy):
    """`"deepspeed"` and its named stages. docs/sharding.md explains the arguments."""

    title = "DeepSpeed"
    compilable = False

    def __init__(
        self,
        *,
        stage: int | None = None,
        offload_optimizer: bool | None = None,
        offload_parameters: bool | None = None,
        config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        state_dict_type: str = "sharded",
        timeout: timedelta = timedelta(minutes=30),
        process_group_backend: str | None = None,
    ) -> None:
        super().__init__(timeout, process_group_backend, state_dict_type)
        self.config = zero_config.read_config(config or {})
        self.stage = zero_config.merge(self.config, stage, offload_optimizer, offload_parameters)
        self.lockstep = self.stage > 1
        self._engine: FlatEngine | PartitionedEngine | None = None
        self._half_weights: HalfWeights | None = None
        self._module: nn.Module | None = None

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
        self._module = module
        if self.stage < 3:
            self._born_sharded = False
            for parameter in module.parameters():
                self._bring(parameter)

    def setup_optimizers(self, optimizers: Sequence[Optimizer], manual: bool) -> None:
        assert self._module is not None
        assert self._snapshot is not None
        module, root = self._module, Root(self._module)
        trained = self._trained(optimizers)
        plugin = self.precision_plugin
        half = getattr(plugin, "dtype", None) if trained else None
        config = zero_config.for_engine(self.config, module, half, self.group.size)
        with weights.as_plain_pieces(module.parameters()):
            self._half_weights = HalfWeights(module, trained, plugin)
        if self.stage == 3:
            self._engine = PartitionedEngine(trained, half, self.root_device)
            self._engine.start(root, self._bring, config)
        elif trained:
            self._engine = FlatEngine(trained, half, self.root_device)
            self._engine.start(config)
        if self.stage > 1 and self._engine is not None:
            self._steps = Steps(root, self.group, {each: each for each in module.parameters()})
            owners = [m for m in module.modules() if list(m.parameters(recurse=self.stage == 3))]
            self._steps.follow(owners, gathering=self.stage == 3)
            self._steps.anchored_on = self.root_device if trained and not manual else None
        self._snapshot.mark()
        self._adopt(optimizers)

    def _trained(self, optimizers: Sequence[Optimizer]) -> list[Tensor]:
        assert self._module is not None
        zero_config.check_optimizers(self.config, optimizers)
        for optimizer in optimizers:
            pieces.require_elementwise(optimizer, self.root_device, self.title)
        owned = set(parameters_of(*optimizers))
        trained = {name: each for name, each in self._module.named_parameters() if each in owned}
        if len(trained) < len(owned):
            raise ValueError("Under DeepSpeed an optimizer can have the module's parameters only.")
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
        if self.stage == 3 and self._steps and self._optimizers and not self._steps.anchored_on:
            self.group.gather(None, "the start of a step")
        return super().run_step(step, *args)

    # Gradients. Once reduced, they are a `ShardedGradient` each, and the engine has none.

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
        trained = self._engine.trained if self._engine else []
        local = any(type(each.grad) is Tensor for each in trained)
        total, any_local = self.group.sum([weight, local], "the gradients")
        if any_local and self.stage == 3:
            raise RuntimeError(
                "At ZeRO stage 3, replace loss.backward() with self.manual_backward(loss)."
            )
        if any_local:
            self._make_local()
            self._reduce_local({})
        return total

    @contextlib.contextmanager
    def _reducing(self) -> Iterator[None]:
        assert self._engine is not None
        earlier = self._take_reduced()
        if any(parameter.grad is not None for parameter in self._engine.trained):
            raise RuntimeError(
                "Under DeepSpeed, replace loss.backward() with self.manual_backward(loss)."
            )
        with self._engine.reducing():
            yield
        self._attach(earlier)

    def _take_reduced(self) -> dict[Tensor, Tensor]:
        """Set the reduced gradients aside, so that the next ones are added to them in fp32."""
        assert self._engine is not None
        earlier = {}
        for parameter in self._engine.trained:
            if isinstance(gradient := parameter.grad, ShardedGradient):
                earlier[parameter] = gradient.shard.values.to(torch.float32, copy=gradient.borrowed)
                parameter.grad = None
        return earlier

    def _attach(self, earlier: dict[Tensor, Tensor]) -> None:
        assert self._engine is not None
        new, borrowed = self._engine.gradients()
        both = [each for each in earlier if each in new]
        gradients.add([earlier[each] for each in both], [new[each] for each in both])
        for parameter, values in (new | earlier).items():
            shard = self._engine.shards[parameter].holding(values)
            ShardedGradient.attach(parameter, shard, borrowed and parameter not in earlier)

    def _make_local(self) -> None:
        """Turn reduced gradients into whole ones of which they are the mean across ranks."""
        for parameter in self._engine.trained if self._engine else ():
            if isinstance(parameter.grad, ShardedGradient):
                shard, local = parameter.grad.shard, torch.zeros_like(parameter)
                local.view(-1)[shard.start : shard.stop] = shard.values * self.group.size
                parameter.grad = local

    def _reduce_local(self, earlier: dict[Tensor, Tensor]) -> None:
        """Reduce whole gradients, whichever parameters each rank has them for."""
        assert isinstance(self._engine, FlatEngine)
        used = with_gradient_on_any_rank(self._engine.trained, self.group)
        self._engine.reduce_local(
            {each: torch.zeros_like(each) if each.grad is None else each.grad for each in used}
        )
        self._attach(earlier)

    # Shards

    def optimizer_step(self, optimizer: Optimizer, **arguments: Any) -> Any:
        known = set(self._engine.trained if self._engine else ())
        if not known.issuperset(parameters_of(optimizer)):
            raise RuntimeError(
                "DeepSpeed cannot take on parameters in mid-run. Give the optimizer all of them "
                "from the start: frozen ones do not move until they are unfrozen."
            )
        return super().optimizer_step(optimizer, **arguments)

    def whole(self, parameter: Tensor) -> Tensor:
        if self.stage < 3 and not isinstance(parameter, ShardedGradient) and self._engine:
            return parameter.detach()
        with self._at_rest():
            return super().whole(parameter).to(self.root_device)

    def _engine_shard(self, tensor: Tensor) -> Shard | None:
        if isinstance(tensor, ShardedGradient):
            return tensor.shard
        return self._engine.shards.get(tensor) if self._engine else None

    def _set_gradient(self, parameter: Tensor, values: Tensor) -> None:
        assert self._engine is not None
        ShardedGradient.attach(parameter, self._engine.shards[parameter].holding(values), False)

    @contextlib.contextmanager
    def _at_rest(self, changing: Sequence[Tensor] = ()) -> Iterator[None]:
        engine = self._engine if self._engine and self._engine.started else None
        if engine is not None:
            engine.settle()
        yield
        if engine is not None and changing:
            engine.publish()
            torch.autograd.graph.increment_version(changing)  # an older graph must now fail

    def _stop_engine(self, module: nn.Module, connected: bool) -> dict[Tensor, Shard]:
        assert self._snapshot is not None
        engine, self._engine, self._module = self._engine, None, None
        shards = dict(engine.shards) if engine else {}
        for parameter in shards:
            parameter.grad = None
        if engine is not None:
            engine.close()
        self._snapshot.restore(zero_engine.LATER_ATTRIBUTES)
        if self._half_weights is not None:
            self._half_weights.restore(shards)
        self._half_weights = None
        if self.stage < 3 and not connected:  # every rank has the weights that the module ran on
            for parameter in shards:
                parameter.data = parameter.data.to("cpu", torch.float32, copy=True)
            return {}
        return shards
