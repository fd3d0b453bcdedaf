"""Integrates one GPU's readings by the trapezoid rule, over only the time that they cover."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.training.power.load import Gpu

Floats = NDArray[np.float64]

GAP_INTERVALS, GAP_SECONDS = 5, 5
"""A wait is a gap once it is past both: a busy machine delays a logger by a few intervals, or by seconds."""
_NEIGHBOURS = np.arange(-4, 5)
_SHUFFLED = 0.1
"""A clock is set back now and then. If time falls in more of the lines than this, they are out of order."""


class ClockStep(Struct):
    at: float
    back_by: float


class Integral(Struct):
    times: Floats
    """Of the readings, ascending."""
    joules: Floats
    """From the first reading to each."""
    covered: Floats
    """Seconds from the first reading to each, less the gaps."""
    span: tuple[float, float]
    """Of all its lines, with a reading or without."""
    longest_wait: float
    """That is no gap."""
    steps: list[ClockStep]

    @property
    def gaps(self) -> NDArray[np.intp]:
        """The readings after which one begins."""
        return np.flatnonzero(np.diff(self.covered) == 0)

    def between(self, edges: Floats) -> tuple[Floats, Floats]:
        """The joules and the covered seconds from each edge to the next."""
        joules, covered = (np.diff(np.interp(edges, self.times, each)) for each in (self.joules, self.covered))
        return joules, covered


def integrate(gpu: Gpu) -> Integral:
    times, watts, steps = _in_order(gpu.times, gpu.watts)
    waits = np.diff(times)
    waits = waits[waits > 0]
    longest = max(GAP_INTERVALS * _usual(waits), GAP_SECONDS)
    is_known = ~np.isnan(watts)
    known, places = np.unique(times[is_known], return_inverse=True)
    span = float(times[0]), float(times[-1])
    if len(known) < 2:
        return Integral(times[:1], np.zeros(1), np.zeros(1), span, longest, steps)
    power = np.bincount(places, watts[is_known]) / np.bincount(places)  # whole seconds may have several readings each
    widths = np.diff(known)
    # A logger may have been started again at a slower pace, so a long wait is also set against those around it.
    long = np.flatnonzero(widths > longest)
    around = np.searchsorted(times[:-1][np.diff(times) > 0], known[long])[:, None] + _NEIGHBOURS
    pace = np.median(np.pad(waits, len(_NEIGHBOURS), constant_values=_usual(waits))[around + len(_NEIGHBOURS)], axis=1)
    widths[long[widths[long] > GAP_INTERVALS * pace]] = 0
    joules = np.cumsum(widths * (power[:-1] + power[1:]) / 2)
    return Integral(known, np.append(0, joules), np.append(0, np.cumsum(widths)), span, longest, steps)


def _usual(waits: Floats) -> float:
    return median(waits) if len(waits) else 0


def _in_order(times: Floats, watts: Floats) -> tuple[Floats, Floats, list[ClockStep]]:
    """Where the clock was set back, the next reading is taken to come one usual interval later."""
    waits = np.diff(times)
    usual = _usual(waits[waits > 0])
    falls = np.flatnonzero(waits < -GAP_INTERVALS * usual)
    if len(falls) > _SHUFFLED * len(waits):
        falls = falls[:0]
    # A stray line is no step of the clock: the lines on either side of it are in order.
    padded = np.pad(times, 1, constant_values=(np.inf, -np.inf))
    falls = falls[(times[falls + 1] < padded[falls]) & (padded[falls + 3] < times[falls])]
    steps = [ClockStep(float(times[at]), float(-waits[at])) for at in falls]
    shifts = np.zeros(len(times))
    shifts[falls + 1] = usual - waits[falls]
    times = times + np.cumsum(shifts)
    order = np.argsort(times, kind="stable")
    return times[order], watts[order], steps
