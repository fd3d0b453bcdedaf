"""Transposes, slices and joins of tensors, as descriptors. Nothing is read until a view is."""

from collections.abc import Sequence

from msgspec import Struct, structs

from tfdebug.loaders.io.sources import Bytes, Stream
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Box, Shape, Tensor, c_strides, strides_unless_c_order


class InOrder(Struct, frozen=True, eq=False):
    """A tensor of any layout, presented as its elements' bytes in C order."""

    tensor: Tensor

    @property
    def path(self) -> str:
        return self.tensor.path

    @property
    def sequential(self) -> bool:
        return any(box.source.sequential for box in self.tensor.boxes)

    def open(self) -> Stream:
        return _InOrderStream(self.tensor)


class _InOrderStream:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._reader = Reader()

    def read_into(self, offset: int, out: Bytes) -> None:
        self._reader.read_into(self._tensor, offset // self._tensor.dtype.itemsize, out)

    def close(self) -> None:
        self._reader.close()


def _whole_box(tensor: Tensor) -> Box:
    if len(tensor.boxes) == 1 and tensor.boxes[0].shape == tensor.shape:
        return tensor.boxes[0]
    return Box(InOrder(tensor), 0, tensor.shape)


def _with_box(tensor: Tensor, box: Box, shape: Shape, strides: Shape, skipped: int = 0) -> Tensor:
    offset = box.offset + skipped * tensor.dtype.itemsize
    box = structs.replace(box, offset=offset, shape=shape, strides=strides_unless_c_order(shape, strides))
    return structs.replace(tensor, shape=shape, boxes=(box,))


def transposed(tensor: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Returns a view with its axes permuted, as `numpy.transpose` does."""
    box = _whole_box(tensor)
    order = range(len(tensor.shape))[::-1] if axes is None else axes
    strides = box.strides or c_strides(box.shape)
    return _with_box(tensor, box, tuple(box.shape[axis] for axis in order), tuple(strides[axis] for axis in order))


def reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    """Returns a view of the same elements, in C order, with another shape."""
    return _with_box(tensor, tensor.plain_box or Box(InOrder(tensor), 0, shape), shape, c_strides(shape))


def window(tensor: Tensor, shape: Shape, origin: Shape | None = None) -> Tensor:
    """Returns a view of the rectangle of this shape at `origin`, or at the corner."""
    box = _whole_box(tensor)
    strides = box.strides or c_strides(box.shape)
    skipped = sum(start * stride for start, stride in zip(origin or (), strides, strict=False))
    return _with_box(tensor, box, shape, strides, skipped)


def concatenated(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Returns a view that joins parts of one dtype, as `numpy.concatenate` does."""
    boxes, length = [], 0
    for part in parts:
        origin = tuple(length if each == axis else 0 for each in range(len(part.shape)))
        boxes.append(structs.replace(_whole_box(part), origin=origin))
        length += part.shape[axis]
    shape = tuple(length if each == axis else size for each, size in enumerate(parts[0].shape))
    return structs.replace(parts[0], shape=shape, boxes=tuple(boxes))
