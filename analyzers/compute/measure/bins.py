"""A histogram and a heat map of one tensor's values, gathered block by block."""

import math
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.compute.kernels.detail import add_to_equal_bins, add_to_grid
from tfdebug.analyzers.compute.kernels.records import ENTROPY_BINS
from tfdebug.loaders.tensors.tensor import Shape

HISTOGRAM_BINS = 64
_MAX_GRID_ROWS = 16
_MAX_GRID_COLUMNS = 32


def unit_scale(peak: float) -> float:
    """Returns a power of two that brings this magnitude near 1, so that its powers stay within a float64."""
    return 2.0 ** -min(max(math.frexp(peak)[1], -1000), 1000)


class EqualBins:
    """Counts the finite values in equal bins from `low` to `high`."""

    def __init__(self, low: float, high: float) -> None:
        self._range = low, high, unit_scale(max(-low, high))
        self._bins = np.zeros(ENTROPY_BINS)

    def add(self, values: NDArray[np.float64]) -> None:
        add_to_equal_bins(values, *self._range, self._bins)

    def merge(self, other: Self) -> None:
        self._bins += other._bins

    def counts(self) -> list[int]:
        counts: list[int] = self._bins.reshape(HISTOGRAM_BINS, -1).sum(axis=1).astype(int).tolist()
        return counts


class Grid:
    """The RMS of each cell of a coarse grid. Rows run along the first axis that is longer than 1."""

    def __init__(self, shape: Shape, peak: float) -> None:
        axes = [size for size in shape if size != 1]
        rows, self._width = (axes[0], math.prod(axes[1:])) if len(axes) > 1 else (1, math.prod(axes))
        height = math.ceil(rows / _MAX_GRID_ROWS) or 1
        width = math.ceil(self._width / _MAX_GRID_COLUMNS) or 1
        self.cell_shape = height, width
        self._sizes = np.outer(
            np.diff([*range(0, rows, height), rows]), np.diff([*range(0, self._width, width), self._width])
        )
        self._scale = unit_scale(peak)
        self._squares = np.zeros(self._sizes.size)

    def add(self, start: int, values: NDArray[np.float64]) -> None:
        add_to_grid(values, start, self._width, *self.cell_shape, self._scale, self._squares)

    def merge(self, other: Self) -> None:
        self._squares += other._squares

    def rms(self) -> list[list[float | None]]:
        """Returns the RMS of each cell, row by row; None for a cell that holds a NaN or an Inf."""
        cells = np.sqrt(self._squares.reshape(self._sizes.shape) / self._sizes) / self._scale
        return [[value if math.isfinite(value) else None for value in row] for row in cells.tolist()]
