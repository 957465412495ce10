"""Undo what a step has done besides its gradients."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from fitlib.loops.gathering import Gathered
from fitlib.metrics import objects
from fitlib.process import seeds
from fitlib.process.snapshot import Snapshot
from fitlib.state.run import Run


def copy_buffers(run: Run) -> Callable[[], None]:
    """Copy the module's buffers, and return the function that puts them back."""
    buffers = dict(run.module.named_buffers())
    saved = {name: buffer.clone() for name, buffer in buffers.items() if not is_lazy(buffer)}
    owners = {name.rpartition(".")[0] for name in buffers.keys() - saved.keys()}

    def put_back() -> None:
        with torch.no_grad():
            for name, buffer in run.module.named_buffers():
                if name in saved and saved[name].shape == buffer.shape:
                    buffer.copy_(saved[name])
        for layer in map(run.module.get_submodule, owners):  # they had no values yet
            if not any(map(is_lazy, layer.buffers())):
                getattr(layer, "reset_running_stats", lambda: None)()

    return put_back


class BeforeStep:
    """A copy of all that a step may change but gradients."""

    def __init__(self, run: Run) -> None:
        self.module, self._strategy = Snapshot(run.module), run.strategy
        self._metrics = list(map(Snapshot, objects.find(run.module).values()))
        self._put_back_buffers = copy_buffers(run)
        self._private = seeds.PrivateGenerators(*self.module.reached)
        self._random = (self._private.capture(), seeds.capture(run.strategy))
        self._lazy = [each for each in self.module.reached if isinstance(each, LazyModuleMixin)]

    def restore(self) -> None:
        built = [dict(vars(layer)) for layer in self._lazy]  # their weights stay, and so must sizes
        for snapshot in (self.module, *self._metrics):
            snapshot.restore()
        for layer, attributes in zip(self._lazy, built, strict=True):
            vars(layer).update(attributes)
        self._put_back_buffers()
        self._private.restore(self._random[0])
        seeds.restore(self._random[1], self._strategy)


@contextlib.contextmanager
def as_filler(run: Run) -> Iterator[None]:
    """Run a step of which nothing remains, but what it has gathered from the other ranks."""
    before = BeforeStep(run)
    gathered = Gathered(before.module.reached)
    with _muted(run), contextlib.ExitStack() as undo:
        undo.callback(gathered.keeping, before.restore)
        for name in ("on_before_zero_grad", "on_before_optimizer_step"):  # the update is real
            hooks = run.hooks.receivers[name]
            undo.callback(hooks.update, dict(hooks))
            hooks |= {key: before.module.keeping()(hook) for key, hook in hooks.items()}
        evaluating = run.state.stage != "train" and run.settings.compile is False
        if evaluating and run.step_name in run.progress.gathering_steps:
            undo.enter_context(gathered.following())
        yield


@contextlib.contextmanager
def as_repeat(run: Run) -> Iterator[None]:
    """Run a step again for an optimizer. It leaves what it would in a plain loop, but metrics."""
    with _muted(run), contextlib.ExitStack() as undo:
        for metric in objects.find(run.module).values():
            undo.callback(Snapshot(metric).restore)
        yield


@contextlib.contextmanager
def _muted(run: Run) -> Iterator[None]:
    before, run.metrics.muted = run.metrics.muted, True
    try:
        yield
    finally:
        run.metrics.muted = before
