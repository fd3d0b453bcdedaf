"""Where bytes come from.

A source is a picklable description of a run of bytes, and a stream is that source opened by one thread. Whatever
needs decoding (packed bits, compression, quantization) is a source too, which presents the decoded bytes. Nothing
above this layer can tell the difference.
"""

import os
import stat
import threading
from collections import Counter
from contextlib import closing
from typing import NamedTuple, Protocol, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import posix

Bytes = NDArray[np.uint8]


class UnreadableDataError(TfdebugError):
    """Damage that only shows once a tensor's data is decoded. It costs that tensor, and becomes a finding."""

    def __init__(self, path: str, detail: str) -> None:
        super().__init__(path, detail)
        self.path, self.detail = path, detail

    def __str__(self) -> str:
        return f"{self.path} is damaged: {self.detail}"


class Stream(Protocol):
    """A source that one thread has opened."""

    def read_into(self, offset: int, out: Bytes) -> None:
        """Fills all of `out` with the bytes from `offset`, or raises `TfdebugError`."""

    def close(self) -> None: ...


class Source(Protocol):
    """A description of a run of bytes. It is hashable, so that a reader can keep its streams open."""

    @property
    def path(self) -> str:
        """The file to name in messages."""

    @property
    def sequential(self) -> bool:
        """Whether a seek is so costly (a compressed stream) that one thread should read from start to end."""

    def open(self) -> Stream: ...

    def __hash__(self) -> int: ...


class File(Source, Protocol):
    """A whole file, on this machine or elsewhere. `fs.file` gives one."""

    @property
    def size(self) -> int: ...

    def check_unchanged(self) -> None:
        """Raises an error if the file has changed since it was first seen."""


def read_bytes(source: Source, offset: int, size: int) -> bytes:
    out = np.empty(size, np.uint8)
    with closing(source.open()) as stream:
        stream.read_into(offset, out)
    return out.tobytes()


class LocalFile(Struct, frozen=True, cache_hash=True):
    """A file as it was when its header was read."""

    path: str
    size: int
    modified_ns: int
    sequential: bool = False

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        try:
            status = os.stat(path)
        except OSError as error:
            raise TfdebugError.from_os_error(path, error) from error
        if not stat.S_ISREG(status.st_mode):
            raise TfdebugError(f"{path}: not a regular file")
        return cls(os.fspath(path), status.st_size, status.st_mtime_ns)

    def open(self) -> Stream:
        return _FileStream(self)

    def check_unchanged(self) -> None:
        now = self.at(self.path)
        if now != self:
            change = f"shrank from {self.size:,} to {now.size:,} bytes" if now.size < self.size else "changed"
            raise TfdebugError(f"{self.path}: the file {change} while it was read; try again once it is written")


class _Descriptors:
    """The open file descriptors, one for each thread and file, with a count of their users.

    A thread's streams of one file share a descriptor: each decoded tensor has its own streams, and a process may hold
    only 1,024. Threads do not share, since the system reads ahead for each descriptor.
    """

    def __init__(self) -> None:
        self._open: dict[tuple[int, LocalFile], int] = {}
        self._users = Counter[int]()
        self._lock = threading.RLock()  # the collector may close a stream while it is held

    def acquire(self, thread: int, file: LocalFile) -> int:
        with self._lock:
            if (descriptor := self._open.get((thread, file))) is None:
                descriptor = self._open[thread, file] = os.open(file.path, os.O_RDONLY)
            self._users[descriptor] += 1
            return descriptor

    def release(self, thread: int, file: LocalFile) -> None:
        with self._lock:
            descriptor = self._open[thread, file]
            self._users[descriptor] -= 1
            if not self._users[descriptor]:
                os.close(self._open.pop((thread, file)))


_descriptors = _Descriptors()


class _FileStream:
    """Reads a local file by position. A file that shrinks gives an error, where a memory map would kill the process."""

    def __init__(self, file: LocalFile) -> None:
        self._file, self._thread = file, threading.get_ident()
        try:
            self._descriptor = _descriptors.acquire(self._thread, file)
        except OSError as error:
            raise TfdebugError.from_os_error(file.path, error) from error

    def read_into(self, offset: int, out: Bytes) -> None:
        unfilled = out.data
        while unfilled.nbytes:
            try:
                size = posix.read_at(self._descriptor, [unfilled], offset)
            except OSError as error:
                raise TfdebugError.from_os_error(self._file.path, error) from error
            if size == 0:
                self._file.check_unchanged()
                raise TfdebugError(f"{self._file.path}: the file ends before byte {offset + unfilled.nbytes:,}")
            unfilled, offset = unfilled[size:], offset + size

    def close(self) -> None:
        _descriptors.release(self._thread, self._file)


class Memory:
    """Bytes that are already in memory. It is its own stream."""

    sequential = False

    def __init__(self, data: Bytes, path: str = "<memory>") -> None:
        self.path = path
        self._data = data
        self._span = data.ctypes.data, len(data)

    @classmethod
    def of(cls, data: bytes, path: str = "<memory>") -> Self:
        return cls(np.frombuffer(data, np.uint8), path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Memory) and self._span == other._span

    def __hash__(self) -> int:
        return hash(self._span)

    def open(self) -> Self:
        return self

    def read_into(self, offset: int, out: Bytes) -> None:
        out[:] = self._data[offset : offset + len(out)]

    def close(self) -> None:
        pass


class Unpacked(Struct, frozen=True):
    """Elements of under 8 bits, packed lowest bit first from `offset`, presented as a byte each."""

    packed: Source
    offset: int
    bits: int

    @property
    def path(self) -> str:
        return self.packed.path

    @property
    def sequential(self) -> bool:
        return self.packed.sequential

    def open(self) -> Stream:
        return _UnpackingStream(self)


class _UnpackingStream:
    def __init__(self, source: Unpacked) -> None:
        self._source = source
        self._packed = source.packed.open()

    def read_into(self, offset: int, out: Bytes) -> None:
        bits = self._source.bits
        group = 8 // np.gcd(bits, 8).item()  # elements that fill a whole number of bytes
        group_bytes = group * bits // 8
        first, last = offset // group, -(-(offset + len(out)) // group)
        packed = np.empty((last - first, group_bytes), np.uint8)
        self._packed.read_into(self._source.offset + first * group_bytes, packed.reshape(-1))
        codes = np.empty((last - first, group), np.uint8)
        for position in range(group):
            byte, shift = divmod(position * bits, 8)
            codes[:, position] = packed[:, byte] >> shift
            if shift + bits > 8:
                codes[:, position] |= packed[:, byte + 1] << (8 - shift)
        np.bitwise_and(codes.reshape(-1)[offset - first * group :][: len(out)], 2**bits - 1, out=out)

    def close(self) -> None:
        self._packed.close()


class Checksum(Struct, frozen=True):
    """The CRC-32 that a file records for a part of itself."""

    part: str
    source: Source
    offset: int
    size: int
    crc32: int


class Status(NamedTuple):
    """A file's size, date and version."""

    size: int
    modified_ns: int
    version: str
    """A token that differs once the file is rewritten, even under its old date."""
