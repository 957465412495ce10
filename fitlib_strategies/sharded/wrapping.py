"""Which layers FSDP gathers as one unit, and which ones recompute their activations."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

__all__ = ["Policy", "check_policy", "recompute", "selected", "units"]

#: Layer classes, or a function of a layer. The policies of `torch.distributed.fsdp.wrap` work too.
Policy = Collection[type[nn.Module]] | Callable[..., bool]

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def check_policy(name: str, policy: Any) -> None:
    if isinstance(policy, (set, frozenset, list, tuple)):
        valid = all(isinstance(each, type) and issubclass(each, nn.Module) for each in policy)
    else:
        valid = policy is None or (callable(policy) and not isinstance(policy, type))
    if not valid:
        raise TypeError(
            f"{name}={policy!r} must be a set of layer classes, as in {{Block}}, or a function "
            "that takes a layer and returns a bool."
        )


def selected(module: nn.Module, policy: Policy, name: str) -> list[nn.Module]:
    """Return the layers below the module that a policy chooses."""
    found = [each for each in list(module.modules())[1:] if _chooses(policy, each)]
    if not found:
        raise ValueError(f"{name}={policy!r} matches no layer of {type(module).__name__}.")
    return list(filter(_can_be_called, found))


def units(
    module: nn.Module, policy: Policy | None, stock_layers: bool, covering: Collection[nn.Module]
) -> list[nn.Module]:
    """Return the layers to shard one by one, children first.

    Without a policy they are the members of lists, such as a transformer's blocks, and with
    `stock_layers` also torch's own layers outside of those. A layer that shares a weight with
    one outside itself is left to the unit around both. A layer in `covering` is a unit or in one.
    """
    if policy is None:
        wanted = set(_usual_units(module, stock_layers, inside=False))
    else:
        wanted = set(selected(module, policy, "auto_wrap_policy"))
    owners = collections.defaultdict(set)
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            owners[parameter].add(layer)

    def self_contained(layer: nn.Module) -> bool:
        inner, parameters = set(layer.modules()), list(layer.parameters())
        return bool(parameters) and all(owners[each] <= inner for each in parameters)

    wanted = set(filter(self_contained, wanted))
    wanted |= set(covering).difference(layer for unit in wanted for layer in unit.modules())
    return [layer for layer in dict.fromkeys(_children_first(module)) if layer in wanted]


def recompute(layer: nn.Module) -> contextlib.ExitStack:
    """Make a layer checkpoint its activations, and return what undoes that when it is closed.

    The layer stays the same object, so that no name gains a prefix.
    """
    attributes, undo = vars(layer), contextlib.ExitStack()
    if "forward" in attributes:
        undo.callback(attributes.update, forward=attributes["forward"])
    else:
        undo.callback(attributes.pop, "forward")
    layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    return undo


def _usual_units(parent: nn.Module, stock_layers: bool, inside: bool) -> Iterator[nn.Module]:
    for layer in parent.children():
        composite = any(_size(child) for child in layer.children())
        member = isinstance(parent, _LISTS) and (composite or not inside)
        stock = type(layer).__module__.startswith("torch.nn.") and not isinstance(layer, _LISTS)
        chosen = _can_be_called(layer) and (member or (stock_layers and stock and not inside))
        if chosen:
            yield layer
        yield from _usual_units(layer, stock_layers, inside or chosen)


def _chooses(policy: Policy, layer: nn.Module) -> bool:
    if not callable(policy):
        return isinstance(layer, tuple(policy))
    if "recurse" in inspect.signature(policy).parameters:
        return policy(module=layer, recurse=False, nonwrapped_numel=_size(layer))
    return policy(layer)


def _can_be_called(layer: nn.Module) -> bool:
    containers = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
    if isinstance(layer, (*containers, torch.jit.ScriptModule)):  # the last takes no hooks
        return False
    return type(layer).forward is not nn.Module.forward


def _children_first(layer: nn.Module) -> Iterator[nn.Module]:
    for child in layer.children():
        yield from _children_first(child)
        yield child


def _size(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters())
