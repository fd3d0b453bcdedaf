"""Finds the steps of a printed log's training lines, from whichever of their counters counts."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.training.logs.printed.fields import BATCH, BATCH_TOTAL, EPOCH, STEP, STEP_TOTAL
from tfdebug.loaders.training.logs.printed.search import BAR, BAR_TOTAL, NEAR_EPOCH, NEAR_STEP
from tfdebug.loaders.training.logs.steps import MAX_STEP, forward_filled

Floats = NDArray[np.float64]
Columns = Callable[[str], Floats]
"""Gives one number of each training line, by its name."""

_MOST = 0.8
"""The share of the lines, or of the epochs, that must show a pattern. A resume breaks it now and then."""
_NEAR = 0.2
"""The share of an epoch's length within which a count is at its start or its end, and another length is the same."""


def find_epochs(column: Columns) -> Floats | None:
    """Returns each line's epoch, from the line itself or from one above it."""
    for name in (EPOCH, NEAR_EPOCH):
        epochs = forward_filled(column(name))
        known = epochs[np.isfinite(epochs)]
        if 2 * len(known) > len(epochs) and (name == EPOCH or np.ptp(known) > 0):
            return np.where(np.isfinite(epochs), epochs, known[0])
    return None


def find_steps(column: Columns, epochs: Floats | None, remarks: list[str]) -> Floats | None:
    """Returns each line's step, or None if nothing counts the lines."""
    for name, total in ((STEP, STEP_TOTAL), (BATCH, BATCH_TOTAL)):
        counts = column(name)
        if _are_whole(counts) and (np.ptp(counts) > 0 or (len(counts) == 1 and name == STEP)):
            return _through_epochs(counts, column(total), epochs, remarks, is_named=name == STEP)
    if (steps := _from_bars(column(BAR), column(BAR_TOTAL))) is not None:
        remarks.append("Steps were taken from the progress bar.")
        return _through_epochs(steps, column(BAR_TOTAL), epochs, remarks, is_named=True)
    steps = np.nan_to_num(column(NEAR_STEP))
    if len(steps) > 1 and np.mean(np.diff(steps) != 0) > _MOST:
        return _through_epochs(steps, column(STEP_TOTAL), epochs, remarks, is_named=True)
    return None


def _are_whole(counts: Floats) -> bool:
    return bool((np.abs(counts) <= MAX_STEP).all() and not (counts % 1).any())


def usual_total(totals: Floats) -> float:
    """Returns the most common of some counters' totals, or NaN if they have none."""
    values, counts = np.unique(totals[totals > 0], return_counts=True)
    return float(values[counts.argmax()]) if len(values) else np.nan


def _from_bars(bars: Floats, totals: Floats) -> Floats | None:
    """Returns the positions of the bars after the lines, if they are consistent.

    Lines and bars go to two streams, which a redirect may interleave wrongly.
    """
    has_bar = totals == usual_total(totals)
    gaps = np.diff(bars[has_bar])
    if len(gaps) == 0 or not has_bar[:-1].all() or not gaps.all():
        return None
    return bars if has_bar[-1] else np.append(bars[:-1], bars[-2] + gaps[-1])  # the output may end before the last bar


def _through_epochs(
    counts: Floats, totals: Floats, epochs: Floats | None, remarks: list[str], *, is_named: bool
) -> Floats:
    """Numbers a counter through, if it starts again in each epoch."""
    falls = counts[1:] < counts[:-1]
    if epochs is not None and (new_epoch := np.diff(np.floor(epochs)) > 0).any():
        if np.mean(counts[1:][new_epoch] <= counts[:-1][new_epoch]) <= _MOST or not falls[new_epoch].any():
            return counts
        finished = np.floor(epochs) - min(np.floor(epochs.min()), 1)
    else:
        wraps = falls & (counts[:-1] >= (1 - _NEAR) * counts.max()) & (counts[1:] <= _NEAR * counts.max())
        # A step that starts again once is a second run. A bar that does is a second epoch.
        if np.count_nonzero(wraps) <= is_named:
            return counts
        finished = np.cumsum(np.append(0, wraps))
    remarks.append("The step starts again in each epoch, so steps were counted across epochs.")
    with np.errstate(over="ignore", invalid="ignore"):
        steps: Floats = finished * _epoch_lengths(counts, totals) + counts
    return steps


def _epoch_lengths(counts: Floats, totals: Floats) -> Floats:
    """Returns the steps in each line's epoch. Epochs of about one length count as equal, so that none overlap."""
    if np.isnan(usual := usual_total(totals)) or counts.max() > 2 * np.nanmax(totals):
        return np.full(len(counts), counts.max() + (counts.min() == 0))
    is_of_another_job = np.abs(totals / usual - 1) > _NEAR
    return np.where(is_of_another_job, totals, np.nanmax(totals[~is_of_another_job]))
