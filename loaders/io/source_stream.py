"""A window of a source as a file object, for the libraries that parse headers."""

import io
import os
from typing import Any

import numpy as np

from tfdebug.loaders.io.sources import Source


class SourceIO(io.RawIOBase):
    """A range of a source as a read-only file object, for the libraries that parse headers."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        self._stream = source.open()
        self._start, self._size, self._position = start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("a seek before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        """Reads up to `size` bytes. Never allocates more than is there, whatever size a header claims."""
        left = max(self._size - self._position, 0)
        return super().read(left if size is None or size < 0 else min(size, left)) or b""

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(self._size - self._position, 0)]
        if len(out):
            self._stream.read_into(self._start + self._position, out)
        self._position += len(out)
        return len(out)

    def close(self) -> None:
        if not self.closed and hasattr(self, "_stream"):
            self._stream.close()
        super().close()
