"""Which values of a metric count as its best."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_LOW = {"loss", "nll", "error", "err", "perplexity", "ppl", "mse", "rmse", "mae", "wer", "cer"}
_HIGH = {"acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "iou", "miou", "dice"}
_HIGH |= {"map", "bleu", "rouge", "exact", "psnr", "ssim", "reward"}


class Score(NamedTuple):
    """A metric's `value`, and the `step` at which it was logged."""

    value: float
    step: int


def scores_of(steps: NDArray[np.int64], values: NDArray[Any]) -> dict[str, Score]:
    """Sum up a curve as its "min", "max" and "last". NaN is the best only where all are NaN."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    places = {"min": (values == low).argmax(), "max": (values == high).argmax(), "last": -1}
    return {mode: Score(float(values[at]), int(steps[at])) for mode, at in places.items()}


def mode_of(name: str, monitors: Mapping[str, str]) -> str | None:
    """Go by the callback that monitored a metric, or else by its name. None if neither tells."""
    if name in monitors:
        return monitors[name]
    if words(name) & {"neg", "negative", "minus"}:
        return None
    return "min" if words(name) & _LOW else "max" if words(name) & _HIGH else None


def badness(score: Score | None, mode: str) -> tuple[int, float]:
    """Order scores from best to worst, then NaN, and then none at all."""
    if score is None or math.isnan(score.value):
        return 2 if score is None else 1, 0.0
    return 0, -score.value if mode == "max" else score.value


def words(name: str) -> set[str]:
    """Split `val/BinaryF1_macro` into "val", "binary", "f1" and "macro"."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)
    return set(re.findall(r"f1|[a-z]+", spaced.lower()))
