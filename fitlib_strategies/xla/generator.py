"""XLA's random generator, which torch's own functions do not know of."""

import contextlib
import hashlib
import types
from collections.abc import Iterator

import torch
from torch import Tensor

__all__ = ["get_rng_state", "known_to_torch", "seed_from_host", "set_rng_state"]


def get_rng_state(device: object = None) -> Tensor:
    from torch_xla.core import xla_model

    state = xla_model.get_rng_state().to_bytes(8)
    return torch.tensor(list(state), dtype=torch.uint8, device="cpu")


def set_rng_state(state: Tensor, device: object = None) -> None:
    _seed(bytes(state.tolist()))


def seed_from_host(rank: int) -> None:
    """Derive the stream from torch's generator, so that `torch.manual_seed` decides it.

    This draws nothing, and so data is split and shuffled as under any other strategy.
    """
    state = torch.get_rng_state().numpy().tobytes() + rank.to_bytes(8)
    _seed(hashlib.blake2b(state, digest_size=8).digest())


@contextlib.contextmanager
def known_to_torch() -> Iterator[None]:
    """Offer `torch.xla`, where activation checkpointing looks for the generator.

    Without it, one kind of checkpointing fails and the other recomputes with other dropout masks.
    """
    if hasattr(torch, "xla"):
        yield
        return
    vars(torch)["xla"] = types.SimpleNamespace(
        _initialized=True,
        device=lambda index: contextlib.nullcontext(),
        device_count=lambda: 1,
        get_rng_state=get_rng_state,
        set_rng_state=set_rng_state,
    )
    try:
        yield
    finally:
        del vars(torch)["xla"]


def _seed(state: bytes) -> None:
    from torch_xla.core import xla_model

    xla_model.set_rng_state(int.from_bytes(state))
