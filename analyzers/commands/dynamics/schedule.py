"""Recognises a learning-rate schedule: its warm-up, its shape, and the places where it breaks."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from tfdebug.analyzers.commands.dynamics.report import ScheduleShape
from tfdebug.analyzers.compute.precision import rounding_unit
from tfdebug.analyzers.compute.series import Steps, count_trailing, true_runs
from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.training.logs.log import Series

_MIN_JUMP_RATIO = 1.2
_MIN_JUMP_UNITS = 1.5
"""In units of the rate's last decimal. Rounding makes a jump of one out of any slope."""
_MIN_SLOPE_RATIO = 4
"""How many times steeper than the slopes beside it a jump must be."""
_EARLY_SHARE = 0.1
"""The share of a run within which a first jump upward ends a warm-up."""
_CYCLE_END_SHARE = 0.15
"""The share of its peak under which the rate has finished a cycle."""
_MIN_STAIRS = 6
_FIT_POINTS = 256
_CLOSE_FIT = 0.004
"""The RMS error, as a share of the rate's range, under which no more complex shape is tried."""
_LOOSE_FIT = 0.02
"""The RMS error, as a share of the rate's range, from which a shape does not fit."""


class Break(Struct, frozen=True):
    """A change that no usual schedule makes. `step` is the first with the new rate."""

    kind: Literal["jump", "drop", "second warm-up", "freeze"]
    step: int
    previous_step: int
    before: float
    after: float


class Schedule(Struct):
    """What was recognised in a logged learning rate."""

    shape: ScheduleShape = "unknown"
    warmup_end: int | None = None
    breaks: list[Break] = field(default_factory=list)
    restarts: list[int] = field(default_factory=list)
    """The steps at which a cyclical schedule turns upward."""


def read_schedule(rate: Series, resumed_at: Sequence[int]) -> Schedule:
    """Finds a rate's warm-up, breaks and restarts, and its shape between the warm-up and the first break."""
    if len(rate.values) < 3 or rate.values.min() < 0 or not rate.values.any():
        return Schedule()
    changes = np.flatnonzero(np.diff(rate.values, prepend=-1))
    is_staircase = _are_stairs(changes) or _are_stairs(np.flatnonzero(np.diff(rate.values) < 0))
    # A rate that is set once an epoch and logged at every step is judged by its stairs.
    steps, values = (rate.steps[changes], rate.values[changes]) if is_staircase else (rate.steps, rate.values)
    least = _MIN_JUMP_UNITS * rounding_unit(rate.values)
    jumps = [each for each in _breaks(steps, values, resumed_at) if abs(each.after - each.before) > least]
    breaks = sorted([*jumps, *_freezes(rate, resumed_at)], key=lambda each: each.step)
    if breaks:
        steps, values = steps[steps < breaks[0].step], values[steps < breaks[0].step]
    moves = np.diff(values)
    falls = np.flatnonzero(moves < 0)
    top = int(np.argmax(values[: falls[0] + 1] if len(falls) else values))
    schedule = Schedule(warmup_end=int(steps[top]) if top else None, breaks=breaks)
    if np.ptp(values[top:]) > 0.1 * values[top]:
        moving = np.flatnonzero(moves)
        turns = moving[1:][(moves[moving[1:]] > 0) & (moves[moving[:-1]] < 0)]
        schedule.restarts = steps[turns + 1].tolist()
    if schedule.restarts:
        schedule.shape = "cyclical"
    elif top == len(values) - 1:
        schedule.shape = "warmup" if top else "unknown"
    else:
        schedule.shape = _shape(steps[top:], values[top:], is_staircase)
    return schedule


def _are_stairs(changes: Steps) -> bool:
    """Whether a rate that changes at these indices is held for several points at a time."""
    return len(changes) >= _MIN_STAIRS and median(np.diff(changes)) > 1


def longest_stop(rate: Series) -> tuple[int, int] | None:
    """Returns the start and stop index of the longest run of zero rates, or None.

    Zeros before a warm-up are left out: they are steps that a loss scaler skipped.
    """
    starts, stops = true_runs(rate.values == 0)
    if len(starts) and starts[0] == 0 and stops[0] < len(rate.values):
        starts, stops = starts[1:], stops[1:]
    if not len(starts):
        return None
    longest = np.argmax(stops - starts)
    return int(starts[longest]), int(stops[longest])


def _breaks(steps: Steps, values: Floats, resumed_at: Sequence[int]) -> Iterator[Break]:
    """Yields the jumps, drops and second warm-ups that neither a warm-up nor a cyclical schedule explains."""
    before, after = values[:-1], values[1:]
    slopes = (after - before) / np.diff(steps.astype(np.float64))
    padded = np.pad(np.abs(slopes), 2)
    earlier, later = np.maximum(padded[:-4], padded[1:-3]), padded[3:-1]
    is_abrupt = np.abs(slopes) > _MIN_SLOPE_RATIO * earlier
    is_abrupt[0] = False
    peaks = np.maximum.accumulate(values)[:-1]
    resumes = np.sort(np.array(resumed_at, np.int64))
    is_resume = np.searchsorted(resumes, steps[1:], "right") > np.searchsorted(resumes, steps[:-1])

    rises = is_abrupt & (after > _MIN_JUMP_RATIO * before) & (slopes > _MIN_SLOPE_RATIO * later)
    is_early = steps[1:] - steps[0] <= _EARLY_SHARE * (steps[-1] - steps[0])
    ends_warmup = (before == peaks) & (is_early | (peaks == 0))
    returns = rises & (after <= _MIN_JUMP_RATIO * peaks)
    is_restart = returns & ((before < _CYCLE_END_SHARE * peaks) | (np.count_nonzero(returns) > 1)) & ~is_resume
    drops = is_abrupt & (before > _MIN_JUMP_RATIO * after)
    climbs_again = drops & np.append(slopes[1:] > 0, False)
    leaves_decay = drops & (np.roll(slopes, 1) < 0) & (np.roll(slopes, 2) < 0) & (after > 0) & ~climbs_again
    factors = after / np.maximum(np.maximum(before, after), np.finfo(float).tiny)
    leaves_decay &= ~np.isclose(factors, np.roll(factors, 1), rtol=0.05)  # one more halving, sooner than the last
    is_sawtooth = (np.count_nonzero(climbs_again) > 2) & ~is_resume

    def found(kind: Literal["jump", "drop", "second warm-up"], mask: NDArray[np.bool_]) -> Iterator[Break]:
        for index in np.flatnonzero(mask):
            yield Break(
                kind=kind,
                step=int(steps[index + 1]),
                previous_step=int(steps[index]),
                before=float(before[index]),
                after=float(after[index]),
            )

    yield from found("jump", rises & ~ends_warmup & ~is_restart)
    yield from found("second warm-up", climbs_again & ~is_sawtooth)
    yield from found("drop", leaves_decay)


def _freezes(rate: Series, resumed_at: Sequence[int]) -> Iterator[Break]:
    """Yields a break if the decay stops where the run was resumed. Elsewhere, it is a schedule's floor."""
    first = len(rate.values) - count_trailing(rate.values == rate.values[-1])
    if 2 <= first <= len(rate.values) - 5 and 0 < rate.values[first] < rate.values[first - 1] < rate.values[first - 2]:
        previous, step, following = (int(each) for each in rate.steps[first - 1 : first + 2])
        if any(previous <= resume <= following for resume in resumed_at):
            frozen = float(rate.values[first])
            yield Break(kind="freeze", step=following, previous_step=step, before=frozen, after=frozen)


def _shape(steps: Steps, values: Floats, is_staircase: bool) -> ScheduleShape:
    """Names the shape of a rate from its peak on."""
    if np.ptp(values) <= 1e-3 * values[0]:
        return "constant"
    moving = np.flatnonzero(np.diff(values))
    has_few_stairs = len(moving) < _MIN_STAIRS and len(values) > 2 * len(moving)
    if has_few_stairs:
        return "step" if values[-1] else "constant"
    held = int(moving[0])
    if held > max(len(values) // 10, 2):
        return "warmup-stable-decay"
    # The peak may have been logged while the rate still rose, and a floor is no part of the decay.
    has_points_to_spare = len(moving) > 4
    has_floor = moving[-1] + 2 < len(values)
    start = 1 if has_points_to_spare else 0
    stop = int(moving[-1]) + (1 if has_floor and has_points_to_spare else 2)
    if stop - start < 3:
        return "unknown"
    picked = np.linspace(start, stop - 1, min(stop - start, _FIT_POINTS)).astype(np.int64)
    shape = _best_fitting_shape((steps[picked] - steps[0]).astype(np.float64), values[picked] / values.max())
    is_steep = median(values[moving + 1] / np.maximum(values[moving], 1e-300)) < 0.85
    return "step" if is_staircase and is_steep and shape in ("exponential", "other") else shape


def _best_fitting_shape(times: Floats, rates: Floats) -> ScheduleShape:
    """Returns the shape that fits best. A short piece of any is a line, so a line that fits closely wins."""

    def line(x: Floats, y: Floats) -> Floats:
        x = x - x.mean()
        fitted: Floats = y.mean() + x * (x * y).sum() / (np.square(x).sum() or 1)
        return fitted

    def error(fitted: Floats) -> float:
        return float(np.sqrt(np.square(fitted - rates).mean()) / (np.ptp(rates) or 1))

    errors: dict[ScheduleShape, float] = {"linear": error(line(times, rates))}
    if errors["linear"] < _CLOSE_FIT:
        return "linear"
    if rates.min() > 1e-30:
        errors["exponential"] = error(np.exp(line(times, np.log(rates))))
        errors["inverse-sqrt"] = error(np.maximum(line(times, rates**-2.0), 1e-9) ** -0.5)
    # The run may have stopped before its schedule, and the peak lies somewhere between two logged steps.
    lengths = times[-1] * np.geomspace(0.95, 20, 80)
    gap = times[1] - times[0]
    shifts = (-gap / 2, 0, gap / 2, gap)
    errors["cosine"] = min(error(line(np.cos(np.pi * (times + s) / n), rates)) for n in lengths for s in shifts)
    if min(errors.values()) > _CLOSE_FIT:
        ends = (np.maximum(1 - times / length, 0) for length in lengths[:20])
        errors["polynomial"] = min(error(line(left**power, rates)) for left in ends for power in (0.5, 0.9, 2, 3))
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < _LOOSE_FIT else "other"
