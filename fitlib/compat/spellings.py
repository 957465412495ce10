"""Let code reach fitlib's classes by Lightning's file paths, and call them with its keywords."""

import functools
import importlib
import importlib.machinery
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from fitlib import callbacks, utilities
from fitlib.compat.combined import CombinedLoader
from fitlib.compat.prediction_writer import BasePredictionWriter

#: By the module that has their names, Lightning's files that fitlib lacks. Parents come first.
_FILES = {
    "fitlib": "trainer trainer.trainer core core.module core.datamodule",
    "fitlib.callbacks": """callbacks.callback callbacks.checkpoint callbacks.lr_monitor
        callbacks.device_stats_monitor callbacks.gradient_accumulation_scheduler
        callbacks.rich_model_summary callbacks.throughput_monitor callbacks.progress
        callbacks.progress.progress_bar callbacks.progress.rich_progress
        callbacks.progress.tqdm_progress""",
    "fitlib.compat.states": "trainer.states",
    "fitlib.loggers": """loggers.csv_logs loggers.logger loggers.mlflow loggers.tensorboard
        loggers.wandb""",
    "fitlib.plugins": "plugins.io plugins.precision",
    "fitlib.strategies": """strategies.ddp strategies.deepspeed strategies.fsdp strategies.parallel
        strategies.single_device strategies.strategy strategies.xla""",
    "fitlib.utilities": "utilities.combined_loader utilities.parsing",
}
_KEYWORDS = {"trainer": "fitter", "pl_module": "module"}


def install() -> None:
    for module in (callbacks, callbacks.prediction_writer):
        vars(module)["BasePredictionWriter"] = BasePredictionWriter
    vars(utilities)["CombinedLoader"] = CombinedLoader
    for source, paths in _FILES.items():
        for path in paths.split():
            _add_file(f"fitlib.{path}", importlib.import_module(source))
    offered = [getattr(callbacks, name) for name in callbacks.__all__]
    for kind in {base for each in offered for base in each.__mro__}:
        for name, member in list(vars(kind).items()):
            is_lightnings = name == "__init__" or not name.startswith(("_", "on_window_end"))
            if is_lightnings and inspect.isfunction(member):
                code = member.__code__
                if {*code.co_varnames[: code.co_argcount]} & {*_KEYWORDS.values()}:
                    setattr(kind, name, _taking_keywords(member))


def _add_file(name: str, source: types.ModuleType) -> None:
    file = sys.modules[name] = types.ModuleType(name)
    file.__spec__ = importlib.machinery.ModuleSpec(name, None)

    def member(wanted: str) -> Any:
        if wanted.startswith("_"):
            raise AttributeError(f"module {name!r} has no attribute {wanted!r}")
        return getattr(source, wanted)

    vars(file)["__getattr__"] = member
    parent, _, last = name.rpartition(".")
    setattr(sys.modules[parent], last, file)


def _taking_keywords(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        if keywords:
            keywords = {_KEYWORDS.get(name, name): value for name, value in keywords.items()}
        return method(*args, **keywords)

    return call
