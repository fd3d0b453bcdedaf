"""The members of a zip archive, as sources. A stored member is read in place, and a deflated one is streamed."""

import io
import struct
import zipfile
import zlib
from contextlib import closing
from functools import lru_cache
from itertools import pairwise

import numpy as np
from msgspec import Struct

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.source_stream import SourceIO
from tfdebug.loaders.io.sources import Bytes, Checksum, Source, Stream, UnreadableDataError

MAGIC = b"PK\x03\x04"

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_CHUNK_BYTES = 2**18
_ENCRYPTED = 0x1
_MAX_DESCRIPTOR_BYTES = 24  # the sizes and checksum that a streaming writer puts after a member's data
_MAX_INFLATION = 1040  # deflate cannot do better than 1032 to 1


class Member(Struct, frozen=True):
    """A file in an archive, and where its uncompressed bytes are read from."""

    name: str
    source: Source
    offset: int
    size: int
    crc32: int

    @property
    def checksum(self) -> Checksum:
        return Checksum(self.name, self.source, self.offset, self.size, self.crc32)


class _Archive(Struct, frozen=True):
    members: dict[str, Member]
    unlisted_bytes: int


def read_archive(source: Source, start: int, size: int) -> dict[str, Member]:
    """Returns the files, by name, of the archive that fills this range of a source."""
    return _read_archive(source, start, size).members


def unlisted_bytes(source: Source, start: int, size: int) -> int:
    """Counts the bytes before the directory that belong to no member, as when it omits one or a name is used twice."""
    return _read_archive(source, start, size).unlisted_bytes


def forget() -> None:
    """Drops the cached directory. Its source may lie in another archive, which it would keep open."""
    _read_archive.cache_clear()


@lru_cache(maxsize=1)  # recognising a file and loading it both need the directory
def _read_archive(source: Source, start: int, size: int) -> _Archive:
    with SourceIO(source, start, size) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                entries = list({entry.filename: entry for entry in archive.infolist()}.values())
                directory = archive.start_dir
        except (zipfile.BadZipFile, OSError, ValueError, OverflowError, NotImplementedError, struct.error) as error:
            if "not a zip file" not in str(error):
                raise DamagedFileError(f"its zip directory cannot be read ({error})") from error
            cause = "the zip has no directory at its end, as after an interrupted save or download"
            raise DamagedFileError(cause, DefectKind.TRUNCATED) from error
    headers = sorted(start + entry.header_offset for entry in entries)
    with closing(source.open()) as stream, fs.expecting(source, ((at, at + _LOCAL_HEADER.size) for at in headers)):
        located = [(entry, *_locate(entry, stream, source, start, size)) for entry in entries]
    extents = sorted((entry.header_offset, end) for entry, _, end in located)
    gaps = (begin - end for (_, end), (begin, _) in pairwise([(0, 0), *extents, (directory, directory)]))
    members = {member.name: member for _, member, _ in located if not member.name.endswith("/")}
    return _Archive(members, unlisted_bytes=sum(gap for gap in gaps if gap > _MAX_DESCRIPTOR_BYTES))


def _locate(entry: zipfile.ZipInfo, stream: Stream, source: Source, start: int, size: int) -> tuple[Member, int]:
    """Returns a member, and where it ends. Its data follows the local header, whose padding the directory omits."""
    if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise TfdebugError(f"{source.path}: {entry.filename} is encrypted, or compressed with something but deflate")
    header = np.zeros(_LOCAL_HEADER.size, np.uint8)
    if 0 <= entry.header_offset <= size - len(header):
        stream.read_into(start + entry.header_offset, header)
    magic, name_length, extra_length = _LOCAL_HEADER.unpack(header.tobytes())
    offset = entry.header_offset + len(header) + name_length + extra_length
    is_stored = entry.compress_type == zipfile.ZIP_STORED
    max_size = entry.compress_size * (1 if is_stored else _MAX_INFLATION)
    end = offset + entry.compress_size
    if magic != MAGIC or end > size or entry.file_size > max_size:
        raise DamagedFileError(f"the zip's directory is wrong about where {entry.filename} lies")
    if is_stored:
        return Member(entry.filename, source, start + offset, entry.file_size, entry.CRC), end
    inflated = Inflated(source, start + offset, entry.compress_size, entry.file_size, entry.CRC)
    return Member(entry.filename, inflated, 0, entry.file_size, entry.CRC), end


def read_member(member: Member, limit: int = limits.MAX_JSON_BYTES) -> bytes:
    if member.size > limit:
        raise TfdebugError(f"{member.source.path}: {member.name} is past the limit of {limit:,} bytes")
    with io.BufferedReader(SourceIO(member.source, member.offset, member.size)) as file:  # which makes no second copy
        return file.read(member.size)


class Inflated(Struct, frozen=True):
    """Deflated data, presented as its uncompressed bytes."""

    compressed: Source
    offset: int
    size: int
    inflated_size: int
    crc32: int
    """The checksum, or 0 if none was written.

    The read that reaches the end checks it, since that costs little beside inflating.
    """
    sequential: bool = True

    @property
    def path(self) -> str:
        return self.compressed.path

    def open(self) -> Stream:
        return _InflatingStream(self)


class _InflatingStream:
    """Inflates as it reads. A read before the current position starts again from the beginning."""

    def __init__(self, source: Inflated) -> None:
        self._source = source
        self._compressed = source.compressed.open()
        self._buffer = np.empty(min(_CHUNK_BYTES, source.size), np.uint8)
        self._rewind()

    def _rewind(self) -> None:
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self._consumed = self._position = self._crc32 = 0

    def read_into(self, offset: int, out: Bytes) -> None:
        if offset < self._position:
            self._rewind()
        while self._position < offset:
            self._inflate(min(offset - self._position, 4 * _CHUNK_BYTES))
        filled = 0
        while filled < len(out):
            data = self._inflate(len(out) - filled)
            out.data[filled : filled + len(data)] = data
            filled += len(data)

    def _inflate(self, max_size: int) -> bytes:
        pending: bytes | memoryview = self._inflater.unconsumed_tail
        if not pending and not self._inflater.eof:
            chunk = self._buffer[: self._source.size - self._consumed]
            self._compressed.read_into(self._source.offset + self._consumed, chunk)
            self._consumed += len(chunk)
            pending = chunk.data
        try:
            data = self._inflater.decompress(pending, max_size)
        except zlib.error as error:
            raise UnreadableDataError(self._source.path, f"its compressed data is corrupt ({error})") from error
        if not data and (not pending or self._inflater.eof):
            raise UnreadableDataError(self._source.path, "its compressed data ends early")
        self._position += len(data)
        self._crc32 = zlib.crc32(data, self._crc32)
        if self._position == self._source.inflated_size and self._source.crc32 not in (0, self._crc32):
            raise UnreadableDataError(self._source.path, "its compressed data fails its CRC")
        return data

    def close(self) -> None:
        self._compressed.close()
