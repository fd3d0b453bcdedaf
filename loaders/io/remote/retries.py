"""What can go wrong between here and a store: a plain message for each, and another try where that may help.

A library's own message is never passed on, since it may quote a signed URL.
"""

import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from tfdebug.loaders.errors import RemoteChangeError, RemoteError
from tfdebug.loaders.io import urls
from tfdebug.loaders.io.remote import rate_limits

T = TypeVar("T")

ATTEMPTS = 5
FIRST_PAUSE_SECONDS = 0.5
"""The pause before the first retry. Each pause is twice the last, so a store has about 8 s to recover."""

REQUESTS_AT_ONCE = 32
"""Concurrent requests. At 4 MiB each, enough for 2.5 GB/s from a store that takes 50 ms to answer."""

DEADLINE_TIMEOUTS = 10
"""How many timeouts a whole answer may take. By default that lets all requests share a line of 0.5 MB/s."""
MIN_DEADLINE_SECONDS = 10
"""The first request also imports its library and finds its credentials."""

_DEFAULT_TIMEOUT = "30"
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_REQUESTER_PAYS = "; for a requester-pays bucket, FSSPEC_S3_REQUESTER_PAYS=true accepts the cost"

_last_answer = 0.0
"""When any request last succeeded."""


class TransientError(RemoteError):
    """A failure that is worth another try."""


class RefusedError(RemoteError):
    """Access is denied, or there are no credentials."""


def timeout_seconds() -> float:
    """Returns how long to wait for an answer, which TFDEBUG_TIMEOUT sets."""
    text = os.environ.get("TFDEBUG_TIMEOUT") or _DEFAULT_TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise RemoteError(f"TFDEBUG_TIMEOUT is {text!r}, and must be a number of seconds, up to a day")
    return seconds


def with_retries(request: Callable[[], T], path: str, extra_seconds: float = 0) -> T:
    """Calls `request`, and again after each `TransientError`, with growing pauses, and after a rate limit is lifted.

    `extra_seconds` puts off the deadline of each try.
    """
    global _last_answer
    failures = waits = 0
    last_wait = time.monotonic()
    while True:
        try:
            answer = _within_deadline(request, path, extra_seconds)
        except rate_limits.RateLimitError as limit:
            # While other requests get through, this one has only lost the race for a window.
            waits = 1 if _last_answer > last_wait else waits + 1
            if waits > rate_limits.MAX_WAITS:
                raise RemoteError(f"{limit} ({waits} tries)") from None
            last_wait = time.monotonic()
            rate_limits.wait_out(limit, is_abandoned=urls.have_commands_ended)
        except TransientError as error:
            if (failures := failures + 1) == ATTEMPTS:
                raise RemoteError(f"{error} ({ATTEMPTS} tries)") from None
            time.sleep(FIRST_PAUSE_SECONDS * 2 ** (failures - 1) * random.uniform(0.75, 1.25))
        else:
            _last_answer = time.monotonic()
            return answer


def _within_deadline(request: Callable[[], T], path: str, extra_seconds: float) -> T:
    """Calls `request` on a thread of its own, and gives it up at the deadline.

    The libraries time out only on silence, so a server that sends a byte now and then would hold them for ever.
    """
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    seconds = max(DEADLINE_TIMEOUTS * timeout_seconds(), MIN_DEADLINE_SECONDS) + extra_seconds
    threading.Thread(target=attempt, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise RemoteError(
            f"{path}: the answer was not whole within {seconds:g} s; a larger TFDEBUG_TIMEOUT waits longer"
        )
    return outcome.result()


def map_concurrently(request: Callable[[str], T], paths: Iterable[str]) -> list[T]:
    threads = ThreadPoolExecutor(REQUESTS_AT_ONCE)
    try:
        return list(threads.map(request, paths))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def error_for_status(path: str, status: int, headers: Mapping[str, str] | None = None) -> RemoteError:
    """Returns the error for an HTTP status, for an object that was there a moment ago. `headers` ignore case."""
    if status == 429 and headers and (error := rate_limits.error_for_headers(path, headers)):
        return error
    if status in (401, 403):
        hint = _REQUESTER_PAYS if status == 403 and path.startswith("s3://") else ""
        return RefusedError(
            f"{path}: access is denied ({status}); check the credentials, and that they are not expired{hint}"
        )
    if status in (404, 410):
        return RemoteChangeError(f"{path}: the object was deleted while it was read ({status})")
    if status in (412, 416):
        return changed(path)
    kind = TransientError if status in _TRANSIENT_STATUSES else RemoteError
    return kind(f"{path}: the server answered with status {status}")


def changed(path: str) -> RemoteError:
    return RemoteChangeError(f"{path}: the object changed while it was read; try again once it is written")


def ignores_range(path: str) -> RemoteError:
    return RemoteError(f"{path}: the server ignores Range requests, so it cannot be read in place; download it")


def dropped(path: str) -> RemoteError:
    return TransientError(f"{path}: the connection was dropped before the answer was complete")


def error_for_exception(path: str, error: BaseException) -> RemoteError:
    """Returns the error for a client library's exception, by the names of its classes and its causes'.

    Five libraries have their own classes for the same few faults, and name them alike.
    """
    kinds = ""
    cause: BaseException | None = error
    for _ in range(8):
        if cause is not None:
            kinds += " ".join(kind.__name__ for kind in type(cause).__mro__) + " "
            cause = cause.__cause__ or cause.__context__

    def is_any(*words: str) -> bool:
        return any(word in kinds for word in words)

    if is_any("Credential"):
        return RefusedError(f"{path}: no usable credentials were found; docs/remote.md says where they are looked for")
    if is_any("CertVerification", "CertificateError"):
        return RemoteError(f"{path}: the server's certificate is not trusted")
    if is_any("gaierror", "NameResolution"):
        return TransientError(f"{path}: the server's name is not known")
    if is_any("ConnectionRefused", "NewConnection", "EndpointConnection", "ConnectError", "ClientConnector"):
        return TransientError(f"{path}: could not connect to the server")
    if is_any("Timeout"):
        return TransientError(f"{path}: no answer came within {timeout_seconds():g} s, which TFDEBUG_TIMEOUT sets")
    if is_any("Connection", "Protocol", "Payload", "Incomplete", "Disconnected", "ReadError", "SSLError", "Streaming"):
        return dropped(path)
    return RemoteError(f"{path}: the request failed ({type(error).__name__})")
