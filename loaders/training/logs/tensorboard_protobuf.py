"""Where the step, the time and the scalars lie within a TensorBoard event."""

from msgspec import Struct, field

from tfdebug.loaders.training.logs.protobuf import BYTES, FIXED32, FIXED64, VARINT, fields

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
    for number, kind, span in fields(event, slice(0, len(event)), layout.mask):
        if (number, kind) == (1, FIXED64):
            layout.time = span
        elif (number, kind) == (2, VARINT):
            layout.step = span
        elif (number, kind) == (5, BYTES):
            values = [value for *key, value in fields(event, span, layout.mask) if key == [1, BYTES]]
            layout.scalars += filter(None, (_scalar(event, value, layout.mask) for value in values))
    return layout


def _scalar(event: bytes, value: slice, mask: bytearray) -> Scalar | None:
    spans = {(number, kind): span for number, kind, span in fields(event, value, mask)}
    if (tag := spans.get((1, BYTES))) is None:
        return None
    if simple_value := spans.get((2, FIXED32)):
        return Scalar(tag, simple_value, "<f4")
    if (tensor := spans.get((8, BYTES))) is None:
        return None
    dtype, data = None, []
    for number, kind, span in fields(event, tensor, mask):
        if (number, kind) == (1, VARINT):
            dtype = _DTYPES.get(event[span.start])
            mask[span.start] = 0xFF
        elif number in (_TENSOR_CONTENT, _FLOAT_VAL, _DOUBLE_VAL):
            data.append(span)
    if dtype is None or len(data) != 1 or data[0].stop - data[0].start != int(dtype[-1]):
        return None
    return Scalar(tag, data[0], dtype)
