"""Refuse sharded strategies, for callbacks that work on a module's parameters themselves."""

from fitlib_strategies import Strategy

__all__ = ["require_whole_parameters"]


def require_whole_parameters(strategy: Strategy, who: str) -> None:
    # The class's value: DDP may set its own, as for SyncBatchNorm, and still has whole parameters.
    if strategy.reads_shards:
        raise ValueError(
            f"{who} needs every rank to hold whole parameters, which {type(strategy).__name__} "
            'shards. Use strategy="ddp", or one device.'
        )
