"""Play rank 0 of an FSDP job in one process, on tensors that have shapes and no values.

torch's fake tensors and fake process group are private (tried: 2.13).
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.optim import Optimizer
from torch.testing._internal.distributed.fake_pg import FakeStore

from fitlib_strategies.base import Strategy
from fitlib_strategies.distributed.process_group import ProcessGroup
from fitlib_strategies.launch.cluster import Placement
from fitlib_strategies.nested import map_tensors, tensors_in
from fitlib_strategies.parameters import parameters_of
from fitlib_strategies.sharded import pieces
from fitlib_strategies.sharded.fsdp import FSDPStrategy
from fitlib_strategies.sharded.fully_sharded import FullySharded
from fitlib_strategies.sharded.keeper import Keeper
from fitlib_strategies.sharded.usage import Usage

T = TypeVar("T")


class PlayedStrategy(Strategy):
    """To a Fitter this is one device. Its module is sharded as `fsdp` would on `ranks` ranks.

    Build the module in `fake`. The attributes describe the latest window.
    """

    def __init__(self, fsdp: FSDPStrategy, ranks: int, fake: FakeTensorMode) -> None:
        super().__init__()
        fsdp.mesh.require_fit(ranks)
        self.fsdp, self.ranks, self._fake, self.usage = fsdp, ranks, fake, Usage()
        #: The bytes of this rank's weights, gradients and optimizer state.
        self.held_bytes: dict[str, int] = {}
        self._window_ended = False

    def launch(self, job: Callable[[], T]) -> T:
        dist.init_process_group("fake", rank=0, world_size=self.ranks, store=FakeStore())
        try:
            return job()
        finally:
            dist.destroy_process_group()

    def building(self, module: nn.Module) -> contextlib.AbstractContextManager[Any]:
        return self._fake

    def setup_module(self, module: nn.Module) -> None:
        group: Any = _Imagined(self.ranks, dist.group.WORLD)
        self.fsdp.precision_plugin, self._module = self.precision_plugin, module
        self._engine = _Engine(Keeper(group, self.root_device), module, self.fsdp.mesh)
        with self._fake:
            self.precision_plugin.convert_module(module)
            self.fsdp.shard(self._engine, lambda parameter: None)
        self.usage.follow([*module.parameters(), *module.buffers()])

    def batch_to_device(self, batch: Any) -> Any:
        return map_tensors(batch, self._fake.from_tensor)

    def run_step(self, step: Callable[..., T], *args: Any) -> T:
        if self._window_ended:
            self.usage.start_over()
        plain, results, self._window_ended = super().run_step, [], False
        with self._playing():
            self._engine.root(lambda: results.append(plain(step, *args)), None)
        return results[0]

    def backward(
        self, loss: Tensor, propagate: Callable[..., None], final: bool, only: Any = None
    ) -> None:
        with self._playing():
            propagate(loss)
            self._engine.settle()

    def gradient_norm(self, parameters: Sequence[Tensor]) -> None:
        return None

    def scale_gradients(self, parameters: Sequence[Tensor], factor: float | Tensor) -> None:
        pass

    def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        pass

    def optimizer_step(self, optimizer: Optimizer, **arguments: Any) -> Any:
        with self._playing():
            own = {each: _local(each).detach() for each in parameters_of(optimizer)}
            for parameter, piece in own.items():
                piece.grad = None if parameter.grad is None else _local(parameter.grad)
            weights = list(self._module.parameters())
            gradients = [each.grad for each in weights if each.grad is not None]
            with pieces.on_pieces(optimizer, own):
                optimizer.step()
        states = [list(each.state.values()) for each in self._optimizers]
        held = {"weights": weights, "gradients": gradients, "optimizer state": states}
        for name, tensors in held.items():
            size = sum(_local(each).nbytes for each in tensors_in(tensors))
            self.held_bytes[name] = max(size, self.held_bytes.get(name, 0))

    def end_window(self, module: nn.Module) -> None:
        self._window_ended = True

    def module_state(self, module: nn.Module) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict() | {"state": {}}

    def gradient_state(self, module: nn.Module) -> dict[str, Any]:
        return {}

    @contextlib.contextmanager
    def _playing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not torch._C._len_torch_dispatch_stack():  # a manual step is inside already
                stack.enter_context(self._fake)
                stack.enter_context(self.usage)
            yield


class _Engine(FullySharded):
    """Leaves torch's sharded parameters in the module, since a fake one cannot change its class."""

    def shard(self, *args: Any, **kwargs: Any) -> None:
        with unset_fake_temporarily():  # a mesh computes with the numbers of its ranks
            super().shard(*args, **kwargs)

    def hold(self, parameter: Tensor, held: Any) -> None:
        pass


class _Imagined(ProcessGroup):
    def __init__(self, size: int, torch_group: Any) -> None:
        super().__init__(Placement(0, size, 0, size, 0, "", 0))
        self._torch_group = torch_group

    def subgroup(self, ranks: Sequence[int]) -> "_Imagined":
        return _Imagined(len(ranks), dist.new_group(list(ranks)))

    def _torch_groups(self) -> tuple[Any, Any]:
        return self._torch_group, self._torch_group


def _local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)
