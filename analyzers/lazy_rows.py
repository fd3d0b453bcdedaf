"""A long list of records, kept as columns and built a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, overload

Row = TypeVar("Row")

_CHUNK = 2000


class LazyRows(Sequence[Row]):
    """Records take three times the memory of their columns, and most views of 100,000 tensors need none of them."""

    def __init__(self, indices: Sequence[int], build: Callable[[list[int]], list[Row]]) -> None:
        self._indices = indices
        self._build = build

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), _CHUNK):
            yield from self[start : start + _CHUNK]

    @overload
    def __getitem__(self, key: int) -> Row: ...

    @overload
    def __getitem__(self, key: slice) -> list[Row]: ...

    def __getitem__(self, key: int | slice) -> Row | list[Row]:
        return self._build(list(self._indices[key])) if isinstance(key, slice) else self._build([self._indices[key]])[0]
