"""The descriptor that every loader returns in place of a loaded tensor."""

from math import prod
from typing import Any

from msgspec import Struct

from tfdebug.loaders import limits
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.sources import Source
from tfdebug.loaders.tensors.dtypes import DType

Shape = tuple[int, ...]

DAMAGED = "its file is damaged"
"""The value of `Tensor.unreadable` when a defect of the checkpoint explains it."""


class Box(Struct, frozen=True, gc=False):
    """A rectangular part of a tensor, and where its bytes lie.

    A box of one dimension in a tensor of more is a range of the flattened tensor, which is how ZeRO cuts it.
    """

    source: Source
    offset: int
    """The position of the box's first element in the source, in bytes."""
    shape: Shape
    origin: Shape | None = None
    """Where the box starts in the tensor; None for the corner."""
    strides: Shape | None = None
    """The strides in elements, none negative; None for C order."""
    byteswapped: bool = False


class Tensor(Struct, frozen=True, gc=False):
    """Describes a tensor, and where its bytes lie.

    It is picklable, and holds no values. One box is a plain tensor, and several that tile it are a sharded one.
    """

    name: str
    dtype: DType
    shape: Shape
    boxes: tuple[Box, ...]
    path: str
    """The file that declares it."""
    unreadable: str | None = None
    """Why its values cannot be read, if so."""
    encoding: str | None = None
    """What its values are decoded from, if not just its dtype: a quantization, narrow integers, or a guessed type."""

    @property
    def quantization(self) -> str | None:
        """The name of its quantization, if it has one. No other encoding decodes to float32."""
        return self.encoding if self.dtype.name == "float32" else None

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.bits // 8

    @property
    def storage_key(self) -> object:
        """What this descriptor shares with its renamed copies, for as long as either is alive."""
        return id(self.boxes) if self.boxes else (self.path, self.shape, self.unreadable)

    @property
    def plain_box(self) -> Box | None:
        """The only box, if its bytes are the tensor's elements in order."""
        if len(self.boxes) == 1 and (box := self.boxes[0]).strides is None and not box.byteswapped:
            return box
        return None


def checked_shape(sizes: Any, path: str, *, is_strides: bool = False) -> Shape:
    """Returns sizes from a file as a shape. Raises ValueError for impossible ones, and `TfdebugError` for too many."""
    shape = tuple(sizes)
    if len(shape) > limits.MAX_RANK:
        raise TfdebugError(f"{path}: a tensor has {len(shape)} dimensions, past the limit of {limits.MAX_RANK}")
    if not all(type(size) is int and 0 <= size <= limits.MAX_ELEMENTS for size in shape):
        raise ValueError("sizes that are not counts")
    if not is_strides and prod(size or 1 for size in shape) > limits.MAX_ELEMENTS:
        raise ValueError(f"the impossible shape {list(shape)}")
    return shape


def c_strides(shape: Shape) -> Shape:
    """Returns the strides of C order, in elements."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_unless_c_order(shape: Shape, strides: Shape) -> Shape | None:
    """Returns the value for `Box.strides`: None for data in C order, which then takes the fast path."""
    in_order = all(size == 1 or got == want for size, got, want in zip(shape, strides, c_strides(shape), strict=True))
    return None if in_order or 0 in shape else strides
