"""Reads a stored tensor a few rows at a time."""

import threading
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.reader import Reader
from tfdebug.loaders.tensor import Tensor

_BAND_BYTES = 2**22
"""A few rows of a transposed tensor cost a read for each column, so up to this much is fetched and kept."""

_READS_AHEAD = 64
"""Keeps a band of scales as small beside its band of codes as the scales themselves are."""

_KEPT_BYTES = 3 * _BAND_BYTES
"""Enough for the payloads and scales of both sides of a comparison."""
_KEPT_BANDS = 8


class _Band(Struct):
    tensor: Tensor
    start: int
    rows: NDArray[Any]


class _Recent(threading.local):
    """Kept by thread and not by stream, because a thread leaves many streams open."""

    def __init__(self) -> None:
        self.bands: dict[tuple[Reader, int], _Band] = {}


_recent = _Recent()


def read_rows(reader: Reader, tensor: Tensor, width: int, start: int, stop: int) -> NDArray[Any]:
    """Rows of `width` stored elements, not to be written to. What lies past the tensor's end reads as zero."""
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
