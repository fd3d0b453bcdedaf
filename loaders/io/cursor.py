"""Walks a file whose headers lie among its data, reading only the parts that are looked at."""

import struct
from typing import Any, Self

import numpy as np

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.io.sources import File

_WINDOW_BYTES = 2**14


class Cursor:
    """A position in a file, with buffered reads from it.

    A move past the end of the file raises `DamagedFileError`, before any memory is taken for it.
    """

    def __init__(self, file: File) -> None:
        self.file = file
        self.position = 0
        self._stream = file.open()
        self._window, self._window_start = b"", 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def skip(self, size: int) -> int:
        """Moves past `size` bytes without reading them, and returns where they start."""
        start = self.position
        if (missing := start + size - self.file.size) > 0:
            detail = f"it ends after {self.file.size:,} bytes, and at least {missing:,} more are missing"
            raise DamagedFileError(detail, DefectKind.TRUNCATED)
        self.position += size
        return start

    def take(self, size: int) -> bytes:
        """Reads the next `size` bytes."""
        start = self.skip(size)
        if start < self._window_start or start + size > self._window_start + len(self._window):
            window = np.empty(min(max(size, _WINDOW_BYTES), self.file.size - start), np.uint8)
            self._stream.read_into(start, window)
            self._window, self._window_start = window.tobytes(), start
        within = start - self._window_start
        return self._window[within : within + size]

    def peek(self, max_size: int) -> bytes:
        """Returns the next bytes without moving; near the end of the file, fewer than `max_size`."""
        ahead = self.take(min(max_size, self.file.size - self.position))
        self.position -= len(ahead)
        return ahead

    def number(self, code: str) -> Any:
        """Reads one number, whose `code` is in the notation of `struct`."""
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def name(self, size: int) -> str:
        """Reads a UTF-8 name of `size` bytes."""
        if limits.MAX_NAME_LENGTH < size <= self.file.size - self.position:
            raise TfdebugError(f"{self.file.path}: a name is past the limit of {limits.MAX_NAME_LENGTH:,} characters")
        return self.take(size).decode(errors="replace")
