"""Integrates one GPU's readings by the trapezoid rule, over only the time that they cover."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.core.statistics import median_low
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.training.power.load import Gpu

GAP_INTERVALS = 5
GAP_SECONDS = 5
"""An interval between readings is a gap if it is longer than this, and than `GAP_INTERVALS` usual intervals.

A busy machine delays a logger by a few intervals, or by seconds.
"""
_NEIGHBOURS = np.arange(-4, 5)
_MAX_BACKWARD_SHARE = 0.1
"""The largest share of lines in which time may go back because the clock was set.

A clock is set back only now and then, so with more than this the lines are taken to be out of order.
"""


class ClockStep(Struct):
    """A point in a log at which the clock was set back, and by how many seconds."""

    at: float
    back_by: float


class Integral(Struct):
    """One GPU's cumulative energy over time."""

    times: Floats
    """The times of the readings, in ascending order."""
    joules: Floats
    """The energy from the first reading to each."""
    covered: Floats
    """The seconds from the first reading to each, less the gaps."""
    span: tuple[float, float]
    """The times of the GPU's first and last line, whether or not they hold a reading."""
    max_interval: float
    """The longest interval between readings that does not count as a gap."""
    clock_steps: list[ClockStep]

    @property
    def gaps(self) -> NDArray[np.intp]:
        """The indices of the readings after which a gap begins."""
        return np.flatnonzero(np.diff(self.covered) == 0)

    def between(self, edges: Floats) -> tuple[Floats, Floats]:
        """Returns the joules and the covered seconds from each of these times to the next."""
        joules, covered = (np.diff(np.interp(edges, self.times, each)) for each in (self.joules, self.covered))
        return joules, covered


def integrate(gpu: Gpu) -> Integral:
    """Integrates a GPU's power over time, leaving out the gaps."""
    times, watts, clock_steps = _sort_readings(gpu.times, gpu.watts)
    intervals = np.diff(times)
    intervals = intervals[intervals > 0]
    max_interval = max(GAP_INTERVALS * _median_interval(intervals), GAP_SECONDS)
    is_known = ~np.isnan(watts)
    known, time_indices = np.unique(times[is_known], return_inverse=True)
    span = float(times[0]), float(times[-1])
    if len(known) < 2:
        return Integral(
            times=times[:1],
            joules=np.zeros(1),
            covered=np.zeros(1),
            span=span,
            max_interval=max_interval,
            clock_steps=clock_steps,
        )
    power = np.bincount(time_indices, watts[is_known]) / np.bincount(
        time_indices
    )  # whole seconds may have several readings each
    widths = np.diff(known)
    # A logger may have been started again at a slower pace, so a long interval is also set against those around it.
    long = np.flatnonzero(widths > max_interval)
    around = np.searchsorted(times[:-1][np.diff(times) > 0], known[long])[:, None] + _NEIGHBOURS
    padded = np.pad(intervals, len(_NEIGHBOURS), constant_values=_median_interval(intervals))
    local_interval = np.median(padded[around + len(_NEIGHBOURS)], axis=1)
    widths[long[widths[long] > GAP_INTERVALS * local_interval]] = 0
    joules = np.cumsum(widths * (power[:-1] + power[1:]) / 2)
    return Integral(
        times=known,
        joules=np.append(0, joules),
        covered=np.append(0, np.cumsum(widths)),
        span=span,
        max_interval=max_interval,
        clock_steps=clock_steps,
    )


def _median_interval(intervals: Floats) -> float:
    return median_low(intervals) if len(intervals) else 0


def _sort_readings(times: Floats, watts: Floats) -> tuple[Floats, Floats, list[ClockStep]]:
    """Returns the times and watts in order of time, and the points at which the clock was set back.

    At such a point, the next reading is taken to come one usual interval later.
    """
    intervals = np.diff(times)
    usual = _median_interval(intervals[intervals > 0])
    falls = np.flatnonzero(intervals < -GAP_INTERVALS * usual)
    if len(falls) > _MAX_BACKWARD_SHARE * len(intervals):
        falls = falls[:0]
    # A stray line is no step of the clock: the lines on either side of it are in order.
    padded = np.pad(times, 1, constant_values=(np.inf, -np.inf))
    falls = falls[(times[falls + 1] < padded[falls]) & (padded[falls + 3] < times[falls])]
    clock_steps = [ClockStep(float(times[at]), float(-intervals[at])) for at in falls]
    shifts = np.zeros(len(times))
    shifts[falls + 1] = usual - intervals[falls]
    times = times + np.cumsum(shifts)
    order = np.argsort(times, kind="stable")
    return times[order], watts[order], clock_steps
