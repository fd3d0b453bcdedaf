"""Finds where a noisy series left its level for good."""

import math

import numpy as np
from msgspec import Struct, structs

from tfdebug.analyzers.compute.curve import MIN_POINTS
from tfdebug.analyzers.compute.series import jitter
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.training.logs.log import Series

SIGMAS = 6
"""The standard errors by which a level must move. The best of twenty levels lies about 2 out by chance."""

_BLOCKS = 20
_MIN_WIDTH = 3
_HEADS = (1, 3, 9, 27)
_MOST = 0.75
"""The share of a shift at which it counts as made. The rest is often a long, slow tail."""
_MIN_BEND = 0.15
"""How far a curve must sag below a straight line, as a share of the shift, to have begun later than that line."""
_MIN_DEPARTURE = 0.05
"""The share of the shift by which a curve without noise must have moved at the onset."""


class Shift(Struct, frozen=True, kw_only=True):
    """A move of a metric's level that lasts to the end of the log."""

    metric: str
    step: int
    """The onset: the first logged step that is off the earlier level."""
    made_at: int
    """The step by which most of the move was made."""
    duration: int
    """The steps from the last point before the onset to `made_at`."""
    first: float
    """The level at the start of the log."""
    furthest: float
    """The level that lay furthest from the final one: for a fall, the peak."""
    before: float
    """The level just before the onset."""
    after: float
    """The level at the end of the log."""


def find_shift(
    series: Series, sign: int, sigmas: float = SIGMAS, *, is_spiky: bool = False, trusts_start: bool = True
) -> Shift | None:
    """Finds a lasting rise (`sign` 1) or fall (-1) in a finite series, if there is one that noise cannot explain.

    Levels are means, since the median of a sparse reward leaps between 0 and 1; for a spiky series they are medians.
    They are taken over a twentieth of the series, and over more where the noise needs it. With `trusts_start`, the
    first few points count as a level too: a policy can collapse at once, and then only those show where it stood.
    """
    values = sign * series.values
    if len(values) < 2 * MIN_POINTS:
        return None
    noise = jitter(values) if is_spiky else point_noise(values)
    narrowest = max(len(values) // _BLOCKS, _MIN_WIDTH)
    for width in (narrowest, 2 * narrowest, 4 * narrowest):
        if width > len(values) // 3:
            break
        levels = _levels(values, width, is_spiky)
        after = float(levels[-1])
        start = len(values) % width + int(np.argmin(levels)) * width
        heads = [(0, count) for count in _HEADS if count < width and trusts_start]
        wander = math.sqrt(2) * jitter(levels)  # a smoothed series has little noise, and yet its level wanders
        clear = [
            (level, first)
            for first, count in ((start, width), *heads)
            if after - (level := _level(values[first : first + count], is_spiky))
            > sigmas * max(noise * math.sqrt(1 / count + 1 / width), wander)
        ]
        if not clear:
            continue
        low, start = min(clear)
        if np.median(values[-max(width // 2, _MIN_WIDTH) :]) < (low + after) / 2:  # it is on its way back
            return None
        onset, made, before = _onset(values, start, low, after, noise, width)
        return Shift(
            metric=series.name,
            step=int(series.steps[onset]),
            made_at=int(series.steps[made]),
            duration=int(series.steps[made] - series.steps[onset - 1]),
            first=sign * _level(values[:width], is_spiky),
            furthest=sign * low + 0.0,  # the sum turns -0.0 into 0.0
            before=sign * before + 0.0,
            after=sign * after + 0.0,
        )
    return None


def find_relative_shift(series: Series, sign: int, sigmas: float = SIGMAS) -> Shift | None:
    """Finds a shift in a negative series whose noise grows with its size, as a log-probability's does."""
    if series.values.max(initial=-1) >= 0:
        return find_shift(series, sign, sigmas)
    shift = find_shift(Series(series.name, series.steps, -np.log(-series.values)), sign, sigmas)
    levels = ("first", "furthest", "before", "after")
    return shift and structs.replace(shift, **{name: -math.exp(-getattr(shift, name)) for name in levels})


def point_noise(values: Floats) -> float:
    """Estimates the deviation from point to point, without the largest step, which may be the shift itself."""
    squares = np.square(np.diff(values))
    return math.sqrt(max(squares.sum() - squares.max(), 0) / (2 * (len(squares) - 1)))


def _level(values: Floats, is_spiky: bool) -> float:
    return float(np.median(values) if is_spiky else values.mean())


def _levels(values: Floats, width: int, is_spiky: bool) -> Floats:
    """Returns the level of each block of `width` points. The blocks end with the series."""
    blocks = values[len(values) % width :].reshape(-1, width)
    levels: Floats = np.median(blocks, axis=1) if is_spiky else blocks.mean(axis=1)
    return levels


def _onset(values: Floats, start: int, low: float, after: float, noise: float, width: int) -> tuple[int, int, float]:
    """Returns the index at which a rise began, the index by which most of it was made, and the level before it.

    A slow drift may come first. So the rise is sought from the bend: the point furthest under a straight line.
    """
    size = after - low
    shares = np.clip((values[start:] - low) / size, -1, 1.5)
    noise /= size
    made = _lasting_crossing(np.minimum(shares, 1), _MOST) if noise < 0.1 else _lasting_crossing(shares, 0.5)
    reach = min(math.ceil(min(8 * noise, width) ** 2), width) or 1
    sums = np.cumsum(np.pad(shares[:made], (reach, 0)))
    sag = np.linspace(0, _MOST, made + 1)[:made] - (sums[reach:] - sums[:-reach]) / reach
    bend = int(np.argmax(sag)) if sag.max() > _MIN_BEND + noise / math.sqrt(reach) else 0
    base = float(shares[max(bend + 1 - width, 0) : bend + 1].mean()) if bend else 0.0
    # A signal's noise often changes with its level, so that before the bend is taken where there is enough of it.
    scatter = 3 * point_noise(shares[: bend + 1]) if bend >= 2 * MIN_POINTS else noise
    departure = min(max(scatter, _MIN_DEPARTURE), (1 - base) / 2)
    onset = bend + _lasting_crossing(shares[bend : made + 1], base + departure)
    return start + onset, start + made, low + base * size


def _lasting_crossing(values: Floats, level: float) -> int:
    """Returns the index, after the first, that best parts the values under a level from those over it."""
    return 1 + int(np.argmin(np.cumsum(values[:-1] - level)))
