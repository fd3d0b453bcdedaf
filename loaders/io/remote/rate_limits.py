"""Waits out a server's limit on the rate of requests, for as long as its headers ask, and says so."""

import logging
import re
import threading
import time
from collections.abc import Callable, Mapping

from tfdebug.loaders.errors import RemoteError

MAX_WAITS = 5
"""Waits in a row, with no answer to any request between them. huggingface_hub gives up after as many."""
MAX_WAIT_SECONDS = 600
"""The longest wait: two of the Hub's windows. A longer one is better left to the user."""
MARGIN_SECONDS = 1.0
"""Added to each wait, since the headers round to whole seconds."""

_POLL_SECONDS = 0.1
_USED_UP = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})")
"""A `RateLimit` header with no requests left, such as `"resolvers";r=0;t=55`."""

_lock = threading.Lock()
_announced_until = 0.0


class RateLimitError(RemoteError):
    """The server refuses requests for the next `seconds`."""

    def __init__(self, message: str, seconds: int) -> None:
        super().__init__(message)
        self.seconds = seconds


def error_for_headers(path: str, headers: Mapping[str, str]) -> RemoteError | None:
    """Returns the error for the headers of a 429, or None if they do not say how long to wait."""
    found = _USED_UP.search(headers.get("ratelimit", "")) or re.fullmatch(
        "([0-9]{1,9})", headers.get("retry-after", "")
    )
    if found is None:
        return None
    seconds = int(found[1])
    message = f"{path}: the server's rate limit is used up (429) for the next {seconds:,} s"
    if path.startswith("hf://"):
        message += "; the Hub allows more with a token (HF_TOKEN)"
    return RateLimitError(message, seconds) if seconds <= MAX_WAIT_SECONDS else RemoteError(message)


def wait_out(limit: RateLimitError, is_abandoned: Callable[[], bool]) -> None:
    """Sleeps until the limit is lifted. Raises as soon as nobody wants the answer, so that Python can exit."""
    seconds = limit.seconds + MARGIN_SECONDS
    _announce(seconds)
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        if is_abandoned():
            raise RemoteError(str(limit))
        time.sleep(min(left, _POLL_SECONDS))


def _announce(seconds: float) -> None:
    """Says once that all requests wait. Python prints the warning on stderr, unless a program routes it elsewhere."""
    global _announced_until
    with _lock:
        if time.monotonic() < _announced_until:
            return
        _announced_until = time.monotonic() + seconds
    logging.getLogger("tfdebug").warning("tfdebug: the server's rate limit is used up (429); waiting %.0f s", seconds)
