"""The records of a `.wandb` file.

The file is a LevelDB log: blocks of 32 KiB, each filled with chunks that have a checksum. A record is one chunk, or
several if it crosses a block's end.
"""

import os
import re
import struct
from collections.abc import Iterator
from zlib import crc32

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.training.logs.trackers.signatures import WANDB_MAGIC

BLOCK = 2**15

MAX_RECORD_BYTES = 2**26
"""The size of a record, which is held in memory. A step with a histogram of each of 1,000 tensors takes 2 MB."""

_FILE_HEADER = WANDB_MAGIC + b"\0"  # The last byte is the format's version.
_CHUNK_HEADER = struct.Struct("<IHB")
_FULL, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_LOST = 0
"""The type that stands for bytes in which no sound chunk starts."""
_CHUNK_TYPE = re.compile(rb"[\x01-\x04]")


class Records:
    """Iterates over a file's sound records, and keeps account of the rest."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._is_cut = False
        self._lost_bytes = 0
        self._first_loss: int | None = None
        self._oversized = 0

    def __iter__(self) -> Iterator[bytes]:
        started: bytearray | None = None
        for kind, offset, data in self._chunks():
            if started is not None and kind not in (_MIDDLE, _LAST):
                self._lose(offset, len(started))
                started = None
            if kind == _FULL:
                yield data
            elif kind == _FIRST:
                started = bytearray(data)
            elif started is None:
                self._lose(offset, len(data))
            else:
                if len(started) <= MAX_RECORD_BYTES:
                    started += data
                if kind == _LAST:
                    if len(started) <= MAX_RECORD_BYTES:
                        yield bytes(started)
                    else:
                        self._oversized += 1
                    started = None
        self._is_cut |= started is not None

    @property
    def remarks(self) -> list[str]:
        name = os.path.basename(self.file.path)
        return [f"The last record of {name} is cut off, and was skipped."] if self._is_cut else []

    @property
    def unread(self) -> list[str]:
        """Why records were lost, as phrases without the file's name."""
        reasons = []
        if self._first_loss is not None:
            place = f"from byte {self._first_loss:,} on"
            reasons.append(f"{self._lost_bytes:,} bytes of records were lost to failed checksums, {place}")
        if self._oversized:
            reasons.append(f"records are past the limit of {MAX_RECORD_BYTES:,} bytes: {self._oversized:,}")
        return reasons

    def _lose(self, offset: int, size: int) -> None:
        self._lost_bytes += size
        if self._first_loss is None:
            self._first_loss = offset

    def _chunks(self) -> Iterator[tuple[int, int, bytes]]:
        """Yields each chunk's type, offset and content. A bad one costs the rest of its block."""
        unpack, header_size = _CHUNK_HEADER.unpack_from, _CHUNK_HEADER.size
        with fs.open_binary(self.file.path) as stream:
            for offset in range(0, self.file.size, BLOCK):
                block = stream.read(min(BLOCK, self.file.size - offset))
                position = 0 if offset else self._check_header(block)
                while position + header_size <= len(block):
                    checksum, length, kind = unpack(block, position)
                    start = position + header_size
                    end = start + length
                    if end > len(block) or crc32(block[start - 1 : end]) != checksum or not _FULL <= kind <= _LAST:
                        # A damaged length may also point past the file's end, but then sound chunks follow it.
                        if len(block) < end <= BLOCK and not _holds_a_chunk(block, position):
                            self._is_cut = True
                        else:
                            yield _LOST, offset + position, block[position:]
                        break
                    yield kind, offset + position, block[start:end]
                    position = end
                else:
                    self._is_cut |= position < len(block) < BLOCK

    def _check_header(self, block: bytes) -> int:
        """Returns where the first chunk starts."""
        header = block[: len(_FILE_HEADER)]
        if _FILE_HEADER.startswith(header):
            return len(header)
        if header.startswith(WANDB_MAGIC):
            raise TfdebugError(
                f"{self.file.path}: this is version {header[-1]} of W&B's format, and tfdebug reads only version 0"
            )
        if header.startswith(b"version"):
            raise TfdebugError(f"{self.file.path}: a Git LFS pointer, and not the file; run `git lfs pull`")
        raise TfdebugError(f"{self.file.path} is damaged: it does not start with W&B's header")


def _holds_a_chunk(block: bytes, position: int) -> bool:
    """Whether a sound chunk starts after `position`, or the one there is sound but for its length."""
    type_place = _CHUNK_HEADER.size - 1
    if crc32(block[position + type_place :]) == _CHUNK_HEADER.unpack_from(block, position)[0]:
        return True
    for found in _CHUNK_TYPE.finditer(block, position + _CHUNK_HEADER.size):
        checksum, length, _ = _CHUNK_HEADER.unpack_from(block, found.start() - type_place)
        if found.end() + length <= len(block) and crc32(block[found.start() : found.end() + length]) == checksum:
            return True
    return False
