"""Ask whether a tracker's server is there. Its client would try for minutes or for ever."""

from fitlib.recording.secrets import scrub

__all__ = ["reach"]

_GATEWAY_ERRORS = (502, 503, 504)


def reach(title: str, server: str, path: str, timeout: float) -> None:
    """Raise `ConnectionError` unless the server answers at that path, with whatever reply."""
    import requests

    problem = f"No {title} server answers at {scrub(server)}. Check the address, and that it runs."
    try:
        reply = requests.get(server.rstrip("/") + path, timeout=timeout, allow_redirects=False)
    except requests.exceptions.SSLError:  # the client has settings of its own for that
        return
    except requests.RequestException as error:
        raise ConnectionError(problem) from error
    if reply.status_code in _GATEWAY_ERRORS:
        raise ConnectionError(problem)
