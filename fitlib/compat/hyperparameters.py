"""Write hyperparameters so that `torch.load` and Lightning's loaders find them as they expect.

fitlib tags the values that a safe load cannot open, and other loaders know no tags.
"""

import importlib.util
import re
import sys
from typing import Any

import numpy as np

from fitlib.checkpoint.credentials import withheld
from fitlib.checkpoint.opening import HYPERPARAMETERS
from fitlib.checkpoint.plain import pack, unloaded_in, unpack
from fitlib.compat.hosting.private_names import finished_epochs, package_of
from fitlib.hparams import AttributeDict, is_omegaconf
from fitlib.state.run import Run

VERSION_KEY = "pytorch-lightning_version"
#: Within `checkpoint["fitlib"]`, what brings back the types of values that were made plain.
_TYPES = "hyperparameter_types"
_OPENING = re.compile(r"(\\*)\$\{")
#: Only fitlib and the objects that it hands them to read these, so they keep their tags.
_TAGGED = ("fitlib", "shards", "state_dict", "optimizer_states", "lr_schedulers", "callbacks")


def export(packed: dict[str, Any], run: Run) -> None:
    if package := package_of(type(run.module)):
        _for_lightning(packed, run, package)
        return
    for key, owner in zip(HYPERPARAMETERS, (run.module, run.datamodule), strict=True):
        if owner is not None and isinstance(packed.get(key), dict):
            types = _make_plain(packed[key], owner.hparams)
            if any(types.values()):
                packed["fitlib"].setdefault(_TYPES, {})[key] = types


def restore_types(checkpoint: dict[str, Any]) -> None:
    """Undo `export` in a checkpoint that has been unpacked."""
    ours = checkpoint.get("fitlib")
    for key, types in (ours.pop(_TYPES, {}) if isinstance(ours, dict) else {}).items():
        values = checkpoint.get(key, {})
        for name, (plain, exact) in types["exact"].items():
            if name in values and repr(values[name]) == repr(plain):  # nobody has edited the file
                values[name] = exact
        if importlib.util.find_spec("omegaconf") is not None:
            for name in values.keys() & types["configs"]:
                values[name] = _config(values[name])
            if types["is_config"]:
                checkpoint[key] = _ConfigItems(values)


class _ConfigItems(dict[str, Any]):
    """Hyperparameters that came as one OmegaConf config."""

    def as_one(self, values: dict[str, Any]) -> Any:
        return _config(values)


def _make_plain(saved: dict[str, Any], live: Any) -> dict[str, Any]:
    """Replace tagged values by equal plain ones, where there are such."""
    exact, configs = {}, []
    for name, tagged in saved.items():
        value = live[name] if name in live else None  # noqa: SIM401 (a config may refuse `get`)
        if is_omegaconf(value) and isinstance(tagged, (dict, list)):
            resolved = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)
            saved[name] = pack(withheld({name: resolved})[name])
            configs.append(name)
        elif _has_stand_in(value := unpack(tagged, True)) and not any(unloaded_in(value, name)):
            saved[name] = pack(_plain(value))
            exact[name] = saved[name], tagged
    return {"exact": exact, "configs": configs, "is_config": is_omegaconf(live)}


def _has_stand_in(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return any(map(_has_stand_in, value.values() if type(value) is dict else value))
    return isinstance(value, (AttributeDict, np.number, np.bool_, np.str_))


def _plain(value: Any) -> Any:
    if type(value) in (dict, AttributeDict):
        return {name: _plain(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, (np.number, np.bool_, np.str_)) else value


def _config(value: Any) -> Any:
    """Build a config whose text is text: an interpolation from a file could call a resolver."""
    omegaconf = importlib.import_module("omegaconf").OmegaConf

    def inert(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: inert(each) for name, each in item.items()}
        if isinstance(item, (list, tuple)):
            return list(map(inert, item))
        return _OPENING.sub(r"\1\1\\${", item) if isinstance(item, str) else item

    if not isinstance(value, (dict, list)):  # a credential's mark stands in its place
        return value
    return omegaconf.create(inert(value), flags={"allow_objects": True})


def _for_lightning(packed: dict[str, Any], run: Run, package: str) -> None:
    """Store objects as pickles, as Lightning does. Like it, leave out what cannot be pickled."""
    for key in [key for key in packed if key not in _TAGGED]:
        value = unpack(packed[key], weights_only=False)
        if key in HYPERPARAMETERS and isinstance(value, dict):
            value = {name: v for name, v in value.items() if not any(unloaded_in(v, name))}
        if not any(unloaded_in(value, key)):
            packed[key] = value
    for prefix, owner in (("", run.module), ("datamodule_", run.datamodule)):
        if owner is not None and is_omegaconf(owner.hparams) and owner.hparams:
            packed[f"{prefix}hparams_type"] = type(owner.hparams)
    packed[VERSION_KEY] = sys.modules[package].__version__
    if progress := packed["fitlib"].get("progress"):
        epochs = progress["epoch"] + progress["data_ended"]
        packed["loops"] = finished_epochs(epochs, progress["global_step"], progress["windows"])
