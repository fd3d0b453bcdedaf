"""Reads a tensor, or the difference of two, as a matrix, a chunk at a time."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.model.adapter_updates import read_rows
from tfdebug.analyzers.model.roles import leaf_of
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

CHUNK_VALUES = 2**20
"""The values in a chunk. It is the same for any number of threads, since it sets the order of the sums."""


class Matrix(Struct, frozen=True):
    """A matrix to measure: a tensor, or its difference from another."""

    tensor: Tensor
    """A tensor, or a view of one, with two dimensions."""
    base: Tensor | None = None
    """The tensor to subtract, if the matrix is an update."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.tensor.shape[0], self.tensor.shape[1]

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes + (self.base.nbytes if self.base else 0)

    def row_ranges(self, chunk: int) -> Iterator[tuple[int, int]]:
        """Splits the rows into ranges of about `chunk` values."""
        return _ranges(self.shape[0], chunk // self.shape[1])

    def rows(self, reader: Reader, first: int, last: int) -> Array:
        """Reads the rows from `first` up to `last`, as float64."""
        values = read_rows(reader, self.tensor, first, last)
        if self.base:
            values -= read_rows(reader, self.base, first, last)
        return values

    def column_bands(self, reader: Reader, chunk: int) -> Iterator[Array]:
        """Reads the matrix in bands of whole columns, each of about `chunk` values."""
        height, width = self.shape
        for first, last in _ranges(width, chunk // height):
            yield self.columns(first, last).rows(reader, 0, height)

    def columns(self, first: int, last: int) -> "Matrix":
        """Returns the matrix of the columns from `first` up to `last`."""
        shape, origin = (self.shape[0], last - first), (0, first)
        base = views.window(self.base, shape, origin) if self.base else None
        return Matrix(views.window(self.tensor, shape, origin), base)


class DoraUpdate(Matrix, frozen=True, kw_only=True):
    """The change that DoRA makes to the weight in `tensor`: it adds a product, and rescales each row or column."""

    left: Array
    right: Array
    gains: Array
    """The factor of each element, as a view that repeats that of its row or column."""

    def rows(self, reader: Reader, first: int, last: int) -> Array:
        weight = read_rows(reader, self.tensor, first, last)
        return np.asarray((weight + self.left[first:last] @ self.right) * self.gains[first:last] - weight)

    def columns(self, first: int, last: int) -> "DoraUpdate":
        band = Matrix.columns(self, first, last).tensor
        return DoraUpdate(band, left=self.left, right=self.right[:, first:last], gains=self.gains[:, first:last])


def _ranges(length: int, step: int) -> Iterator[tuple[int, int]]:
    step = max(step, 1)
    return ((first, min(first + step, length)) for first in range(0, length, step))


def matrix_shape(tensor: Tensor, *, is_stack: bool) -> tuple[int, int]:
    """Returns the shape of a weight as a matrix, or that of one expert if it is a stack.

    PyTorch puts a convolution's filters on the first axis; Keras and Flax, which say `kernel`, on the last.
    """
    sizes = tensor.shape[1:] if is_stack else tensor.shape
    count = tensor.count // tensor.shape[0] if is_stack else tensor.count
    if leaf_of(tensor.name) == "kernel":
        return count // sizes[-1], sizes[-1]
    height = next((size for size in sizes if size > 1), 1)
    return height, count // height


def as_matrix(tensor: Tensor, shape: tuple[int, int], expert: int | None) -> Tensor:
    """Returns a view of a tensor, or of one of its experts, in this shape."""
    if expert is not None:
        tensor = views.window(tensor, (1, *tensor.shape[1:]), (expert, 0, 0))
    return tensor if tensor.shape == shape else views.reshaped(tensor, shape)
