"""Tensors whose values are computed as they are read: dequantized, decompressed by a library, or made dense."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.io.sources import Bytes, Stream
from tfdebug.loaders.tensors.dtypes import DTYPES, DType
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Box, Shape, Tensor

Decode = Callable[[int, int], NDArray[Any]]
"""A function that returns the elements, in C order, of the units from a start up to a stop."""


class Decoder(Protocol):
    """Describes how to compute a tensor's values. It is picklable, and holds descriptors only."""

    @property
    def unit(self) -> int:
        """How many consecutive elements decode together: a row, a block, or 1."""

    def open(self, reader: Reader) -> Decode:
        """Returns the decoding function for one thread. `reader` is the decoder's own, for the stored parts."""


class Decoded(Struct, frozen=True, eq=False):
    """A source whose bytes a `Decoder` computes."""

    decoder: Decoder
    dtype: DType
    path: str
    sequential: bool = False

    def open(self) -> Stream:
        return _DecodingStream(self)


class _DecodingStream:
    def __init__(self, source: Decoded) -> None:
        self._source, self._reader = source, Reader()
        self._decode = source.decoder.open(self._reader)

    def read_into(self, offset: int, out: Bytes) -> None:
        elements = out.view(self._source.dtype.storage)
        unit = self._source.decoder.unit
        first, skipped = divmod(offset // elements.itemsize, unit)
        if len(elements):
            with np.errstate(all="ignore"):  # a bad scale is for the rules to report
                units = (skipped + len(elements) + unit - 1) // unit
                values = self._decode(first, first + units)
                elements[:] = values.reshape(-1)[skipped : skipped + len(elements)]

    def close(self) -> None:
        self._reader.close()


def decoded_tensor(
    name: str, shape: Shape, decoder: Decoder, path: str, encoding: str | None, dtype: DType = DTYPES["float32"]
) -> Tensor:
    """Returns a tensor whose values `decoder` computes. `encoding` names a quantization, for the report."""
    box = Box(Decoded(decoder, dtype, path), 0, shape)
    return Tensor(name, dtype, shape, (box,), path, encoding=encoding)
