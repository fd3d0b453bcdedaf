"""Finds where a curve leaves its level upward: jumps that pass, jumps that last, and slow climbs."""

import math

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.compute.curve import FEWEST_POINTS, LEVEL_WINDOW, Curve
from tfdebug.analyzers.compute.series import Floats, jitter, middle, window_medians

_LEAD_IN = 3
"""Points that a jump needs before it, to have a level to leave."""
_ONSET_SIGMAS, _RECOVERY_SIGMAS = 3, 2
_RECOVERED = 1 / 3
"""A jump is over once it is down to this share of the least height that makes one."""
_LONG_ENOUGH = 2 * LEVEL_WINDOW
"""Points in which a passing spike comes back. In a short log, a quarter of them will do."""
_ORDINARY_PEAKS = 3
"""So many peaks of half a spike's height or more make it part of the noise's tail."""
_RUNAWAY = math.log(10)
"""A rise over the first loss that no noise explains, however few the points."""


class Rise(Struct, frozen=True):
    """`start`, `stop` and `peak` index the curve; `stop` is its length if it never comes back."""

    start: int
    stop: int
    peak: int
    before: float
    """The level that it left, in the metric's own unit."""
    sigmas: float
    """The peak's height over that level, in deviations of the noise."""


def find_spikes(curve: Curve, sigmas: float, ratio: float) -> list[Rise]:
    """Jumps that stand clear of the curve's ordinary peaks, however heavy the tail of its noise."""
    if len(curve) < FEWEST_POINTS:
        return []
    noise = np.maximum(curve.noise_before, curve.noise_after)
    excess = _excess(curve, noise, sigmas, ratio)
    is_peak = (excess > 0.5) & (excess >= np.roll(excess, 1)) & (excess > np.roll(excess, -1))
    peaks, bar = np.sort(excess[is_peak]), 1.0
    while _is_within_tail(peaks, bar):
        bar *= 1.25
    return _jumps(curve, excess / bar, ratio)


def _is_within_tail(peaks: Floats, bar: float) -> bool:
    """Noise has more peaks just under a height than over it. Spikes that recur do not."""
    half, whole = np.searchsorted(peaks, (bar / 2, bar))
    return bool(whole - half >= max(_ORDINARY_PEAKS, (len(peaks) - whole) / 4))


def find_lasting_rise(curve: Curve, sigmas: float, ratio: float) -> Rise | None:
    """The jump or the climb after which the curve stays above its earlier level."""
    jumps = _jumps(curve, _excess(curve, curve.noise_before, sigmas, ratio), ratio)
    sudden = None
    if jumps:
        sudden = jumps[-1] if _is_still_up(curve, jumps[-1], ratio) else _setback(curve, jumps, ratio)
    start = _start_of_climb(curve, sigmas, ratio)
    if start is None or (sudden and sudden.start <= start + LEVEL_WINDOW):
        return sudden
    nearby = next((jump.start for jump in jumps if jump.start - LEVEL_WINDOW // 2 <= start <= jump.stop), start)
    return _rise(curve, nearby, len(curve))


def _setback(curve: Curve, jumps: list[Rise], ratio: float) -> Rise | None:
    """The first jump after which the level, though it had long to, never comes back. It need not stay far above."""
    half = curve.level_width // 2
    levels = curve.level[half:-half]  # of the whole window that starts at each point
    lowest_from = np.minimum.accumulate(levels[::-1])[::-1]
    margin = max(_ONSET_SIGMAS * curve.error_of(curve.level_width), _RECOVERED * _log(ratio))
    latest = len(curve) - max(min(_LONG_ENOUGH, len(curve) // 4), FEWEST_POINTS, curve.level_width)
    for jump in jumps:
        if jump.start <= latest and lowest_from[jump.start] - curve.level_before[jump.start] > margin:
            return _rise(curve, jump.start, len(curve))
    return None


def _is_still_up(curve: Curve, jump: Rise, ratio: float) -> bool:
    if jump.stop < len(curve) or len(curve) - jump.start < FEWEST_POINTS:
        return False
    return bool(middle(curve.heights[_ending(curve, jump)]) - curve.level_before[jump.start] > _log(ratio))


def final_level(curve: Curve, rise: Rise) -> float:
    return middle(curve.values[_ending(curve, rise)])


def _ending(curve: Curve, rise: Rise) -> slice:
    return slice(-max(min(curve.block_width, (len(curve) - rise.start) // 2), 1), None)


def _log(ratio: float) -> float:
    return math.log(max(ratio, 1))


def _excess(curve: Curve, noise: Floats, sigmas: float, ratio: float) -> Floats:
    """Each point's height over the level before it, where 1 just meets both thresholds."""
    excess = (curve.heights - curve.level_before) / np.maximum(max(sigmas, 1) * noise, _log(ratio))
    excess[:_LEAD_IN] = 0
    return excess


def _jumps(curve: Curve, excess: Floats, ratio: float) -> list[Rise]:
    candidates = np.flatnonzero(excess > 1)
    if not len(candidates):
        return []
    ahead = np.maximum(curve.heights, window_medians(curve.heights, FEWEST_POINTS, 0))
    ahead[-FEWEST_POINTS:] = curve.heights[-FEWEST_POINTS:]
    jumps, stop = [], _LEAD_IN
    while (following := np.searchsorted(candidates, stop)) < len(candidates):
        start = first = int(candidates[following])
        level, noise = curve.level_before[first], curve.noise_before[first]
        while start > max(stop, first - LEVEL_WINDOW) and curve.heights[start - 1] > level + _ONSET_SIGMAS * noise:
            start -= 1
        stop = _first_below(ahead, first + 1, level + max(_RECOVERY_SIGMAS * noise, _RECOVERED * _log(ratio)))
        jumps.append(_rise(curve, start, stop))
    return jumps


def _first_below(heights: Floats, start: int, limit: float) -> int:
    """Looks ahead in growing strides, so that many short jumps cost no more than one long one."""
    stride = 64
    while start < len(heights):
        if (below := heights[start : start + stride] <= limit).any():
            return start + int(np.argmax(below))
        start, stride = start + stride, 2 * stride
    return len(heights)


def _start_of_climb(curve: Curve, sigmas: float, ratio: float) -> int | None:
    blocks = curve.blocks
    lowest = float(blocks.min())
    error = max(curve.error_of(curve.block_width), jitter(blocks))
    is_clear = len(curve) >= FEWEST_POINTS and blocks[-1] - lowest > max(sigmas * error, _log(ratio))
    if not is_clear and blocks[-1] - max(curve.heights[0], lowest) < _RUNAWAY:
        return None
    margin = min(_RECOVERY_SIGMAS * curve.error_of(LEVEL_WINDOW), (blocks[-1] - lowest) / 4)
    level = curve.level if len(curve) > LEVEL_WINDOW else curve.heights
    last_low = int(np.flatnonzero(level <= max(lowest + margin, level.min()))[-1])
    return min(last_low + 1, len(curve) - 1)


def _rise(curve: Curve, start: int, stop: int) -> Rise:
    peak = start + int(np.argmax(curve.heights[start:stop]))
    before = middle(curve.values[max(start - min(LEVEL_WINDOW, len(curve) // 4 + 1), 0) : max(start, 1)])
    return Rise(
        start, stop, peak, before, float((curve.heights[peak] - curve.level_before[start]) / curve.noise_before[start])
    )
