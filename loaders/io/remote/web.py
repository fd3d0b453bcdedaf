"""Plain HTTP, through requests.

fsspec's HTTP file system is passed over because it hides the status and the headers of a ranged read, which are what
show that a server ignored the range or that the object changed.
"""

import html
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, unquote, urljoin

from tfdebug.loaders.errors import RemoteError
from tfdebug.loaders.io.remote import retries
from tfdebug.loaders.io.remote.store import FOLDER, Entry, Listing, as_remote_errors, library
from tfdebug.loaders.io.urls import Secret, address_of, is_given

_WEIGHTS = (
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "tf_model.h5",
    "flax_model.msgpack",
)
USUAL_NAMES = (
    *_WEIGHTS,
    *(f"{name}.index.json" for name in _WEIGHTS[:3]),
    *("adapter_model.safetensors", "adapter_model.bin", "model.onnx", ".metadata", "model_index.json"),
    *("config.json", "adapter_config.json", "quantize_config.json", "quant_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "added_tokens.json"),
    *("generation_config.json", "chat_template.jinja", "chat_template.json", "modules.json"),
    *("optimizer.pt", "scheduler.pt", "scaler.pt", "trainer_state.json", "metrics.csv"),
)
"""The file names that are tried in a folder that has no index page."""

_MAX_PAGE_BYTES = 2**24
_CONTENT_RANGE = re.compile(r"bytes (?:([0-9]{1,19})-([0-9]{1,19})|\*)/([0-9]{1,19})")
_LINK = re.compile(r"""<a\s[^<>]{0,200}?href=["']([^"'?#<>]+)["']""", re.IGNORECASE)
_ABSENT, _REFUSED = (404, 410), (401, 403)


class Web:
    """The store for `http://` and `https://` URLs."""

    listing_wait_seconds = 0.0

    def __init__(self) -> None:
        self._session: Any = None
        self._lock = threading.Lock()
        self._listings: dict[str, Listing] = {}

    def forget(self) -> None:
        session, self._session, self._listings = self._session, None, {}
        if session is not None:
            session.close()

    def find(self, path: str, secret: Secret) -> Entry | None:
        parent, _, name = path.rpartition("/")
        if name in USUAL_NAMES and not is_given(path) and name not in self.list(parent, secret).entries:
            return None
        if isinstance(found := self._probe(path, secret), Entry):
            return found
        if "." not in name or is_given(path) or found == 200:
            listing = self.list(path, secret)
            if listing.entries or listing.is_whole:
                return FOLDER
        if found in _REFUSED:
            raise retries.error_for_status(path, found)
        if found == 200:
            raise RemoteError(f"{path}: the server answers with a web page, not with a file or a list of files")
        return None

    def list(self, folder: str, secret: Secret) -> Listing:
        if folder not in self._listings:
            linked = self._read_index(folder, secret)
            entries = linked or self._try_names(folder, secret)
            self._listings[folder] = Listing(entries, is_whole=bool(linked))
        return self._listings[folder]

    def read(self, path: str, secret: Secret, entry: Entry, start: int, stop: int) -> bytes:
        with self._get(path, secret, range_headers(start, stop)) as answer:
            if answer.status_code in (200, 206) and _version(answer.headers) != entry.version:
                raise retries.changed(path)
            check_range(path, answer.status_code, answer.headers, entry.size, start, stop)
            data: bytes = answer.raw.read(stop - start)
            return data

    def _probe(self, path: str, secret: Secret) -> Entry | int:
        """Returns the file's entry, or the status if there is no file: 200 for a web page.

        It asks for one byte, since a URL signed for GET would refuse HEAD.
        """
        with self._get(path, secret, range_headers(0, 1)) as answer:
            status, headers = int(answer.status_code), answer.headers
            if _is_short(headers):
                answer.raw.read()  # which frees the connection for another request
        if status in (*_ABSENT, *_REFUSED):
            return status
        if status not in (200, 206, 416):
            raise retries.error_for_status(path, status, headers)
        if _is_page(headers) and status != 416 and not path.endswith((".html", ".htm")):
            return 200
        whole = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        size = whole[3] if whole else headers.get("Content-Length", "")
        if status == 416:  # not even one byte
            size = "0"
        if not size.isdecimal() or (status == 206 and not whole):
            raise retries.ignores_range(path)
        return Entry(size=int(size), modified_ns=_modified_ns(headers), version=_version(headers))

    def _read_index(self, folder: str, secret: Secret) -> dict[str, Entry | None]:
        """Returns the names that the folder's page links to, as nginx, Apache and Python's own server write it."""
        with self._get(f"{folder}/", secret, {}) as answer:
            status = answer.status_code
            if status >= 500 or status in (408, 429):
                raise retries.error_for_status(folder, status, answer.headers)
            if status != 200 or not _is_page(answer.headers):
                return {}
            page = answer.raw.read(_MAX_PAGE_BYTES + 1, decode_content=True)
        if len(page) > _MAX_PAGE_BYTES:
            raise RemoteError(f"{folder}: its index page is past the limit of {_MAX_PAGE_BYTES:,} bytes")
        text = page.decode(errors="replace")
        if not re.search(r"(?i)<title>[^<]*(index of|listing)", text):
            return {}
        base = f"{address_of(folder)}/"
        entries: dict[str, Entry | None] = {}
        for link in _LINK.findall(text):
            with suppress(ValueError):
                inner = unquote(urljoin(base, html.unescape(link))).removeprefix(unquote(base))
                if re.fullmatch(r"(?!\.\.?/?$)[^/?]+/?", inner):
                    entries[inner.rstrip("/")] = FOLDER if inner.endswith("/") else None
        return entries

    def _try_names(self, folder: str, secret: Secret) -> dict[str, Entry | None]:
        """Returns those of the usual names that the folder holds."""
        answers = retries.map_concurrently(lambda name: self._probe(f"{folder}/{name}", secret), USUAL_NAMES)
        found = dict(zip(USUAL_NAMES, answers, strict=True))
        # A bucket says 403 for what it lacks, as for all but the one file that a URL is signed for.
        says_when_absent = any(answer in _ABSENT for answer in answers)
        return {
            name: answer if isinstance(answer, Entry) else None
            for name, answer in found.items()
            if isinstance(answer, Entry) or (says_when_absent and answer in _REFUSED)
        }

    @contextmanager
    def _get(self, path: str, secret: Secret, headers: dict[str, str]) -> Iterator[Any]:
        url = quote(address_of(path), safe="/%:@+,=~!$&'()*;[]") + (f"?{secret.query}" if secret.query else "")
        user, _, password = secret.user.partition(":")
        login = (unquote(user).encode(), unquote(password).encode()) if secret.user else None
        options = {"headers": headers, "auth": login, "timeout": retries.timeout_seconds(), "stream": True}
        with as_remote_errors(path), self._connect(path).get(url, **options) as answer:
            yield answer

    def _connect(self, path: str) -> Any:
        with self._lock:
            if self._session is None:
                requests = library("requests", path)
                self._session = requests.Session()
                for scheme in ("http://", "https://"):
                    self._session.mount(
                        scheme, requests.adapters.HTTPAdapter(pool_maxsize=4 * retries.REQUESTS_AT_ONCE)
                    )
            return self._session


def range_headers(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


def check_range(path: str, status: int, headers: Mapping[str, str], size: int, start: int, stop: int) -> None:
    """Raises an error unless the headers promise just the range that was asked for.

    Call it before the body is read, which might otherwise be the whole object.
    """
    if status not in (200, 206):
        raise retries.error_for_status(path, status, headers)
    if headers.get("Content-Encoding", "identity") != "identity":
        raise RemoteError(f"{path}: the server sends it compressed, so it cannot be read in place; download it")
    given = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    total = given[3] if given else headers.get("Content-Length", str(size))
    if total != str(size):
        raise retries.changed(path)
    first_and_last = given.group(1, 2) if given else ("0", str(size - 1))
    if first_and_last != (str(start), str(stop - 1)):
        raise retries.ignores_range(path)


def _is_page(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Type", "").startswith("text/html")


def _is_short(headers: Mapping[str, str]) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,4}", headers.get("Content-Length", "")))


def _version(headers: Mapping[str, str]) -> str:
    return headers.get("ETag") or headers.get("Last-Modified", "")


def _modified_ns(headers: Mapping[str, str]) -> int:
    with suppress(ValueError, OverflowError):
        return int(parsedate_to_datetime(headers.get("Last-Modified", "")).timestamp()) * 10**9
    return 0
