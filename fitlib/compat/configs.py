"""Read configs that were written for LightningCLI, or saved by it."""

import contextlib
import inspect
import pkgutil
import re
from typing import Any

from torch.nn.parallel import DistributedDataParallel

FITTER_KEYS = ("fitter", "trainer")

_CLASS_PATH = re.compile(
    r"(?:lightning\.pytorch|pytorch_lightning)\.([a-z]+)(?:\.\w+)*\.([A-Z]\w*)"
)
_PACKAGES = {
    "plugins": "fitlib_strategies",
    "profilers": "fitlib.profiling",
    "strategies": "fitlib_strategies",
}


def _unset(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split())


def _defaults(kind: type) -> dict[str, Any]:
    """Lightning hands further keywords to this class, so its CLI saves the class's arguments."""
    return {name: each.default for name, each in inspect.signature(kind).parameters.items()}


_STRATEGY = _unset("accelerator checkpoint_io precision_plugin")
_PARALLEL = _STRATEGY | _unset("parallel_devices cluster_environment")
_OFF = """single_submit pin_memory partition_activations cpu_checkpointing load_full_weights
    contiguous_memory_optimization synchronize_checkpoint_boundary exclude_frozen_parameters"""
_ON = """zero_optimization overlap_events contiguous_gradients overlap_comm allgather_partitions
    reduce_scatter zero_allow_untested_optimizer"""

#: LightningCLI saves every argument. At these values they ask for nothing, and are left out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Trainer": {"barebones": False, "enable_autolog_hparams": True, "model_registry": None},
    "DeviceStatsMonitor": _unset("cpu_stats"),
    "RichProgressBar": {"refresh_rate": 100},  # redraws a second there, and batches here
    "TQDMProgressBar": {"process_position": 0},
    "MLFlowLogger": _unset("synchronous"),
    "TensorBoardLogger": {
        **_unset("sub_dir purge_step"),
        **{"comment": "", "max_queue": 10, "flush_secs": 120, "filename_suffix": ""},  # noqa: PIE800
    },
    "WandbLogger": _unset("dir anonymous checkpoint_name") | {"add_file_policy": "mutable"},
    "SimpleProfiler": _unset("dirpath filename") | {"extended": True},
    "SingleDeviceStrategy": _STRATEGY,
    "DDPStrategy": _PARALLEL
    | _unset("ddp_comm_state ddp_comm_hook ddp_comm_wrapper model_averaging_period")
    | _defaults(DistributedDataParallel),
    "FSDPStrategy": _PARALLEL | _unset("activation_checkpointing cpu_offload device_mesh"),
    "DeepSpeedStrategy": {
        **_PARALLEL,
        **dict.fromkeys(_OFF.split(), False),
        **dict.fromkeys(_ON.split(), True),
        "remote_device": None,
        "offload_params_device": "cpu",
        "offload_optimizer_device": "cpu",
        "nvme_path": "/local_nvme",
        "params_buffer_count": 5,
        "params_buffer_size": 10**8,
        "max_in_cpu": 10**9,
        "optimizer_buffer_count": 4,
        "block_size": 2**20,
        "queue_depth": 8,
        "thread_count": 1,
        "sub_group_size": 10**12,
        "allgather_bucket_size": 2 * 10**8,
        "reduce_bucket_size": 2 * 10**8,
        "logging_batch_size_per_gpu": "auto",
        "logging_level": 30,
        "loss_scale": 0,
        "initial_scale_power": 16,
        "loss_scale_window": 1000,
        "hysteresis": 2,
        "min_loss_scale": 1,
    },
}


def translated(value: Any, section: str = "") -> Any:
    """Return a value with fitlib's class paths in the place of Lightning's.

    `section` is its key, if it stands at the top of a config.
    """
    if section in FITTER_KEYS:
        value = without_defaults("Trainer", value)
    if isinstance(value, list):
        return [translated(item) for item in value]
    if not isinstance(value, dict):
        return _class_path(value) if isinstance(value, str) else value
    result = {key: translated(item) for key, item in value.items()}
    if result.get("class_path") == "ReduceLROnPlateau":  # torch's has the same name
        result["class_path"] = "fitlib.cli.ReduceLROnPlateau"
    if (found := _CLASS_PATH.fullmatch(str(value.get("class_path")))) and "init_args" in result:
        result["init_args"] = without_defaults(found[2], result["init_args"])
    if "class_path" in result and result.get("init_args", {}) is None:  # all commented out
        del result["init_args"]
    return result


def translated_text(key: str, text: str) -> str:
    """Do the same for the value of an override."""
    if text == "ReduceLROnPlateau" and "lr_scheduler" in key:
        return "fitlib.cli.ReduceLROnPlateau"
    if text.startswith(("[", "{")):
        return _CLASS_PATH.sub(lambda found: _class_path(found[0]), text)
    return _class_path(text)


def without_defaults(kind: str, arguments: Any) -> Any:
    if not isinstance(arguments, dict):
        return arguments
    defaults = _DEFAULTS.get(kind, {})
    return {k: v for k, v in arguments.items() if k not in defaults or v != defaults[k]}


def _class_path(text: str) -> str:
    """A Fitter takes Lightning's own callback, logger or module where fitlib has no such class."""
    if not (found := _CLASS_PATH.fullmatch(text)):
        return text
    ours = f"{_PACKAGES.get(found[1], f'fitlib.{found[1]}')}.{found[2]}"
    for path in (ours, text):
        with contextlib.suppress(ImportError, AttributeError):
            pkgutil.resolve_name(path)
            return path
    return ours
