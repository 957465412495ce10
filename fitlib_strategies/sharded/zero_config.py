"""From a DeepSpeed user's config to the one that the engine gets.

The Fitter accumulates, clips and scales, and the module's optimizer steps. A setting for one of
those must be "auto" or agree, and the engine is told to leave it alone.
"""

import copy
import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fitlib_strategies.advice import did_you_mean
from fitlib_strategies.base import RunFacts
from fitlib_strategies.precision import Precision

Config = dict[str, Any]

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}
_PATIENCE = {"hysteresis", "consecutive_hysteresis", "min_loss_scale"}
_SCALING = {"loss_scale", "initial_scale_power", "loss_scale_window", *_PATIENCE}
#: The sections that fitlib reads itself, with their keys.
_SECTIONS = {
    "fp16": {"enabled", "auto_cast", *_SCALING},
    "bf16": {"enabled"},
    "bfloat16": {"enabled"},
    "optimizer": {"type", "params"},
    "scheduler": {"type", "params"},
}
_CHECKED = {"gradient_accumulation_steps", "gradient_clipping", "train_batch_size"}
_CHECKED |= {"train_micro_batch_size_per_gpu"}
_PASSED_ON = {"zero_optimization", "steps_per_print", "wall_clock_breakdown", "memory_breakdown"}
_PASSED_ON |= {"communication_data_type", "prescale_gradients", "gradient_predivide_factor"}
_PASSED_ON |= {"comms_logger", "data_types", "dump_state"}
#: The optimizer is the module's, whichever that is.
_FIXED = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
#: Parts of ZeRO that change the result, keep shards where fitlib does not look, or belong to the
#: engine's own optimizer step and checkpoints.
_REFUSED = ["zero_quantized", "zero_hpz", "mics_", "zenflow", "zeropp_", "leaf_module", "reflow"]
_REFUSED += ["super_offload", "ratio", "elastic_checkpoint", "pipeline_loading_checkpoint"]
#: Apart from anything false, the values that turn one of those off.
_OFF = {"zero_hpz_partition_size": 1, "mics_shard_size": -1, "ratio": 1}


def read_config(source: Mapping[str, Any] | str | os.PathLike[str]) -> Config:
    """Copy a dict or read a JSON file, and refuse what has no meaning under a Fitter."""
    if isinstance(source, Mapping):
        config, name = copy.deepcopy(dict(source)), "The DeepSpeed config"
    else:
        name = os.fspath(source)
        with open(name, "rb") as file:
            try:  # `loads` knows UTF-8, UTF-16 and their byte-order marks
                config = json.loads(file.read(), object_pairs_hook=_without_doubles)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{name} is not a valid DeepSpeed config: {error}.") from None
    if not isinstance(config, dict):
        raise ValueError(f"{name} must hold a JSON object, but holds a {type(config).__name__}.")
    for key in (*_SECTIONS, "zero_optimization"):
        if not isinstance(config.setdefault(key, {}), dict):
            raise ValueError(f'{name} has "{key}": {config[key]!r}, where it needs an object.')
    _require_known(config, {*_SECTIONS, *_CHECKED, *_PASSED_ON, *_FIXED}, f'{name} has "')
    for key, known in _SECTIONS.items():
        _require_known(config[key], known, f'{name} has "{key}.')
    for key, value in _FIXED.items():
        _agree(config, key, value, "that the module's own optimizer steps")
    _require_supported(_given(config["zero_optimization"]), f'{name} has "zero_optimization.')
    return config


def merge(
    config: Config, stage: int | None, optimizer: bool | None, parameters: bool | None
) -> int:
    """Write the strategy's own arguments into the config, and return the stage."""
    zero = config["zero_optimization"]
    if stage is not None:
        _agree(config, "zero_optimization.stage", stage, f"DeepSpeedStrategy(stage={stage})")
    if zero.get("stage", "auto") == "auto":
        zero["stage"] = 2 if stage is None else stage
    if zero["stage"] not in (1, 2, 3):
        raise ValueError(
            f'The ZeRO stage must be 1, 2 or 3, not {zero["stage"]!r}. Stage 0 is strategy="ddp".'
        )
    for key, name, wanted in (
        ("offload_optimizer", "offload_optimizer", optimizer),
        ("offload_param", "offload_parameters", parameters),
    ):
        if wanted is not None:
            device, source = "cpu" if wanted else "none", f"DeepSpeedStrategy({name}={wanted})"
            _agree(config, f"zero_optimization.{key}.device", device, source)
            zero[key] = zero.get(key, {}) | {"device": device}
    if zero["stage"] < 3 and (zero.get("offload_param") or {}).get("device") == "cpu":
        raise ValueError(f"Offloading the parameters needs stage=3, not stage={zero['stage']}.")
    if zero["stage"] == 1:  # with this in its config, bf16 would get another engine than ZeRO
        _agree(config, "data_types.grad_accum_dtype", "fp32", "stage 1, which adds up in fp32")
        config.pop("data_types", None)
    return int(zero["stage"])


def check_against(config: Config, facts: RunFacts, precision: Precision, ranks: int) -> None:
    """Raise for a setting that contradicts the Fitter's, and take over those of the loss scale."""
    steps, limit = facts.accumulate_grad_batches, facts.gradient_clip_val
    _agree(config, "gradient_accumulation_steps", steps, f"Fitter(accumulate_grad_batches={steps})")
    _agree(config, "gradient_clipping", limit or 0, f"Fitter(gradient_clip_val={limit})")
    if facts.gradient_clip_algorithm == "value":
        _agree(config, "gradient_clipping", 0, 'Fitter(gradient_clip_algorithm="value")')
    for size in facts.batch_sizes:
        loader = f"the training loader's batch_size={size}"
        _agree(config, "train_micro_batch_size_per_gpu", size, loader)
        total = f"{loader} on {ranks} rank(s) with accumulate_grad_batches={steps}"
        _agree(config, "train_batch_size", size * ranks * steps, total)

    setting = f'Fitter(precision="{precision.precision}")'
    half = getattr(precision, "dtype", None)
    for key, dtype in _HALVES.items():
        _agree(config, f"{key}.enabled", half is dtype, setting)
    if half is torch.float16:
        _take_loss_scale(_given(config["fp16"]), precision, setting)


def asks_for_half(config: Config) -> bool:
    return any(config[key].get("enabled") is True for key in _HALVES)


def check_optimizers(config: Config, optimizers: Sequence[Optimizer]) -> None:
    """The module's optimizer and scheduler are the ones that run, so the config may only agree."""
    section, schedule = _given(config["optimizer"]), _given(config["scheduler"])
    # As in DeepSpeed, a scheduler of the user's takes the place of the one that the config names.
    lacks_one = any("initial_lr" not in each.param_groups[0] for each in optimizers)
    if schedule.get("params") or ("type" in schedule and lacks_one):
        raise ValueError(
            f'The DeepSpeed config has "scheduler": {json.dumps(schedule)}, but the schedule comes '
            'from configure_optimizers. Build it there, and remove "scheduler".'
        )
    for optimizer in optimizers:
        kind, source = type(optimizer).__name__, "configure_optimizers"
        family = str(section.get("type", "")).lower().removesuffix("w").removeprefix("fused")
        if family not in kind.lower():
            _agree(config, "optimizer.type", kind, f"the {kind} from {source}")
        settings = _switches(optimizer) | optimizer.defaults
        for name in section.get("params", {}):
            value = settings.get(name)
            ours = f"{name}={value}" if name in settings else f"the {kind} without {name}"
            _agree(config, f"optimizer.params.{name}", value, f"{ours} from {source}")


def for_engine(config: Config, module: nn.Module, half: torch.dtype | None, ranks: int) -> Config:
    """Fill in "auto" sizes, and leave the engine nothing but sharding to do."""
    zero = _given(config["zero_optimization"])
    sizes = [parameter.numel() for parameter in module.parameters()]
    # DeepSpeed's buckets hold 5e8 elements however small the model is.
    bucket = max(min(sum(sizes) // 8, 50_000_000), 1024 * ranks)
    zero.setdefault("reduce_bucket_size", bucket)
    of_stage_3 = {
        "prefetch_bucket_size": bucket,
        "max_live_parameters": max([2 * bucket, *sizes]),
        "max_reuse_distance": bucket,
        "param_persistence_threshold": min(100_000, sum(sizes) // 1000),
    }
    for name, size in of_stage_3.items():
        if zero["stage"] == 3 and name not in zero:  # each goes by two names
            zero.setdefault(f"stage3_{name}", size)
    return {
        **_given({key: value for key, value in config.items() if key in _PASSED_ON}),
        **_FIXED,
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "timers": {"throughput": {"enabled": False}},
        "bf16": {"enabled": half is torch.bfloat16},
        "fp16": {"enabled": half is torch.float16, "loss_scale": 1.0},
    }


def _require_known(section: Config, known: Collection[str], place: str) -> None:
    """Anything else must be turned off."""
    for key, value in section.items():
        enabled = value.get("enabled") if isinstance(value, dict) else value
        if key not in known and enabled is not False:
            raise ValueError(f'{place}{key}", which fitlib lacks.{did_you_mean(key, known)}')


def _require_supported(zero: Config, place: str) -> None:
    """The engine itself refuses the keys that it does not know."""
    for key, value in zero.items():
        if key.startswith(tuple(_REFUSED)) and value and value != _OFF.get(key):
            raise ValueError(f'{place}{key}", which fitlib lacks.')
        if value == "nvme":
            raise ValueError(f'{place}{key}": "nvme", but fitlib lacks NVMe. Use "cpu".')
        if isinstance(value, dict):
            _require_supported(value, f"{place}{key}.")


def _switches(optimizer: Optimizer) -> Config:
    """Return what an optimizer amounts to, in the options by which DeepSpeed chooses an Adam."""
    decoupled = optimizer.defaults.get("decoupled_weight_decay", True)
    return {
        "torch_adam": isinstance(optimizer, torch.optim.Adam),
        "adam_w_mode": bool(getattr(optimizer, "adam_w_mode", decoupled)),
        "bias_correction": True,
    }


def _take_loss_scale(given: Config, precision: Precision, setting: str) -> None:
    state = precision.state_dict()
    if not state:
        if given.keys() & _SCALING and given.get("loss_scale") != 1:
            raise ValueError(
                f'The DeepSpeed config scales the loss, but {setting} does not. Use "16-mixed".'
            )
    elif given.get("loss_scale"):
        fixed = {"scale": given["loss_scale"], "growth_factor": 1.0, "backoff_factor": 1.0}
        precision.load_state_dict(state | fixed)
    else:
        if "initial_scale_power" in given:
            state["scale"] = 2.0 ** given["initial_scale_power"]
        state["growth_interval"] = given.get("loss_scale_window", state["growth_interval"])
        precision.load_state_dict(state | {key: given[key] for key in given.keys() & _PATIENCE})


def _agree(config: Config, path: str, ours: Any, source: str) -> None:
    theirs: Any = config
    for key in path.split("."):
        theirs = theirs.get(key, "auto") if isinstance(theirs, dict) else "auto"
    if theirs not in ("auto", ours, list(ours) if isinstance(ours, tuple) else ours):
        raise ValueError(
            f'The DeepSpeed config has "{path}": {json.dumps(theirs)}, which contradicts '
            f'{source}. Make them agree, or write "auto".'
        )


def _given(section: Config) -> Config:
    return {
        key: _given(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if value != "auto"
    }


def _without_doubles(pairs: list[tuple[str, Any]]) -> Config:
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f'it has "{max(names, key=names.count)}" twice')
    return dict(pairs)
