"""Training on one XLA device, or on one in each of several processes."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from fitlib_strategies.advice import unknown_choice
from fitlib_strategies.backward_graph import walk
from fitlib_strategies.base import Strategy
from fitlib_strategies.distributed.replicas import (
    SharedBuffers,
    broadcast,
    replicated,
    require_same_layout,
)
from fitlib_strategies.hardware import Hardware
from fitlib_strategies.launch import start
from fitlib_strategies.launch.children import started_by_fitlib
from fitlib_strategies.launch.cluster import launched_placement, precompiling
from fitlib_strategies.nested import map_tensors, tensors_in
from fitlib_strategies.parameters import keeping_shared_buffers, saved_state, sparse_weights
from fitlib_strategies.xla import generator, operators, runtime
from fitlib_strategies.xla.placement import check_fit, find_placement, plan_placement
from fitlib_strategies.xla.recompiles import RecompileWatch
from fitlib_strategies.xla.replicas import Replicas
from fitlib_strategies.xla.zero import SlicedState

T = TypeVar("T")

#: The `PJRT_DEVICE` that each accelerator asks for. With None, torch_xla chooses.
_DEVICES = {"auto": None, "xla": None, "cpu": "CPU", "tpu": "TPU", "neuron": "NEURON"}
#: These ask for other devices' kernels. XLA fuses the update by itself.
_KERNEL_CHOICES = ("fused", "foreach", "capturable")


class XLAStrategy(Strategy):
    """`"xla"`: a process for each device of torch_xla, such as each chip of a TPU.

    torch_xla only traces operators, until a graph is started. One starts after each batch, and that
    of a window's last batch holds the sum of the gradients and the update too. The host loads and
    traces the next batch meanwhile. Where the ranks' batches differ in shape, the graph ends before
    that sum, since Neuron demands the same graph around a collective.

    A module means what it means on the CPU:

    - Parameters stay the same objects, so tied weights stay tied and shared buffers shared.
    - `torch.manual_seed` and `torch.random.fork_rng` govern the device's draws. Each call of the
      Fitter seeds XLA from torch's generator, which overrides `torch_xla.manual_seed`.
    - During a call, fitlib replaces torch_xla's batch norm, which has no backward pass in eval mode
      and keeps the biased variance, and its copies, which lose their values when the source is
      updated.
    - An optimizer's `fused`, `foreach` and `capturable` are turned off, in checkpoints too, as XLA
      fuses the update itself.

    Before each call the ranks add up ones on their devices. If the sum is not the number of
    processes, the run is refused, because each would train a model of its own.

    Args:
        shard_optimizer: Let each rank keep the optimizer's state for a slice of every parameter.
            That is `"xla_zero1"`. It costs a second all-reduce, and takes torch's element-wise
            optimizers, such as SGD and AdamW.
        process_group_backend: `"gloo"` sums through the host. That is slow, and the only way to
            connect CPU devices.
        timeout: How long a rank waits for the others on the host.
    """

    inference_mode = compilable = False

    def __init__(
        self,
        *,
        shard_optimizer: bool = False,
        process_group_backend: str = "xla",
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        super().__init__()
        if process_group_backend not in ("xla", "gloo"):
            raise unknown_choice("process_group_backend", process_group_backend, ["xla", "gloo"])
        self.shard_optimizer = shard_optimizer
        self.process_group_backend = process_group_backend
        self.timeout = timeout
        self._replicas: Replicas | None = None
        self._sliced: SlicedState | None = None
        self._starts_others = False
        self._watch = RecompileWatch()
        #: Whether a step has been traced, and its graph not started.
        self._traced = self._announced = False
        self._buffers: SharedBuffers | None = None
        #: What may set this rank's step apart: the shapes of its batch, and a weight of zero.
        self._shapes, self._weightless = 0, False
        #: Whether the loss that was last weighed counts, on the device.
        self._counts: Tensor | None = None
        self._metrics: list[Any] = []

    # Setting up

    def configure(self, hardware: Hardware) -> None:
        self._load_runtime(hardware.accelerator)
        self.root_device = Replicas.device  # asking torch_xla for it would claim all chips
        through_host = self.process_group_backend == "gloo"
        if (place := find_placement()) is not None:
            check_fit(place, hardware)
        else:
            place = plan_placement(hardware, through_host)
            self._starts_others = place is not None
        if place is None:
            return
        if self.sync_batchnorm:
            raise ValueError(
                'sync_batchnorm=True needs GPUs, or strategy="xla_spmd", where batch norm always '
                "sees the whole batch."
            )
        self.group = self._replicas = Replicas(place, through_host)
        self.lockstep = True  # the devices must all run a graph that has the same collectives
        if not (self._starts_others or started_by_fitlib()):  # the script may go on to use them
            self._replicas.join_devices()

    def launch(self, job: Callable[[], T]) -> T:
        with contextlib.ExitStack() as stack:
            if (replicas := self._replicas) is not None:
                work = functools.partial(self._run_as_child, job)
                world = start.script_world(replicas.place, self._starts_others, work)
                stack.enter_context(replicas.joined(world, self.timeout))
            if not self._announced and self.group.rank == 0:
                self._announced = True
                trial = " This run only collects graphs, and saves nothing." * precompiling()
                logging.getLogger("fitlib").info("%s%s", self._describe(), trial)
            # Autograd has no thread for XLA if a backward pass came before torch_xla's import.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(generator.known_to_torch())
            stack.enter_context(operators.as_in_torch())
            return job()

    def _run_as_child(self, job: Callable[[], object]) -> None:
        place = launched_placement()
        assert place is not None
        assert self._replicas is not None
        runtime.load()
        self._replicas.move_to(place)
        self._starts_others = False
        self.launch(job)

    def setup_module(self, module: nn.Module) -> None:
        for name in sparse_weights(module):
            raise ValueError(f"XLA has no sparse gradients. Build {name} with sparse=False.")
        runtime.follow_matmul_precision()
        generator.seed_from_host(self.group.rank)
        self._watch = RecompileWatch(silent=self.group.rank > 0)
        with keeping_shared_buffers(module):
            self.precision_plugin.convert_module(module)
            runtime.move_module(module, self.root_device)
        if self._replicas is not None:
            self._replicate(module, self._replicas)

    def setup_optimizers(self, optimizers: Sequence[Optimizer], manual: bool) -> None:
        super().setup_optimizers(optimizers, manual)
        for optimizer in optimizers:
            if isinstance(optimizer, LBFGS):
                raise ValueError(
                    "LBFGS branches on the device's values, so XLA would compile at every step. "
                    'Use another optimizer, or strategy="cpu".'
                )
            for group in optimizer.param_groups:
                group.update(_plain_kernels(group))
        if self.shard_optimizer and self._replicas is not None:
            self._sliced = SlicedState(self._replicas, optimizers)
        self._run_graph()  # what the set-up has traced is no part of the first step

    def teardown(self, module: nn.Module) -> None:
        for metric in self._metrics:
            metric.dist_sync_fn = None
        self._buffers, self._metrics = None, []
        torch.rand((), device="cpu")  # so that the next call is seeded differently
        if self._replicas is None or self._replicas.connected:  # else its graph would never end
            self._run_graph()
            with keeping_shared_buffers(module):
                runtime.move_module(module, torch.device("cpu"))
            for optimizer in self._optimizers:
                optimizer.state.update(_on_host(dict(optimizer.state)))
        self._optimizers = []

    # A window

    def batch_to_device(self, batch: Any) -> Any:
        if self._traced:
            self._run_graph()
        return super().batch_to_device(batch)

    def run_step(self, step: Callable[..., T], *args: Any) -> T:
        if self._traced:
            self._run_graph()
        if self._replicas is not None:
            self._shapes = hash(tuple(tensor.shape for tensor in tensors_in(args[:1])))
            self._weightless = False
        with self.precision_plugin.forward_context(self.root_device):
            result = self._watch.run(step, *args)
        self._traced = True
        if not torch.is_grad_enabled():
            self._run_graph()
        return result

    def weigh(self, loss: Tensor, factor: float | Tensor) -> Tensor:
        """Pass the factor as data. As a number, a 0 or a 1 would give its rank another graph."""
        if self._replicas is not None:
            if not isinstance(factor, Tensor):
                self._weightless = factor == 0
                wide = torch.promote_types(loss.dtype, torch.float32)
                factor = torch.full([1], factor, dtype=wide, device="cpu").to(loss.device)[0]
            self._counts = factor != 0
        return super().weigh(loss, factor)

    def weightless(self, loss: Tensor) -> contextlib.AbstractContextManager[Any]:
        return super().weightless(loss) if self._counts is None else contextlib.nullcontext()

    def backward(
        self,
        loss: Tensor,
        propagate: Callable[..., None],
        final: bool,
        only: Sequence[Tensor] | None = None,
    ) -> None:
        counts, self._counts = self._counts, None
        with contextlib.ExitStack() as hooks:
            if counts is not None:  # on every rank, so that a filler's graph is like the others
                for leaf in walk([loss.grad_fn])[0]:
                    hooks.enter_context(leaf.register_hook(lambda g: torch.where(counts, g, 0)))
            super().backward(loss, propagate, final, only)

    def sync_gradients(self, parameters: Sequence[Tensor], weight: float) -> float:
        if self._replicas is None:
            return weight
        used = {index for index, p in enumerate(parameters) if p.grad is not None}
        mine = used, self._shapes, self._weightless
        graphs, (total,) = self._replicas.talk(mine, "the gradients", [weight])
        if any(graph != graphs[0] for graph in graphs):
            self._run_graph()  # Neuron refuses collectives in graphs that differ between ranks
        gradients = []
        for parameter in (
            parameters[index] for index in sorted(used.union(*(graph[0] for graph in graphs)))
        ):
            grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = grad.div_(self.group.size)
            gradients.append(grad)
        self._replicas.add(gradients[::-1], "the gradients")  # in the order in which they arise
        return total

    def optimizer_step(self, optimizer: Optimizer, **arguments: Any) -> Any:
        if self._sliced is not None:
            return self._sliced.step(optimizer, **arguments)
        return optimizer.step(**arguments)

    def end_window(self, module: nn.Module) -> None:
        if self._replicas is not None and self._buffers is not None:
            self._replicas.copy_from(0, self._buffers.alike(self._replicas), "the buffers")
        self._run_graph()

    def align_weights(self, module: nn.Module, source: int) -> None:
        if (replicas := self._replicas) is None or not replicas.connected:
            return
        tensors = [each.data for each in replicated(module, replicas)]
        if self._buffers is None:  # between calls, the module is on the host
            broadcast(tensors, replicas, "the weights", source=source)
            return
        self._run_graph()  # what the ranks have traced so far differs
        replicas.copy_from(source, tensors, "the weights")
        self._run_graph()

    # State

    def module_state(self, module: nn.Module) -> dict[str, Any]:
        return _on_host(saved_state(module, keep_vars=True))  # so that tied weights stay one

    def load_module_state(self, module: nn.Module, state: Mapping[str, Any], strict: bool) -> None:
        super().load_module_state(module, state, strict)
        self._run_graph()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._sliced is not None:
            return _on_host(self._sliced.whole_state(optimizer))
        return _on_host(optimizer.state_dict())

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        groups = [group | _plain_kernels(group) for group in state["param_groups"]]
        optimizer.load_state_dict(state | {"param_groups": groups})
        if self._sliced is not None:
            self._sliced.slice_state(optimizer)

    def gradient_state(self, module: nn.Module) -> dict[str, Any]:
        return _on_host(super().gradient_state(module))

    def generator_state(self) -> Tensor:
        return generator.get_rng_state()

    def load_generator_state(self, state: Tensor) -> None:
        generator.set_rng_state(state)

    def _load_runtime(self, accelerator: str) -> None:
        if accelerator not in _DEVICES:
            raise ValueError(
                f'XLA does not run on accelerator="{accelerator}". Leave it out, or choose from: '
                f"{', '.join(_DEVICES)}."
            )
        wanted = _DEVICES[accelerator]
        if wanted is not None and os.environ.get("PJRT_DEVICE", wanted) != wanted:
            raise ValueError(
                f'accelerator="{accelerator}", but PJRT_DEVICE is {os.environ["PJRT_DEVICE"]}.'
            )
        if wanted == "CPU":
            os.environ["PJRT_DEVICE"] = wanted
        runtime.load()
        if wanted is not None and (found := os.environ.get("PJRT_DEVICE")) != wanted:
            raise ValueError(
                f'accelerator="{accelerator}" was asked for, but torch_xla finds only {found}. '
                'A TPU needs: pip install "torch_xla[tpu]"'
            )

    def _describe(self) -> str:
        import torch_xla

        kind = torch_xla.runtime.device_type()
        if self._replicas is not None:
            return f"XLA runs on {self.group.size} {kind} devices, with a process for each."
        if (count := torch_xla.runtime.addressable_runtime_device_count()) > 1:
            return f'XLA runs on 1 of {count} {kind} devices. strategy="xla_spmd" uses all.'
        return f"XLA runs on 1 {kind} device."

    def _run_graph(self) -> None:
        self._traced = False
        runtime.run_graph()

    def _replicate(self, module: nn.Module, replicas: Replicas) -> None:
        self._buffers = SharedBuffers(module, sync_batchnorm=False)
        tensors = [*module.parameters(), *self._buffers.current()]
        require_same_layout(tensors, replicas)
        replicas.copy_from(0, tensors, "the initial weights")
        self._run_graph()
        # torchmetrics would hand XLA tensors to gloo.
        self._metrics = [m for m in module.modules() if vars(m).get("dist_sync_fn", ...) is None]
        for metric in self._metrics:
            metric.dist_sync_fn = replicas.gather_through_host


def _plain_kernels(group: dict[str, Any]) -> dict[str, bool]:
    return {name: False for name in _KERNEL_CHOICES if group.get(name)}


def _on_host(state: dict[T, Any]) -> dict[T, Any]:
    copy: dict[T, Any] = map_tensors(runtime.nested_to_host(state), Tensor.detach)
    return copy
