"""An exception that Lightning code raises."""

__all__ = ["MisconfigurationException"]


class MisconfigurationException(Exception):
    """For your own checks. fitlib itself raises `ValueError`, `TypeError` and the like."""
