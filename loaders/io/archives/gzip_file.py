"""The content of a gzip file, as a source. It is decompressed once, into a temporary file without a name."""

import gzip
import io
import threading
import weakref
import zlib
from collections import deque
from contextlib import suppress

import numpy as np
from msgspec import Struct

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.io.scratch import Scratch
from tfdebug.loaders.io.source_stream import SourceIO
from tfdebug.loaders.io.sources import File, Stream

_BLOCK_BYTES = 2**20
_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)


class Gunzipped(Struct, frozen=True, cache_hash=True):
    """What a gzip file decompresses to."""

    file: File
    sequential: bool = False

    @property
    def path(self) -> str:
        return self.file.path

    def open(self) -> Stream:
        with _copies_lock:
            if (copy := _copies.get(self)) is None:  # as in a worker, where no open archive holds on to it
                _recent_copies.append(copy := self.decompress()[0])
            return copy

    def decompress(self) -> tuple[Scratch, DamagedFileError | None]:
        """Returns the content as far as it can be had, and any damage. `open` gives this copy while it is held."""
        copy, damage = Scratch(self.path), None
        with _open(self.file) as stream:
            try:
                while block := stream.read1(_BLOCK_BYTES):  # `read` would lose a block's bytes before a cut
                    copy.append(np.frombuffer(block, np.uint8))
                    check_unpacked_size(self.file, copy.size)
            except EOFError:
                cause = "its gzip data breaks off, as after an interrupted save or download"
                damage = DamagedFileError(cause, DefectKind.TRUNCATED)
            except _ERRORS as error:
                damage = DamagedFileError(f"its gzip data is corrupt ({error})")
        _copies[self] = copy
        return copy, damage


_copies: weakref.WeakValueDictionary[Gunzipped, Scratch] = weakref.WeakValueDictionary()
_recent_copies: deque[Scratch] = deque(maxlen=2)  # `compare` reads two files by turns
_copies_lock = threading.Lock()


def read_start(file: File, size: int) -> bytes:
    """Returns the first bytes of a gzip file's content, or none if they are damaged."""
    with suppress(*_ERRORS), _open(file) as stream:
        return stream.read(size)
    return b""


def check_unpacked_size(file: File, size: int) -> None:
    """Raises if an archive unpacks to so much that it could fill the disk."""
    if size > (limit := limits.MAX_ARCHIVE_EXPANSION * file.size + limits.EXPANSION_ALLOWANCE):
        raise TfdebugError(f"{file.path}: unpacks to over {limit:,} bytes, which is past the limit for its size")


def _open(file: File) -> gzip.GzipFile:
    return gzip.GzipFile(fileobj=io.BufferedReader(SourceIO(file, 0, file.size), _BLOCK_BYTES))
