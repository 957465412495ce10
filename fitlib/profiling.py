"""`Fitter(profiler=...)`: callbacks that watch the parts of a call from outside the loops."""

import contextlib
import functools
import os
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.profiler import profile, record_function, schedule

from fitlib.bases.view import FitterView
from fitlib.callback import Callback
from fitlib.module import FitModule
from fitlib.process.console import say, shorten, table, warn
from fitlib_strategies.advice import unknown_choice
from fitlib_strategies.io import storage

__all__ = ["SimpleProfiler", "TorchProfiler", "profiler_for"]

_OF_THE_STRATEGY = {
    "batch_to_device": "transfer",
    "run_step": "forward",
    "backward": "backward",
    "sync_gradients": "gradient sync",
    "gradient_norm": "gradient norm and clipping",
    "clip_gradients": "gradient norm and clipping",
    "optimizer_step": "optimizer",
}


def profiler_for(given: Any) -> "Profiler | None":
    if given is None or isinstance(given, Profiler):
        return given
    if isinstance(given, profile) or given == "pytorch":
        return TorchProfiler(given if isinstance(given, profile) else None)
    if given == "simple":
        return SimpleProfiler()
    raise unknown_choice("profiler", given, ["simple", "pytorch", "a torch.profiler.profile"])


class Profiler(Callback):
    """Wraps the strategy's methods, the loaders, the loggers and the hooks, for one call."""

    def __init__(self) -> None:
        #: Ends all that was begun for the running call.
        self._undo = contextlib.ExitStack()

    def section(self, name: str) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def setup(self, fitter: FitterView, module: FitModule, stage: str) -> None:
        for method, name in _OF_THE_STRATEGY.items():
            self._wrap(fitter, fitter.strategy, method, name, by_stage=True)
        for logger in fitter.loggers:
            for method in ("log_metrics", "save"):
                self._wrap(fitter, logger, method, f"logger {type(logger).__name__}")
        for receivers in fitter._run.hooks.receivers.values():
            for key in receivers.keys() - {self.state_key}:
                name = f"{key} hooks" if key.endswith("module") else f"callback {key}"
                self._wrap(fitter, receivers, key, name.partition("{")[0])

    def on_train_epoch_start(self, fitter: FitterView, module: FitModule) -> None:
        """Wrap the feeds, which are built late and may be built again."""
        for feed in (feed for feeds in fitter._run.data.feeds.values() for feed in feeds):
            if "take" not in vars(feed):
                self._wrap(fitter, feed, "begin", "data", by_stage=True)
                self._wrap(fitter, feed, "take", "data", by_stage=True)

    on_validation_start = on_test_start = on_predict_start = on_train_epoch_start

    def teardown(self, fitter: FitterView, module: FitModule, stage: str) -> None:
        self._undo.close()

    def on_exception(self, fitter: FitterView, module: FitModule, exception: BaseException) -> None:
        self._undo.close()

    def _wrap(
        self, fitter: FitterView, owner: Any, key: str, name: str, by_stage: bool = False
    ) -> None:
        names = owner if isinstance(owner, dict) else vars(owner)
        function: Callable[..., Any] = owner[key] if names is owner else getattr(owner, key)

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            apart = by_stage and fitter.state.fn == "fit" and not fitter.training
            with self.section(f"validation {name}" if apart else name):
                return function(*args, **kwargs)

        if key in names:
            self._undo.callback(names.update, {key: names[key]})
        else:
            self._undo.callback(names.pop, key)
        names[key] = watched


class SimpleProfiler(Profiler):
    """Prints where a call's time went. A part inside another counts once, for the inner one.

    It waits for the device around each part, so that kernels count where they were launched.

    On XLA it sees when work is traced, and not when it runs. The part `other` is the set-up and the
    loop itself. The attribute `seconds` keeps rank 0's results.
    """

    def __init__(self) -> None:
        super().__init__()
        #: The last call's seconds and calls, by part.
        self.seconds: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        self._open, self._since, self._device = ["other"], 0.0, torch.device("cpu")

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        self._lap()
        self._open.append(name)
        self.calls[name] += 1
        try:
            yield
        finally:
            self._lap()
            self._open.pop()

    def summary(self) -> str:
        total = sum(self.seconds.values()) or 1
        rows = [("Part", "Seconds", "Share", "Calls", "ms per call")]
        for name, seconds in sorted(self.seconds.items(), key=lambda item: -item[1]):
            calls = self.calls[name]
            each = (f"{calls:,}", f"{1000 * seconds / calls:.3f}") if calls else ("", "")
            rows.append((name, f"{seconds:.3f}", f"{seconds / total:.1%}", *each))
        return table([*rows, ("total", f"{total:.3f}", "", "", "")], right=range(1, 5))

    def setup(self, fitter: FitterView, module: FitModule, stage: str) -> None:
        super().setup(fitter, module, stage)
        self.seconds, self.calls = defaultdict(float), Counter()
        self._since, self._device = time.perf_counter(), fitter.strategy.root_device
        self._undo.callback(self._report, fitter, stage)

    def _report(self, fitter: FitterView, stage: str) -> None:
        self._lap()
        where = " on rank 0" if fitter.world_size > 1 else ""
        say(f"Where the time of {stage} went{where}:\n{self.summary()}")

    def _lap(self) -> None:
        kind = self._device.type
        capturing = kind == "cuda" and torch.cuda.is_current_stream_capturing()
        if kind not in ("cpu", "xla") and not capturing:
            torch.accelerator.synchronize(self._device)
        before, self._since = self._since, time.perf_counter()
        self.seconds[self._open[-1]] += self._since - before


class TorchProfiler(Profiler):
    """Starts a `torch.profiler.profile`, steps it after each update or batch, and stops it.

    One without `on_trace_ready` writes Chrome traces into the run's folder. The default records
    three steps, after two that it skips.

    A trace has a name such as `trace-fit-step6-rank0.json`, and labels the parts that the simple
    profiler lists.
    """

    def __init__(self, profiler: profile | None = None) -> None:
        super().__init__()
        self._given, self.profiler = profiler, profiler
        #: The traces of the last call that this rank has written.
        self.paths: list[str] = []

    def section(self, name: str) -> AbstractContextManager[Any]:
        return record_function(f"fitlib: {name}")

    def setup(self, fitter: FitterView, module: FitModule, stage: str) -> None:
        super().setup(fitter, module, stage)
        self.paths = []

    def on_train_start(self, fitter: FitterView, module: FitModule) -> None:
        self._start(fitter)

    def on_window_end(self, fitter: FitterView, module: FitModule) -> None:
        assert self.profiler is not None
        self.profiler.step()

    def on_validation_start(self, fitter: FitterView, module: FitModule) -> None:
        super().on_validation_start(fitter, module)
        if fitter.state.fn != "fit":
            self._start(fitter)

    def on_validation_batch_end(self, fitter: FitterView, module: FitModule, *_: Any) -> None:
        if fitter.state.fn != "fit":
            self.on_window_end(fitter, module)

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end  # type: ignore[assignment]

    def _start(self, fitter: FitterView) -> None:
        profiler = self._given or profile(schedule=schedule(wait=1, warmup=1, active=3, repeat=1))
        self.profiler = profiler
        if profiler.on_trace_ready is None:
            profiler.on_trace_ready = functools.partial(self._write, fitter)
            self._undo.callback(setattr, profiler, "on_trace_ready", None)
            self._undo.callback(self._warn_if_empty, profiler, profiler.step_num)
        self._undo.enter_context(profiler)

    def _write(self, fitter: FitterView, profiler: profile) -> None:
        name = f"trace-{fitter.state.fn}-step{profiler.step_num}-rank{fitter.global_rank}.json"
        path = storage.join(fitter.log_dir, name)
        with tempfile.TemporaryDirectory(prefix="fitlib-") as folder:
            profiler.export_chrome_trace(os.path.join(folder, name))
            storage.copy(os.path.join(folder, name), path)
        self.paths.append(path)
        say(f"Wrote the profiler's trace to {shorten(path)}.")

    def _warn_if_empty(self, profiler: profile, first_step: int) -> None:
        if not self.paths:
            steps = profiler.step_num - first_step
            warn(
                f"The profiler's schedule recorded none of the {steps} step(s), so it has no trace."
            )
