"""Any store as a `FileSystem`. It caches entries and listings, so that a walk asks once for each folder."""

import errno
import io
import os
from collections.abc import Callable
from typing import BinaryIO, TypeVar

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import urls
from tfdebug.loaders.io.remote import remote_file, retries, store
from tfdebug.loaders.io.remote.remote_file import RemoteFile
from tfdebug.loaders.io.remote.store import Entry, Listing, Store, store_of
from tfdebug.loaders.io.source_stream import SourceIO
from tfdebug.loaders.io.sources import Status

T = TypeVar("T")


class _Remote:
    def __init__(self) -> None:
        self._entries: dict[str, Entry | None] = {}
        self._listings: dict[str, Listing] = {}
        self._command_id = os.urandom(8)

    def forget(self) -> None:
        self._entries, self._listings = {}, {}
        self._command_id = os.urandom(8)
        remote_file.forget()
        for each in store.opened:
            each.forget()

    def is_folder(self, path: str) -> bool:
        return (entry := self._find(path)) is not None and entry.is_folder

    def is_file(self, path: str) -> bool:
        return (entry := self._find(path)) is not None and not entry.is_folder

    def exists(self, path: str) -> bool:
        return self._find(path) is not None

    def status(self, path: str) -> Status:
        entry = self._require(path)
        # Without a version nothing shows that it is the same file as before, so it never is.
        version = entry.version or os.urandom(8).hex()
        return Status(entry.size, entry.modified_ns, version)

    def names(self, folder: str) -> list[str]:
        return list(self._list(folder).entries)

    def shows_all(self, folder: str) -> bool:
        return self._list(folder).is_whole

    def file(self, path: str) -> RemoteFile:
        try:
            entry = self._require(path)
        except OSError as error:
            raise TfdebugError.from_os_error(path, error) from None
        if entry.is_folder:
            raise TfdebugError(f"{path}: not a regular file")
        return RemoteFile(path, entry, urls.secret_of(path), self._command_id)

    def open(self, path: str) -> BinaryIO:
        self._require(path)
        file = self.file(path)
        return io.BufferedReader(SourceIO(file, 0, file.size), 2**20)

    def _require(self, path: str) -> Entry:
        if (entry := self._find(path)) is None:
            raise FileNotFoundError(errno.ENOENT, "not found (404)", path)
        return entry

    def _find(self, path: str) -> Entry | None:
        path = path.rstrip("/")
        entries = self._entries
        if path not in entries:
            parent, name = os.path.split(path)
            listing = self._listings.get(parent)
            if listing and listing.entries.get(name):
                entries[path] = listing.entries[name]
            elif (listing and self._rules_out(listing, name, path)) or self._is_known_file(parent):
                entries[path] = None
            else:
                entries[path] = _ask(path, lambda remote, secret: remote.find(path, secret))
        return entries[path]

    def _rules_out(self, listing: Listing, name: str, path: str) -> bool:
        """Whether a listing proves that `name` is absent. An index page may leave out hidden files."""
        return listing.is_whole and name not in listing.entries and not name.startswith(".") and not urls.is_given(path)

    def _is_known_file(self, path: str) -> bool:
        return (entry := self._entries.get(path)) is not None and not entry.is_folder

    def _list(self, folder: str) -> Listing:
        folder = folder.rstrip("/")
        listings = self._listings
        if self._is_known_file(folder):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), folder)
        if folder not in listings:
            if urls.is_given(folder):
                self._require(folder)
            try:
                listings[folder] = _ask(folder, lambda remote, secret: remote.list(folder, secret))
            except retries.RefusedError:
                if not any(os.path.dirname(path) == folder and urls.is_given(path) for path in list(self._entries)):
                    raise
                # The right to read a file is not that to list its folder.
                listings[folder] = Listing({}, is_whole=False)
        return listings[folder]


def _ask(path: str, question: Callable[[Store, urls.Secret], T]) -> T:
    """Puts a question about a path to its store, with retries."""
    secret = urls.secret_of(path)
    remote = store_of(path, secret)
    return retries.with_retries(lambda: question(remote, secret), path, remote.listing_wait_seconds)


REMOTE = _Remote()
urls.cleanup_callbacks.append(REMOTE.forget)
