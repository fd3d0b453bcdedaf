"""Opens a text log as a stream that is read once, from start to end, so that it may be piped in or gzipped."""

import gzip
import io
import zlib
from typing import Any

HEAD_BYTES = 2**18
"""How much of a log decides its format."""

_GZIP = b"\x1f\x8b\x08"


class LogStream(io.RawIOBase):
    """A stream whose `head` can be looked at before it is read."""

    def __init__(self, stream: Any, unread: list[str]) -> None:
        """If compressed data breaks off, the stream ends there, and `unread` says so."""
        self._stream, self._unread = stream, unread
        self.head = b""
        while len(self.head) < HEAD_BYTES and (more := self._next(HEAD_BYTES - len(self.head))):
            self.head += more
        self._pending = io.BytesIO(self.head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._pending.read(len(buffer)) or self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _next(self, size: int) -> bytes:
        try:
            data: bytes = getattr(self._stream, "read1", self._stream.read)(size)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            self._unread.append(f"the gzipped data is cut off or damaged ({error})")
            self._stream = io.BytesIO()
            return b""
        return data


def open_log(stream: Any, unread: list[str]) -> LogStream:
    """Returns the content of an open binary file, which is decompressed if it is gzipped."""
    raw = LogStream(stream, unread)
    return LogStream(gzip.GzipFile(fileobj=raw), unread) if raw.head.startswith(_GZIP) else raw
