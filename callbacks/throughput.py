"""Measure how fast training goes, and how much of the time it waits for data."""

import math
import numbers
import re
import time
from collections.abc import Callable
from typing import Any

import torch

from fitlib.bases.view import FitterView
from fitlib.callbacks.periodic import Periodic
from fitlib.data.counting import count_samples
from fitlib.module import FitModule
from fitlib.process.console import warn

#: Dense 16-bit FLOPs a second, as their maker gives them, by the device's name.
_PEAKS = {"NVIDIA A100(?!.*MIG).*": 312e12, "NVIDIA (H100 80GB HBM3|H200)": 989e12}


class ThroughputMonitor(Periodic):
    """Logs how fast training goes, and how much of the time it waits for data.

    Each value is named `throughput/NAME`, and covers the time since the one before. Validation is
    left out of that time, but hooks and checkpoints are not.

    - `samples_per_sec`, `tokens_per_sec` and `flops_per_sec` count all ranks together.
    - `mfu` is `flops_per_sec` as a share of the peak of all devices.
    - `data_wait_seconds` is the time that the slowest rank took to fetch a window's batches, and
      `data_wait_share` is its share of the whole. A GPU may still be busy with the last step
      meanwhile, so there a small wait can be free.
    - `step_seconds` is the rest of a window's time.

    Args:
        batch_size_fn: Returns a batch's number of samples. The default is the leading dimension
            that its tensors share.
        length_fn: Returns the number of all tokens in a batch, also as a tensor: `lambda batch:
            batch["attention_mask"].sum()`.
        flops_per_sample: The FLOPs of forward and backward for one sample. Without this and the
            next argument, the module's attribute `flops_per_batch` counts.
        flops_per_token: The same for one token. For a transformer it is about 6 for each parameter.
            It needs `length_fn`.
        peak_flops: The FLOPs a second of one rank's device. It is known for 16-bit precisions on an
            A100, and on the SXM forms of the H100 and H200.
        every_n_steps: The number of windows that each value covers. The default is the Fitter's
            `log_every_n_steps`, and any other interval waits for the device more often.
    """

    def __init__(
        self,
        batch_size_fn: Callable[[Any], Any] | None = None,
        length_fn: Callable[[Any], Any] | None = None,
        *,
        flops_per_sample: float | None = None,
        flops_per_token: float | None = None,
        peak_flops: float | None = None,
        every_n_steps: int | None = None,
    ) -> None:
        super().__init__(every_n_steps)
        for name, function in (("batch_size_fn", batch_size_fn), ("length_fn", length_fn)):
            if function is not None and not callable(function):
                raise TypeError(f"{name}={function!r} must be a function of the batch.")
        for name, value in (
            ("flops_per_sample", flops_per_sample),
            ("flops_per_token", flops_per_token),
            ("peak_flops", peak_flops),
        ):
            if value is not None and not (isinstance(value, numbers.Real) and 0 < value < math.inf):
                raise ValueError(f"{name}={value!r} must be a number above 0.")
        if flops_per_token is not None and (length_fn is None or flops_per_sample is not None):
            raise ValueError("flops_per_token needs length_fn, and no flops_per_sample beside it.")
        self.batch_size_fn = batch_size_fn or count_samples
        self.length_fn = length_fn
        self.flops_per_sample, self.flops_per_token = flops_per_sample, flops_per_token
        self.peak_flops = peak_flops
        self._began = self._paused_at = self._data_seconds = self._flops = 0.0
        self._samples: Any = 0
        self._tokens: Any = 0
        self._windows = 0

    def on_train_start(self, fitter: FitterView, module: FitModule) -> None:
        self._peak = self.peak_flops or _known_peak(fitter)
        counted = self.flops_per_sample or self.flops_per_token
        if self._peak is None and (counted or getattr(module, "flops_per_batch", None)):
            warn(
                "ThroughputMonitor logs no MFU, as it does not know this device's peak in "
                f'"{fitter.precision}". Give it peak_flops, the FLOPs a second of one device.'
            )
        self._begin(fitter)

    def on_train_batch_end(
        self, fitter: FitterView, module: FitModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # The counts may be tensors, which stay on their device until they are due.
        self._samples = self._samples + self.batch_size_fn(batch)
        if self.length_fn is not None:
            self._tokens = self._tokens + self.length_fn(batch)
        self._flops += getattr(module, "flops_per_batch", None) or 0

    def on_validation_start(self, fitter: FitterView, module: FitModule) -> None:
        self._paused_at = _now(fitter)

    def on_validation_end(self, fitter: FitterView, module: FitModule) -> None:
        self._began += _now(fitter) - max(self._paused_at, self._began)

    def on_window_end(self, fitter: FitterView, module: FitModule) -> None:
        self._windows += 1
        if not self._is_due(fitter):
            return
        counts = [float(each) for each in (self._samples, self._tokens, self._flops)]
        mine = (*counts, _now(fitter) - self._began, fitter.data_seconds - self._data_seconds)
        columns = list(zip(*fitter.strategy.data_group.gather(mine, "the throughput"), strict=True))
        samples, tokens, flops = map(math.fsum, columns[:3])
        seconds, waited = map(max, columns[3:])
        if self.flops_per_sample or self.flops_per_token:
            flops = samples * (self.flops_per_sample or 0) + tokens * (self.flops_per_token or 0)
        values = {
            "samples_per_sec": samples / seconds,
            "step_seconds": (seconds - waited) / self._windows,
            "data_wait_seconds": waited / self._windows,
            "data_wait_share": waited / seconds,
        }
        if self.length_fn is not None:
            values["tokens_per_sec"] = tokens / seconds
        if flops:
            values["flops_per_sec"] = flops / seconds
        if flops and self._peak is not None:
            values["mfu"] = flops / seconds / (self._peak * fitter.world_size)
        if samples:  # a resumed run may begin at a window's end
            self._publish(fitter, {f"throughput/{name}": value for name, value in values.items()})
        self._begin(fitter)

    def _begin(self, fitter: FitterView) -> None:
        self._samples = self._tokens = self._flops = self._windows = 0
        self._began, self._data_seconds = time.perf_counter(), fitter.data_seconds


def _now(fitter: FitterView) -> float:
    """Return the time at which the device has done what it was given."""
    if (device := fitter.strategy.root_device).type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _known_peak(fitter: FitterView) -> float | None:
    device = fitter.strategy.root_device
    if device.type != "cuda" or "16" not in fitter.precision:
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak for pattern, peak in _PEAKS.items() if re.fullmatch(pattern, name)), None)
