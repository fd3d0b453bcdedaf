"""A tensor, or the difference of two, read as a matrix a block at a time."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.model.roles import leaf_of
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

BLOCK = 2**20
"""Values in a block. It is the same for any number of threads, since it sets the order of the sums."""


class Matrix(Struct, frozen=True):
    tensor: Tensor
    """Of two dimensions."""
    less: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.tensor.shape[0], self.tensor.shape[1]

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes + (self.less.nbytes if self.less else 0)

    def row_ranges(self, block: int) -> Iterator[tuple[int, int]]:
        return _ranges(self.shape[0], block // self.shape[1])

    def rows(self, reader: Reader, first: int, last: int) -> Array:
        values = read_rows(reader, self.tensor, first, last)
        if self.less:
            values -= read_rows(reader, self.less, first, last)
        return values

    def column_bands(self, reader: Reader, block: int) -> Iterator[Array]:
        height, width = self.shape
        for first, last in _ranges(width, block // height):
            place = (height, last - first), (0, first)
            band = Matrix(views.window(self.tensor, *place), self.less and views.window(self.less, *place))
            yield band.rows(reader, 0, height)


def read_rows(reader: Reader, tensor: Tensor, first: int, last: int) -> Array:
    width = tensor.count // tensor.shape[0]
    values = np.empty((last - first) * width)
    for at, block in reader.value_blocks(tensor, first * width, last * width):
        values[at - first * width :][: len(block)] = block
    return values.reshape(-1, width)


def _ranges(length: int, step: int) -> Iterator[tuple[int, int]]:
    step = max(step, 1)
    return ((first, min(first + step, length)) for first in range(0, length, step))


def matrix_shape(tensor: Tensor, *, is_stack: bool) -> tuple[int, int]:
    """PyTorch puts a convolution's filters on the first axis; Keras and Flax, which say `kernel`, on the last."""
    sizes = tensor.shape[1:] if is_stack else tensor.shape
    count = tensor.count // tensor.shape[0] if is_stack else tensor.count
    if leaf_of(tensor.name) == "kernel":
        return count // sizes[-1], sizes[-1]
    height = next((size for size in sizes if size > 1), 1)
    return height, count // height


def as_matrix(tensor: Tensor, shape: tuple[int, int], expert: int | None) -> Tensor:
    if expert is not None:
        tensor = views.window(tensor, (1, *tensor.shape[1:]), (expert, 0, 0))
    return tensor if tensor.shape == shape else views.reshaped(tensor, shape)
