"""Run Lightning's own modules, data modules, callbacks and loggers in fitlib's loops."""
