"""What each kind of store has to do."""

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
    is_folder: bool = False
    size: int = 0
    modified_ns: int = 0
    version: str = ""
    """Such as an ETag. Empty if the store gives nothing of the kind."""


FOLDER = Entry(is_folder=True)


class Listing(Struct, frozen=True):
    entries: dict[str, Entry | None]
    """None for a name of which nothing more is known yet."""
    is_whole: bool = True


class Store(Protocol):
    """Each call is one try, from any thread. A fault raises `RemoteError`."""

    def find(self, path: str, secret: Secret) -> Entry | None:
        """None if there is no such thing."""

    def list(self, folder: str, secret: Secret) -> Listing: ...

    def read(self, path: str, secret: Secret, entry: Entry, start: int, stop: int) -> bytes:
        """Of that version of the object, or not at all."""

    def forget(self) -> None:
        """The next command may come with other credentials, or to a store that has changed."""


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
    try:
        return import_module(module)
    except ImportError:
        raise RemoteError(f"{path}: reading it needs {module}; {how_to_install('remote')}") from None


@contextmanager
def plain_faults(path: str) -> Iterator[None]:
    """Whatever a client library raises becomes a `RemoteError`."""
    try:
        yield
    except (RemoteError, MemoryError):
        raise
    except Exception as error:
        status = status_of(error)
        raise (retries.of_status(path, status) if status else retries.of_exception(path, error)) from None


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of botocore, huggingface_hub, gcsfs or fsspec."""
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
    return 404 if isinstance(error, FileNotFoundError) else 403 if isinstance(error, PermissionError) else None
