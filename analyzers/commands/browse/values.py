"""Reads a window on a tensor's values. The last axis gives the columns, and the others together the rows."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.core.wording import position
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.dtypes import to_float64
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Shape, Tensor

MAX_VALUES = 2**22

Corner = tuple[int, int]
"""The row and the column of a window's top left value."""


def grid_shape(shape: Shape) -> tuple[int, int]:
    """Returns the numbers of rows and columns in which a tensor is shown. A vector is one column."""
    return (prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (prod(shape), 1)


def row_index(shape: Shape, row: int) -> list[int]:
    """Returns the index in the tensor at which a row starts, without the axis of the columns."""
    return position(row, shape[:-1] or shape) if shape else []


def corner_at(tensor: Tensor, index: Sequence[int]) -> Corner:
    """Returns the row and the column of an index, which may leave out its last axes."""
    shape = tensor.shape
    if len(index) > len(shape) or not all(0 <= at < size for at, size in zip(index, shape, strict=False)):
        raise TfdebugError(f"{tensor.name}: {list(index)} lies outside its shape, {list(shape)}")
    flat = sum(at * prod(shape[axis + 1 :]) for axis, at in enumerate(index))
    return divmod(flat, grid_shape(shape)[1] or 1)


def read_window(tensor: Tensor, corner: Corner, rows: int, columns: int, reader: Reader) -> NDArray[Any]:
    """Reads a window, cut at the tensor's edges, in float64. 64-bit integers stay as they are, unrounded."""
    if tensor.unreadable:
        raise TfdebugError(f"{tensor.name} was not read: {tensor.unreadable}")
    top, left = corner
    height, width = grid_shape(tensor.shape)
    rows = max(min(rows, height - top), 0)
    columns = max(min(columns, width - left), 0)
    if rows * columns > MAX_VALUES:
        raise TfdebugError(f"{tensor.name}: {rows:,}×{columns:,} values are past the limit of {MAX_VALUES:,}")
    is_long = tensor.dtype.name in ("int64", "uint64")
    window = np.empty((rows, columns), tensor.dtype.name if is_long else np.float64)
    if not window.size:
        return window
    runs = window.reshape(1, rows * columns) if columns == width else window  # whole rows lie end to end
    try:
        for number, run in enumerate(runs):
            start = (top + number) * width + left
            stored = reader.read(tensor, start, start + len(run))
            run[:] = stored if is_long else to_float64(stored, tensor.dtype)
    except UnreadableDataError as error:
        raise TfdebugError(f"{error.path} is damaged: in {tensor.name}, {error.detail}") from error
    return window
