"""Tell whether a loss is torch's mean over the labels that are not ignored, and of how many.

The answer comes from the loss's autograd graph, so no label has to be found in the batch, and the
count stays on the device. This reads what the graph's nodes have saved (tried with torch 2.9 and
2.13).
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

#: The label that torch's losses leave out by default.
IGNORED = -100
_MEAN = 1


class Labels(NamedTuple):
    #: What the mean divides by: the labels that are not ignored, or the sum of their weights.
    counted: Tensor
    #: The number of labels, ignored ones included.
    places: int


class _Mean(NamedTuple):
    """What one call of `cross_entropy` or `nll_loss` was given."""

    targets: Tensor
    weights: Tensor | None
    ignored: int

    def divides_as(self, other: "_Mean") -> bool:
        alike = self.weights is other.weights and self.ignored == other.ignored
        return alike and _unshaped(self.targets) is _unshaped(other.targets)


def count_labels(labels: Tensor, weights: Tensor | None = None, ignored: int = IGNORED) -> Tensor:
    """Count the labels that are not ignored, or add up their class weights, on their device."""
    real = labels != ignored
    if weights is None:
        return real.sum()
    return (weights.float()[torch.where(real, labels, 0).long()] * real).sum()


def labels_of(loss: Tensor) -> Labels | None:
    """Find the means of `cross_entropy` or `nll_loss` in a loss, if all are over the same labels.

    A term may have a Python float as its coefficient. Any other factor may be a count that turns
    the mean into another one, as in `sum(losses) / len(losses)`, and so ends the search.
    """
    found: list[_Mean] = []
    waiting: list[tuple[Any, int]] = [(loss.grad_fn, loss.output_nr)]
    seen = set(waiting)
    while waiting:
        node, output = waiting.pop()
        if node.name() in ("NllLossBackward0", "NllLoss2DBackward0"):
            if node._saved_reduction == _MEAN:
                ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # it has no sign
                found.append(_Mean(node._saved_target, node._saved_weight, ignored))
        elif (Labels, output) in node.metadata:
            found += node.metadata[Labels, output]
        elif _keeps_means(node):
            edges = {edge for edge in node.next_functions if edge[0] is not None} - seen
            waiting += edges
            seen |= edges
    if not found or not all(map(found[0].divides_as, found[1:])):
        return None
    return Labels(count_labels(*found[0]), found[0].targets.numel())


def as_mean_over(targets: Tensor, ignored: int, loss: Tensor) -> Tensor:
    """Let `labels_of` take a loss that was computed in another way for torch's own mean."""
    if torch.compiler.is_compiling():  # the tracker sees only calls of torch: a mean of copies
        classes = torch.where(targets.flatten() == ignored, IGNORED, 0)
        return F.nll_loss(-loss.expand(len(classes), 1), classes)
    node: Any = loss.grad_fn
    if node is not None:
        node.metadata[Labels, loss.output_nr] = [_Mean(targets, None, ignored)]
    return loss


def _unshaped(tensor: Tensor) -> Tensor:
    """Return the tensor of which this one is only another shape."""
    base = tensor._base
    return base if base is not None and base.numel() == tensor.numel() else tensor


def _keeps_means(node: Any) -> bool:
    name, has_gradient = node.name(), [each is not None for each, _ in node.next_functions]
    if name.startswith(("Add", "Sub")):
        return name[3:] == "Backward0" and all(has_gradient)
    if name.startswith(("MulBackward", "DivBackward")) and has_gradient in ([True], [True, False]):
        factor = node._saved_other  # a Python float may have been wrapped in a tensor
        return isinstance(factor, float) or getattr(factor, "dtype", None) is torch.float64
    # ZeRO-3 puts the last of these around each layer's output.
    wrappers = ("ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "PreBackwardFunction")
    return bool(name.startswith(wrappers)) and len(has_gradient) == 1


_SIGNATURES = {
    each: list(inspect.signature(each).parameters) for each in (F.cross_entropy, F.nll_loss)
}
_SUMS = ("add", "add_", "sub", "sub_", "__iadd__", "__isub__")
_PRODUCTS = ("mul", "mul_", "div", "div_", "__imul__", "__itruediv__")
_CASTS = ("float", "double", "to", "clone", "view", "reshape", "squeeze", "unsqueeze")


class LabelTracker(TorchFunctionMode):
    """Follows the same rule forwards through compiled code, whose autograd graph is one node."""

    def __init__(self) -> None:
        super().__init__()
        self._means: list[tuple[Tensor, list[_Mean]]] = []

    def run(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call compiled code, and leave on its node what `labels_of` is to find."""
        self._means = []
        with self:
            result = compiled(*args, **kwargs)
        for tensor, labels in self._means:
            node: Any = tensor.grad_fn
            if node is not None:
                node.metadata[Labels, tensor.output_nr] = labels
        self._means = []
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, labels = func(*args, **(kwargs or {})), []
        name = getattr(func, "__name__", "")
        if func in _SIGNATURES:
            given = dict(zip(_SIGNATURES[func], args, strict=False)) | (kwargs or {})
            targets, ignored = given["target"], given.get("ignore_index", IGNORED)
            if given.get("reduction", "mean") == "mean" and not targets.is_floating_point():
                labels = [_Mean(targets, given.get("weight"), ignored)]
        elif not self._means or not args:
            return result
        elif name in _SUMS and all(isinstance(a, Tensor) and a.requires_grad for a in args):
            labels = self._in(args[0]) + self._in(args[1])
        elif name in _CASTS or (name in _PRODUCTS and isinstance(args[1], float)):
            labels = self._in(args[0])
        if labels:
            self._means = [*self._without(result), (result, labels)]
        elif name in _SUMS or name in _PRODUCTS:  # it may have changed a mean in place
            self._means = self._without(result)
        return result

    def _in(self, tensor: Tensor) -> list[_Mean]:
        return [each for mean, labels in self._means if mean is tensor for each in labels]

    def _without(self, tensor: Tensor) -> list[tuple[Tensor, list[_Mean]]]:
        return [entry for entry in self._means if entry[0] is not tensor]
