"""The Strategy base class."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fitlib_strategies import gradients, torch_tpu
from fitlib_strategies.backward_graph import adding_zeros, walk
from fitlib_strategies.group import Group
from fitlib_strategies.hardware import Hardware
from fitlib_strategies.io.checkpoint_io import CheckpointIO, TorchCheckpointIO
from fitlib_strategies.kernels import fastest_step
from fitlib_strategies.nested import map_tensors
from fitlib_strategies.parameters import (
    keeping_shared_buffers,
    load_state,
    saved_state,
    sparse_weights,
)
from fitlib_strategies.precision import Precision
from fitlib_strategies.transfer import copy_ahead

T = TypeVar("T")


@dataclass(frozen=True)
class RunFacts:
    """Settings of a `fit`, for a strategy that has a config of its own to compare with."""

    accumulate_grad_batches: int
    gradient_clip_val: float | None
    gradient_clip_algorithm: str | None
    #: Of the training loaders that state one.
    batch_sizes: Sequence[int]


class Strategy:
    """Where a module runs, and how gradients become an update.

    As it stands, this class trains in one process on `root_device`. A subclass overrides what it
    does differently, and raises in `configure`, `setup_module` or `setup_optimizers` for whatever
    it cannot do. Every method is called on every rank, in the same order unless it says otherwise.

    | Argument of its methods | What it is |
    |---|---|
    | `module` | The user's own module. |
    | `optimizer`, `optimizers` | The user's own optimizers. |
    | `parameter`, `parameters` | Parameters that take part in the update. |
    | `batch`, `loss` | What the loader gave, and what a step returned for it. |
    | `state` | What the matching method without `load_` returned, under any strategy. |

    Attributes:
        root_device: The device on which this process computes.
        group: All ranks and their collectives. Assign it in `configure`.
        precision_plugin: The `Precision` that the Fitter has chosen.
        checkpoint_io: The `CheckpointIO` that stores checkpoints.
        lockstep: Whether every rank must call the step methods equally often. If so, a rank that
            has run out of data runs them on a borrowed batch of weight zero.
        compilable: Whether `Fitter(compile=...)` may hand the steps to `torch.compile`.
        sync_batchnorm: Whether batch norm is to use the statistics of all ranks. It is set before
            `configure`.
        inference_mode: Whether evaluation may use `torch.inference_mode`. If not, it uses
            `torch.no_grad`.
        reads_shards: Whether the `load_` methods take a `StoredTensor` for a tensor of a sharded
            checkpoint.
    """

    lockstep = False
    compilable = True
    sync_batchnorm = False
    inference_mode = True
    reads_shards = False

    _optimizers: Sequence[Optimizer] = ()
    _timeout = timedelta(minutes=30)

    def __init__(self) -> None:
        self.root_device = torch.device("cpu")
        self.group = Group()
        self.precision_plugin = Precision()
        self.checkpoint_io: CheckpointIO = TorchCheckpointIO()

    @property
    def timeout(self) -> timedelta:
        """How long ranks wait for one another, and under `max_restarts` for a batch to end."""
        return self._timeout

    @timeout.setter
    def timeout(self, timeout: timedelta) -> None:
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise ValueError(f"timeout={timeout!r} must be a timedelta above zero.")
        self._timeout = timeout

    @property
    def data_group(self) -> Group:
        """One process of each set that works on the same batches, this one among them.

        Data, the weights of batches, metrics and random streams go by its ranks. Override it if
        several processes share a batch, as under tensor parallelism.
        """
        return self.group

    # Setting up

    def configure(self, hardware: Hardware) -> None:
        """Choose `root_device` and `group` for the `hardware`. Called once, by a new Fitter."""
        if hardware.num_nodes > 1 or (len(hardware.select()) > 1 and not hardware.takes_all):
            raise ValueError(
                f"{type(self).__name__} runs on one device, but got devices={hardware.devices!r} "
                f'and num_nodes={hardware.num_nodes}. Use devices=1, or strategy="ddp".'
            )
        self.root_device = hardware.select()[0]

    def launch(self, job: Callable[[], T]) -> T:
        """Run a `job`, which is one call of the Fitter, on every rank, and return its result."""
        return job()

    def building(self, module: nn.Module) -> contextlib.AbstractContextManager[Any]:
        """Surround the module's `configure_model`."""
        return contextlib.nullcontext()

    def setup_module(self, module: nn.Module) -> None:
        """Convert and place the module, before its optimizers are built."""
        if self.root_device.index is not None and self.root_device.type != "mps":
            torch.accelerator.set_device_index(self.root_device)
        with keeping_shared_buffers(module):
            self.precision_plugin.convert_module(module)
            module.to(self.root_device)
        for name, weight in sparse_weights(module).items():
            if weight.requires_grad and weight.is_cpu and weight.dtype is torch.float16:
                raise ValueError(
                    f'The CPU cannot add the sparse fp16 gradients of "{name}". Give it '
                    'sparse=False, or use precision="bf16-true".'
                )
        if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
            self.inference_mode = False  # weights that are made in that mode cannot be trained

    def setup_optimizers(self, optimizers: Sequence[Optimizer], manual: bool) -> None:
        """Prepare for automatic or `manual` optimization. Evaluation has no optimizers."""
        self._optimizers = optimizers

    def check(self, facts: RunFacts) -> None:
        """Refuse a `fit` whose settings, the `facts`, do not suit. Called before its first step."""

    def teardown(self, module: nn.Module) -> None:
        """Hand the module and its optimizers' state back on the CPU.

        Also called after an error, so it must not wait for other ranks.
        """
        optimizers, self._optimizers = self._optimizers, ()
        if self.root_device.type != "cpu":
            with keeping_shared_buffers(module):
                module.cpu()
            for optimizer in optimizers:
                optimizer.state.update(map_tensors(dict(optimizer.state), Tensor.cpu))

    # A window

    def batch_to_device(self, batch: Any) -> Any:
        """Move a batch to the device."""
        return copy_ahead(batch, self.root_device)

    def run_step(self, step: Callable[..., T], *args: Any) -> T:
        """Call `step`, one of the module's step methods."""
        with self.precision_plugin.forward_context(self.root_device):
            return step(*args)

    def weigh(self, loss: Tensor, factor: float | Tensor) -> Tensor:
        """Multiply a loss by `factor`, its share of the update, right before its backward pass."""
        return (loss * factor).to(loss.dtype)

    def weightless(self, loss: Tensor) -> contextlib.AbstractContextManager[Any]:
        """Surround the backward pass of a loss whose share is 0, and which may be 0 / 0."""
        return adding_zeros(walk([loss.grad_fn])[0])

    def backward(
        self,
        loss: Tensor,
        propagate: Callable[..., None],
        final: bool,
        only: Sequence[Tensor] | None = None,
    ) -> None:
        """Add to this rank's gradients, or `only` to those of some parameters.

        The loss is weighted so that the mean across ranks is the right gradient. `final` promises
        that `sync_gradients` of all the optimizer's parameters comes next, so it may begin now.
        Unless `lockstep` is set, ranks call this as often as they have losses.

        `propagate` runs the pass itself, and takes the arguments of `torch.autograd.backward`.
        """
        propagate(loss) if only is None else propagate(loss, inputs=only)

    def skip_backward(self) -> None:
        """Take the place of `backward` after an automatic step that gave no loss, in `lockstep`."""

    def sync_gradients(self, parameters: Sequence[Tensor], weight: float) -> float:
        """Average the gradients across `data_group`, and return the sum of its `weight`."""
        return weight

    def gradient_norm(self, parameters: Sequence[Tensor]) -> Tensor | None:
        """Return the 2-norm of the synced gradients on the device, or None without any."""
        return gradients.total_norm(parameters)

    def scale_gradients(self, parameters: Sequence[Tensor], factor: float | Tensor) -> None:
        """Multiply the synced gradients by `factor`."""
        gradients.multiply(parameters, factor)

    def clip_gradients(
        self, parameters: Sequence[Tensor], limit: float, algorithm: str, norm: Tensor | None
    ) -> None:
        """Clip the synced gradients.

        Args:
            parameters: Whose gradients to clip.
            limit: The largest norm or value.
            algorithm: `"norm"` or `"value"`.
            norm: The `gradient_norm`, if it is known already.
        """
        if algorithm == "value":
            gradients.clamp(parameters, limit)
        elif (norm := self.gradient_norm(parameters) if norm is None else norm) is not None:
            nn.utils.clip_grads_with_norm_(parameters, limit, norm)

    def optimizer_step(self, optimizer: Optimizer, **arguments: Any) -> Any:
        """Step on gradients that are synced, unscaled and clipped."""
        return fastest_step(optimizer, **arguments)

    def end_window(self, module: nn.Module) -> None:
        """Finish a window, whether or not it made an update."""

    def align_weights(self, module: nn.Module, source: int) -> None:
        """Give all ranks the weights and saved buffers of the rank `source`.

        It ends the module's `whole_weights`, also between calls. It also follows a window in which
        some ranks lacked a batch, and so missed what a step or a batch hook does to weights.
        """

    # State. What goes in and comes out is whole and named as in the user's own module.

    def whole(self, parameter: Tensor) -> Tensor:
        """Return the full value of a parameter or its `grad`. If sharded, this gathers a copy."""
        return parameter.detach()

    def held(self, parameter: Tensor) -> Tensor:
        """Return a parameter's live values, as a tensor whose `empty_like` is sharded as it is."""
        return parameter

    def whole_weights(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Gather any shards, for code that reads, changes or runs the module on some ranks."""
        return contextlib.nullcontext()

    def module_state(self, module: nn.Module) -> dict[str, Any]:
        """Return the module's state dict, as one process would have it."""
        return saved_state(module)

    def load_module_state(self, module: nn.Module, state: Mapping[str, Any], strict: bool) -> None:
        """Load the module's weights. With `strict`, a missing or extra one is an error."""
        load_state(module, state, strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return the optimizer's state dict, as one process would have it."""
        return optimizer.state_dict()

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Load the optimizer's state."""
        optimizer.load_state_dict(state)

    def gradient_state(self, module: nn.Module) -> dict[str, Any]:
        """Return the gradients that manual optimization has left at the end of a window."""
        return {name: p.grad for name, p in module.named_parameters() if p.grad is not None}

    def load_gradient_state(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        """Bring back the gradients that were pending."""
        for name, parameter in module.named_parameters():
            if name in state:
                parameter.grad = state[name].to(parameter)

    def store_shards(
        self, checkpoint: dict[str, Any], paths: Sequence[str], one_file: bool, options: Any
    ) -> dict[str, Any]:
        """Write or gather what only this rank has, and return what rank 0 saves.

        Args:
            checkpoint: The checkpoint as this rank holds it.
            paths: The names that rank 0 saves it under.
            one_file: Whether the result must be whole, with no shards beside it.
            options: The storage options of the save.
        """
        return checkpoint

    def generator_state(self) -> Tensor | None:
        """Return the state of the device's random generator. The CPU's is saved anyway."""
        if self.root_device.type == "cpu":
            return None
        if self.root_device.type == "tpu":
            return torch_tpu.generator().get_state()
        state: Tensor = torch.get_device_module(self.root_device).get_rng_state(self.root_device)
        return state

    def load_generator_state(self, state: Tensor) -> None:
        """Set the state of the device's random generator."""
        if self.root_device.type == "tpu":
            torch_tpu.generator().set_state(state)
        else:
            torch.get_device_module(self.root_device).set_rng_state(state, self.root_device)

    # Collectives under their customary names

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks. If they part ways, the error shows the `name`."""
        self.group.sum([0.0], name or "a barrier")

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Return the `obj` of rank `src` on every rank."""
        return self.group.broadcast(obj, "a broadcast", src)
