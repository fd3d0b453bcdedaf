"""The Hugging Face Hub, through its own fsspec file system and client."""

from typing import Any
from urllib.parse import quote

from msgspec import structs

from tfdebug.loaders.errors import RemoteError
from tfdebug.loaders.io.remote import rate_limits, retries
from tfdebug.loaders.io.remote.buckets import FsspecStore
from tfdebug.loaders.io.remote.hub_download import HubDownload
from tfdebug.loaders.io.remote.store import Entry, Listing, as_remote_errors, library, status_of
from tfdebug.loaders.io.urls import Secret

_BUCKETS = "hf://buckets/"


class Hub(FsspecStore):
    """The store for `hf://` URLs.

    A file's version is its repository's commit. That commit is what is read, so a push cannot change a file midway.
    A bucket has no commits, and there the version is the hash of the file's content.
    """

    listing_wait_seconds = rate_limits.MAX_WAIT_SECONDS

    def __init__(self) -> None:
        super().__init__()
        self._commits: dict[tuple[str, str, str], str] = {}
        self._downloads: dict[tuple[str, Entry], HubDownload] = {}

    def connect(self, path: str) -> Any:
        return library("huggingface_hub", path).HfFileSystem(skip_instance_cache=True)

    def forget(self) -> None:
        super().forget()
        self._commits, self._downloads = {}, {}

    def find(self, path: str, secret: Secret) -> Entry | None:
        if (pinned := self._pin(path)) is None:
            return None
        return _with_commit(super().find(pinned[0], secret), pinned[1])

    def list(self, folder: str, secret: Secret) -> Listing:
        if (pinned := self._pin(folder)) is None:
            return Listing({})
        return Listing(
            {name: _with_commit(each, pinned[1]) for name, each in super().list(pinned[0], secret).entries.items()}
        )

    def read(self, path: str, secret: Secret, entry: Entry, start: int, stop: int) -> bytes:
        with as_remote_errors(path):
            if (download := self._downloads.get((path, entry))) is None:
                download = self._downloads.setdefault((path, entry), self._new_download(path, entry))
            return download.read(start, stop)

    def _new_download(self, path: str, entry: Entry) -> HubDownload:
        client = self.client(path)
        place = client.resolve_path(path)
        if path.startswith(_BUCKETS):
            url = f"{client.endpoint}/buckets/{place.bucket_id}/resolve/{quote(place.path, safe='')}"
            return HubDownload(path, url, entry.size, xet_hash=entry.version)
        hub = library("huggingface_hub", path)
        url = hub.hf_hub_url(place.repo_id, place.path_in_repo, repo_type=place.repo_type, revision=entry.version)
        return HubDownload(path, url, entry.size)

    def _pin(self, path: str) -> tuple[str, str | None] | None:
        """Returns the same path at a fixed commit, and that commit. None if there is no such repository."""
        if f"{path}/".startswith(_BUCKETS):
            _check_bucket_path(path)
            return path, None
        if path.count("/") < 3:
            raise RemoteError(f"{path}: name a repository as hf://org/model, or hf://org/model@revision")
        with as_remote_errors(path):
            try:
                place = self.client(path).resolve_path(path)
                commit = self._commit_of(place, path)
            except Exception as error:
                if "Gated" in type(error.__cause__ or error).__name__:
                    raise retries.error_for_status(path, 403) from None
                if isinstance(error, FileNotFoundError) or status_of(error) == 404:
                    return None
                raise
        kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
        return f"hf://{kind}{place.repo_id}@{commit}/{place.path_in_repo}".rstrip("/"), commit

    def _commit_of(self, place: Any, path: str) -> str:
        if (key := (place.repo_type, place.repo_id, place.revision)) not in self._commits:
            options = {"repo_type": place.repo_type, "revision": place.revision, "timeout": retries.timeout_seconds()}
            self._commits[key] = library("huggingface_hub", path).HfApi().repo_info(place.repo_id, **options).sha
        return self._commits[key]


def _check_bucket_path(path: str) -> None:
    if path.count("/") < 4:
        raise RemoteError(f"{path}: name a bucket as {_BUCKETS}owner/name")
    if not hasattr(library("huggingface_hub", path).HfApi, "bucket_info"):
        raise RemoteError(f"{path}: this version of huggingface_hub has no buckets; upgrade it")


def _with_commit(entry: Entry | None, commit: str | None) -> Entry | None:
    return structs.replace(entry, version=commit) if commit and entry and not entry.is_folder else entry
