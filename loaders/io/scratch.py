"""Temporary files, for compressed data that is wanted in another order than it decompresses in."""

import tempfile
import threading
import weakref
from contextlib import closing

import numpy as np
from msgspec import Struct

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import posix
from tfdebug.loaders.io.sources import Bytes, Source, Stream

_COPY_BYTES = 2**20


class Scratch:
    """A temporary file without a name, deleted with the last reference to it. It is its own stream."""

    sequential = False

    def __init__(self, path: str) -> None:
        """`path` is the file that the data comes from."""
        self.path = path
        self.size = 0
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - the finalizer closes it
        except OSError as error:
            raise self._no_room(error) from error
        weakref.finalize(self, self._file.close)

    def append(self, data: Bytes) -> None:
        unwritten = data.data
        while unwritten.nbytes:
            try:
                size = posix.write_at(self._file.fileno(), unwritten, self.size)
            except OSError as error:
                raise self._no_room(error) from error
            unwritten = unwritten[size:]
            self.size += size

    def open(self) -> Stream:
        return self

    def read_into(self, offset: int, out: Bytes) -> None:
        if posix.read_at(self._file.fileno(), [out.data], offset) != len(out):
            raise TfdebugError(f"{self.path}: its temporary copy ends before byte {offset + len(out):,}")

    def close(self) -> None:
        pass

    def _no_room(self, error: OSError) -> TfdebugError:
        return TfdebugError(f"{self.path}: reading it needs a temporary file ({error.strerror}); set TMPDIR")


class Seekable(Struct, frozen=True, cache_hash=True):
    """The first `size` bytes of a sequential source. They are decompressed once, and then read in any order."""

    source: Source
    size: int
    sequential: bool = False

    @property
    def path(self) -> str:
        return self.source.path

    def open(self) -> Stream:
        with _copies_lock:
            return _copies.setdefault(self, _Copy(self))


class _Copy:
    """The decompressed copy of a `Seekable`, made on the first read and shared by all threads that have it open."""

    def __init__(self, original: Seekable) -> None:
        self._original = original
        self._lock = threading.Lock()
        self._scratch: Scratch | None = None

    def read_into(self, offset: int, out: Bytes) -> None:
        if self._scratch is None:
            with self._lock:
                self._scratch = self._scratch or self._copy()
        self._scratch.read_into(offset, out)

    def _copy(self) -> Scratch:
        size = self._original.size
        scratch = Scratch(self._original.path)
        buffer = np.empty(_COPY_BYTES, np.uint8)
        with closing(self._original.source.open()) as stream:
            for offset in range(0, size, len(buffer)):
                block = buffer[: size - offset]
                stream.read_into(offset, block)
                scratch.append(block)
        return scratch

    def close(self) -> None:
        pass


_copies: weakref.WeakValueDictionary[Seekable, _Copy] = weakref.WeakValueDictionary()
_copies_lock = threading.Lock()
