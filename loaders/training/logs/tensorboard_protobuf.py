"""Where the step, the time and the scalars lie within a TensorBoard event."""

from collections.abc import Iterator

from msgspec import Struct, field

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 9: "<i8", 19: "<f2"}
_TENSOR_CONTENT, _FLOAT_VAL, _DOUBLE_VAL = 4, 5, 6


class Scalar(Struct, frozen=True):
    """Where one scalar's tag and value lie in an event."""

    tag: slice
    value: slice
    dtype: str


class Layout(Struct):
    """Where the fields of an event lie.

    Events of one length that agree in the bits of `mask` have the same layout, and so are decoded together.
    """

    mask: bytearray
    time: slice | None = None
    step: slice | None = None
    scalars: list[Scalar] = field(default_factory=list)


def layout_of(event: bytes) -> Layout:
    """Parses an event for its layout. Raises ValueError for what is no protobuf."""
    layout = Layout(bytearray(len(event)))
    for number, kind, span in _fields(event, slice(0, len(event)), layout.mask):
        if (number, kind) == (1, _FIXED64):
            layout.time = span
        elif (number, kind) == (2, _VARINT):
            layout.step = span
        elif (number, kind) == (5, _BYTES):
            values = [value for *key, value in _fields(event, span, layout.mask) if key == [1, _BYTES]]
            layout.scalars += filter(None, (_scalar(event, value, layout.mask) for value in values))
    return layout


def _scalar(event: bytes, value: slice, mask: bytearray) -> Scalar | None:
    fields = {(number, kind): span for number, kind, span in _fields(event, value, mask)}
    if (tag := fields.get((1, _BYTES))) is None:
        return None
    if simple_value := fields.get((2, _FIXED32)):
        return Scalar(tag, simple_value, "<f4")
    if (tensor := fields.get((8, _BYTES))) is None:
        return None
    dtype, data = None, []
    for number, kind, span in _fields(event, tensor, mask):
        if (number, kind) == (1, _VARINT):
            dtype = _DTYPES.get(event[span.start])
            mask[span.start] = 0xFF
        elif number in (_TENSOR_CONTENT, _FLOAT_VAL, _DOUBLE_VAL):
            data.append(span)
    if dtype is None or len(data) != 1 or data[0].stop - data[0].start != int(dtype[-1]):
        return None
    return Scalar(tag, data[0], dtype)


def _fields(event: bytes, message: slice, mask: bytearray) -> Iterator[tuple[int, int, slice]]:
    """Yields each field's number, wire type and content. Sets in `mask` the bits that decided them."""
    position = message.start
    while position < message.stop:
        key, start = _varint(event, position)
        kind = key & 7
        if kind == _BYTES:
            size, start = _varint(event, start)
        elif kind == _VARINT:
            size = _varint(event, start)[1] - start
            mask[start : start + size] = b"\x80" * size
        elif kind in (_FIXED32, _FIXED64):
            size = 4 if kind == _FIXED32 else 8
        else:
            raise ValueError("an unknown wire type")
        mask[position:start] = b"\xff" * (start - position)
        position = start + size
        if position > message.stop:
            raise ValueError("a field runs past its message")
        yield key >> 3, kind, slice(start, position)


def _varint(event: bytes, start: int) -> tuple[int, int]:
    """Returns the varint at `start`, and the position after it."""
    value = 0
    for index, byte in enumerate(event[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("a number has no end")
