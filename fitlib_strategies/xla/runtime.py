"""The few calls into torch_xla that the rest builds on.

This is the one place that uses its private API (tried with torch_xla 2.9).
"""

from collections.abc import Sequence

from torch import Tensor

__all__ = ["run_graph", "to_host"]


def run_graph() -> None:
    """Start the work that was traced so far, without waiting for it.

    torch_xla moves its generator on at each such call. Undoing that makes the random stream
    depend on the draws alone, and not on when a run logs or saves.
    """
    import torch_xla
    from torch_xla.core import xla_model

    state = xla_model.get_rng_state()
    torch_xla.sync()
    xla_model.set_rng_state(state)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Fetch XLA tensors in one transfer.

    Reading a traced value on its own would compile a graph for it, and compute it twice.
    """
    import torch_xla

    run_graph()
    return list(torch_xla._XLAC._xla_get_cpu_tensors([tensor.detach() for tensor in tensors]))
