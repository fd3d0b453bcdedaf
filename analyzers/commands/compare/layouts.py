"""Tests whether B holds A's values in another order."""

from collections.abc import Iterator
from functools import cache
from itertools import permutations

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.compute.kernels.difference import hash_lines
from tfdebug.analyzers.compute.measure.differences import Rounding, roundings_between
from tfdebug.analyzers.compute.measure.tasks import MAX_ROWS, row_width
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.casts import float_range
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.tensor import Tensor

_MAX_AXES = 5
_PROBE_SIZE = 256
_MAX_HEAD_SIZE = 1024
_SAME_ROW_COSINE = 0.6
"""The cosine from which two rows count as the same, which a row keeps even in two bits.

It only picks the candidates, which are then measured whole.
"""


class Layout(Struct):
    """A view of B in A's shape, with the words that describe it."""

    b: Tensor
    """B, laid out as A."""
    description: str


def transpositions(a: Tensor, b: Tensor) -> Iterator[Layout]:
    """Yields the views of B with A's shape that reorder its elements."""
    if len(a.shape) == len(b.shape) <= _MAX_AXES:
        for axes in permutations(range(len(b.shape))):
            long_axes = [axis for axis in axes if b.shape[axis] > 1]
            if tuple(b.shape[axis] for axis in axes) == a.shape and long_axes != sorted(long_axes):
                order = tuple(np.argsort(axes).tolist())
                how = "transposed" if len(axes) == 2 else f"with its axes in the order {order}"
                yield Layout(views.transposed(b, axes), f"B is A {how}")
    if a.shape == b.shape and a.shape != a.shape[::-1] and sum(size > 1 for size in a.shape) > 1:
        yield Layout(
            views.transposed(views.reshaped(b, b.shape[::-1])), "B is A's Fortran-order memory read as C order"
        )
        yield Layout(views.reshaped(views.transposed(b), a.shape), "A is B's Fortran-order memory read as C order")


def resembles(a: Tensor, b: Tensor, workspace: Workspace, cosine: float) -> bool:
    """Returns whether a few values from the middle of two tensors reach this cosine.

    It is a cheap test before reading all of a strided view.
    """
    start = a.count // 3
    x, y = (workspace.reader.values(tensor, start, min(start + _PROBE_SIZE, a.count)) for tensor in (a, b))
    x, y = (np.nan_to_num(values, posinf=0, neginf=0) for values in (x, y))
    x, y = x / (np.abs(x).max(initial=0) or 1), y / (np.abs(y).max(initial=0) or 1)
    return bool(x @ y >= cosine * np.sqrt((x @ x) * (y @ y)) and x.any() == y.any())


class Permutation(Struct):
    """A reordering of A's rows or columns that gives B."""

    description: str
    rotary_head_size: int | None = None


class FindPermutation(Struct, frozen=True):
    """A task that tests whether B has A's rows or columns in another order, by 64-bit hashes of their values."""

    a: Tensor
    b: Tensor

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    @property
    def result_bytes(self) -> int:
        """The task's working memory, which the pool is to bound as if it were its result."""
        return 48 * self.a.count // (row_width(self.a.shape) or 1)

    def run(self, workspace: Workspace) -> Permutation | None:
        width = row_width(self.a.shape) or 1
        if self.a.count // width > MAX_ROWS:
            return None
        rounding = None
        if self.a.dtype != self.b.dtype:
            rounding = next(iter(roundings_between(self.a.dtype, self.b.dtype)), None)
        rows_a, columns_a = _hashes(self.a, width, rounding, workspace)
        rows_b, columns_b = _hashes(self.b, width, rounding, workspace)
        row_noun = "rows" if width > 1 else "elements"
        for lines, a, b in ((row_noun, rows_a, rows_b), ("columns", columns_a, columns_b)):
            if len(a) > 1 and np.array_equal(np.sort(a), np.sort(b)):
                return _name_permutation(lines, a, b)
        return None


def _hashes(tensor: Tensor, width: int, rounding: Rounding | None, workspace: Workspace) -> tuple[Array, Array]:
    """Returns a hash of each row and of each column, taken after `rounding`."""
    rows, columns = np.zeros(tensor.count // width, np.uint64), np.zeros(width, np.uint64)
    target = float_range(rounding.dtype) if rounding else None
    precision = (target.mantissa_bits, target.smallest_normal) if target else (0, 0.0)
    for start, values in workspace.reader.value_blocks(tensor):
        hash_lines(values, start, *precision, rows, columns)
    return rows, columns


def _name_permutation(lines: str, a: Array, b: Array) -> Permutation:
    """Describes the reordering of hashes `a` into `b`, as a rotary permutation if it is one."""
    for rotary in _rotaries(len(a)):
        if np.array_equal(a.reshape(-1, *rotary.split).transpose(0, 2, 1).ravel(), b):
            return Permutation(rotary.describe(lines), rotary.head_size)
    return Permutation(f"B has A's {lines} in another order; {np.count_nonzero(a != b):,} of {len(a):,} moved")


class RotaryPermutation(Struct, frozen=True):
    """The permutation of query and key rows between the two layouts of rotary embeddings.

    Those pair a head's dimensions as neighbours (llama.cpp) or half a head apart (transformers).
    """

    heads: int
    head_size: int
    interleaves: bool

    @property
    def split(self) -> tuple[int, int]:
        """The shape of one of A's heads as a grid, which B holds transposed."""
        return (2, self.head_size // 2) if self.interleaves else (self.head_size // 2, 2)

    def describe(self, lines: str) -> str:
        noun = "heads" if self.heads > 1 else "head"
        heads = f"{self.heads} {noun} of {self.head_size}"
        change = "halves to interleaved pairs" if self.interleaves else "interleaved pairs to halves"
        return f"B has A's {lines} in the rotary q/k permutation for {heads}, from {change}"

    def undo(self, b: Tensor) -> Tensor:
        """Returns a view of B with its rows back in A's order."""
        grids = views.reshaped(b, (self.heads, *self.split[::-1], b.shape[1]))
        return views.reshaped(views.transposed(grids, (0, 2, 1, 3)), b.shape)


def _rotaries(lines: int) -> Iterator[RotaryPermutation]:
    """Yields every rotary permutation that fits this many rows or columns."""
    for size in range(4, min(lines, _MAX_HEAD_SIZE) + 1, 2):
        if lines % size == 0:
            yield from (RotaryPermutation(lines // size, size, interleaves) for interleaves in (True, False))


def likely_rotaries(a: Tensor, b: Tensor, workspace: Workspace) -> Iterator[RotaryPermutation]:
    """Yields the rotary permutations that two probed rows support, even if their values changed."""
    rows, width = a.shape

    @cache
    def are_alike(row_a: int, row_b: int) -> bool:
        x, y = (views.window(tensor, (1, width), (row, 0)) for tensor, row in ((a, row_a), (b, row_b)))
        return resembles(x, y, workspace, _SAME_ROW_COSINE)

    for rotary in _rotaries(rows):
        # Where one of these rows goes is the same for every head size, so two probes rule out most matrices.
        half = rotary.head_size // 2
        probes = ((1, 2), (half, 1)) if rotary.interleaves else ((2, 1), (1, half))
        if all(are_alike(row_a, row_b) for row_a, row_b in probes):
            yield rotary
