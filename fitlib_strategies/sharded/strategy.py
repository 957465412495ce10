"""What FSDP and ZeRO share: everything that can be said in terms of shards."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.optim import Optimizer

from fitlib_strategies import cast_cache, gradients
from fitlib_strategies.advice import unknown_choice
from fitlib_strategies.distributed import replicas
from fitlib_strategies.distributed.process_group import ProcessGroup
from fitlib_strategies.distributed.reducer import Reducer
from fitlib_strategies.hardware import Hardware
from fitlib_strategies.io.background import AsyncCheckpointIO
from fitlib_strategies.io.checkpoint_io import TorchCheckpointIO
from fitlib_strategies.launch.children import is_interactive
from fitlib_strategies.parallel import ParallelStrategy
from fitlib_strategies.parameters import parameters_of
from fitlib_strategies.sharded import files, pieces, weights
from fitlib_strategies.sharded.building import building_sharded
from fitlib_strategies.sharded.keeper import Engine, Keeper
from fitlib_strategies.sharded.lockstep import LockstepGroup
from fitlib_strategies.sharded.shard import Shard, StoredTensor, gathered, part_of, take_changes
from fitlib_strategies.sharded.steps import Steps
from fitlib_strategies.sharded.tensors import (
    Sharded,
    ShardedParameter,
    ShardedTensor,
    local_part,
    set_aside,
    take_back,
)
from fitlib_strategies.sharded.undo import ModuleSnapshot

T = TypeVar("T")

#: A failure leaves these sharded, and the next call that ends well gathers them.
_CAME_WHOLE: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class ShardedStrategy(ParallelStrategy):
    """A subclass starts an engine, and runs the backward pass on it."""

    group: LockstepGroup
    lockstep = True
    inference_mode = False
    reads_shards = True
    #: The engine's name in errors.
    title: str
    #: Only an instance for which it was chosen has its own.
    state_dict_type = "sharded"
    _shards_weights = True

    def __init__(
        self, timeout: timedelta, process_group_backend: str | None, state_dict_type: str | None
    ) -> None:
        super().__init__(timeout=timeout, process_group_backend=process_group_backend)
        if state_dict_type not in (None, "sharded", "full"):
            raise unknown_choice("state_dict_type", state_dict_type, ["sharded", "full"])
        if state_dict_type is not None:
            self.state_dict_type = state_dict_type
        self.checkpoint_io = TorchCheckpointIO(mapped=True)
        self._module: nn.Module | None = None
        self._engine: Engine | None = None
        self._steps: Steps | None = None
        self._snapshot: ModuleSnapshot | None = None
        self._buffers: replicas.SharedBuffers | None = None
        #: Whatever trains outside the engine is averaged as under DDP.
        self._reducers: dict[tuple[int, ...], Reducer] = {}
        #: For each optimizer, whether it treats each element alone.
        self._elementwise: dict[Optimizer, bool] = {}
        #: Closing it ends `whole_weights`.
        self._whole = contextlib.ExitStack()
        self._born_sharded = False
        #: For a save after the call.
        self._left_gradients: dict[str, Any] = {}

    @property
    def data_group(self) -> ProcessGroup:
        return self.group

    @property
    def _shards(self) -> dict[Tensor, Shard]:
        return self._keeper.shards

    # Setting up

    def configure(self, hardware: Hardware) -> None:
        super().configure(hardware)
        self.group = LockstepGroup(self._place)
        self._keeper = Keeper(self.group, torch.device("cpu"))
        if self._starts_others and self.group.size > 1 and is_interactive():
            raise ValueError(f"{self.title} runs a script on each rank, so a notebook cannot.")

    def launch(self, job: Callable[[], T]) -> T:
        def watched() -> T:
            with self.group.watched():
                return job()

        if isinstance(self.checkpoint_io, AsyncCheckpointIO) and self.state_dict_type == "sharded":
            raise ValueError(
                "AsyncCheckpointIO cannot commit the shards of several ranks. Leave it out, or "
                'give the strategy state_dict_type="full".'
            )
        return super().launch(watched)

    def building(self, module: nn.Module) -> AbstractContextManager[Any]:
        if self.group.size == 1:
            return contextlib.nullcontext()
        return building_sharded(module, self.group)

    def _prepare(self, module: nn.Module, convert: bool) -> None:
        """Place everything but the parameters, which come to the device one by one."""
        parameters = dict.fromkeys(module.parameters())
        replicas.require_same_layout(parameters, self.group)
        weights.require_shardable(module, self.title)
        sharded = any(isinstance(each, ShardedParameter) for each in parameters)
        self._born_sharded = sharded and module not in _CAME_WHOLE
        if not sharded:
            _CAME_WHOLE.add(module)
        self._left_gradients, self._module = {}, module
        self._keeper = Keeper(self.group, self.root_device)
        with weights.as_plain_pieces(parameters):
            if convert:
                self.precision_plugin.convert_module(module)
            module._apply(lambda t: t if t in parameters else t.to(self.root_device))
        self._buffers = replicas.SharedBuffers(module, self.sync_batchnorm)
        replicas.require_same_layout(self._buffers.current(), self.group)
        self.end_window(module)
        self._snapshot = ModuleSnapshot(module)

    def _bring(self, parameter: Tensor) -> None:
        """Make a parameter whole on the device, with the same values on every rank."""
        parameter.grad = None
        if (shard := take_back(parameter)) is not None:
            parameter.data = gathered(shard, self.group, self.root_device)
        else:
            parameter.data = parameter.data.to(self.root_device).contiguous()
            replicas.broadcast([parameter], self.group, "the initial weights")

    def _started(self) -> None:
        """Note that the engine is in the module, and will change it no more."""
        assert self._module is not None
        assert self._snapshot is not None
        self._keeper.engine = self._engine
        if self._steps is not None:
            for layer in self._module.modules():  # a copy has nothing of the engine
                vars(layer)["__deepcopy__"] = functools.partial(self._copy, layer)
        self._snapshot.mark()

    def _copy(self, layer: nn.Module, memo: Any) -> nn.Module:
        assert self._snapshot is not None
        with self._snapshot.suspended():
            return copy.deepcopy(layer, memo)

    def setup_optimizers(self, optimizers: Sequence[Optimizer], manual: bool) -> None:
        assert self._module is not None
        if not set(self._module.parameters()).issuperset(parameters_of(*optimizers)):
            raise ValueError(
                f"Under {self.title} an optimizer can have the module's parameters only."
            )
        if self._steps is not None and optimizers and not manual:
            self._steps.anchored_on = self.root_device
        for optimizer in optimizers:
            self._elementwise[optimizer] = pieces.is_elementwise(optimizer, self.root_device)
            pieces.shard_state(optimizer, self._keeper)

    def teardown(self, module: nn.Module) -> None:
        if self._snapshot is None or self._buffers is None:
            return
        connected = self.group.size == 1 or self.group.connected
        with self._at_rest():
            self._left_gradients = self.gradient_state(module) if connected else {}
        while self._reducers:
            self._reducers.popitem()[1].close()
        for parameter in self._shards:
            take_back(parameter)
            parameter.grad = None
        shards = self._stop_engine(connected)
        self._snapshot.restore()
        self._buffers.close()
        self._module = self._steps = self._snapshot = self._buffers = None
        self._keeper, self._elementwise = Keeper(self.group, torch.device("cpu")), {}
        for parameter, shard in shards.items():
            if connected and not self._born_sharded:
                parameter.data = gathered(shard, self.group).cpu()
            else:
                set_aside(parameter, shard.holding(shard.values.to("cpu", copy=True)))
        with weights.as_plain_pieces(module.parameters()):
            super().teardown(module)

    def _stop_engine(self, connected: bool) -> dict[Tensor, Shard]:
        """Take the engine out of the module, and return the shards that are to go back into it."""
        engine, shards, keeper = self._engine, self._shards, self._keeper
        # The optimizers' state keeps the keeper alive.
        self._engine, keeper.engine, keeper.shards = None, None, {}
        if engine is not None:
            engine.undo.close()
        return shards

    # A window

    def run_step(self, step: Callable[..., T], *args: Any) -> T:
        plain = super().run_step
        if self._steps is None:
            return plain(step, *args)
        self._keeper.in_step = {}
        try:
            # Autocast's cache would hold a copy of the whole model.
            with cast_cache.uncached() if self._shards_weights else contextlib.nullcontext():
                result: T = self._steps.run(lambda: plain(step, *args))
        finally:
            self._keeper.in_step = None
        return result

    def sync_gradients(self, parameters: Sequence[Tensor], weight: float) -> float:
        if self._with_whole_gradients():  # the user has assigned them
            self._put_reduced(self._take_reduced())
        whole = [each for each in parameters if each not in self._shards and each.requires_grad]
        if not whole:
            return self.data_group.sum([weight], "the gradients")[0]
        if (key := tuple(map(id, whole))) not in self._reducers:
            self._reducers[key] = Reducer(whole, self.data_group, 25 << 20)
        return self._reducers[key].finish(weight)

    def gradient_norm(self, parameters: Sequence[Tensor]) -> Tensor | None:
        sharded, whole = self._gradients(parameters, counted_once=True)
        if not sharded:
            return gradients.total_norm(whole)
        own = gradients.total_norm([*sharded, *(whole if self.group.rank == 0 else ())])
        assert own is not None
        square = own.to(self.root_device).square()
        self.group.all_reduce(square, "the norm of the gradients")
        return square.sqrt()

    def scale_gradients(self, parameters: Sequence[Tensor], factor: float | Tensor) -> None:
        for part in self._gradients(parameters):
            gradients.multiply(part, factor)

    def clip_gradients(
        self, parameters: Sequence[Tensor], limit: float, algorithm: str, norm: Tensor | None
    ) -> None:
        if norm is None and algorithm != "value":
            norm = self.gradient_norm(parameters)
        for part in filter(None, self._gradients(parameters)):
            super().clip_gradients(part, limit, algorithm, norm)

    def optimizer_step(self, optimizer: Optimizer, **arguments: Any) -> Any:
        with self._at_rest(changing=parameters_of(optimizer)), contextlib.ExitStack() as stack:
            if self._elementwise[optimizer]:
                with DisableTorchFunctionSubclass():
                    stack.enter_context(pieces.flat(optimizer, self._keeper))
            else:
                stack.enter_context(pieces.exact(optimizer, self._keeper))
            return super().optimizer_step(optimizer, **arguments)

    def end_window(self, module: nn.Module) -> None:
        if self._buffers is not None:
            replicas.broadcast(self._buffers.alike(self.group), self.group, "the buffers")

    def align_weights(self, module: nn.Module, source: int) -> None:
        if self.group.connected:
            tensors = replicas.replicated(module, self.group)
            whole = [each.data for each in tensors if not isinstance(each, Sharded)]
            replicas.broadcast(whole, self.group, "the weights", source=source)

    def _shard(self, tensor: Tensor) -> Shard | None:
        return tensor.shard if isinstance(tensor, Sharded) else self._shards.get(tensor)

    @contextlib.contextmanager
    def _at_rest(self, changing: Sequence[Tensor] = ()) -> Iterator[None]:
        """Surround the reading of shards, or the `changing` of some parameters' shards."""
        keeper, lent = self._keeper, list(self._keeper.lent)
        self._whole.close()
        if keeper.engine is not None:
            keeper.engine.settle()
        yield
        if keeper.engine is not None and changing:
            keeper.engine.publish(changing)
        if changing and keeper.in_step:
            keeper.in_step = {}
        self._make_whole(lent)

    # Gradients. Between backward passes, a reduced one is a `ShardedTensor`.

    def _take_reduced(self) -> dict[Tensor, Tensor]:
        """Take this rank's parts of the reduced gradients away, so that more can be added."""
        reduced = {}
        with DisableTorchFunctionSubclass():
            for parameter, shard in self._shards.items():
                if isinstance(gradient := parameter.grad, Sharded):
                    reduced[parameter], parameter.grad = local_part(gradient, shard), None
        return reduced

    def _put_reduced(self, reduced: dict[Tensor, Tensor]) -> None:
        """Hand the parts back, with those of what the weights got outside their layers."""
        if outside := self._with_whole_gradients():
            self.group.gather(None, f"the gradients of {len(outside)} weights outside their layers")
        with DisableTorchFunctionSubclass():
            for parameter in outside:
                assert parameter.grad is not None
                mean = parameter.grad.detach().contiguous() / self.data_group.size
                self.data_group.all_reduce(mean, "a gradient")
                shard = self._shards[parameter]
                reduced[parameter] = part_of(mean, shard).to(shard.values) + reduced.get(
                    parameter, 0
                )
            for parameter, values in reduced.items():
                shard = self._shards[parameter].holding(values)
                parameter.grad = ShardedTensor.of(shard, self._keeper, parameter.dtype)

    def _with_whole_gradients(self) -> list[Tensor]:
        with DisableTorchFunctionSubclass():
            return [
                each
                for each in self._shards
                if isinstance(each, Sharded) and not isinstance(each.grad, Sharded | None)
            ]

    def _gradients(
        self, parameters: Sequence[Tensor], counted_once: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return stand-ins that have this rank's sharded gradients, and the other parameters."""
        sharded, whole = [], []
        with DisableTorchFunctionSubclass():
            for parameter in parameters:
                if isinstance(gradient := parameter.grad, Sharded):
                    shard = gradient.shard
                    values = shard.values[:0] if counted_once and shard.spare else shard.values
                    sharded.append(values.detach())
                    sharded[-1].grad = values
                elif gradient is not None:
                    whole.append(parameter)
        return sharded, whole

    # State. A `Shard` stands for a sharded tensor on the way out, a `StoredTensor` on the way in.

    def whole(self, parameter: Tensor) -> Tensor:
        if self._keeper.lent:
            return parameter.detach().clone()
        if isinstance(parameter, Sharded):
            return self._keeper.gather(parameter.shard)
        return parameter.detach()

    def held(self, parameter: Tensor) -> Tensor:
        if (shard := self._shards.get(parameter)) is None:
            return parameter
        if not isinstance(parameter, Sharded):  # the module runs on a whole copy
            take_changes(shard, parameter)
        return ShardedTensor.of(shard, self._keeper, parameter=parameter)

    @contextlib.contextmanager
    def whole_weights(self, module: nn.Module) -> Iterator[None]:
        if self._keeper.lent:
            yield
            return
        with self._whole:
            self._make_whole(self._shards or module.parameters())
            yield

    def _make_whole(self, parameters: Iterable[Tensor]) -> None:
        sharded = [each for each in parameters if isinstance(each, ShardedParameter)]
        for parameter in sharded:  # one that has stayed sharded after a call has none
            self._whole.callback(setattr, parameter, "keeper", parameter.keeper)
            parameter.keeper = self._keeper
        if sharded:
            self._whole.enter_context(self._keeper.lending({p: p.shard for p in sharded}))
        if sharded and self._snapshot is not None:
            self._whole.enter_context(self._snapshot.suspended())

    def module_state(self, module: nn.Module) -> dict[str, Any]:
        with self._at_rest():
            return weights.state_of(module, self._shard)

    def load_module_state(self, module: nn.Module, state: Mapping[str, Any], strict: bool) -> None:
        with self._at_rest(changing=list(module.parameters())):
            weights.load(module, state, strict, self._shard)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return pieces.state_as_shards(optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        pieces.load_state(optimizer, state, self._keeper)

    def gradient_state(self, module: nn.Module) -> dict[str, Any]:
        found = super().gradient_state(module)
        return self._left_gradients | {k: self._shard(grad) or grad for k, grad in found.items()}

    def load_gradient_state(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        for name, parameter in module.named_parameters():
            if (saved := state.get(name)) is None:
                continue
            if (shard := self._shards.get(parameter)) is not None:
                self._put_reduced({parameter: part_of(saved, shard).to(shard.values)})
            else:
                whole = saved.whole() if isinstance(saved, StoredTensor) else saved
                parameter.grad = whole.to(parameter)

    def store_shards(
        self, checkpoint: dict[str, Any], paths: Sequence[str], one_file: bool, options: Any
    ) -> dict[str, Any]:
        checkpoint = files.with_users_tensors_whole(checkpoint)
        if one_file or self.state_dict_type == "full" or self.group.size == 1:
            return files.made_whole(checkpoint, self.group)
        return files.write_shards(checkpoint, paths, self.group, self.checkpoint_io, options)
