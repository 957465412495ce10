"""What FSDP and ZeRO share: everything that can be said in terms of shards."""

import contextlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from fitlib_strategies import cast_cache, gradients
from fitlib_strategies.advice import unknown_choice
from fitlib_strategies.distributed import replicas
from fitlib_strategies.hardware import Hardware
from fitlib_strategies.io.background import AsyncCheckpointIO
from fitlib_strategies.io.checkpoint_io import TorchCheckpointIO
from fitlib_strategies.launch.children import is_interactive
from fitlib_strategies.parallel import ParallelStrategy
from fitlib_strategies.parameters import parameters_of
from fitlib_strategies.sharded import files, pieces, weights
from fitlib_strategies.sharded.building import building_sharded
from fitlib_strategies.sharded.lockstep import LockstepGroup
from fitlib_strategies.sharded.set_aside import ShardedPlaceholder, set_aside, take_back
from fitlib_strategies.sharded.shard import Shard, StoredTensor, gathered, part_of
from fitlib_strategies.sharded.steps import Steps
from fitlib_strategies.sharded.undo import ModuleSnapshot

__all__ = ["ShardedStrategy"]

T = TypeVar("T")

#: A failure leaves these sharded, and the next call that ends well gathers them.
_CAME_WHOLE: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class ShardedStrategy(ParallelStrategy, ABC):
    """A subclass starts an engine, runs the backward pass on it, and says where its shards are."""

    group: LockstepGroup
    lockstep = True
    inference_mode = False
    reads_shards = True
    #: The engine's name in errors.
    title: str

    def __init__(
        self, timeout: timedelta, process_group_backend: str | None, state_dict_type: str
    ) -> None:
        super().__init__(timeout=timeout, process_group_backend=process_group_backend)
        if state_dict_type not in ("sharded", "full"):
            raise unknown_choice("state_dict_type", state_dict_type, ["sharded", "full"])
        self.state_dict_type = state_dict_type
        self.checkpoint_io = TorchCheckpointIO(mapped=True)
        self._steps: Steps | None = None
        self._snapshot: ModuleSnapshot | None = None
        self._buffers: replicas.SharedBuffers | None = None
        self._optimizers: list[Optimizer] = []
        self._born_sharded = False
        #: For a save after the call: where each optimizer's state belongs, and the gradients.
        self._places: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
        self._left_gradients: dict[str, Any] = {}

    # What a subclass provides

    @abstractmethod
    def _engine_shard(self, tensor: Tensor) -> Shard | None:
        """Return this rank's live part of a parameter or gradient, or None if it is whole."""

    @abstractmethod
    def _set_gradient(self, parameter: Tensor, values: Tensor) -> None:
        """Give a sharded parameter this rank's part of a synced gradient."""

    @abstractmethod
    def _at_rest(self, changing: Sequence[Tensor] = ()) -> AbstractContextManager[None]:
        """Surround the reading of shards, or the `changing` of some parameters' shards."""

    @abstractmethod
    def _stop_engine(self, module: nn.Module, connected: bool) -> dict[Tensor, Shard]:
        """Take the engine out of the module, and return the shards of the user's parameters."""

    # Setting up

    def configure(self, hardware: Hardware) -> None:
        super().configure(hardware)
        self.group = LockstepGroup(self._place)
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
        sharded = any(isinstance(each, ShardedPlaceholder) for each in parameters)
        self._born_sharded = sharded and module not in _CAME_WHOLE
        if not sharded:
            _CAME_WHOLE.add(module)
        self._left_gradients = {}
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

    def _adopt(self, optimizers: Sequence[Optimizer]) -> None:
        """Cut up the state that an optimizer has made before its first step, as Adagrad does."""
        self._optimizers = list(optimizers)
        for parameter, state in (entry for each in optimizers for entry in each.state.items()):
            shard = self._shard(parameter)
            for name, value in state.items():
                if shard and name != "step" and getattr(value, "shape", None) == shard.shape:
                    own = self._shard(value)
                    state[name] = (own.values if own else part_of(value, shard)).to(shard.values)

    def teardown(self, module: nn.Module) -> None:
        if self._snapshot is None or self._buffers is None:
            return
        connected = self.group.size == 1 or self.group.connected
        with self._at_rest():
            self._left_gradients = self.gradient_state(module) if connected else {}
            self._places.update({each: self._places_of(each) for each in self._optimizers})
        shards = self._stop_engine(module, connected)
        self._buffers.close()
        self._steps = self._snapshot = self._buffers = None
        self._optimizers = []
        for parameter, shard in shards.items():
            if connected and not self._born_sharded:
                parameter.data = gathered(shard, self.group).cpu()
            else:
                set_aside(parameter, shard.holding(shard.values.to("cpu", copy=True)))
        with weights.as_plain_pieces(module.parameters()):
            super().teardown(module)

    # A window

    def run_step(self, step: Callable[..., T], *args: Any) -> T:
        plain = super().run_step
        if self._steps is None:
            return plain(step, *args)
        with cast_cache.uncached():  # the cache would hold the whole model
            result: T = self._steps.run(lambda: plain(step, *args))
        return result

    def gradient_norm(self, parameters: Sequence[Tensor]) -> Tensor | None:
        sharded, whole = self._gradients(parameters)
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
        parameters = parameters_of(optimizer)
        with self._at_rest(changing=parameters):
            flat = {}
            for parameter in parameters:
                if (shard := self._shard(parameter)) is not None:
                    flat[parameter] = piece = shard.values.detach()
                    piece.requires_grad = parameter.requires_grad
                    gradient = self._shard(parameter.grad)
                    piece.grad = None if gradient is None else gradient.values
            with pieces.on_pieces(optimizer, flat):
                return optimizer.step(**arguments)

    def end_window(self, module: nn.Module) -> None:
        if self._buffers is not None:
            replicas.broadcast(self._buffers.current(), self.group, "the buffers")

    def _shard(self, tensor: Tensor | None) -> Shard | None:
        if tensor is None:
            return None
        return (
            tensor.shard if isinstance(tensor, ShardedPlaceholder) else self._engine_shard(tensor)
        )

    def _gradients(self, parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return stand-ins that have this rank's sharded gradients, and the other parameters."""
        sharded, whole = [], []
        for parameter in parameters:
            if (shard := self._shard(parameter.grad)) is not None:
                sharded.append(shard.values.detach())
                sharded[-1].grad = shard.values
            elif parameter.grad is not None:
                whole.append(parameter)
        return sharded, whole

    # State. A `Shard` stands for a sharded tensor on the way out, a `StoredTensor` on the way in.

    def whole(self, parameter: Tensor) -> Tensor:
        if (shard := self._shard(parameter)) is None:
            return parameter.detach()
        self.group.gather(None, f"the whole of a tensor of shape {tuple(shard.shape)}")
        return gathered(shard, self.group)

    def module_state(self, module: nn.Module) -> dict[str, Any]:
        with self._at_rest():
            return weights.state_of(module, self._shard)

    def load_module_state(self, module: nn.Module, state: Mapping[str, Any], strict: bool) -> None:
        with self._at_rest(changing=list(module.parameters())):
            weights.load(module, state, strict, self._shard)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        live = optimizer in self._optimizers
        places = self._places_of(optimizer) if live else self._places[optimizer]
        return pieces.state_as_shards(optimizer.state_dict(), places)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        shards = {each: self._shard(each) for each in parameters_of(optimizer)}
        flat = {each: shard.values.detach() for each, shard in shards.items() if shard}
        with pieces.on_pieces(optimizer, flat):
            optimizer.load_state_dict(pieces.state_as_pieces(state, list(shards.values())))

    def gradient_state(self, module: nn.Module) -> dict[str, Any]:
        found = super().gradient_state(module)
        return self._left_gradients | {k: self._shard(grad) or grad for k, grad in found.items()}

    def load_gradient_state(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        for name, parameter in module.named_parameters():
            if (saved := state.get(name)) is None:
                continue
            if (shard := self._shard(parameter)) is not None:
                self._set_gradient(parameter, part_of(saved, shard).to(shard.values))
            else:
                whole = saved.whole() if isinstance(saved, StoredTensor) else saved
                parameter.grad = whole.to(parameter)

    def _places_of(self, optimizer: Optimizer) -> list[pieces.Place | None]:
        shards = map(self._shard, parameters_of(optimizer))
        return [None if shard is None else (shard.shape, shard.start) for shard in shards]

    def store_shards(
        self, checkpoint: dict[str, Any], paths: Sequence[str], one_file: bool, options: Any
    ) -> dict[str, Any]:
        if one_file or self.state_dict_type == "full" or self.group.size == 1:
            return files.made_whole(checkpoint, self.group)
        return files.write_shards(checkpoint, paths, self.group, self.checkpoint_io, options)
