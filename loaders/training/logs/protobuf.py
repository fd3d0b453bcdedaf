"""Walks the fields of a protobuf message that is held in memory."""

from collections.abc import Iterator

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5

_MAX_VARINT_BYTES = 10


def fields(
    data: bytes, message: slice | None = None, mask: bytearray | None = None
) -> Iterator[tuple[int, int, slice]]:
    """Yields the number, the wire type and the place of each field in `data`, or in its part `message`.

    Sets in `mask` the bits that decided them. Raises ValueError for what is no protobuf.
    """
    position, stop = (0, len(data)) if message is None else (message.start, message.stop)
    while position < stop:
        key, start = data[position], position + 1
        if key >= 0x80:  # Most keys and sizes take one byte, and a call for each doubles the time.
            key, start = varint(data, position)
        kind = key & 7
        if kind == BYTES:
            if start < stop and (size := data[start]) < 0x80:
                start += 1
            else:
                size, start = varint(data, start)
        elif kind == VARINT:
            size = varint(data, start)[1] - start
            if mask is not None:
                mask[start : start + size] = b"\x80" * size
        elif kind in (FIXED32, FIXED64):
            size = 4 if kind == FIXED32 else 8
        else:
            raise ValueError("an unknown wire type")
        if mask is not None:
            mask[position:start] = b"\xff" * (start - position)
        position = start + size
        if position > stop:
            raise ValueError("a field runs past its message")
        yield key >> 3, kind, slice(start, position)


def varint(data: bytes, start: int) -> tuple[int, int]:
    """Returns the varint at `start`, and the position after it."""
    value = shift = 0
    for byte in data[start : start + _MAX_VARINT_BYTES]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, start + shift // 7
    raise ValueError("a number has no end")
