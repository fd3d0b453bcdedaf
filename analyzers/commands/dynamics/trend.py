"""Finds the direction of a whole curve, its plateaus, and whether it has converged."""

import math

import numpy as np

from tfdebug.analyzers.commands.dynamics.report import Convergence, Plateau, Trend
from tfdebug.analyzers.compute.curve import MIN_POINTS, Curve
from tfdebug.analyzers.compute.series import autocorrelation
from tfdebug.analyzers.core.statistics import median

_MIN_PLATEAU_POINTS = 20
MIN_CHANGE = 0.01
"""The smallest relative change that counts as one, even on a curve without noise."""

_SIGMAS = 3
_FIRST_POINTS = 10
_LEVEL_ERROR, _MAX_LEVEL_POINTS = 0.05, 500
"""The relative error that a level in a headline may have, and the most points that are taken to get there."""
_MAX_DRIFT = 0.05
"""The largest relative change within a plateau, even where noise could explain more."""
_MIN_SWINGS = 4
_MIN_AUTOCORRELATION = 0.7
"""The autocorrelation that an oscillation must exceed. Independent noise turns at two points in three, and has none."""


def find_trend(curve: Curve) -> Trend:
    """Returns the direction of the whole curve.

    It compares the ends over several widths: a narrow one sees a quick first drop, and a wide one a faint slope.
    """
    if len(curve) < MIN_POINTS:
        return "unknown"
    if _oscillates(curve):
        return "oscillating"
    narrow, wide = curve.block_width, max(len(curve) // 3, 1)
    for head, tail in ((narrow, narrow), (min(narrow, _FIRST_POINTS), narrow), (wide, wide)):
        change = median(curve.heights[-tail:]) - median(curve.heights[:head])
        if abs(change) > max(_SIGMAS * math.hypot(curve.error_of(head), curve.error_of(tail)), MIN_CHANGE):
            return "increasing" if change > 0 else "decreasing"
    return "plateaued"


def levels_at_ends(curve: Curve, trend: Trend) -> tuple[float, float]:
    """Returns where a curve that falls or rises starts and ends, each over enough points that noise cannot sway it."""
    width = next((n for n in range(1, _MAX_LEVEL_POINTS) if curve.error_of(n) <= _LEVEL_ERROR), _MAX_LEVEL_POINTS)
    wide = max(len(curve) // 3, 1)
    first = median(curve.values[: min(width, wide, _FIRST_POINTS)])
    final = median(curve.values[-min(max(width, curve.block_width), wide) :])
    if (final > first) == (trend == "increasing"):
        return first, final
    return median(curve.values[:wide]), median(curve.values[-wide:])


def _oscillates(curve: Curve) -> bool:
    later = curve.heights[len(curve) // 4 :]
    bottom, low, high, top = np.quantile(later, (0.05, 0.25, 0.75, 0.95))
    if len(curve) < _MIN_PLATEAU_POINTS or top - bottom < max(abs(curve.level[0] - median(later)), 2 * MIN_CHANGE):
        return False
    outer = later[(later <= low) | (later >= high)]
    swings = np.count_nonzero(np.diff(outer >= high))
    halves = [median(half) for half in np.array_split(curve.heights, 2)]
    drifts = abs(halves[0] - halves[1]) > (top - bottom) / 2
    return bool(swings >= _MIN_SWINGS and not drifts and abs(autocorrelation(later)) > _MIN_AUTOCORRELATION)


def find_plateaus(curve: Curve, least_change: float = MIN_CHANGE) -> list[Plateau]:
    """Finds the parts, each at least a quarter of the curve, in which it moves by no more than its noise, in order."""
    if len(curve) < _MIN_PLATEAU_POINTS:
        return []
    shortest = max(len(curve.blocks) // 4, 3)
    stop = len(curve.blocks)
    plateaus = []
    while stop >= shortest:
        first = next((b for b in range(stop - shortest + 1) if _is_flat(curve, b, stop, least_change)), None)
        if first is None:
            stop -= 1
            continue
        start, end = curve.block_start(first), curve.block_start(stop)
        plateaus.append(Plateau(curve.step(start), curve.step(end - 1), median(curve.values[start:end])))
        stop = first
    return plateaus[::-1]


def _is_flat(curve: Curve, first: int, stop: int, least_change: float) -> bool:
    blocks = curve.blocks[first:stop]
    error = curve.error_of(curve.block_width)
    places = np.linspace(-0.5, 0.5, len(blocks))
    leverage = float(np.square(places).sum())
    change = float((places * blocks).sum()) / leverage
    is_level = abs(change) <= max(min(2 * error / math.sqrt(leverage), _MAX_DRIFT), least_change)
    return is_level and float(np.ptp(blocks)) <= max(6 * error, 2 * least_change)


def find_convergence(curve: Curve, plateaus: list[Plateau], trend: Trend) -> Convergence:
    """Returns what the curve is doing as it ends."""
    if len(curve) < _MIN_PLATEAU_POINTS:
        return "unknown"
    if trend == "oscillating":
        return "oscillating"
    if not plateaus or plateaus[-1].last_step != curve.step(-1):
        earlier, later = (median(half) for half in np.array_split(curve.heights[len(curve) // 2 :], 2))
        if later < earlier:
            return "improving"
        if later - earlier > max(_SIGMAS * curve.error_of(len(curve) // 8), MIN_CHANGE):
            return "worsening"
    return "converged" if trend == "decreasing" else "stalled"
