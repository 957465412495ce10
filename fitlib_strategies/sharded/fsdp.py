"""FSDP: weights, gradients and optimizer state are sharded, and gathered one unit at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from fitlib_strategies.advice import unknown_choice
from fitlib_strategies.distributed.process_group import ProcessGroup
from fitlib_strategies.hardware import Hardware
from fitlib_strategies.precision import MixedPrecision
from fitlib_strategies.sharded import splitting, wrapping
from fitlib_strategies.sharded.mesh import Mesh
from fitlib_strategies.sharded.steps import Steps
from fitlib_strategies.sharded.strategy import ShardedStrategy

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    from fitlib_strategies.sharded.fully_sharded import FullySharded


T = TypeVar("T")


class FSDPStrategy(ShardedStrategy):
    """`"fsdp"`: weights, gradients and optimizer state are sharded, by torch's `fully_shard`.

    The weights of a layer that `auto_wrap_policy` chooses are gathered for its `forward`, and freed
    after it. Those outside any chosen layer, and those tied across two, are gathered for the whole
    step. In manual optimization they are not sharded at all, so there the default policy also
    chooses torch's own layers. Scalars and TorchScript layers are never sharded.

    Under mixed precision, a chosen layer's matrices are gathered in half precision, as autocast
    would make them. Its norms' vectors stay whole and in fp32, and a chosen layer that holds an
    embedding is gathered in fp32. A call outside autocast gets fp32 copies of the half weights.

    These are the styles of a `tensor_parallel_plan`:

    | Style | For |
    |---|---|
    | `"colwise"` | An `nn.Linear` whose outputs are split. |
    | `"rowwise"` | An `nn.Linear` that takes split inputs, and gives whole outputs. |
    | `"colwise_gather_output"` | The first, with whole outputs. |
    | `"rowwise_split_input"` | The second, with whole inputs. |
    | `"replicated_with_grad_allreduce"` | A whole layer between split ones, as a norm per head. |

    Attention after a `"colwise"` layer must take its number of heads from the tensor's shape. Sizes
    that do not divide the ranks, the heads or a matrix are refused before the first step, and so
    are other styles, such as those for mixtures of experts. A model's embedding, and a head that is
    tied to it or has an odd size, are sharded but not split.

    Args:
        replicas: Keep this many copies of the sharded model (HSDP). Weights are gathered within a
            replica, and only gradients travel between replicas.
        tensor_parallel: Split the matrices of some layers across this many neighbouring ranks,
            which work on the same batches with the same random numbers.
        tensor_parallel_plan: Maps names from `named_modules()`, in which `*` stands for one part,
            to styles. A Transformers model anywhere inside the module brings its own plan.
        auto_wrap_policy: The layers that are gathered one at a time: a set of classes, a function
            of a layer, or a policy from `torch.distributed.fsdp.wrap`. The default takes the
            members of each `ModuleList`, `ModuleDict` and `Sequential`, but not single layers
            inside those.
        activation_checkpointing_policy: The layers that recompute their activations, in the same
            forms.
        mixed_precision: A `torch.distributed.fsdp.MixedPrecisionPolicy` for all layers, in the
            place of the rule above.
        cpu_offload: Keep the shards on the CPU, and step there. That is `"fsdp_cpu_offload"`.
        sharding_strategy: `"SHARD_GRAD_OP"` keeps weights gathered from the forward pass to the
            backward pass, where `"FULL_SHARD"` frees them in between.
        state_dict_type: `"sharded"` has each rank write its part of a checkpoint. `"full"` writes
            one ordinary file, which rank 0's host must hold, and allows `AsyncCheckpointIO`. The
            default is `"sharded"`, and `"full"` for Lightning's modules, whose loaders need that.
        timeout: How long a rank waits for the others.
        process_group_backend: What carries tensors. The default goes by the device.
    """

    _engine: "FullySharded | None"
    title = "FSDP"

    def __init__(
        self,
        *,
        replicas: int = 1,
        tensor_parallel: int = 1,
        tensor_parallel_plan: Mapping[str, str] | None = None,
        auto_wrap_policy: wrapping.Policy | None = None,
        activation_checkpointing_policy: wrapping.Policy | None = None,
        mixed_precision: "MixedPrecisionPolicy | None" = None,
        cpu_offload: bool = False,
        sharding_strategy: str = "FULL_SHARD",
        state_dict_type: str | None = None,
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
        self.mesh = Mesh(replicas, tensor_parallel)
        if tensor_parallel_plan is not None:
            splitting.check_plan(tensor_parallel_plan, tensor_parallel)
        self.tensor_parallel_plan = tensor_parallel_plan
        self.auto_wrap_policy = auto_wrap_policy
        self.activation_checkpointing_policy = activation_checkpointing_policy
        self.mixed_precision = mixed_precision
        self.cpu_offload = cpu_offload
        self.sharding_strategy = sharding_strategy
        self._data_group: ProcessGroup | None = None
        self._split_group: ProcessGroup | None = None
        #: Whether this call has compared its first batch of training (True) and of evaluation.
        self._compared: set[bool] = set()

    @property
    def data_group(self) -> ProcessGroup:
        return self._data_group or self.group

    def configure(self, hardware: Hardware) -> None:
        super().configure(hardware)
        self.mesh.require_fit(self.group.size)
        if self.mesh.tensor_parallel > 1:
            self._data_group = ProcessGroup(self.mesh.data_place(self._place))

    def launch(self, job: Callable[[], T]) -> T:
        def with_groups() -> T:
            if self.mesh.tensor_parallel > 1:
                self._data_group = self.mesh.along(self.group, "replica", "shard")
                self._split_group = self.mesh.along(self.group, "tensor")
            return job()

        return super().launch(with_groups)

    def setup_module(self, module: nn.Module) -> None:
        from fitlib_strategies.sharded.fully_sharded import FullySharded

        self._prepare(module, convert=True)
        self._engine = engine = FullySharded(self._keeper, module, self.mesh)
        engine.undo.callback(self._compared.clear)
        units = self.shard(engine, self._bring)
        self._steps = Steps(engine, engine.root, module, units, engine.kept.add)
        self._started()

    def shard(self, engine: "FullySharded", bring: Callable[[Tensor], None]) -> list[nn.Module]:
        """Have an `engine` shard its module as the arguments say, and return the units.

        `bring` puts a parameter on the device.
        """
        module = engine.root.module
        split = splitting.layers(module, self.tensor_parallel_plan, self.mesh.tensor_parallel)
        # What a step sees of a module must not change in mid-step, as the rest's sharding would.
        manual = not getattr(module, "automatic_optimization", True)
        units = wrapping.units(module, self.auto_wrap_policy, stock_layers=manual, covering=split)
        if (policy := self.activation_checkpointing_policy) is not None:
            for layer in wrapping.selected(module, policy, "activation_checkpointing_policy"):
                wrapping.recompute(layer)
        engine.offload, engine.policy = self.cpu_offload, self.mixed_precision
        if self.mixed_precision is None and isinstance(self.precision_plugin, MixedPrecision):
            engine.half = self.precision_plugin.dtype
        for unit in units:
            engine.shard(unit, bring, split, self.sharding_strategy == "FULL_SHARD")
        engine.finish(bring, split, rest_whole=manual)
        return units

    def batch_to_device(self, batch: Any) -> Any:
        trains = torch.is_grad_enabled()
        if self._split_group is not None and self._engine and trains not in self._compared:
            self._compared.add(trains)
            splitting.require_one_batch(batch, self._split_group)
        return super().batch_to_device(batch)

    def run_step(self, step: Callable[..., T], *args: Any) -> T:
        if self._engine is None or self._steps is None or self._steps.running:
            return super().run_step(step, *args)
        self._engine.kept.clear()
        result = super().run_step(step, *args)
        if not torch.is_grad_enabled():
            self._engine.end_without_backward()
        elif not self._steps.awaits_backward:
            self._engine.settle()
        return result

    def backward(
        self,
        loss: Tensor,
        propagate: Callable[..., None],
        final: bool,
        only: Sequence[Tensor] | None = None,
    ) -> None:
        assert self._steps is not None
        if self.group.size > 1:
            self._steps.require_one_plan(self._steps.compare(loss, only))
        with self._reducing():
            self._steps.backward(loss, propagate, only)

    def skip_backward(self) -> None:
        assert self._steps is not None
        plan = self._steps.require_one_plan(self._steps.compare(None, None))
        with self._reducing():
            self._steps.imitate(plan, any_order=True)

    @contextlib.contextmanager
    def _reducing(self) -> Iterator[None]:
        assert self._engine is not None
        self._engine.begin_backward(self._take_reduced())
        yield
        self._put_reduced(self._engine.end_backward())
