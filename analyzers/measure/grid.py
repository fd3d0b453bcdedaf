"""The RMS of each cell of a coarse grid over a tensor, for a heat map."""

import math

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.tensor import Shape

_MOST_ROWS, _MOST_COLUMNS = 16, 32


class Grid:
    """Rows run along the first axis that is longer than 1. `peak` is about the largest magnitude to come."""

    def __init__(self, shape: Shape, peak: float) -> None:
        axes = [size for size in shape if size != 1]
        rows = axes[0] if len(axes) > 1 else 1
        self._width = max(math.prod(axes) // max(rows, 1), 1)
        self.cell_shape = max(-(-rows // _MOST_ROWS), 1), -(-self._width // _MOST_COLUMNS)
        self._shape = -(-rows // self.cell_shape[0]), -(-self._width // self.cell_shape[1])
        self._unit = peak if 0 < peak < math.inf else 1.0
        self._squares, self._counts = np.zeros(math.prod(self._shape)), np.zeros(math.prod(self._shape))

    def add(self, start: int, values: NDArray[np.float64]) -> None:
        row, column = np.divmod(np.arange(start, start + len(values)), self._width)
        cells = row // self.cell_shape[0] * self._shape[1] + column // self.cell_shape[1]
        self._squares += np.bincount(cells, np.square(values / self._unit), len(self._squares))
        self._counts += np.bincount(cells, minlength=len(self._counts))

    def rms(self) -> list[list[float | None]]:
        """None for a cell that holds a NaN or an Inf."""
        cells = (np.sqrt(self._squares / np.maximum(self._counts, 1)) * self._unit).reshape(self._shape)
        return [[value if math.isfinite(value) else None for value in row] for row in cells.tolist()]
