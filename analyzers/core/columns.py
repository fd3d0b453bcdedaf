"""Turns NumPy columns into a report's records, a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.tensors.dtypes import Array

MAX_GROUPS = 2000

Row = TypeVar("Row")

_CHUNK_ROWS = 2000


def to_optional_list(column: Array, defined: NDArray[np.bool_] | None = None) -> list[Any]:
    """Returns a column as Python numbers, with None for what is undefined: by default, NaN and Inf."""
    defined = np.isfinite(column) if defined is None else defined
    if not defined.all():
        column = np.where(defined, column.astype(object), None)  # type: ignore[call-overload]
    values: list[Any] = column.tolist()
    return values


class LazyRows(Sequence[Row]):
    """A report's records, built from columns only when they are read.

    Records take three times the memory of their columns, and most views of 100,000 tensors need none of them.
    """

    def __init__(self, indices: Sequence[int], build: Callable[[list[int]], list[Row]]) -> None:
        self._indices = indices
        self._build = build

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), _CHUNK_ROWS):
            yield from self[start : start + _CHUNK_ROWS]

    @overload
    def __getitem__(self, key: int) -> Row: ...

    @overload
    def __getitem__(self, key: slice) -> list[Row]: ...

    def __getitem__(self, key: int | slice) -> Row | list[Row]:
        if isinstance(key, slice):
            return self._build(list(self._indices[key]))
        return self._build([self._indices[key]])[0]
