"""The remote twin of `LocalFile`."""

from msgspec import Struct

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.remote import faults
from tfdebug.loaders.remote.store import Entry, store_of
from tfdebug.loaders.sources import Bytes, Stream
from tfdebug.loaders.urls import Secret


class RemoteFile(Struct, frozen=True, cache_hash=True):
    """One version of an object. It holds no connection, and so is its own stream."""

    path: str
    entry: Entry
    secret: Secret
    """Travels with it to another process. Its repr shows nothing."""
    visit: bytes
    """Differs from one command to the next. A worker outlives them, and must not answer from what it kept of an
    earlier one: the object may since have been refused, or changed on a server that gives no version."""
    sequential: bool = False

    @property
    def size(self) -> int:
        return self.entry.size

    def open(self) -> Stream:
        return self

    def close(self) -> None:
        pass

    def read_into(self, offset: int, out: Bytes) -> None:
        from tfdebug.loaders.remote.ahead import bytes_from

        stop, unfilled = offset + len(out), out.data
        if stop > self.size and len(out):
            raise TfdebugError(f"{self.path}: the file ends before byte {stop:,}")
        while offset < stop:
            data = bytes_from(self, offset, stop)
            unfilled[: len(data)] = data
            unfilled, offset = unfilled[len(data) :], offset + len(data)

    def fetch(self, start: int, stop: int) -> bytes:
        def request() -> bytes:
            data = store_of(self.path, self.secret).read(self.path, self.secret, self.entry, start, stop)
            if len(data) != stop - start:
                raise faults.dropped(self.path)
            return data

        return faults.patiently(request)

    def check_unchanged(self) -> None:
        """Every read checks the version, so one more tells."""
        if self.size:
            self.fetch(0, 1)
