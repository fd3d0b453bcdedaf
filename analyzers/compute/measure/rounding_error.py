"""Estimates the error that a quantization gives on a tensor, by rounding its values to the same kind of grid."""

import math

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.tensors.tensor import Tensor

_WINDOW = 2**12
_SAMPLED_WINDOWS = 8
_WHOLE_WINDOW = 2**17


class Grid(Struct, frozen=True):
    """The values that a quantization can store: `levels`, times a scale for each group of consecutive values."""

    levels: tuple[float, ...]
    """In ascending order."""
    group: int | None
    """None if a scale covers many rows, and so may be set by the tensor's largest value."""
    has_offset: bool = False
    """Whether the levels span a group's range. Otherwise they are centred on zero."""
    has_exponent_scale: bool = False
    """Whether the scale is a power of two."""


class RoundingError(Struct, frozen=True):
    """A task that returns the relative error of rounding a tensor to the nearest level of a grid."""

    tensor: Tensor
    grid: Grid
    is_sampled: bool

    @property
    def nbytes(self) -> int:
        return sum(stop - start for start, stop in self._windows()) * self.tensor.dtype.itemsize

    def run(self, workspace: Workspace) -> float:
        peak = None
        if self.grid.group is None:
            blocks = workspace.reader.value_blocks(self.tensor)
            peak = max(float(np.abs(_finite(values)).max()) for _, values in blocks)
        errors = squares = 0.0
        with np.errstate(all="ignore"):
            for start, stop in self._windows():
                values = _finite(workspace.reader.values(self.tensor, start, stop))
                width = self.grid.group or len(values)
                groups = np.pad(values, (0, -len(values) % width)).reshape(-1, width)
                errors += float(np.square(_rounded(groups, self.grid, peak) - groups).sum())
                squares += float(np.square(values).sum())
        return math.sqrt(errors / squares) if squares else 0.0

    def _windows(self) -> list[tuple[int, int]]:
        """Returns ranges of whole groups: a few that are spread evenly, or all."""
        count, group = self.tensor.count, self.grid.group or 1
        size = max((_WINDOW if self.is_sampled else _WHOLE_WINDOW) // group, 1) * group
        starts = range(0, count, size)
        step = max(len(starts) // _SAMPLED_WINDOWS, 1) if self.is_sampled else 1
        return [(start, min(start + size, count)) for start in starts[step // 2 :: step]]


def _finite(values: Floats) -> Floats:
    return np.nan_to_num(values, posinf=0, neginf=0)


def _rounded(groups: Floats, grid: Grid, peak: float | None) -> Floats:
    levels = np.array(grid.levels)
    high = np.abs(groups).max(axis=1, keepdims=True) if peak is None else np.array([[peak]])
    low = -high
    if grid.has_offset and peak is None:
        low, high = groups.min(axis=1, keepdims=True), groups.max(axis=1, keepdims=True)
    scale = (high - low) / (levels[-1] - levels[0])
    offset = low - levels[0] * scale if grid.has_offset else 0.0
    if grid.has_exponent_scale:
        scale = np.exp2(np.floor(np.log2(high)) - np.floor(np.log2(levels[-1])))
    nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, np.nan_to_num((groups - offset) / scale))
    return np.asarray(levels[nearest] * scale + offset)
