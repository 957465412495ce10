"""Open a checkpoint file of this or an earlier format."""

from pathlib import PurePath
from typing import Any

from fitlib.checkpoint.credentials import revealed
from fitlib.checkpoint.plain import Unloaded, leaves, unpack
from fitlib.recording.secrets import MARKED
from fitlib.state import foreign
from fitlib_strategies import CheckpointError, CheckpointIO, DamagedCheckpointError
from fitlib_strategies.sharded.files import read_shards

FORMAT_VERSION = 1
HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
#: The keys whose functions need not be saved, as `configure_optimizers` builds them again.
BUILT_AGAIN = ("lr_schedulers", "optimizer_states")


def open_file(
    io: CheckpointIO, path: str, weights_only: bool, lazy: bool = False, check: bool | slice = True
) -> dict[str, Any]:
    """Read a checkpoint or any other saved dict. `read_shards` explains the last arguments."""
    try:
        contents = io.load_checkpoint(path, weights_only)
    except DamagedCheckpointError:
        raise
    except CheckpointError:  # it holds objects, as other frameworks' files often do
        if not (contents := foreign.adapter.load(io, path) or {}):
            raise
    if isinstance(ours := contents.get("fitlib"), dict):
        if ours.get("format_version", 0) > FORMAT_VERSION:
            raise CheckpointError(
                f"Cannot load {path}: it has the newer format {ours['format_version']}, and this "
                f"release reads formats up to {FORMAT_VERSION}. Upgrade fitlib."
            )
        contents |= {k: revealed(v) for k, v in contents.items() if k not in HYPERPARAMETERS}
        contents = unpack(contents, weights_only)
        if "shards" in contents:
            contents = read_shards(contents, path, io, lazy, check)
    foreign.adapter.convert(contents)
    return contents


def open_checkpoint(
    io: CheckpointIO, path: str, weights_only: bool, lazy: bool = False, check: bool | slice = True
) -> dict[str, Any]:
    checkpoint = open_file(io, path, weights_only, lazy, check)
    if not isinstance(checkpoint.get("state_dict"), dict):
        raise DamagedCheckpointError(
            f'Cannot load {path}: it is not a checkpoint (it has no "state_dict"). '
            "If it holds plain weights, use module.load_weights(path)."
        )
    return checkpoint


def require_loaded(value: Any, name: str, path: str, advice: str = "") -> None:
    """Raise if a part of a checkpoint that is needed lacks an object or a credential."""
    for where, leaf in leaves(value, name):
        if isinstance(leaf, (str, PurePath)) and (mark := MARKED.search(str(leaf))):
            raise CheckpointError(
                f"Cannot load {path}: {where} held the credential {mark[1]}, which is not saved. "
                "Give it again as you did to the run that wrote the file."
            )
        if not isinstance(leaf, Unloaded):
            continue
        cause = "it could not be pickled, or its class cannot be found."
        if leaf.pickled:
            cause = "loading it could run any code. If you trust the file, pass weights_only=False."
        raise CheckpointError(
            f"Cannot load {path}: {where} is a {leaf.description} object, and {cause}{advice}"
        )
