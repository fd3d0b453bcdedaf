"""Presents a chunked HDF5 dataset as its elements in C order.

Chunks that start at the same index of the first axis form a band, and each band is decoded once. Deflate and shuffle,
which nearly all files use, are undone here, so that threads do not queue for the library.
"""

import threading
import weakref
import zlib
from collections import deque
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.errors import DamagedFileError
from tfdebug.loaders.formats.hdf5.listing import Container, Dataset, as_text
from tfdebug.loaders.io.scratch import Scratch
from tfdebug.loaders.io.sources import Bytes, Stream, UnreadableDataError
from tfdebug.loaders.tensors.dtypes import DType
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Box, Shape, Tensor, c_strides

MAX_CHUNK_BYTES = 2**27
"""The limit on a chunk that must be decoded in one piece, which a plain or only deflated one need not be.

h5py's own choice stays within 1 MiB.
"""

_WINDOW_BYTES = 2**24  # a larger band goes through a temporary file
_WINDOWS_PER_THREAD = 3  # a merge is checked against its base and its adapter
_PIECE_BYTES = 2**20
_DEFLATE, _SHUFFLE = 1, 2
_STREAMED = ((), (_DEFLATE,))
_DECODED_HERE = (*_STREAMED, (_SHUFFLE,), (_SHUFFLE, _DEFLATE))


class Chunked(Struct, frozen=True, eq=False):
    """A source of the decoded bytes of a chunked dataset."""

    container: Container
    dataset: Dataset
    dtype: DType
    sequential: bool = True

    @property
    def path(self) -> str:
        return self.container.source.path

    @property
    def chunk_bytes(self) -> int:
        return prod(self.dataset.chunk_shape) * self.dtype.itemsize

    @property
    def is_past_limit(self) -> bool:
        is_streamed = self.dataset.filters in _STREAMED and self.dataset.is_located
        return self.chunk_bytes > MAX_CHUNK_BYTES and not is_streamed

    def table(self) -> NDArray[np.uint64]:
        """Returns the rows of `Dataset.chunks`, in the order of the first axis."""
        rows = np.frombuffer(self.dataset.chunks, np.uint64).reshape(-1, len(self.dataset.shape) + 3)
        return rows[np.argsort(rows[:, 0], kind="stable")]

    def is_sound(self) -> bool:
        """Whether each chunk lies within the file, and has a place of its own in the dataset."""
        shape, chunk_shape, size = self.dataset.shape, self.dataset.chunk_shape, self.container.size
        if not shape or len(chunk_shape) != len(shape) or 0 in chunk_shape:
            return False
        table = self.table()
        origins, addresses, sizes = table[:, :-3], table[:, -3], table[:, -2]
        in_file = (addresses <= size) & (sizes <= size) & (addresses + sizes <= size)
        on_grid = (origins < np.array(shape, np.uint64)) & (origins % np.array(chunk_shape, np.uint64) == 0)
        return bool(in_file.all() and on_grid.all()) and len(np.unique(origins, axis=0)) == len(origins)

    def open(self) -> Stream:
        return _ChunkStream(self)


class _Recent(threading.local):
    """The streams that this thread read last. A reader keeps many open, and only these may keep their windows."""

    def __init__(self) -> None:
        self.streams: deque[weakref.ref[_ChunkStream]] = deque()

    def add(self, stream: "_ChunkStream") -> None:
        if (reference := weakref.ref(stream)) not in self.streams:
            self.streams.append(reference)
        if len(self.streams) > _WINDOWS_PER_THREAD and (oldest := self.streams.popleft()()):
            oldest.forget()


_recent = _Recent()


class _ChunkStream:
    def __init__(self, source: Chunked) -> None:
        self._source, self._dataset = source, source.dataset
        self._file = source.container.source.open()
        self._table = source.table()
        self._first_indices = self._table[:, 0].astype(np.int64)
        self._element = np.dtype(source.dtype.storage)
        self._row_bytes = prod(self._dataset.shape[1:]) * self._element.itemsize
        self.forget()

    def forget(self) -> None:
        """Frees the decoded window and the temporary file."""
        self._window_start, self._window = 0, np.empty(0, np.uint8)
        self._spilled: tuple[int, Tensor] | None = None

    def read_into(self, offset: int, out: Bytes) -> None:
        while len(out):
            if not 0 <= offset - self._window_start < len(self._window):
                self._window = np.empty(0, np.uint8)
                self._window_start, self._window = self._window_at(offset)
                _recent.add(self)
            part = self._window[offset - self._window_start :][: len(out)]
            out[: len(part)] = part
            offset, out = offset + len(part), out[len(part) :]
        if offset == self._row_bytes * self._dataset.shape[0]:
            self.forget()

    def close(self) -> None:
        self.forget()
        self._file.close()

    def _window_at(self, offset: int) -> tuple[int, Bytes]:
        """Decodes a window of bytes that includes this offset, and returns its start and the bytes."""
        height = self._dataset.chunk_shape[0]
        top = offset // self._row_bytes // height * height
        shape = (min(height, self._dataset.shape[0] - top), *self._dataset.shape[1:])
        start, size = top * self._row_bytes, shape[0] * self._row_bytes
        chunks = self._table[slice(*self._first_indices.searchsorted([top, top + 1]))]
        if max(size, self._source.chunk_bytes) <= _WINDOW_BYTES:
            window = np.empty(size, np.uint8)
            band = window.view(self._element).reshape(shape)
            for *origin, address, stored_size, skipped in chunks.tolist():
                pieces = list(self._decode(origin, address, stored_size, skipped))
                data = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
                extent = self._extent(origin)
                place = [slice(at, at + length) for at, length in zip(origin, extent, strict=True)]
                values = data.view(self._element).reshape(self._dataset.chunk_shape)
                band[:, *place[1:]] = values[*map(slice, extent)]
            return start, window
        within = (offset - start) // _WINDOW_BYTES * _WINDOW_BYTES
        window = np.empty(min(_WINDOW_BYTES, size - within), np.uint8)
        if self._spilled is None or self._spilled[0] != top:
            self._spilled = top, self._spill(chunks, shape)
        with Reader() as reader:
            reader.read_into(self._spilled[1], within // self._element.itemsize, window)
        return start + within, window

    def _extent(self, origin: list[int]) -> Shape:
        """Returns the shape of the part of a chunk that lies within the dataset. One at an edge is stored whole."""
        axes = zip(origin, self._dataset.chunk_shape, self._dataset.shape, strict=True)
        return tuple(min(length, size - at) for at, length, size in axes)

    def _spill(self, chunks: NDArray[np.uint64], shape: Shape) -> Tensor:
        """Decodes a band into a temporary file, and returns it as a tensor whose boxes are its chunks."""
        scratch = Scratch(self._source.path)
        strides = c_strides(self._dataset.chunk_shape)
        boxes = []
        for *origin, address, stored_size, skipped in chunks.tolist():
            boxes.append(Box(scratch, scratch.size, self._extent(origin), (0, *origin[1:]), strides))
            for piece in self._decode(origin, address, stored_size, skipped):
                scratch.append(piece)
        return Tensor("", self._source.dtype, shape, tuple(boxes), self._source.path)

    def _decode(self, origin: list[int], address: int, size: int, skipped: int) -> Iterator[Bytes]:
        """Yields the decoded bytes of one whole chunk, in pieces."""
        if self._dataset.filters not in _DECODED_HERE or not self._dataset.is_located:
            yield self._from_library(origin)
            return
        filters = [number for bit, number in enumerate(self._dataset.filters) if not skipped >> bit & 1]
        pieces = self._stored(address, size)
        pieces = self._counted(self._inflated(pieces) if _DEFLATE in filters else pieces)
        if _SHUFFLE not in filters:
            yield from pieces
            return
        planes = np.concatenate(list(pieces)).reshape(self._element.itemsize, -1)
        elements = np.empty(planes.shape[::-1], np.uint8)
        for byte, plane in enumerate(planes):  # several times faster than copying the transpose
            elements[:, byte] = plane
        yield elements.reshape(-1)

    def _stored(self, address: int, size: int) -> Iterator[Bytes]:
        for at in range(0, size, _PIECE_BYTES):
            piece = np.empty(min(_PIECE_BYTES, size - at), np.uint8)
            self._file.read_into(self._source.container.start + address + at, piece)
            yield piece

    def _inflated(self, pieces: Iterator[Bytes]) -> Iterator[Bytes]:
        inflater = zlib.decompressobj()
        try:
            for piece in pieces:
                pending: Any = piece.data
                while not inflater.eof and (data := inflater.decompress(pending, _PIECE_BYTES)):
                    yield np.frombuffer(data, np.uint8)
                    pending = inflater.unconsumed_tail
        except zlib.error as error:
            raise self._damage(f"is corrupt ({error})") from error
        if not inflater.eof:
            raise self._damage("ends early")

    def _counted(self, pieces: Iterator[Bytes]) -> Iterator[Bytes]:
        """Passes the pieces on, and raises unless they add up to one chunk."""
        left = self._source.chunk_bytes
        for piece in pieces:
            left -= len(piece)
            if left < 0:
                break
            yield piece
        if left:
            raise self._damage("has the wrong size")

    def _from_library(self, origin: list[int]) -> Bytes:
        extent = self._extent(origin)
        try:
            data = self._source.container.ask("read_block", self._dataset.key, tuple(origin), extent, returns=bytes)
        except DamagedFileError as error:
            raise self._damage(f"is corrupt: {error}") from error
        chunk = np.zeros(self._dataset.chunk_shape, self._element)
        chunk[*map(slice, extent)] = np.frombuffer(data, self._element).reshape(extent)
        return chunk.reshape(-1).view(np.uint8)

    def _damage(self, state: str) -> UnreadableDataError:
        return UnreadableDataError(self._source.path, f"a chunk of {as_text(self._dataset.key)} {state}")
