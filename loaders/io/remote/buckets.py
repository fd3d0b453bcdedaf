"""S3 and Google Cloud Storage, through fsspec."""

import threading
from datetime import datetime
from typing import Any

from tfdebug.loaders.io.remote import retries
from tfdebug.loaders.io.remote.store import FOLDER, Entry, Listing, as_remote_errors, library
from tfdebug.loaders.io.remote.web import USUAL_NAMES
from tfdebug.loaders.io.urls import Secret, is_given


class FsspecStore:
    """The base of stores that find and list through fsspec.

    `filesystem` caches listings, so fsspec's own cache is turned off.
    """

    listing_wait_seconds = 0.0

    def __init__(self) -> None:
        self._client: Any = None
        self._lock = threading.Lock()

    def connect(self, path: str) -> Any:
        """Creates the fsspec file system."""
        raise NotImplementedError

    def client(self, path: str) -> Any:
        """Returns the fsspec file system, and connects on first use."""
        with self._lock:
            self._client = self._client or self.connect(path)
            return self._client

    def forget(self) -> None:
        self._client = None

    def find(self, path: str, secret: Secret) -> Entry | None:
        with as_remote_errors(path):
            try:
                return entry_of(self.client(path).info(path))
            except FileNotFoundError:
                return None

    def list(self, folder: str, secret: Secret) -> Listing:
        with as_remote_errors(folder):
            try:
                found = self.client(folder).ls(folder, detail=True)
            except FileNotFoundError:
                found = []
        own = folder.partition("://")[2]  # some tools mark a folder with an empty object of its name
        inner = {info["name"].rstrip("/"): info for info in found}
        return Listing({name.rpartition("/")[2]: entry_of(info) for name, info in inner.items() if name != own})


def entry_of(info: dict[str, Any]) -> Entry:
    """Converts what fsspec says of a path to an `Entry`."""
    if info["type"] == "directory":
        return FOLDER
    modified = info.get("LastModified") or info.get("mtime")
    seconds = int(modified.timestamp()) if isinstance(modified, datetime) else 0
    version = info.get("ETag") or info.get("generation") or info.get("xet_hash") or ""
    return Entry(False, info["size"], seconds * 10**9, str(version).strip('"'))


class S3(FsspecStore):
    def connect(self, path: str) -> Any:
        seconds = retries.timeout_seconds()
        settings = {
            "connect_timeout": seconds,
            "read_timeout": seconds,
            "max_pool_connections": retries.REQUESTS_AT_ONCE,
            "retries": {"total_max_attempts": 1},
        }
        s3fs = library("s3fs", path)
        user_settings = library("fsspec.config", path).conf.get("s3", {})
        client = s3fs.S3FileSystem(
            config_kwargs=settings | user_settings.get("config_kwargs", {}),
            # It costs money, and s3fs would take the text "False" for a yes.
            requester_pays=str(user_settings.get("requester_pays")).lower() in ("true", "1"),
            use_listings_cache=False,
            skip_instance_cache=True,
        )
        client.retries = 1
        client.connect()  # once, where each thread would otherwise race to
        return client

    def find(self, path: str, secret: Secret) -> Entry | None:
        """Returns the entry at `path`, or None.

        Without the right to list a folder, S3 answers 403 for what is merely absent from it, such as a config.
        """
        try:
            return super().find(path, secret)
        except retries.RefusedError:
            folder, _, name = path.rpartition("/")
            if name in USUAL_NAMES and not is_given(path) and not self._may_list(folder, secret):
                return None
            raise

    def _may_list(self, folder: str, secret: Secret) -> bool:
        try:
            self.list(folder, secret)
        except retries.RefusedError:
            return False
        return True

    def read(self, path: str, secret: Secret, entry: Entry, start: int, stop: int) -> bytes:
        """Reads a byte range through the S3 client.

        s3fs's own `cat_file` hides which version of the object answered, and whether the range was honoured.
        """

        async def get() -> bytes:
            bucket, _, key = path.removeprefix("s3://").partition("/")
            s3 = await client.get_s3(bucket)
            answer = await s3.get_object(Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **client.req_kw)
            try:
                if entry.version and answer.get("ETag", "").strip('"') != entry.version:
                    raise retries.changed(path)
                if answer["ContentLength"] != stop - start:
                    raise retries.changed(path) if answer.get("ContentRange") else retries.ignores_range(path)
                return bytes(await answer["Body"].read())
            finally:
                answer["Body"].close()

        with as_remote_errors(path):
            client = self.client(path)
            data: bytes = library("fsspec.asyn", path).sync(client.loop, get)
        return data


class GoogleStorage(FsspecStore):
    def connect(self, path: str) -> Any:
        options = {"requests_timeout": retries.timeout_seconds(), "use_listings_cache": False}
        return library("gcsfs", path).GCSFileSystem(**options, skip_instance_cache=True)

    def read(self, path: str, secret: Secret, entry: Entry, start: int, stop: int) -> bytes:
        """Reads a byte range, and then checks the generation, since gcsfs does not say which one answered."""
        with as_remote_errors(path):
            data: bytes = self.client(path).cat_file(path, start=start, end=stop)
        if self.find(path, secret) != entry:
            raise retries.changed(path)
        return data
