"""Strategies that keep a part of the weights, gradients or optimizer state on each rank."""
