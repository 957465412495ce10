"""Metrics that need all of a loader's predictions at once, such as BLEU."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from fitlib.data.window import in_loader_order
from fitlib.tasks.base import OptimizerSource, Task

__all__ = ["ComputeMetrics", "ScoredTask"]

#: Takes the predictions and the references, one of each for every sample, and names its results.
ComputeMetrics = Callable[[list[Any], list[Any]], Mapping[str, Any]]


class ScoredTask(Task):
    """Gathers predictions from all ranks, in the loader's order, for `compute_metrics`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerSource,
        scheduler: Callable[..., Any] | None,
        lr: float | None,
        compute_metrics: ComputeMetrics | None,
    ) -> None:
        super().__init__(model, optimizer, scheduler, lr)
        if not (compute_metrics is None or callable(compute_metrics)):
            raise TypeError(
                f"compute_metrics={compute_metrics!r} must be a function that takes the "
                "predictions and the references, and returns a dict."
            )
        self._compute_metrics = compute_metrics
        #: For each loader, this rank's batches of (prediction, reference).
        self._kept: dict[int, list[list[tuple[Any, Any]]]] = defaultdict(list)

    def on_validation_epoch_start(self) -> None:
        self._kept.clear()

    def on_test_epoch_start(self) -> None:
        self._kept.clear()

    def on_validation_epoch_end(self) -> None:
        self._score()

    def on_test_epoch_end(self) -> None:
        self._score()

    def _keep(self, loader_idx: int, predictions: list[Any], references: list[Any]) -> None:
        self._kept[loader_idx].append(list(zip(predictions, references, strict=True)))

    def _cross_entropy_name(self) -> str | None:
        """Name the logged mean over tokens whose exponential is the perplexity, if there is one."""
        return None

    def _score(self) -> None:
        for loader_idx in range(self._loader_count()):
            if (name := self._cross_entropy_name()) is not None:
                mean = float(self.fitter.callback_metrics[self._full_name(name, loader_idx)])
                self._report(loader_idx, {"perplexity": perplexity(mean)})
            if self._compute_metrics is None:
                continue
            mine = self._kept.pop(loader_idx, [])
            ranks = self.fitter.strategy.data_group.gather(mine, "the predictions")
            pairs = [pair for batch in in_loader_order(ranks) for pair in batch]
            scores = self._compute_metrics([pair[0] for pair in pairs], [pair[1] for pair in pairs])
            if not isinstance(scores, Mapping):
                raise TypeError(
                    f'compute_metrics returned {scores!r}, but must return a dict: {{"name": 0.5}}.'
                )
            self._report(loader_idx, scores)


def perplexity(cross_entropy: float) -> float:
    return math.inf if cross_entropy > 700 else math.exp(cross_entropy)
