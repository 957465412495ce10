"""The module that an engine runs steps through, and the ranks' agreement on each backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fitlib_strategies.backward_graph import Output, adding_zeros, walk
from fitlib_strategies.launch.world import RankError, work_clock
from fitlib_strategies.nested import tensors_in
from fitlib_strategies.sharded.keeper import Engine
from fitlib_strategies.sharded.lockstep import STEP
from fitlib_strategies.sharded.tensors import PLAIN_BACKWARD, edge_of


class Root(nn.Module):
    """Lies above the user's module, so that an engine sees any step as one forward call.

    What the engine sees come out is an anchor, a zero to be added to the loss. So its hooks for
    the start of a backward pass run alike on all ranks, whatever each one's step has returned.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], None], anchored_on: torch.device | None) -> Tensor | None:
        work()
        if anchored_on is None or not torch.is_grad_enabled():
            return None
        return torch.zeros((), device=anchored_on, requires_grad=True).clone()


class Plan(NamedTuple):
    """A rank's backward pass."""

    #: The numbers of the parameters that get a gradient, in the order that they get it.
    parameters: tuple[int, ...]
    #: The numbers of the layers that the step has called, and of their outputs that the loss uses.
    layers: tuple[int, ...]
    outputs: tuple[int, ...]
    #: Whether reentrant checkpointing hides a part, where a parameter may get several gradients.
    reentrant: bool = False


class Steps:
    """Runs steps, and follows the layers that they call.

    It hooks into the `layers` after the engine has. If their calls gather weights, `keep` is told
    of each one that `torch.autograd.grad` goes through in a step.
    """

    def __init__(
        self,
        engine: Engine,
        root: Root,
        module: nn.Module,
        layers: Iterable[nn.Module],
        keep: Callable[[nn.Module], None] | None = None,
    ) -> None:
        self.root, self.group, self._keep = root, engine.keeper.group, keep
        leaves: dict[Tensor, Tensor] = {p: engine.leaves.get(p, p) for p in module.parameters()}
        self.leaves = leaves
        # A sharded parameter itself gets the gradient of its uses outside its layer.
        self._by_number = list(dict.fromkeys([*leaves.values(), *leaves]))
        self._names: dict[Tensor, str] = {p: name for name, p in module.named_parameters()}
        self._names |= {leaves[p]: name for p, name in self._names.items()}
        self._numbers = {leaf: number for number, leaf in enumerate(self._by_number)}
        #: Where anchors are made. None unless a backward pass follows each step.
        self.anchored_on: torch.device | None = None
        self.running = self.in_backward = False
        #: The work clock as the engine began to gather, for which it waits for the other ranks.
        self._stood_at = 0.0
        self._forget()

        names = {layer: name or type(layer).__name__ for name, layer in module.named_modules()}
        # Here and not as decorators, which would double the time of `import fitlib`.
        hooks = self._before_layer, self._gathered, self._after_layer
        enter, gathered, leave = map(torch.compiler.disable, hooks)
        for number, layer in enumerate(layers):
            before = functools.partial(enter, number, names[layer])
            layer.register_forward_pre_hook(before, prepend=True)
            if keep:
                layer.register_forward_pre_hook(gathered)
                layer.register_forward_hook(leave)

    def _forget(self) -> None:
        self._anchor: Tensor | None = None
        self._layers: list[int] = []
        self._outputs: list[Output] = []

    @property
    def awaits_backward(self) -> bool:
        return self._anchor is not None

    def run(self, step: Callable[[], Any]) -> Any:
        if self.running:
            return step()
        self._forget()
        self.running, self._stood_at, results = True, work_clock.read(), []

        def work() -> None:
            self._gathered()
            results.append(step())

        try:
            self._anchor = self.root(work, self.anchored_on)
        finally:
            self.running = False
        return results[0]

    def compare(self, loss: Tensor | None, only: Sequence[Tensor] | None) -> list[Plan | None]:
        """Return the ranks' plans, with None for those that have no loss."""
        mine = None
        if loss is not None:
            leaves, nodes = walk([loss.grad_fn])
            wanted = self._numbers.keys() & (self._numbers if only is None else self._targets(only))
            mine = Plan(
                tuple(self._numbers[leaf] for leaf in leaves if leaf in wanted),
                tuple(self._layers),
                tuple(i for i, output in enumerate(self._outputs) if output.edge.node in nodes),
                any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes),
            )
        # Whole weights allow any plans, so there all ranks must hear of one that differs.
        return (self.group.compare if self._keep else self.group.distinct)(mine, STEP)

    def _targets(self, only: Sequence[Tensor]) -> list[Tensor]:
        both = dict.fromkeys([*(self.leaves.get(each, each) for each in only), *only])
        return [each for each in both if each.requires_grad]

    def backward(
        self, loss: Tensor, propagate: Callable[..., None], only: Sequence[Tensor] | None
    ) -> None:
        anchor = self._anchor
        with self._backward_pass():
            if only is not None:
                propagate(loss, inputs=list(map(edge_of, self._targets(only))))
            else:
                propagate(loss if anchor is None else loss + anchor.to(loss.dtype))

    def require_one_plan(self, plans: Sequence[Plan | None]) -> Plan | None:
        """Return the plan that all ranks with a loss have, if any has one."""
        first, *others = [plan for plan in plans if plan is not None] or [Plan((), (), ())]
        for other in others:
            if other != first:
                odd = sorted(set(first.parameters) ^ set(other.parameters))
                name = self._names[self._by_number[odd[0]]] if odd else None
                raise RankError(
                    "The loss depends on other layers on one rank than on another"
                    + (f', such as those of "{name}". ' if name else ". ")
                    + "Sharded parameters need the same backward pass on every rank: multiply a "
                    'term by 0 in place of leaving it out, or use strategy="deepspeed_stage_2".'
                )
        return first if any(plans) else None

    def imitate(self, plan: Plan | None, any_order: bool) -> None:
        """Make a backward pass of zeros, with the same collectives as the other ranks' plan."""
        if plan is None:
            self._forget()
            return
        outputs = [self._outputs[number] for number in plan.outputs]
        leaves = [self._by_number[number] for number in plan.parameters]
        reached, _ = walk(output.edge.node for output in outputs)
        ordered = set(self.leaves.values()).__contains__
        if not any_order and list(filter(ordered, reached)) != list(filter(ordered, leaves)):
            raise RankError(
                "training_step returned None on some ranks only, and uses a parameter outside any "
                "layer's forward. Give the batch a loss_weight of 0, or skip it on all ranks."
            )
        unreached = set(leaves).difference(reached)
        assert self._anchor is not None
        with torch._C.DisableTorchFunctionSubclass():
            outputs += map(Output.of, [self._anchor, *filter(unreached.__contains__, leaves)])
        with self._backward_pass(), adding_zeros(leaves):
            torch.autograd.backward([o.edge for o in outputs], [o.zeros() for o in outputs])

    @contextlib.contextmanager
    def _backward_pass(self) -> Iterator[None]:
        self._forget()
        self.in_backward = True
        try:
            with work_clock.stopped():  # work and waits cannot be told apart in there
                yield
        finally:
            self.in_backward = False

    def _before_backward(self, layer: nn.Module, gradients: Any) -> None:
        if self.in_backward or self._keep is None:
            return
        if torch.autograd._is_checkpoint_valid():  # it is not `torch.autograd.grad`
            raise RuntimeError(PLAIN_BACKWARD)
        self._keep(layer)

    def _before_layer(self, number: int, name: str, *_: Any) -> None:
        if self.running:
            self._layers.append(number)
        if self._keep:
            self.group.calling(number, name, self.running)
            self._stood_at = work_clock.read()

    def _gathered(self, *_: Any) -> None:
        work_clock.set(self._stood_at)

    def _after_layer(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in tensors_in(output) if torch.is_grad_enabled() else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(self._before_backward, layer))
                if self.running and self.anchored_on is not None and self.group.size > 1:
                    self._outputs.append(Output.of(tensor))
