"""The ways in which codes, scales and zero points are stored. Each presents rows of float32."""

import threading
from functools import cache, lru_cache
from typing import Any, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.tensors.dtypes import DTYPES, DType, value_table
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_BAND_BYTES = 2**22
"""How much of a transposed tensor is fetched and kept, since even a few rows cost a read for each column."""

_READS_AHEAD = 64
"""How many reads a band may cover, so that a band of scales stays as small beside its codes' as the scales are."""

_KEPT_BYTES = 3 * _BAND_BYTES
"""How much a thread keeps: enough for the payloads and scales of both sides of a comparison."""
_KEPT_BANDS = 8

Float32s = NDArray[np.float32]
Levels = tuple[float, ...]
"""The value of each code."""

E2M1: Levels = tuple(value_table(DTYPES["float4_e2m1fn"]).tolist())
INT4: Levels = (*range(8), *range(-8, 0))
"""Four bits in two's complement."""

_SWIZZLED_ROWS, _SWIZZLED_COLUMNS = 128, 4


class _Band(Struct):
    tensor: Tensor
    start: int
    rows: NDArray[Any]


class _Recent(threading.local):
    """The bands that this thread read last. They are not kept by stream, because a thread leaves many streams open."""

    def __init__(self) -> None:
        self.bands: dict[tuple[Reader, int], _Band] = {}


_recent = _Recent()


def read_rows(reader: Reader, tensor: Tensor, width: int, start: int, stop: int) -> NDArray[Any]:
    """Returns rows of `width` stored elements, not to be written to. What lies past the tensor's end reads as zero."""
    if tensor.plain_box:
        return _read(reader, tensor, width, start, stop)
    bands, key = _recent.bands, (reader, id(tensor))
    band = bands.pop(key, None)
    if band is None or start < band.start or stop > band.start + len(band.rows):
        height = min(_READS_AHEAD * (stop - start), _BAND_BYTES // (width * tensor.dtype.itemsize))
        ahead = min(start + height, tensor.count // width)
        band = _Band(tensor, start, _read(reader, tensor, width, start, max(stop, ahead)))
    bands[key] = band
    while len(bands) > _KEPT_BANDS or sum(each.rows.nbytes for each in bands.values()) > _KEPT_BYTES:
        del bands[next(iter(bands))]
    return band.rows[start - band.start : stop - band.start]


def _read(reader: Reader, tensor: Tensor, width: int, start: int, stop: int) -> NDArray[Any]:
    rows = np.empty((stop - start) * width, tensor.dtype.storage)
    present = min(len(rows), tensor.count - start * width)
    reader.read_into(tensor, start * width, rows[:present].view(np.uint8))
    rows[present:] = 0
    return rows.reshape(-1, width)


def integers(bits: int, lowest: int = 0) -> Levels:
    """Returns the levels of integer codes of this many bits."""
    return tuple(range(lowest, lowest + 2**bits))


class Matrix(Protocol):
    """Stored codes, scales or zero points, read as rows of float32."""

    @property
    def tensor(self) -> Tensor:
        """The tensor that stores it."""

    def rows(self, reader: Reader, start: int, stop: int) -> Float32s:
        """Returns these rows in a new array, which the caller may overwrite."""


class Plain(Struct, frozen=True):
    """A matrix with one value in each stored element."""

    tensor: Tensor
    width: int

    def rows(self, reader: Reader, start: int, stop: int) -> Float32s:
        return _as_float32(read_rows(reader, self.tensor, self.width, start, stop), self.tensor.dtype)


class Swizzled(Struct, frozen=True):
    """A matrix of scales in the order that cuBLAS takes: padded tiles of 128 × 4, with their rows interleaved."""

    tensor: Tensor
    width: int

    def stored_count(self, rows: int) -> int:
        """Returns how many elements this many rows take, with their padding."""
        return (rows + -rows % _SWIZZLED_ROWS) * (self.width + -self.width % _SWIZZLED_COLUMNS)

    def rows(self, reader: Reader, start: int, stop: int) -> Float32s:
        first, last = start // _SWIZZLED_ROWS, -(-stop // _SWIZZLED_ROWS)
        stored = read_rows(reader, self.tensor, self.stored_count(1), first, last)
        tiles = stored.reshape(last - first, -1, _SWIZZLED_ROWS // 4, 4, _SWIZZLED_COLUMNS)
        band, within = np.divmod(np.arange(start, stop), _SWIZZLED_ROWS)
        quarter, row = np.divmod(within, _SWIZZLED_ROWS // 4)
        chosen = tiles[band - first, :, row, quarter].reshape(stop - start, -1)
        return _as_float32(chosen[:, : self.width], self.tensor.dtype)


class PackedAcross(Struct, frozen=True):
    """A matrix whose rows are runs of codes, lowest bit first, each padded to a whole number of stored elements."""

    tensor: Tensor
    width: int
    levels: Levels
    high_first: bool = False
    """Whether a byte's first code lies in its high bits instead."""

    def rows(self, reader: Reader, start: int, stop: int) -> Float32s:
        bits = _bits_of(self.levels)
        stored_width = -(-self.width * bits // (8 * self.tensor.dtype.itemsize))
        packed = read_rows(reader, self.tensor, stored_width, start, stop).view(np.uint8)
        if 8 % bits:
            codes = _unpack_down(packed.T, np.arange(self.width) * bits, bits).T
            return np.array(self.levels, np.float32).take(codes)
        values = _byte_table(self.levels, self.high_first).take(packed, axis=0)
        return values.reshape(len(packed), -1)[:, : self.width]


class PackedDown(Struct, frozen=True):
    """A matrix whose columns are runs of codes, lowest bit first."""

    tensor: Tensor
    levels: Levels
    order: tuple[int, ...] = (0,)
    """Where each of a word's rows lies within it, if they are shuffled."""
    added: int = 0
    """What is added to each word before it is unpacked."""

    def rows(self, reader: Reader, start: int, stop: int) -> Float32s:
        bits, size = _bits_of(self.levels), self.tensor.dtype.itemsize
        group, within = np.divmod(np.arange(start, stop), len(self.order))
        places = (group * len(self.order) + np.take(self.order, within)) * bits
        first, last = int(places.min()) // (8 * size), (int(places.max()) + bits - 1) // (8 * size)
        words = read_rows(reader, self.tensor, self.tensor.shape[-1], first, last + 1).view(f"u{size}")
        codes = _unpack_down(words + self.added if self.added else words, places - first * 8 * size, bits)
        return np.array(self.levels, np.float32).take(codes)


def _as_float32(stored: NDArray[Any], dtype: DType) -> Float32s:
    return _float32_table(dtype).take(stored) if dtype.minifloat else stored.astype(np.float32)


def _bits_of(levels: Levels) -> int:
    return len(levels).bit_length() - 1


def _unpack_down(words: NDArray[Any], places: NDArray[Any], bits: int) -> NDArray[Any]:
    """Returns, for each place, a row of the codes that start at that bit of each column."""
    word_bits = 8 * words.itemsize
    index, shift = np.divmod(places, word_bits)
    shift = shift.astype(words.dtype)[:, None]
    codes: NDArray[Any] = words[index] >> shift
    straddling = np.flatnonzero(shift + bits > word_bits)
    codes[straddling] |= words[index[straddling] + 1] << (word_bits - shift[straddling])
    codes &= 2**bits - 1
    return codes


@lru_cache(maxsize=16)
def _byte_table(levels: Levels, high_first: bool) -> Float32s:
    """Returns, for each byte, the values of the codes in it."""
    shifts = np.arange(0, 8, _bits_of(levels))[:: -1 if high_first else 1]
    return np.array(levels, np.float32)[(np.arange(256)[:, None] >> shifts) % len(levels)]


@cache
def _float32_table(dtype: DType) -> Float32s:
    return value_table(dtype).astype(np.float32)
