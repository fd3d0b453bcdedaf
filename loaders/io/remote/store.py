"""The interface of a remote store, and the choice of one by a URL's scheme."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, Protocol

from msgspec import Struct

from tfdebug.loaders.errors import RemoteError
from tfdebug.loaders.extras import how_to_install
from tfdebug.loaders.io.remote import retries
from tfdebug.loaders.io.urls import Secret

_STORES = {
    "s3": "buckets:S3",
    "gs": "buckets:GoogleStorage",
    "https": "web:Web",
    "http": "web:Web",
    "hf": "hub:Hub",
}


class Entry(Struct, frozen=True):
    """What a store says of one file or folder."""

    is_folder: bool = False
    size: int = 0
    modified_ns: int = 0
    version: str = ""
    """An ETag or the like. Empty if the store gives nothing of the kind."""


FOLDER = Entry(is_folder=True)


class Listing(Struct, frozen=True):
    """The contents of a folder."""

    entries: dict[str, Entry | None]
    """The entries by name. None for a name of which nothing more is known yet."""
    is_whole: bool = True
    """False if the folder may hold more than is listed."""


class Store(Protocol):
    """A kind of remote storage. Each call is one try, from any thread, and a failure raises `RemoteError`."""

    listing_wait_seconds: float
    """How long its library may wait out a rate limit by itself, within `find` or `list`."""

    def find(self, path: str, secret: Secret) -> Entry | None:
        """Returns the entry at `path`, or None if there is none."""

    def list(self, folder: str, secret: Secret) -> Listing: ...

    def read(self, path: str, secret: Secret, entry: Entry, start: int, stop: int) -> bytes:
        """Reads a byte range of the version in `entry`, and fails if the object is now another."""

    def forget(self) -> None:
        """Drops connections and caches.

        The next command may come with other credentials, or to a store that has changed.
        """


opened: list[Store] = []


def store_of(path: str, secret: Secret) -> Store:
    scheme = path.partition(":")[0]
    if scheme not in _STORES:
        raise RemoteError(f"{path}: tfdebug reads URLs that start with {', '.join(f'{s}://' for s in _STORES)}")
    if any(secret) and not scheme.startswith("http"):
        raise RemoteError(f"{path}: such a URL takes no user or query string; credentials come from the environment")
    return _open(_STORES[scheme])


@cache
def _open(name: str) -> Store:
    module, _, kind = name.partition(":")
    store: Store = getattr(import_module(f"tfdebug.loaders.io.remote.{module}"), kind)()
    opened.append(store)
    return store


def library(module: str, path: str) -> Any:
    """Imports a client library, or raises an error that says how to install it."""
    try:
        return import_module(module)
    except ImportError:
        raise RemoteError(f"{path}: reading it needs {module}; {how_to_install('remote')}") from None


@contextmanager
def as_remote_errors(path: str) -> Iterator[None]:
    """Turns whatever a client library raises into a `RemoteError`."""
    try:
        yield
    except (RemoteError, MemoryError):
        raise
    except Exception as error:
        if status := status_of(error):
            headers = getattr(getattr(error, "response", None), "headers", None)
            raise retries.error_for_status(path, status, headers) from None
        raise retries.error_for_exception(path, error) from None


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error of botocore, huggingface_hub, gcsfs or fsspec."""
    for each in filter(None, (error, error.__cause__)):
        response = getattr(each, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        elif type(each).__name__ == "HttpError":  # gcsfs's; aiohttp gives a cut answer a `code` too
            status = getattr(each, "code", None)
        else:
            status = getattr(response, "status_code", None)
        if isinstance(status, int) and status >= 300:
            return status
    if isinstance(error, FileNotFoundError):
        return 404
    return 403 if isinstance(error, PermissionError) else None
