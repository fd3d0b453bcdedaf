"""A logged series on the scale where it is judged, with its level and its noise at every point."""

import math
from functools import cached_property

import numpy as np

from tfdebug.analyzers.compute.precision import rounding_unit
from tfdebug.analyzers.compute.series import MAD_TO_DEVIATION, block_medians, jitter, redundancy, window_medians
from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.training.logs.log import Series

MIN_POINTS = 5
"""The shortest series that is judged. Fewer points cannot tell a change from noise."""
LEVEL_WINDOW = 25

_NOISE_WINDOW = 128
_BLOCKS = 20
_NEGLIGIBLE = 0.03
"""The share of the early level below which changes do not count.

A loss that moves from 0.0001 to 0.0003 has tripled, and nothing has happened.
"""
_MIN_NOISE = 1e-4
_ROUNDING_NOISE = 1 / math.sqrt(12)
"""The deviation of a rounding error, in units of the last decimal. A rounded curve that looks level has that much."""
_MEDIAN_INEFFICIENCY = 1.25
_MAX_MAGNITUDE = 1e100
"""The magnitude that values are clipped to, so that their squares can be summed."""

SPIKE_RATIO = 10


def finite_part(series: Series) -> Series:
    """Returns the series without its NaN and Inf points."""
    kept = np.isfinite(series.values)
    return Series(series.name, series.steps[kept], np.clip(series.values[kept], -_MAX_MAGNITUDE, _MAX_MAGNITUDE))


class Curve:
    """A series of one or more finite points, with its running level and noise.

    `heights` are the values on a scale where a difference is a relative change, whatever the metric's size: logarithms,
    unless a value is negative.
    """

    def __init__(self, series: Series) -> None:
        self.name, self.steps, self.values = series.name, series.steps, series.values
        size = median(np.abs(self.values[: max(len(self) // 10, 1)])) or float(np.abs(self.values).max()) or 1.0
        size = max(size, 1 / _MAX_MAGNITUDE)
        self.heights: Floats
        if self.values.min() >= 0:
            self.heights = np.log(self.values + _NEGLIGIBLE * size)
        else:
            size = max(size, median(np.abs(self.values)))
            self.heights = np.clip(self.values / size, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        self._least_noise = _MIN_NOISE
        if unit := rounding_unit(self.values):
            typical = median(self.values) + _NEGLIGIBLE * size if self.values.min() >= 0 else size
            self._least_noise = max(_ROUNDING_NOISE * unit / typical, _MIN_NOISE)

    def __len__(self) -> int:
        return len(self.values)

    def step(self, index: int) -> int:
        return int(self.steps[index])

    @property
    def _hop(self) -> int:
        """How many neighbours share one level, which saves time on a long curve. Each is still compared with it."""
        return min(len(self) // 100_000 + 1, 5)

    @property
    def level_width(self) -> int:
        return min(LEVEL_WINDOW, len(self) // 8 * 2 + 3)

    @cached_property
    def level(self) -> Floats:
        """The median height around each point."""
        width = self.level_width
        padded = np.pad(self.heights, width // 2, mode="median", stat_length=3)
        return window_medians(padded, width, 0, self._hop)[: len(self)]

    @cached_property
    def level_before(self) -> Floats:
        """The median height of the points that lead up to each."""
        width = self.level_width
        return window_medians(np.pad(self.heights, (width, 0), mode="edge"), width, 0, self._hop)[: len(self)]

    @cached_property
    def noise_before(self) -> Floats:
        """The noise in the window that leads up to each point."""
        return self._noise(-_NOISE_WINDOW)

    @cached_property
    def noise_after(self) -> Floats:
        """The noise in the window that follows each point."""
        return self._noise(1)

    @cached_property
    def noise(self) -> float:
        """The noise of the whole curve, as a standard deviation of its heights."""
        scatter = MAD_TO_DEVIATION * median(np.abs(self.heights - self.level))
        return max(scatter, jitter(self.heights), self._least_noise)

    def _noise(self, offset: int) -> Floats:
        quick, slow = (window_medians(each, _NOISE_WINDOW, offset, hop=32) for each in self._deviations)
        return np.maximum(MAD_TO_DEVIATION * np.maximum(quick, slow), self._least_noise)

    @cached_property
    def _deviations(self) -> tuple[Floats, Floats]:
        """Each point's distance from the line through its neighbours: near ones, and far ones for slow noise."""

        def at(lag: int) -> Floats:
            if len(self) <= 2 * lag:
                return np.zeros(len(self))
            between = (self.heights[: -2 * lag] + self.heights[2 * lag :]) / 2
            return np.pad(np.abs(self.heights[lag:-lag] - between) / math.sqrt(1.5), lag, mode="reflect")

        return at(1), at(min(len(self) // 16 + 1, LEVEL_WINDOW))

    @cached_property
    def _redundancy(self) -> float:
        return redundancy(np.clip(self.heights - self.level, -3 * self.noise, 3 * self.noise))

    def error_of(self, count: int) -> float:
        """Returns the standard error of the median of `count` neighbouring heights."""
        return self.noise * min(_MEDIAN_INEFFICIENCY * math.sqrt(self._redundancy / count), 1)

    @property
    def block_width(self) -> int:
        return max(len(self) // _BLOCKS, min(len(self) // 4, 3), 1)

    @cached_property
    def blocks(self) -> Floats:
        """The curve as about twenty median heights."""
        return block_medians(self.heights, self.block_width)

    def block_start(self, block: int) -> int:
        """Returns the index of the first point of one of `blocks`."""
        return len(self) % self.block_width + block * self.block_width
