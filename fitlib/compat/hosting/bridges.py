"""The classes that join fitlib's base classes to Lightning's, below and above the user's own."""

import collections
import functools
import inspect
import time
import warnings
from typing import Any

from fitlib.callback import Checkpoint
from fitlib.compat.hosting.grafts import next_in_line, ungraft
from fitlib.datamodule import FitDataModule
from fitlib.fitter import Fitter
from fitlib.logger import Logger
from fitlib.module import FitModule
from fitlib.process.console import say, shorten
from fitlib_strategies.io import storage
from fitlib_strategies.ranks import process_rank

_NUMBERS = "_numbers_of_last_fit"
#: These stay Lightning's, since the object was built with them and keeps their state.
_THEIRS = """save_hyperparameters hparams hparams_initial load_from_checkpoint from_datasets
    automatic_optimization example_input_array strict_loading freeze unfreeze""".split()  # noqa: SIM905


@functools.cache
def bridge(ours: type, theirs: type) -> type:
    """Derive a class from both, in which fitlib's members come first."""
    members: dict[str, Any] = {"__module__": __name__}
    for kind in (each for each in reversed(ours.__mro__) if each.__module__.startswith("fitlib.")):
        for name, member in vars(kind).items():
            yields = isinstance(member, property) or (callable(member) and ours is AsModule)
            if name in _THEIRS and hasattr(theirs, name):
                members[name] = inspect.getattr_static(theirs, name)
            elif not name.startswith("_"):
                is_new = not hasattr(theirs, name) and name != "trainer"
                members[name] = _Yielding(name, member) if is_new and yields else member
    joined: type = type(theirs)(theirs.__name__, (ours, theirs), members)
    return joined


class _Yielding:
    """A name that only fitlib has. An attribute, buffer or parameter of the object's wins."""

    def __init__(self, name: str, member: Any) -> None:
        self.name, self.member = name, member

    def __get__(self, thing: Any, kind: type) -> Any:
        for place in ("_buffers", "_parameters") if thing is not None else ():
            if self.name in vars(thing).get(place, ()):
                return vars(thing)[place][self.name]
        return self.member.__get__(thing, kind)


class AsModule(FitModule):
    """A FitModule with Lightning's signatures."""

    @property
    def _trainer(self) -> Any:
        return self._run.fitter if self._run else vars(self).get("_trainer")

    @property
    def trainer(self) -> Any:
        return self.fitter if self._trainer is None else self._trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        if not isinstance(trainer, Fitter):  # Lightning takes it over
            release(self, None)
            self.trainer = trainer

    def log(self, *args: Any, metric_attribute: str | None = None, **options: Any) -> None:
        if options.pop("enable_graph", False) or options.pop("sync_dist_group", None) is not None:
            raise ValueError("fitlib's self.log has no enable_graph and no sync_dist_group.")
        FitModule.log(self, *args, **options)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if group is not None:
            raise ValueError("fitlib's all_gather has no group.")
        return super().all_gather(data, sync_grads=sync_grads)

    def _call_batch_hook(self, hook_name: str, *args: Any) -> Any:
        """Lightning's summary sends the example input through this."""
        return getattr(self, hook_name)(*args)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trainer": None}


class _NoHook(functools.partial[Any]):
    """A method that only shares the name of the hook. The loops take it for the default."""

    __func__ = staticmethod(FitModule.loss_weight)


class AboveOwnWeight:
    """For a module whose `loss_weight` takes something else than a batch, such as a noise level."""

    @property
    def loss_weight(self) -> _NoHook:
        return _NoHook(next_in_line(self).loss_weight)


def release(thing: FitModule | FitDataModule, fitter: Any) -> None:
    """Give a module or a data module its own class back, with its `trainer`."""
    ungraft(thing)
    if not isinstance(thing, (FitModule, FitDataModule)):
        for name in ("_run", "_in_eval_before", "fitter"):
            vars(thing).pop(name, None)
        if _NUMBERS in vars(thing):  # torch.jit.script refuses a dict with such keys
            vars(thing)[_NUMBERS] = collections.UserDict(vars(thing)[_NUMBERS])
        vars(thing)["_trainer" if hasattr(thing, "_modules") else "trainer"] = fitter


class AsSaver(Checkpoint):
    def resume_folders(self, fitter: Any) -> list[str]:
        return [str(folder)] if (folder := getattr(self, "dirpath", None)) else []


class AboveSaver:
    """Puts off the batch's end until the window's, which a rank without a batch reaches too.

    A save is carried out at once there, and so before an older file is deleted.
    """

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        folder = getattr(self, "dirpath", None)
        with warnings.catch_warnings():
            if folder and all(name.startswith(".") for name in storage.children(str(folder))):
                warnings.filterwarnings("ignore", "Checkpoint directory")  # it has only our lease
            next_in_line(self).setup(trainer, module, stage)

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        vars(self)["_last_batch"] = [outputs, batch]

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """A signal must lose no work, though Lightning's savers write nothing for one."""
        savers, folder = trainer.checkpoint_callbacks, getattr(self, "dirpath", None)
        in_charge = self is savers[0] and all(isinstance(each, AsSaver) for each in savers)
        stopped = trainer.received_signal is not None and trainer.state.fn == "fit"
        if stopped and in_charge and folder and not trainer.dry_run:
            trainer.save_checkpoint(path := storage.join(folder, "last-interrupted.ckpt"))
            say(f"Saved {shorten(path)}.")
        next_in_line(self).on_exception(trainer, module, exception)

    def on_window_end(self, trainer: Any, module: Any) -> None:
        state = vars(self)
        if state.get("_last_time_checked"):  # a resume brings another process's clock
            state["_last_time_checked"] = min(state["_last_time_checked"], time.monotonic())
        arguments = *state.pop("_last_batch", [None, None]), trainer.batches_done - 1
        next_in_line(self).on_train_batch_end(trainer, module, *arguments)


class AsLogger(Logger):
    """A resume does not go on in its folder, where Lightning's CSVLogger would delete the table."""

    def start(self) -> None:
        getattr(self, "experiment", None)

    def state_dict(self) -> dict[str, Any]:
        version = self.version
        return {"chosen": version} if isinstance(version, (int, str)) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if process_rank() > 0 and "_version" in vars(self) and "chosen" in state_dict:
            vars(self)["_version"] = state_dict["chosen"]
