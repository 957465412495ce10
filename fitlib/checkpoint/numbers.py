"""The plain numbers of a run's objects, which come back with no hook to write.

A layer's mode (`training`) and a parameter's `requires_grad` are such numbers too. A checkpoint
holds those that training has changed, each with the values that it had at the start. If the user's
code now gives another value than those, that is a deliberate change, and it stays.

An int or a bool may only note that something has been built, as a length does beside a table of
positions. With the note alone, that would never be built again. So the tensors that training has
built beside such a number are saved with it. If a layer has built anything else, its ints and bools
stay behind.
"""

from collections.abc import Collection, Iterator
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fitlib.checkpoint.plain import ABSENT, fingerprint
from fitlib.metrics.objects import is_metric
from fitlib.state.hooks import callback_keys, is_built_in
from fitlib.state.run import Run
from fitlib_strategies.reading import is_traced

#: The module, data module, a callback or an optimizer; the path to a part of it; an attribute.
Key = tuple[str, str, str]
#: A number, None, or a scalar tensor with whether it lies on the device. Text stands for the rest.
Numbers = dict[Key, Any]

#: Before `setup`, after it, and just before the sanity check.
_STAGES = ("entry", "setup", "given")
#: On each object: a `_Course` for each number that its last `fit` has changed. It is stored as a
#: plain tuple, so that a pickle of the object opens without fitlib.
_MEMORY = "_numbers_of_last_fit"
#: The most elements of a tensor whose contents are compared, and of one that is saved.
_MOST_COMPARED, _MOST_SAVED = 2**10, 2**22
#: The attributes that are not the user's. The last two are ZeRO-3's (tried with DeepSpeed 0.20).
INTERNAL = {*vars(nn.Module()), _MEMORY, "ds_grads_remaining", "applied_pre_backward_ref_cnt"}


def capture(run: Run) -> Numbers:
    """Copy the numbers, and describe each other attribute by a text that shows if it is rebuilt."""
    return {
        (root, path, name): _value(value)
        for (root, path), owner in _owners(run).items()
        for name, value in _attributes(owner, path)
    }


def put(run: Run, numbers: Numbers) -> None:
    """Set the attributes of those owners that are here."""
    owners = _owners(run) if numbers else {}
    for (root, path, name), value in numbers.items():
        if (owner := owners.get((root, path))) is None:
            continue
        present = getattr(owner, name, None)
        if isinstance(value, str):
            if value == ABSENT and not isinstance(_value(present), str):
                vars(owner).pop(name, None)
        elif not isinstance(value, tuple):
            setattr(owner, name, value)
        elif present is not None and _is_trained(present):  # an optimizer may have this very tensor
            present.detach().copy_(value[0])
        else:
            device = run.strategy.root_device if value[1] else "cpu"
            setattr(owner, name, value[0].to(device, copy=True))


def go_back(run: Run, earlier: Numbers) -> None:
    put(run, since(capture(run), earlier))


def since(earlier: Numbers, now: Numbers) -> Numbers:
    """Return the numbers that differ from earlier ones, but for the notes of layers."""
    changed = _differing(earlier, now)
    builders = {key[:2] for key, value in changed.items() if key[1] and isinstance(value, str)}
    return {
        key: value
        for key, value in changed.items()
        if not (isinstance(value, str) or (key[:2] in builders and _may_be_note(key, value)))
    }


def changes(run: Run) -> dict[Key, list[Any]]:
    """For a checkpoint: the value now, and those before and after `on_train_start`."""
    now, at = capture(run), run.training.numbers_at
    before = at.get("given", now)
    after = at.get("start", before)
    now = now | _built_beside_notes(run, _differing(before, now))
    weights = {key: now[key] for key in _weights(run, now)}
    changed = since(before, now) | since(after, now) | weights
    return {k: [v, before.get(k, ABSENT), after.get(k, ABSENT)] for k, v in changed.items()}


def tensors_among(numbers: Numbers) -> Numbers:
    """Pick the tensors that were saved beside a note."""
    return {k: v for k, v in numbers.items() if isinstance(v, tuple) and v[0].numel() != 1}


def merged(run: Run, saved: dict[Key, list[Any]], given: Numbers) -> Numbers:
    """Return the saved numbers, but for those that the user's code now gives differently."""
    weights = _weights(run, given)
    return {
        key: value
        for key, (value, *first) in saved.items()
        if key in weights or any(_same(given.get(key, ABSENT), each) for each in first)
    }


class _Course(NamedTuple):
    """What a `fit` has done to one number."""

    #: Its value at each of `_STAGES`, and in the end.
    stages: list[Any]
    left: Any
    #: Whether the next start is to find it as the first did, as it may scale or raise it. If not,
    #: it rather stands for what the start builds only once, and stays as that has made it.
    goes_back: bool


def remember(run: Run) -> None:
    """Note on each object what this `fit` has changed, for `rewind`."""
    at, owners, left = run.training.numbers_at, _owners(run), capture(run)
    started, earlier = _differing(at["entry"], at["given"]), at.get("rewound", {})
    builders = {key[:2] for key, value in started.items() if type(value) in (str, bool)}
    memories: dict[str, dict[tuple[str, str], Any]] = {}
    for key in {*since(at["entry"], left), *since(at["given"], left), *earlier} & left.keys():
        default = _value(getattr(type(owners[key[:2]]), key[2], ABSENT))
        values = [at[stage].get(key, default if stage != "given" else ABSENT) for stage in _STAGES]
        first = _amount(values[0])
        goes_back = first is not None and (first > 0 or key[:2] not in builders)
        if key in earlier and _same(values[-1], earlier[key].stages[-1]):
            values, _, goes_back = earlier[key]
        memories.setdefault(key[0], {})[key[1:]] = values, left[key], goes_back
    for (root, path), owner in owners.items():
        if not path and (root in memories or _MEMORY in vars(owner)):
            vars(owner)[_MEMORY] = memories.get(root, {})


def rewind(run: Run) -> Collection[Key]:
    """Make used objects look as the user's code gave them, and say what was set by hand since."""
    courses: dict[Key, _Course] = {
        (root, part, name): _Course(*course)
        for (root, path), owner in _owners(run).items()
        for (part, name), course in ({} if path else vars(owner).get(_MEMORY, {})).items()
    }
    now = capture(run) if courses else {}
    rewound = {key: each for key, each in courses.items() if _same(now.get(key, ABSENT), each.left)}
    put(run, {key: each.stages[0 if each.goes_back else -1] for key, each in rewound.items()})
    run.training.numbers_at["rewound"] = rewound
    return courses.keys() - rewound.keys()


def reach(run: Run, stage: str) -> None:
    """Note the numbers at a stage of the start, after putting right those of used objects.

    Code that runs only once has left a rewound number alone. A count of calls that was not rewound
    has risen by one again.
    """
    at, now, i = run.training.numbers_at, capture(run), _STAGES.index(stage)
    mended: Numbers = {}
    for key, (first, _, goes_back) in at.get("rewound", {}).items() if i else ():
        found, made = at[_STAGES[i - 1]].get(key, first[i - 1]), now.get(key, first[i - 1])
        counts = _rise(first[i - 1], first[i]) == _rise(found, made) == 1
        if (_same(found, made) if goes_back else counts) and not _same(made, first[i]):
            mended[key] = first[i]
    put(run, mended)
    at[stage] = now | mended


def _differing(earlier: Numbers, now: Numbers) -> Numbers:
    return {key: value for key, value in now.items() if not _same(value, earlier.get(key, ABSENT))}


def _may_be_note(key: Key, value: Any) -> bool:
    is_whole_number = isinstance(value, tuple) and not value[0].is_floating_point()
    return (isinstance(value, int) or is_whole_number) and key[2] != "training"


def _built_beside_notes(run: Run, changed: Numbers) -> Numbers:
    owners, noting = _owners(run), {k[:2] for k, v in changed.items() if _may_be_note(k, v)}
    built = {key: getattr(owners[key[:2]], key[2]) for key in changed if key[:2] in noting}
    return {k: _copy(v) for k, v in built.items() if _is_tensor(v) and v.numel() <= _MOST_SAVED}


def _amount(value: Any) -> float | None:
    number = value[0].item() if isinstance(value, tuple) else value
    return number if type(number) in (int, float) else None


def _rise(before: Any, after: Any) -> float:
    return (_amount(after) or 0) - (_amount(before) or 0)


def _owners(run: Run) -> dict[tuple[str, str], Any]:
    owners: dict[tuple[str, str], Any] = {}
    for parts in (run.module.named_modules(), run.module.named_parameters()):
        owners |= {("module", path): part for path, part in parts}
    others: dict[str, Any] = {"datamodule": run.datamodule, **callback_keys(run.callbacks)}
    others |= {f"optimizer {i}": each for i, each in enumerate(run.training.optimizers)}
    return owners | {(root, ""): each for root, each in others.items() if each is not None}


def _weights(run: Run, found: Numbers) -> list[Key]:
    """List the tensors that are trained. Like any weight they may start at random."""
    owners, tensors = _owners(run), (k for k, v in found.items() if isinstance(v, tuple))
    return [key for key in tensors if _is_trained(getattr(owners.get(key[:2]), key[2], None))]


def _attributes(owner: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, Tensor):
        yield "requires_grad", owner.requires_grad
        return
    if isinstance(owner, nn.Module):
        yield "training", owner.training
        if path and (is_metric(owner) or isinstance(owner, torch.jit.ScriptModule)):
            return
        unsaved = owner._non_persistent_buffers_set
        yield from ((name, owner._buffers[name]) for name in unsaved & owner._buffers.keys())
    # Those of fitlib's callbacks and of torch's optimizers are clocks and flags of one process.
    hidden = isinstance(owner, torch.optim.Optimizer) or any(map(is_built_in, type(owner).__mro__))
    for name, value in vars(owner).items():
        if isinstance(name, str) and name not in INTERNAL and not (hidden and name[0] == "_"):
            yield name, value


def _value(value: Any) -> Any:
    if type(value) in (NoneType, bool, int, float) or isinstance(value, (np.number, np.bool_)):
        return value
    if not _is_tensor(value):
        return type(value).__name__
    if value.numel() == 1:
        return _copy(value)
    contents = fingerprint(_copy(value)[0]) if value.numel() <= _MOST_COMPARED else None
    return f"{value.shape} {contents}"


def _is_tensor(value: Any) -> bool:
    """Whether it is a plain one that can be read. A view of a sharded weight may have no memory."""
    if type(value) not in (Tensor, nn.Parameter) or value.is_nested or value.is_meta:
        return False
    dense = value.layout is torch.strided
    return dense and (is_traced(value) or value.untyped_storage().nbytes() > 0)


def _copy(tensor: Tensor) -> tuple[Tensor, bool]:
    return tensor.detach().to("cpu", copy=True), not tensor.is_cpu


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return fingerprint(one[0]) == fingerprint(other[0])  # on whichever device
    return one is other or repr(one) == repr(other)


def _is_trained(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf
