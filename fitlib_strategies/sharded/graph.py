"""What a backward pass will do, as the sharded strategies use it."""

from fitlib_strategies.backward_graph import Output, adding_zeros, walk

__all__ = ["Output", "adding_zeros", "walk"]
