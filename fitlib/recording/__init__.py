"""What loggers are given: records on the host, whichever tracker they are for."""
