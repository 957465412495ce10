"""The tests. Each takes `on`, the target, and runs whole on each of its ranks."""
