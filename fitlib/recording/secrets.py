"""Keep credentials out of hyperparameters, command lines and text logs."""

import os
import re
from collections.abc import Sequence

__all__ = ["HIDDEN", "is_secret", "known_secrets", "scrub", "scrub_command"]

HIDDEN = "***"

_SECRET = re.compile(
    r"(^|_)(passwords?|passwd|passphrase|secrets?|credentials?|authorization|token"
    r"|(api|access|private|secret|account|wandb|auth)_?(key|token)(_id)?)$"
)
#: The special tokens of language models.
_VOCABULARY = re.compile(
    r"(^|_)(pad|padding|eos|bos|sos|unk|sep|cls|mask|start|end|stop|blank|special|image)_token$"
)
_URL_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
_ASSIGNED = re.compile(
    r"""(?<![\w.-])([\w.-]+)["']?(?:=|: ?(?=["']))(?=("[^"]*"|'[^']*'|[^\s&]+))"""
)


def is_secret(name: str) -> bool:
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET.search(words)) and not _VOCABULARY.search(words)


def known_secrets() -> list[str]:
    """List the values of environment variables that are named like secrets."""
    return [value for name, value in os.environ.items() if len(value) >= 8 and is_secret(name)]


def scrub(text: str, known: Sequence[str] | None = None) -> str:
    """Hide logins in URLs, `password=...` and the like, and the `known_secrets`."""
    text = _URL_USER.sub(HIDDEN, text)
    for found in reversed(list(_ASSIGNED.finditer(text))):
        if is_secret(found[1]) or re.search(r"(?i)(^sig|signature)$", found[1]):
            text = text[: found.start(2)] + HIDDEN + text[found.end(2) :]
    for secret in known_secrets() if known is None else known:
        text = text.replace(secret, HIDDEN)
    return text


def scrub_command(words: Sequence[str]) -> list[str]:
    def scrubbed(before: str, word: str) -> str:
        if before.startswith("-") and is_secret(before) and not word.startswith("--"):
            return HIDDEN
        name, equals, _ = word.partition("=")
        return f"{name}={HIDDEN}" if equals and is_secret(name) else scrub(word)

    return [scrubbed(*pair) for pair in zip(["", *words], words, strict=False)]
