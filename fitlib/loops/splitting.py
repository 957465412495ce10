"""`Fitter(on_out_of_memory="split")`: run a step on parts of a batch that does not fit.

Each rank decides alone. No message is sent during an attempt, so the others only wait longer.
"""

import contextlib
import gc
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fitlib.data.feed import Batch
from fitlib.data.rows import copied, join_rows, take_rows
from fitlib.loops.batches import bind_weigh, changes_batches
from fitlib.loops.labels import Labels
from fitlib.loops.side_effects import BeforeStep
from fitlib.loops.step import WEIGHTLESS, Share, StepResult
from fitlib.metrics.logged import Entry
from fitlib.process.console import say
from fitlib.state.hooks import overrides
from fitlib.state.run import Run
from fitlib_strategies import gradients
from fitlib_strategies.memory import is_out_of_memory
from fitlib_strategies.nested import tensors_in


class _Part(NamedTuple):
    rows: int
    #: Its fraction of the batch's weight.
    weight: Any
    result: Any
    logged: list[Entry]


def require_retries(run: Run) -> None:
    """Refuse a call in which a step that has failed could not be tried again."""
    strategy, instead = run.strategy, "or choose a smaller batch and accumulate."
    if strategy.lockstep or strategy.reads_shards or strategy.root_device.type == "xla":
        raise ValueError(
            f'{type(strategy).__name__} cannot retry a step, as on_out_of_memory="split" must. '
            f"Use one eager device, or DDP without lockstep and synced batch norm, {instead}"
        )
    if run.state.fn == "fit" and not run.module.automatic_optimization:
        raise ValueError(
            'on_out_of_memory="split" cannot retry a step that makes its own updates. '
            f"Use automatic optimization, {instead}"
        )


def evaluate_in_parts(run: Run, step: Callable[..., Any], data: Any, *numbers: int) -> Any:
    parts = _run_in_parts(run, data, lambda part, _: step(part, *numbers))
    _log_once(run, parts)
    return _joined(parts)


def train_in_parts(
    run: Run,
    forward_backward: Callable[..., StepResult],
    arguments: tuple[Any, ...],
    share: Share | None,
    final: bool,
) -> StepResult:
    """Stand in for `forward_backward`. No pass is `final`, since a retry may replace its result."""

    def step(data: Any, weight: float | None) -> StepResult:
        own = share if weight is None else _share_of_part(run, share, weight)
        return forward_backward((data, *arguments[1:]), own, False)

    with _earlier_gradients_aside(parameters := run.parameters()):
        parts = _run_in_parts(run, arguments[0], step, parameters)
        used = [part for part in parts if part.result.loss is not None]
        labelled = [part for part in used if part.result.labels is not None]
        if used and not labelled and len(used) < len(parts):  # the others have given no loss
            gradients.multiply(parameters, 1 / sum(part.weight for part in used))

    if len(parts) == 1:
        _log_once(run, parts)
        return StepResult(*parts[0].result)
    labels = None
    if labelled:  # only now is it known what each part weighs
        parts = [
            p._replace(weight=p.result.labels.counted if p.result.labels else 0) for p in parts
        ]
        places = sum(part.result.labels.places for part in labelled)
        labels = Labels(torch.stack([p.result.labels.counted for p in labelled]).sum(), places)
    _log_once(run, parts)
    outputs = _joined([p._replace(result=p.result.outputs) for p in parts if p.result.outputs])
    return StepResult(outputs or {}, outputs["loss"] if used else None, labels)


def _joined(parts: list[_Part]) -> Any:
    if len(parts) < 2:
        return parts[0].result if parts else None
    rows, weights, results, _ = zip(*parts, strict=True)
    return join_rows(results, rows, weights)


def _run_in_parts(
    run: Run, data: Any, step: Callable[[Any, float | None], Any], trained: Sequence[Tensor] = ()
) -> list[_Part]:
    """Run all of a batch, in parts that are halved until they fit. Nothing stays of a failure."""
    metrics, outer, sizes = run.metrics, run.metrics.held, run.training.sizes_that_fit
    assert metrics.batch is not None
    rows = (Batch(data) if changes_batches(run) else metrics.batch).samples() or 1
    # Sizes count elements, so that a batch of shorter samples may have more of them.
    name, width = run.step_name + metrics.suffix, sum(t.numel() for t in tensors_in(data)) // rows
    width, original = width or 1, copied(data)
    most = planned = min(sizes.get(name, rows * width) // width, rows) or 1
    while True:
        count = math.ceil(rows / most)
        bounds = [math.ceil(rows * number / count) for number in range(count + 1)]
        spans = list(map(slice, bounds, bounds[1:]))
        parts, before = [], BeforeStep(run)
        try:
            for span, weight in zip(
                spans, _weights(run, original, spans, bool(trained)), strict=True
            ):
                metrics.hold()
                if count == 1:
                    result = step(data, None)
                else:
                    result = step(_take(run, original, span, rows), weight)
                parts.append(_Part(span.stop - span.start, weight, result, metrics.held or []))
            break
        except Exception as error:
            if not is_out_of_memory(error) or isinstance(error, _CannotSplit):
                raise
            if spans[0].stop == 1:
                raise _CannotSplit(run, "it is down to one sample") from error
            if run.lockstep:
                raise _CannotSplit(run, "the step calls all_gather") from error
        finally:
            metrics.held = outer
        most, parts, result = math.ceil(spans[0].stop / 2), [], None
        for parameter in trained:
            parameter.grad = None
        before.restore()
        gc.collect()  # the failed step's graph may hang in a cycle
    if most < planned:
        sizes[name] = most * width
        say(f"{name} ran out of memory, and now gets batches of {rows} in parts of up to {most}.")
    return parts


class _CannotSplit(torch.OutOfMemoryError):
    def __init__(self, run: Run, reason: str) -> None:
        super().__init__(
            f"{run.step_name} ran out of memory, and its batch cannot be split: {reason}."
        )


def _take(run: Run, data: Any, span: slice, rows: int) -> Any:
    try:
        return take_rows(data, span, rows)
    except TypeError as error:
        raise _CannotSplit(run, f"it has {rows} samples, but {error}") from None


def _weights(run: Run, data: Any, spans: list[slice], training: bool) -> list[float]:
    """Give each part its fraction of the batch's `loss_weight`, or else of its samples."""
    batch, rows = run.metrics.batch, spans[-1].stop
    sizes = [span.stop - span.start for span in spans]
    weights: list[float] = list(sizes)
    if training and batch and len(spans) > 1 and overrides(run.module, "loss_weight"):
        data = data if batch.data is None else batch.data  # the host's, until its first step
        parts = [_take(run, data, span, rows) for span in spans]
        own = list(map(bind_weigh(run), map(Batch, parts, sizes)))
        weights = own if any(own) and set(own) != {batch.weight} else weights  # or it is a constant
    return [weight / sum(weights) for weight in weights]


def _share_of_part(run: Run, share: Share | None, weight: float) -> Share:
    if share is WEIGHTLESS or not weight:
        return WEIGHTLESS
    if share is None:  # the batch is the whole window, whose parts now accumulate
        labels = run.window.weight * run.progress.labels_per_sample.get(0, 1.0)
        share = Share(1.0, None if overrides(run.module, "loss_weight") else 1 / labels)
    return Share(share.of_batch * weight, share.of_label)


@contextlib.contextmanager
def _earlier_gradients_aside(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Keep what the window has accumulated from a backward pass that may stop halfway."""
    earlier = {each: each.grad for each in parameters if each.grad is not None}
    for parameter in earlier:
        parameter.grad = None
    yield
    for parameter, grad in earlier.items():
        if (new := parameter.grad) is not None:
            grad = new.add_(grad) if grad.is_sparse else grad.add_(new)
        parameter.grad = grad


def _log_once(run: Run, parts: Sequence[_Part]) -> None:
    """Merge what the same call of `self.log` has got in each part."""
    calls = defaultdict[Any, list[tuple[Any, Any]]](list)
    for part in parts:
        earlier = Counter[Any]()
        for entry in part.logged:
            earlier[entry[:3]] += 1
            size = part.weight if entry.batch_size is None else entry.batch_size
            calls[entry[:3], earlier[entry[:3]]].append((entry, size))
    for call in calls.values():
        entry = call[-1][0]
        if len(call) > 1 and entry.value is not None:
            meter = entry.meter()
            for each, size in call:
                meter.add(each.value, size)
            is_mean = entry.reduction == "mean" and (torch.is_tensor(meter.weight) or meter.weight)
            value = meter.total / meter.weight if is_mean else meter.total
            size = None if entry.batch_size is None else meter.weight
            entry = entry._replace(value=value, batch_size=size)
        run.metrics.add(entry)
