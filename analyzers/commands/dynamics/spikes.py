"""Finds where a curve leaves its level upward: jumps that pass, jumps that last, and slow climbs."""

import math

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.compute.curve import LEVEL_WINDOW, MIN_POINTS, Curve
from tfdebug.analyzers.compute.series import jitter, window_medians
from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.tensors.dtypes import Floats

LASTING_RATIO = 1.15
"""The level after a rise over the level before it, from which the rise counts as lasting."""
RESUME_SIGMAS, RESUME_RATIO = 5, 1.03
"""The defaults of `resume-jump`, to which `divergence` leaves such a jump."""
_MIN_POINTS_BEFORE = 3
"""The points that a jump needs before it, to have a level to leave."""
_ONSET_SIGMAS, _RECOVERY_SIGMAS = 3, 2
_RECOVERED_SHARE = 1 / 3
"""The share of the least jump's height to which a jump must come down to be over."""
_RECOVERY_POINTS = 2 * LEVEL_WINDOW
"""The points within which a passing spike comes back. In a short log, a quarter of the log will do."""
_ORDINARY_PEAKS = 3
"""How many peaks of half a spike's height or more make it part of the noise's tail."""
_RUNAWAY_HEIGHT = math.log(10)
"""A rise over the first loss that no noise explains, however few the points."""


class Rise(Struct, frozen=True):
    """A part of a curve that lies above the level before it.

    `start`, `stop` and `peak` index the curve; `stop` is the curve's length if it never comes back.
    """

    start: int
    stop: int
    peak: int
    before: float
    """The level that it left, in the metric's own unit."""
    sigmas: float
    """The peak's height over that level, in deviations of the noise."""


def find_spikes(curve: Curve, sigmas: float, ratio: float) -> list[Rise]:
    """Finds the jumps that stand clear of the curve's ordinary peaks, however heavy the tail of its noise."""
    if len(curve) < MIN_POINTS:
        return []
    noise = np.maximum(curve.noise_before, curve.noise_after)
    excess = _excess(curve, noise, sigmas, ratio)
    is_peak = (excess > 0.5) & (excess >= np.roll(excess, 1)) & (excess > np.roll(excess, -1))
    peaks = np.sort(excess[is_peak])
    bar = 1.0
    while _is_within_tail(peaks, bar):
        bar *= 1.25
    return _jumps(curve, excess / bar, ratio)


def _is_within_tail(peaks: Floats, bar: float) -> bool:
    """Whether the height `bar` lies within the tail of the noise.

    Noise has more peaks just under a height than over it. Spikes that recur do not.
    """
    under_half, under_bar = np.searchsorted(peaks, (bar / 2, bar))
    just_under = under_bar - under_half
    over = len(peaks) - under_bar
    return bool(just_under >= max(_ORDINARY_PEAKS, over / 4))


def find_lasting_rise(curve: Curve, sigmas: float, ratio: float) -> Rise | None:
    """Finds the jump or the climb after which the curve stays above its earlier level, if there is one."""
    jumps = _jumps(curve, _excess(curve, curve.noise_before, sigmas, ratio), ratio)
    sudden = None
    if jumps:
        sudden = jumps[-1] if _is_still_up(curve, jumps[-1], ratio) else _unrecovered_jump(curve, jumps, ratio)
    start = _start_of_climb(curve, sigmas, ratio)
    if start is None or (sudden and sudden.start <= start + LEVEL_WINDOW):
        return sudden
    nearby = next((jump.start for jump in jumps if jump.start - LEVEL_WINDOW // 2 <= start <= jump.stop), start)
    return _rise(curve, nearby, len(curve))


def _unrecovered_jump(curve: Curve, jumps: list[Rise], ratio: float) -> Rise | None:
    """Finds the first jump after which the level never comes back, though it had time to.

    It need not stay far above.
    """
    half = curve.level_width // 2
    levels = curve.level[half:-half]  # of the whole window that starts at each point
    lowest_from = np.minimum.accumulate(levels[::-1])[::-1]
    margin = max(_ONSET_SIGMAS * curve.error_of(curve.level_width), _RECOVERED_SHARE * _log(ratio))
    latest = len(curve) - max(min(_RECOVERY_POINTS, len(curve) // 4), MIN_POINTS, curve.level_width)
    for jump in jumps:
        if jump.start <= latest and lowest_from[jump.start] - curve.level_before[jump.start] > margin:
            return _rise(curve, jump.start, len(curve))
    return None


def _is_still_up(curve: Curve, jump: Rise, ratio: float) -> bool:
    """Whether the curve ends within this jump, and more than `ratio` times above the level before it."""
    if jump.stop < len(curve) or len(curve) - jump.start < MIN_POINTS:
        return False
    return bool(median(curve.heights[_final_points(curve, jump)]) - curve.level_before[jump.start] > _log(ratio))


def find_jump_at(curve: Curve, step: int, sigmas: float, ratio: float) -> Rise | None:
    """Finds a jump that starts at a given step. Since the place is known beforehand, a smaller one is sure."""
    start = int(np.searchsorted(curve.steps, step))
    if not _MIN_POINTS_BEFORE <= start < len(curve):
        return None
    level = median(curve.heights[max(start - 2 * MIN_POINTS, 0) : start])
    noise = min(curve.noise_before[start], max(jitter(curve.heights[:start][-4 * LEVEL_WINDOW :]), curve.noise / 2))
    # The first loss after a resume may come before any update, and so be sound although the optimizer was lost.
    first = curve.heights[start : start + MIN_POINTS] - level
    is_high = first > max(sigmas * noise, _log(ratio))
    if not is_high[:_MIN_POINTS_BEFORE].any() or (len(first) > 1 and np.sort(first)[-2] < _ONSET_SIGMAS * noise):
        return None
    stop = _first_below(curve.level, start + MIN_POINTS, level + _RECOVERY_SIGMAS * noise)
    peak = start + int(np.argmax(curve.heights[start:stop]))
    before = median(curve.values[max(start - 2 * MIN_POINTS, 0) : start])
    return Rise(start=start, stop=stop, peak=peak, before=before, sigmas=float((curve.heights[peak] - level) / noise))


def end_of_low_start(curve: Curve) -> int | None:
    """Returns where a moving average that started too low has reached its level. None if the curve is no such one.

    It climbs ever more slowly from its first point, and the curve ends about as low as it started.
    """
    climbs = np.diff(curve.values[: MIN_POINTS + 1])
    is_settling = len(climbs) == MIN_POINTS and (climbs > 0).all() and (np.diff(climbs) < 0).all()
    if not is_settling or curve.blocks[-1] - curve.heights[0] > _log(LASTING_RATIO):
        return None
    return int(np.argmax(curve.values[: 2 * LEVEL_WINDOW]))


def final_level(curve: Curve, rise: Rise) -> float:
    """Returns the median value on which the curve ends after a rise."""
    return median(curve.values[_final_points(curve, rise)])


def _final_points(curve: Curve, rise: Rise) -> slice:
    return slice(-max(min(curve.block_width, (len(curve) - rise.start) // 2), 1), None)


def _log(ratio: float) -> float:
    return math.log(max(ratio, 1))


def _excess(curve: Curve, noise: Floats, sigmas: float, ratio: float) -> Floats:
    """Returns each point's height over the level before it, scaled so that 1 just meets both thresholds."""
    excess = (curve.heights - curve.level_before) / np.maximum(max(sigmas, 1) * noise, _log(ratio))
    excess[:_MIN_POINTS_BEFORE] = 0
    return excess


def _jumps(curve: Curve, excess: Floats, ratio: float) -> list[Rise]:
    """Finds each rise with an excess over 1, from its onset to its recovery."""
    candidates = np.flatnonzero(excess > 1)
    if not len(candidates):
        return []
    ahead = np.maximum(curve.heights, window_medians(curve.heights, MIN_POINTS, 0))
    ahead[-MIN_POINTS:] = curve.heights[-MIN_POINTS:]
    jumps = []
    stop = _MIN_POINTS_BEFORE
    while (following := np.searchsorted(candidates, stop)) < len(candidates):
        start = first = int(candidates[following])
        level, noise = curve.level_before[first], curve.noise_before[first]
        while start > max(stop, first - LEVEL_WINDOW) and curve.heights[start - 1] > level + _ONSET_SIGMAS * noise:
            start -= 1
        stop = _first_below(ahead, first + 1, level + max(_RECOVERY_SIGMAS * noise, _RECOVERED_SHARE * _log(ratio)))
        jumps.append(_rise(curve, start, stop))
    return jumps


def _first_below(heights: Floats, start: int, limit: float) -> int:
    """Returns the first index from `start` whose height is at most `limit`, or else the length.

    It looks ahead in growing strides, so that many short jumps cost no more than one long one.
    """
    stride = 64
    while start < len(heights):
        if (below := heights[start : start + stride] <= limit).any():
            return start + int(np.argmax(below))
        start, stride = start + stride, 2 * stride
    return len(heights)


def _start_of_climb(curve: Curve, sigmas: float, ratio: float) -> int | None:
    """Returns the index from which the curve climbs to its end, or None if it does not end clearly above its low."""
    blocks = curve.blocks
    lowest = float(blocks.min())
    error = max(curve.error_of(curve.block_width), jitter(blocks))
    is_clear = len(curve) >= MIN_POINTS and blocks[-1] - lowest > max(sigmas * error, _log(ratio))
    if not is_clear and blocks[-1] - max(curve.heights[0], lowest) < _RUNAWAY_HEIGHT:
        return None
    margin = min(_RECOVERY_SIGMAS * curve.error_of(LEVEL_WINDOW), (blocks[-1] - lowest) / 4)
    level = curve.level if len(curve) > LEVEL_WINDOW else curve.heights
    last_low = int(np.flatnonzero(level <= max(lowest + margin, level.min()))[-1])
    return min(last_low + 1, len(curve) - 1)


def _rise(curve: Curve, start: int, stop: int) -> Rise:
    peak = start + int(np.argmax(curve.heights[start:stop]))
    before = median(curve.values[max(start - min(LEVEL_WINDOW, len(curve) // 4 + 1), 0) : max(start, 1)])
    sigmas = float((curve.heights[peak] - curve.level_before[start]) / curve.noise_before[start])
    return Rise(start=start, stop=stop, peak=peak, before=before, sigmas=sigmas)
