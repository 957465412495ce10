"""Replay whole steps as CUDA graphs, where that cannot change their result."""
