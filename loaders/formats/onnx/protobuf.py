"""Just enough of protobuf's wire format to find where a message's fields lie, without reading the large ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.io.cursor import Cursor
from tfdebug.loaders.io.sources import Bytes, File, UnreadableDataError
from tfdebug.loaders.tensors.decoded import Decode
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

MAX_FIELDS = 20_000_000
"""The limit on a file's fields. A node takes about ten, and the largest graphs have some 100,000 nodes."""

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10
_PAGE_BYTES = 2**16


class Span(Struct, frozen=True, gc=False):
    """The bytes of a message, a string, a packed list or a number of fixed width."""

    start: int
    size: int


class Wire(Cursor):
    """A cursor that reads protobuf fields."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._fields = 0

    def fields(self, message: Span) -> Iterator[tuple[int, int | Span]]:
        """Yields each field's number and value. The caller may read elsewhere between two of them."""
        position, end = message.start, message.start + message.size
        while position < end:
            self._fields += 1
            if self._fields > MAX_FIELDS:
                raise TfdebugError(f"{self.file.path}: past the limit of {MAX_FIELDS:,} protobuf fields")
            self.position = position
            number, kind = divmod(self._varint(), 8)
            if number == 0 or kind not in (_VARINT, _DELIMITED, *_FIXED_SIZES):
                raise DamagedFileError(f"there is no protobuf field at byte {position:,}")
            value: int | Span = self._varint() if kind == _VARINT else self._span(kind, message)
            if self.position > end:
                raise DamagedFileError(f"the field at byte {position:,} runs past the end of its message")
            position = self.position
            yield number, value

    def text(self, span: Span) -> str:
        self.position = span.start
        return self.name(span.size)

    def content(self, span: Span) -> bytes:
        self.position = span.start
        return self.take(span.size)

    def integers(self, value: int | Span) -> Iterator[int]:
        """Yields the numbers of a repeated field, which comes a number at a time, or packed."""
        if isinstance(value, int):
            yield value
            return
        self.position = value.start
        while self.position < value.start + value.size:
            yield self._varint()

    def _span(self, kind: int, message: Span) -> Span:
        size = _FIXED_SIZES.get(kind) or self._varint()
        span = Span(self.position, size)
        if message.size == self.file.size:  # only the outermost message can show that the file was cut short
            self.skip(size)
        else:
            self.position += size
        return span

    def _varint(self) -> int:
        value = 0
        for place in range(_MAX_VARINT_BYTES):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return value
        raise DamagedFileError(f"the number before byte {self.position:,} has no end")


class Varints(Struct, frozen=True):
    """Decodes a packed list of integers, each of which ends with its first byte under 128."""

    packed: Tensor
    """The list, as bytes."""
    count: int
    unit: int = 1

    def open(self, reader: Reader) -> Decode:
        size = self.packed.count
        pages = (reader.read(self.packed, at, min(at + _PAGE_BYTES, size)) for at in range(0, size, _PAGE_BYTES))
        ended_before = np.cumsum([0, *(np.count_nonzero(page < 0x80) for page in pages)])

        def decode(first: int, stop: int) -> NDArray[Any]:
            if ended_before[-1] != self.count:
                raise self._damage(f"there are {ended_before[-1]:,} values, but the shape calls for {self.count:,}")
            # From the page where the number before `first` ends, so that `first` itself is whole.
            low = max(int(np.searchsorted(ended_before, first)) - 1, 0)
            high = int(np.searchsorted(ended_before, stop))
            if (high - low - 2) * _PAGE_BYTES > (stop - first) * _MAX_VARINT_BYTES:
                raise self._damage("a number has no end")
            data = reader.read(self.packed, low * _PAGE_BYTES, min(high * _PAGE_BYTES, size))
            bounds = np.concatenate([[0], np.flatnonzero(data < 0x80) + 1])
            return self._values(data, bounds[first - ended_before[low] : stop - ended_before[low] + 1])

        return decode

    def _values(self, data: Bytes, bounds: NDArray[Any]) -> NDArray[np.uint64]:
        starts, lengths = bounds[:-1], np.diff(bounds)
        if (longest := int(lengths.max())) > _MAX_VARINT_BYTES:
            raise self._damage("a number has no end")
        values = np.zeros(len(starts), np.uint64)
        for place in range(longest):
            reaching = lengths > place
            values[reaching] |= (data[starts[reaching] + place] & 0x7F).astype(np.uint64) << np.uint64(7 * place)
        return values

    def _damage(self, detail: str) -> UnreadableDataError:
        return UnreadableDataError(self.packed.path, detail)
