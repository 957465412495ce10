"""Training through torch_xla, which is imported only once a strategy needs it."""
