"""Tensors that act as whole ones, though each rank holds only a part.

An element-wise operation runs on the parts. Any other gathers its operands, runs on the whole
tensors, and writes back what it has changed. So all ranks must make the same calls.
"""

import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass

from fitlib_strategies.nested import map_tensors, tensors_in
from fitlib_strategies.sharded.gathered import require_same_kind
from fitlib_strategies.sharded.keeper import Keeper
from fitlib_strategies.sharded.shard import Shard, StoredTensor, part_of, take_changes

_Function = Callable[..., Any]

PLAIN_BACKWARD = (
    "Only the Fitter's own backward pass can add to sharded gradients. "
    "Replace loss.backward() with self.manual_backward(loss)."
)

_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_ABOUT = {"dim", "ndimension", "size", "numel", "nelement", "element_size", "stride", "__len__"}
_ABOUT |= {"is_floating_point", "is_complex", "is_contiguous", "requires_grad_", "get_device"}
_ABOUT |= {"register_hook", "register_post_accumulate_grad_hook", "retain_grad", "__hash__"}
_ABOUT |= {"_has_compatible_shallow_copy_type", "_is_view", "is_inference", "__dir__"}
_LIKE = {"empty_like", "zeros_like", "ones_like", "full_like"}
_CONVERSIONS = {"to", "type_as", "cuda", "float", "double", "half", "bfloat16"}
#: Only speed and memory depend on this list.
_ELEMENTWISE = re.compile(
    r"(_foreach_|__[ir]?)?(add|sub|mul|div|truediv|pow|neg|abs|sign|square|sqrt|rsqrt|lerp|addcmul"
    r"|addcdiv|clamp|clip|clamp_min|clamp_max|maximum|minimum|nan_to_num|copy|fill|zero)_*"
)
_WRITING = re.compile(r".*[^_]_|__(setitem|iadd|isub|imul|itruediv|ipow)__")


def reads_no_values(function: _Function) -> bool:
    """Whether a torch function only asks for a tensor's shape, type or flags."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return function.__self__.__name__ not in _VIEWS  # type: ignore[attr-defined]
    return name in _ABOUT or name in _LIKE


class Sharded(Tensor):
    """What sharded parameters and other sharded tensors share."""

    shard: Shard
    keeper: Keeper | None
    #: The parameter whose values these are.
    parameter: Tensor | None

    @classmethod
    def __torch_function__(
        cls, function: _Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.autograd.backward:
            raise RuntimeError(PLAIN_BACKWARD)
        if function is torch.autograd.grad:
            first = next(each for each in tensors_in(args) if isinstance(each, Sharded))
            return _autograd(_keeper(first), *args, **kwargs)
        with DisableTorchFunctionSubclass():
            if function.__name__ not in _LIKE and reads_no_values(function):
                return function(*args, **(kwargs or {}))
            return _run(function, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded tensor of shape {tuple(self.shard.shape)}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        values = self.detach().clone()
        return (
            nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        )


class ShardedTensor(Sharded):
    """A gradient, an optimizer's state, a parameter's `data`, or what is computed from those."""

    @classmethod
    def of(
        cls,
        shard: Shard,
        keeper: Keeper,
        dtype: torch.dtype | None = None,
        parameter: Tensor | None = None,
        device: torch.device | None = None,
    ) -> "ShardedTensor":
        dtype, device = dtype or shard.values.dtype, device or keeper.device
        new = Tensor._make_wrapper_subclass(cls, shard.shape, dtype=dtype, device=device)
        new.shard, new.keeper, new.parameter = shard, keeper, parameter
        return new

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            "Each rank has only a part of this tensor, so a compiled kernel cannot use it. "
            + PLAIN_BACKWARD
        )


class ShardedParameter(Sharded, nn.Parameter):
    """The user's own parameter, while its values are sharded."""

    _own_class: type[nn.Parameter]
    _alias: "Callable[[], ShardedTensor | None]"

    @property
    def parameter(self) -> Tensor:  # type: ignore[override]
        return self


def edge_of(tensor: Tensor) -> Any:
    """Return what names a tensor for autograd. A sharded one itself would be gathered."""
    if not isinstance(tensor, Sharded):
        return tensor
    with DisableTorchFunctionSubclass():
        return torch.autograd.graph.get_gradient_edge(tensor)


def set_aside(
    parameter: Tensor, shard: Shard, keeper: Keeper | None = None, dtype: torch.dtype | None = None
) -> None:
    """Shard this very object, so that tied weights and optimizers follow."""
    take_back(parameter)
    # Whatever reads past this class finds no number that could pass for a weight.
    filling = torch.nan if shard.values.is_floating_point() else 0
    one = shard.values.new_full((), filling, dtype=dtype, device=keeper.device if keeper else "cpu")
    parameter.grad, parameter.data = None, one.expand(shard.shape)
    vars(parameter).update(shard=shard, keeper=keeper, _own_class=type(parameter), _alias=_nothing)
    parameter.__class__ = ShardedParameter


def take_back(parameter: Tensor) -> Shard | None:
    """Undo `set_aside`, and return the shard. The caller gives the parameter its values."""
    if not isinstance(parameter, ShardedParameter):
        return None
    shard, attributes = parameter.shard, vars(parameter)
    parameter.__class__ = attributes.pop("_own_class")
    del attributes["shard"], attributes["keeper"], attributes["_alias"]
    return shard


def local_part(tensor: Tensor, like: Shard) -> Tensor:
    """Return the elements of any tensor that a shard has of its own."""
    if not _split_alike(tensor, like):
        whole = tensor.clone() if isinstance(tensor, Sharded) else tensor
        return like.within(whole.detach().expand(like.shape)).flatten().to(like.values.device)
    assert isinstance(tensor, Sharded)
    return tensor.shard.values.to(like.values.device)


def stored_form(tensor: Tensor) -> Tensor | Shard:
    """Return what stands for a tensor in a checkpoint, so that each rank writes its own part."""
    return tensor.shard if isinstance(tensor, Sharded) else tensor


def fill(tensor: Tensor, saved: Tensor | StoredTensor) -> Tensor:
    """Copy a checkpoint's values into any tensor, and read no more of them than this rank holds."""
    if isinstance(tensor, Sharded):
        tensor.shard.values.copy_(part_of(saved, tensor.shard))
        return tensor
    return tensor.copy_(saved.whole() if isinstance(saved, StoredTensor) else saved)


def _autograd(keeper: Keeper, outputs: Any, inputs: Sequence[Tensor], **options: Any) -> Any:
    """Take the place of `torch.autograd.grad`. A parameter and its leaf each have a share."""
    leaves = keeper.engine.leaves if keeper.engine else {}
    pairs = [dict.fromkeys([each, leaves.get(each, each)]) for each in inputs]
    asked = [each for pair in pairs for each in pair]
    lenient: Any = options | {"allow_unused": True, "materialize_grads": False}
    gradients = torch.autograd.grad(outputs, list(map(edge_of, asked)), **lenient)
    found = dict(zip(asked, gradients, strict=True))
    results = []
    for tensor, pair in zip(inputs, pairs, strict=True):
        shares = [found[each].to(tensor.dtype) for each in pair if found[each] is not None]
        if not shares and options.get("materialize_grads"):
            shares = [tensor.new_zeros(tensor.shape)]
        if not shares and not options.get("allow_unused"):
            raise RuntimeError("torch.autograd.grad got an input that the graph has not used.")
        results.append(sum(shares[1:], shares[0]) if shares else None)
    return tuple(results)


def _nothing() -> None:
    return None


def _split_alike(tensor: Tensor, like: Shard) -> bool:
    if not isinstance(tensor, Sharded) or _lent(tensor) is not None:
        return False
    return (tensor.shard.shape, tensor.shard.scheme) == (like.shape, like.scheme)


def _keeper(tensor: Sharded) -> Keeper:
    if tensor.keeper is None:
        raise RuntimeError(
            "This module's weights are sharded across the ranks, so only a Fitter with a sharded "
            "strategy can run it. For a whole module, use fitter.save_checkpoint and "
            "load_from_checkpoint, or enter `with module.whole_weights():` on all ranks."
        )
    return tensor.keeper


def _lent(tensor: Sharded) -> Tensor | None:
    keeper, parameter = tensor.keeper, tensor.parameter
    return None if keeper is None or parameter is None else keeper.lent.get(parameter)


def _run(function: _Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    if name in ("__get__", "__set__"):
        name = function.__self__.__name__ + "=" * (name == "__set__")  # type: ignore[attr-defined]
    operands = list(tensors_in((args, kwargs)))
    first = next((each for each in operands if isinstance(each, Sharded)), None)
    if first is None or (name in _LIKE and first.keeper is None):
        return function(*args, **kwargs)
    if name == "new" or name.startswith("new_"):
        return function(_sample(args[0]), *args[1:], **kwargs)
    if name in _CONVERSIONS:
        return _convert(function, args[0], map_tensors(args[1:], _sample), kwargs)
    if name in ("data", "detach") and _lent(first) is None:
        return _alias(first)
    if name == "data=" and args[0] is first:
        return _assign(first, args[1])
    if name.startswith("_foreach_") and len(args[0]) > 1:  # so that few are whole at once
        return _one_by_one(function, args, kwargs)
    if name in ("data_ptr", "untyped_storage") and _lent(first) is None:
        raise RuntimeError(
            "A sharded tensor has no memory of its whole size. Run this code inside "
            "`with self.whole_weights():`, on all ranks."
        )
    if (name in _LIKE or _ELEMENTWISE.fullmatch(name)) and "out" not in kwargs:
        writes = bool(_WRITING.fullmatch(name))
        model = operands[0] if writes else first
        tracked = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
        # A whole operand can be cut to fit. But a result that has one is of more use whole.
        fits = writes or all(_split_alike(x, first.shard) or not x.dim() for x in operands)
        if fits and (name in _LIKE or not tracked) and model is first and _lent(first) is None:
            return _on_parts(function, args, kwargs, first, writes)
    return _on_wholes(function, args, kwargs, name)


def _alias(tensor: Sharded) -> Tensor:
    if not isinstance(tensor, ShardedParameter):
        return tensor
    if (alias := tensor._alias()) is None:
        alias = ShardedTensor.of(tensor.shard, _keeper(tensor), tensor.dtype, tensor)
        tensor._alias = weakref.ref(alias)
    return alias


def _assign(tensor: Sharded, values: Tensor) -> None:
    """`tensor.data = values`. An earlier `data` keeps the old values, as in one process."""
    require_same_kind(tensor, values)
    if values is tensor:
        return
    if _lent(tensor) is not None:
        assert tensor.parameter is not None
        _keeper(tensor).lent[tensor.parameter] = _whole(values).detach()
        return
    if isinstance(tensor, ShardedParameter) and (alias := tensor._alias()) is not None:
        alias.shard, alias.parameter = alias.shard.holding(alias.shard.values.clone()), None
        tensor._alias = _nothing
    with torch.no_grad():
        _run(Tensor.copy_, (tensor, values), {})


def _sample(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def _convert(function: _Function, source: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """Another type needs no whole tensor. A copy is whole, as it may outlive the run."""
    converted = function(sample := _sample(source), *args, **kwargs)
    if converted is sample:
        return source
    tracked = source.requires_grad and torch.is_grad_enabled()
    moves = kwargs.get("copy") or converted.device != source.device
    if moves or tracked or not isinstance(source, Sharded) or _lent(source) is not None:
        return function(_whole(source), *args, **kwargs)
    _keeper(source).group.need_all()
    values = source.shard.values.to(converted.dtype, copy=True)
    return ShardedTensor.of(source.shard.holding(values), _keeper(source), device=source.device)


def _one_by_one(function: _Function, args: Any, kwargs: dict[str, Any]) -> Any:
    def pick(value: Any, index: int) -> Any:
        return [value[index]] if isinstance(value, (list, tuple)) else value

    results = [
        _run(function, [pick(x, i) for x in args], {k: pick(x, i) for k, x in kwargs.items()})
        for i in range(len(args[0]))
    ]
    return None if results[0] is None else [each for result in results for each in result]


def _on_parts(
    function: _Function, args: Any, kwargs: dict[str, Any], model: Sharded, writes: bool
) -> Any:
    shard, keeper = model.shard, _keeper(model)
    keeper.group.need_all()

    def part(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Sharded) and not _split_alike(tensor, shard):
            tensor = _whole(tensor)
        if not tensor.dim() and not isinstance(tensor, Sharded):
            return tensor.to(shard.values.device)
        values = local_part(tensor, shard)  # a half weight may have fp32 inside
        return values.to(shard.values.dtype) if tensor.dtype is model.dtype else values

    args, kwargs = map_tensors((args, kwargs), part)
    result = function(*args, **kwargs)
    if writes:
        keeper.changed(shard, model.parameter)
        return map_tensors(result, lambda _: model)
    device = kwargs.get("device") or model.device
    return map_tensors(result, lambda x: ShardedTensor.of(shard.holding(x), keeper, device=device))


def _whole(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Sharded):
        return tensor
    keeper = _keeper(tensor)
    if isinstance(tensor, ShardedParameter) and tensor.requires_grad and torch.is_grad_enabled():
        return keeper.tracked(tensor, tensor.shard)
    if (lent := _lent(tensor)) is not None:
        return lent
    with torch.inference_mode(False):  # for a version counter
        return keeper.gather(tensor.shard).to(tensor.device, tensor.dtype)


def _on_wholes(function: _Function, args: Any, kwargs: dict[str, Any], name: str) -> Any:
    sharded = [each for each in tensors_in((args, kwargs)) if isinstance(each, Sharded)]
    wholes: dict[Any, Tensor] = {each: _whole(each) for each in dict.fromkeys(sharded)}
    versions = [each._version for each in wholes.values()]
    args, kwargs = map_tensors((args, kwargs), lambda tensor: wholes.get(tensor, tensor))
    with torch._C._EnableTorchFunction():  # for operands of other classes
        result = function(*args, **kwargs)
    for (tensor, whole), version in zip(wholes.items(), versions, strict=True):
        if _lent(tensor) is not None:
            continue
        if whole._version != version:
            _store(tensor, whole)
        if result is whole and _WRITING.fullmatch(name):
            return tensor
        result = _View.marked(result, whole, tensor)
    return result


def _store(tensor: Sharded, whole: Tensor) -> None:
    take_changes(tensor.shard, whole)
    _keeper(tensor).changed(tensor.shard, tensor.parameter)


class _View(Tensor):
    """A view of a gathered tensor. A change to it reaches the shards."""

    whole: Tensor
    source: Sharded

    @classmethod
    def marked(cls, result: Any, whole: Tensor, source: Sharded) -> Any:
        def mark(tensor: Tensor) -> Tensor:
            plain = type(tensor) is Tensor and tensor.layout is torch.strided
            if not plain or tensor.untyped_storage() is not whole.untyped_storage():
                return tensor
            view = tensor.as_subclass(cls)
            view.whole, view.source = whole.detach(), source
            return view

        return map_tensors(result, mark)

    @classmethod
    def __torch_function__(
        cls, function: _Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with DisableTorchFunctionSubclass():
            kwargs = kwargs or {}
            written = args[:1] if _WRITING.fullmatch(function.__name__) else kwargs.get("out")
            targets = [each for each in tensors_in(written) if isinstance(each, cls)]
            if reads_no_values(function):
                return function(*args, **kwargs)
            for view in targets:  # the weights may have moved on since it was taken
                view.whole.data.copy_(_keeper(view.source).gather(view.source.shard))
            result = _run(function, args, kwargs)
            for view in targets:
                _store(view.source, view.whole)
            for view in (each for each in tensors_in(args) if isinstance(each, cls)):
                result = cls.marked(result, view.whole, view.source)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()
