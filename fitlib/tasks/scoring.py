"""Metrics that need all of a loader's predictions at once, such as BLEU."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fitlib.data.window import in_loader_order
from fitlib.tasks.base import OptimizerSource, Task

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
        #: For each loader, this rank's sum of the tokens' cross entropies, and their number.
        self._tokens: dict[int, Tensor] = {}

    def _forget(self) -> None:
        self._kept.clear()
        self._tokens.clear()

    def _keep(self, loader_idx: int, predictions: list[Any], references: list[Any]) -> None:
        self._kept[loader_idx].append(list(zip(predictions, references, strict=True)))

    def _count_tokens(self, loader_idx: int, cross_entropy: Tensor, count: Tensor) -> None:
        """Add a batch's mean over `count` tokens to the perplexity."""
        if not self._is_filler():
            total = torch.where(count > 0, cross_entropy.detach().float() * count, 0)
            sums = torch.stack([total, count.float()])
            self._tokens[loader_idx] = self._tokens.get(loader_idx, 0) + sums

    def _score(self) -> None:
        """Log what the steps have gathered. One that the user has overridden gathers nothing."""
        for loader_idx in range(self._loader_count()):
            tokens = self._tokens.pop(loader_idx, torch.zeros(2)).tolist()
            mine = tokens, self._kept.pop(loader_idx, [])
            ranks = self.fitter.strategy.data_group.gather(mine, "the predictions")
            total, count = (sum(sums[i] for sums, _ in ranks) for i in (0, 1))
            if count:
                self._report(loader_idx, {"perplexity": perplexity(total / count)})
            batches = in_loader_order([kept for _, kept in ranks])
            pairs = [pair for batch in batches for pair in batch]
            if self._compute_metrics is None or not pairs:
                continue
            scores = self._compute_metrics([pair[0] for pair in pairs], [pair[1] for pair in pairs])
            if not isinstance(scores, Mapping):
                raise TypeError(
                    f'compute_metrics returned {scores!r}, but must return a dict: {{"name": 0.5}}.'
                )
            self._report(loader_idx, scores)

    _on_validation_epoch_start = _on_test_epoch_start = _forget
    _on_validation_epoch_end = _on_test_epoch_end = _score


def perplexity(cross_entropy: float) -> float:
    return math.inf if cross_entropy > 700 else math.exp(cross_entropy)
