"""FSDP: weights, gradients and optimizer state are sharded, and gathered one unit at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fitlib_strategies.advice import unknown_choice
from fitlib_strategies.distributed.reducer import Reducer
from fitlib_strategies.parameters import parameters_of
from fitlib_strategies.sharded import pieces, wrapping
from fitlib_strategies.sharded.shard import Shard
from fitlib_strategies.sharded.steps import Steps
from fitlib_strategies.sharded.strategy import ShardedStrategy

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    from fitlib_strategies.sharded.fully_sharded import FullySharded

__all__ = ["FSDPStrategy"]

T = TypeVar("T")


class FSDPStrategy(ShardedStrategy):
    """`"fsdp"` and `"fsdp_cpu_offload"`. docs/sharding.md explains the arguments."""

    title = "FSDP"

    def __init__(
        self,
        *,
        auto_wrap_policy: wrapping.Policy | None = None,
        activation_checkpointing_policy: wrapping.Policy | None = None,
        mixed_precision: "MixedPrecisionPolicy | None" = None,
        cpu_offload: bool = False,
        sharding_strategy: str = "FULL_SHARD",
        state_dict_type: str = "sharded",
        timeout: timedelta = timedelta(minutes=30),
        process_group_backend: str | None = None,
    ) -> None:
        super().__init__(timeout, process_group_backend, state_dict_type)
        wrapping.check_policy("auto_wrap_policy", auto_wrap_policy)
        wrapping.check_policy("activation_checkpointing_policy", activation_checkpointing_policy)
        if mixed_precision is not None and not hasattr(mixed_precision, "output_dtype"):
            raise TypeError(
                "mixed_precision must be a torch.distributed.fsdp.MixedPrecisionPolicy."
            )
        if not isinstance(cpu_offload, bool):
            raise TypeError(f"cpu_offload={cpu_offload!r} must be True or False.")
        if sharding_strategy not in (choices := ["FULL_SHARD", "SHARD_GRAD_OP"]):
            raise unknown_choice("sharding_strategy", sharding_strategy, choices)
        self.auto_wrap_policy = auto_wrap_policy
        self.activation_checkpointing_policy = activation_checkpointing_policy
        self.mixed_precision = mixed_precision
        self.cpu_offload = cpu_offload
        self.sharding_strategy = sharding_strategy
        self._engine: FullySharded | None = None
        self._reducers: dict[tuple[int, ...], Reducer] = {}

    def setup_module(self, module: nn.Module) -> None:
        from fitlib_strategies.sharded.fully_sharded import FullySharded

        self._prepare(module, convert=True)
        # What a step sees of a module must not change in mid-step, as the rest's sharding would.
        manual = not getattr(module, "automatic_optimization", True)
        units = wrapping.units(module, self.auto_wrap_policy, stock_layers=manual)
        if (policy := self.activation_checkpointing_policy) is not None:
            for layer in wrapping.selected(module, policy, "activation_checkpointing_policy"):
                wrapping.recompute(layer)
        options: dict[str, Any] = {"reshard_after_forward": self.sharding_strategy == "FULL_SHARD"}
        if self.mixed_precision is not None:
            options["mp_policy"] = self.mixed_precision
        self._engine = engine = FullySharded(module, self.group)
        engine.shard(units, self._bring, manual, self.root_device, self.cpu_offload, **options)
        self._steps = Steps(engine.root, self.group, engine.leaves)
        self._steps.follow(units, gathering=True)
        for layer in engine.rest:
            self._gather_outside_steps(layer)
        assert self._snapshot is not None
        self._snapshot.mark()

    def _gather_outside_steps(self, layer: nn.Module) -> None:
        """Let hooks call a layer whose parameters only a step would gather."""
        steps, engine = self._steps, self._engine
        assert steps is not None
        assert engine is not None
        forward = layer.forward

        def gathering(*args: Any, **kwargs: Any) -> Any:
            if steps.running or steps.in_backward:
                return forward(*args, **kwargs)
            self.group.calling(-1, type(layer).__name__)
            try:
                return steps.run(lambda: forward(*args, **kwargs))
            finally:
                engine.reshard()

        gathering.__wrapped__ = forward  # type: ignore[attr-defined]
        layer.forward = gathering

    def setup_optimizers(self, optimizers: Sequence[Optimizer], manual: bool) -> None:
        assert self._engine is not None
        assert self._steps is not None
        for optimizer in optimizers:
            pieces.require_elementwise(optimizer, self.root_device, self.title)
            pieces.replace_parameters(optimizer, self._engine.current)  # a list from `__init__`
            if not self._engine.leaves.keys() >= set(parameters_of(optimizer)):
                raise ValueError("Under FSDP an optimizer can have the module's parameters only.")
        self._steps.anchored_on = self.root_device if optimizers and not manual else None
        self._adopt(optimizers)

    def run_step(self, step: Callable[..., T], *args: Any) -> T:
        try:
            result = super().run_step(step, *args)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" in str(error):
                error.add_note(
                    "A sharded weight was used outside the forward call of its unit. Choose "
                    "larger units with FSDPStrategy(auto_wrap_policy=...), and clip with "
                    "self.clip_gradients."
                )
            raise
        if self._steps is not None and not (self._steps.running or self._steps.awaits_backward):
            self._reshard()
        return result

    def backward(
        self,
        loss: Tensor,
        propagate: Callable[..., None],
        final: bool,
        only: Sequence[Tensor] | None = None,
    ) -> None:
        assert self._steps is not None
        assert self._engine is not None
        if self.group.size > 1:
            self._steps.require_one_plan(self._steps.compare(loss, only))
        self._steps.backward(loss, propagate, only)
        self._engine.finish_backward()

    def skip_backward(self) -> None:
        assert self._steps is not None
        plan = self._steps.require_one_plan(self._steps.compare(None, None))
        self._steps.imitate(plan, any_order=True)
        self._reshard()

    def _reshard(self) -> None:
        if self._engine is not None and self._steps is not None:
            self._engine.reshard()

    def sync_gradients(self, parameters: Sequence[Tensor], weight: float) -> float:
        assert self._engine is not None
        replicated = set(self._engine.replicated)
        whole = [each for each in parameters if each in replicated and each.requires_grad]
        if not whole:
            return self.group.sum([weight], "the gradients")[0]
        if (key := tuple(map(id, whole))) not in self._reducers:
            self._reducers[key] = Reducer(whole, self.group, 25 << 20)
        return self._reducers[key].finish(weight)

    def _engine_shard(self, tensor: Tensor) -> Shard | None:
        from fitlib_strategies.sharded.fully_sharded import shard_of

        return shard_of(tensor, self.group)

    def _set_gradient(self, parameter: Tensor, values: Tensor) -> None:
        from fitlib_strategies.sharded.fully_sharded import gradient_like

        parameter.grad = gradient_like(parameter, values)

    @contextlib.contextmanager
    def _at_rest(self, changing: Sequence[Tensor] = ()) -> Iterator[None]:
        self._reshard()
        yield
        if self._engine is not None:  # a graph that has used the old values must now fail
            leaves = self._engine.leaves
            torch.autograd.graph.increment_version([leaves.get(p, p) for p in changing])

    def _stop_engine(self, module: nn.Module, connected: bool) -> dict[Tensor, Shard]:
        assert self._snapshot is not None
        engine, self._engine, shards = self._engine, None, {}
        while self._reducers:
            self._reducers.popitem()[1].close()
        self._snapshot.restore()
        if engine is not None:
            engine.forget()
            for optimizer in self._optimizers:
                pieces.replace_parameters(optimizer, {v: k for k, v in engine.current.items()})
            for own, current in engine.current.items():
                own.requires_grad = current.requires_grad
                if (shard := self._shard(current)) is not None:
                    shards[own] = shard
        return shards
