"""Reads ranges of one file on the Hugging Face Hub, from the signed address that the Hub redirects to.

The Hub counts each request to `/resolve/` against a rate limit, and the host of the signed address does not.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import urljoin, urlsplit

from tfdebug.loaders.errors import RemoteError
from tfdebug.loaders.io.remote import retries
from tfdebug.loaders.io.remote.store import library
from tfdebug.loaders.io.remote.web import check_range, range_headers

_HUB = "https://huggingface.co"
_MAX_REDIRECTS = 10
_MAX_RENEWALS = 2
"""In a row, with no read served in between. After that a refusal is real."""
_EXPIRED = (400, 401, 403, 404, 410)
"""How hosts refuse an expired signature. Asking the Hub again tells that from a real refusal."""
_LOGGERS_OF_URLS = ("httpx", "httpx2", "huggingface_hub.utils._http")

_is_requesting = ContextVar("is_requesting", default=False)


class HubDownload:
    """One version of a file. It is resolved on the first read, and again when its address has expired."""

    def __init__(self, path: str, url: str, size: int, xet_hash: str = "") -> None:
        """`url` is the file's `/resolve/` URL. If that names no commit, `xet_hash` is the version to hold it to."""
        self._path, self._url, self._size, self._xet_hash = path, url, size, xet_hash
        self._address: str | None = None
        self._resolutions = self._reads_served = 0
        self._lock = threading.Lock()

    def read(self, start: int, stop: int) -> bytes:
        expired, renewals = None, 0
        while True:
            served_before = self._reads_served
            address, resolution = self._current_address(expired)
            with self._request("GET", address, range_headers(start, stop)) as answer:
                renewals = renewals if self._reads_served == served_before else 0
                if answer.status_code not in _EXPIRED or renewals == _MAX_RENEWALS:
                    check_range(self._path, answer.status_code, answer.headers, self._size, start, stop)
                    self._reads_served += 1
                    return b"".join(answer.iter_raw())
            expired, renewals = resolution, renewals + 1

    def _current_address(self, expired: int | None) -> tuple[str, int]:
        """Returns the address and its number. Of all threads that found one expired, only the first asks the Hub."""
        with self._lock:
            if self._address is None or expired == self._resolutions:
                self._address = None  # also if the Hub does not answer now
                self._address = self._resolve()
                self._resolutions += 1
            return self._address, self._resolutions

    def _resolve(self) -> str:
        """Follows redirects until one leaves the Hub. A small file, or any on some mirrors, is served by the Hub.

        As in huggingface_hub's own download, it asks with HEAD and for no range, so the address serves every range.
        """
        url = self._url
        for _ in range(_MAX_REDIRECTS):
            with self._request("HEAD", url, {"Accept-Encoding": "identity"}) as answer:
                answer.read()  # which frees the connection for another request
            if answer.status_code == 200:
                return url
            if not answer.has_redirect_location:
                raise retries.error_for_status(self._path, answer.status_code, answer.headers)
            if not self._is_on_hub(url := urljoin(url, answer.headers["Location"])):
                return url
        raise RemoteError(f"{self._path}: the Hub redirects it more than {_MAX_REDIRECTS} times")

    def _is_on_hub(self, url: str) -> bool:
        """Whether a URL has the scheme, host and port of the Hub, or of the mirror that stands for it."""
        return urlsplit(url)[:2] in (urlsplit(self._url)[:2], urlsplit(_HUB)[:2])

    @contextmanager
    def _request(self, method: str, url: str, headers: dict[str, str]) -> Iterator[Any]:
        """Sends a request through the library's client, with the user's settings. Only the Hub gets the token."""
        hub = library("huggingface_hub.utils", self._path)
        options = {
            "headers": hub.build_hf_headers(token=None if self._is_on_hub(url) else False) | headers,
            "timeout": retries.timeout_seconds(),
            "follow_redirects": method == "GET",  # the client drops the token where a redirect changes the host
        }
        before = _is_requesting.set(True)
        try:
            with hub.get_session().stream(method, url, **options) as answer:
                if self._xet_hash and answer.headers.get("X-Xet-Hash", self._xet_hash) != self._xet_hash:
                    raise retries.changed(self._path)
                yield answer
        finally:
            _is_requesting.reset(before)


# The libraries log the URL of each request, and so would log its signature.
for _name in _LOGGERS_OF_URLS:
    logging.getLogger(_name).addFilter(lambda _: not _is_requesting.get())
