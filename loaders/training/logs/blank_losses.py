"""Tells a loss that went blank from one that was not logged in a row.

pandas saves NaN as an empty cell, and strict JSON as `null`. But loggers also leave the loss blank in the rows of other
metrics, and at the steps between two logged losses. So a blank counts only where a loss was due.
"""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.log import Series
from tfdebug.loaders.training.logs.table import Column, Rows, Table

MIN_BLANKS = 3
"""How many losses in a row must be blank to be read as NaN. Fewer may be rows that were written for another reason."""

_RECENT_GAPS = 10


class Blanks(Struct, frozen=True):
    """The steps at which a loss was due and is blank."""

    nan: NDArray[np.int64]
    doubtful: NDArray[np.int64]
    """Those that are too few to be read as NaN."""


def rows_due(name: str, columns: Mapping[str, Column], table: Table) -> Rows:
    """Returns those of a loss's blank rows that are like its others: no evaluation's, message's or other logger's."""
    if not len(blank_rows := table.blank_rows(name)):
        return blank_rows
    has_loss = np.zeros(table.length, np.bool_)
    has_loss[columns[name].rows] = True
    is_foreign = np.zeros(table.length, np.bool_)
    for other, column in columns.items():
        shared = int(np.count_nonzero(has_loss[column.rows]))
        is_evaluation = column_names.is_held_out(other) and 2 * shared < len(columns[name].rows)
        if not shared or is_evaluation or column_names.run_of(other) not in ("", column_names.run_of(name)):
            is_foreign[column.rows] = True
    for other in table.text_columns() - columns.keys():
        rows = table.text_rows(other)
        if 2 * np.count_nonzero(has_loss[rows]) < min(len(rows), len(columns[name].rows)):
            is_foreign[rows] = True
    return blank_rows[~is_foreign[blank_rows]]


def rows_with_a_loss(loss: Column, blank_rows: Rows) -> Rows:
    """Returns the rows that hold a loss, and those in which it was due by the rows' own order."""
    found = find_blanks(Series("", loss.rows, loss.values), blank_rows)
    return np.sort(np.concatenate([loss.rows, found.nan, found.doubtful]))


def find_blanks(series: Series, blank_steps: NDArray[np.int64]) -> Blanks:
    """Picks the blank steps at which the series, by the pace of its other points, should have one."""
    steps = series.steps
    blank = np.setdiff1d(np.unique(blank_steps[blank_steps > steps[0]]), steps, assume_unique=True)
    if len(steps) < 2 or not len(blank):
        return Blanks(blank[:0], blank[:0])
    gaps = np.diff(steps)
    before = np.searchsorted(steps, blank) - 1
    since, is_trailing = blank - steps[before], before == len(gaps)

    # A hole is a gap that the same pace leads up to, and goes on after.
    pace = gaps[np.maximum(before - 1, 0)]
    is_steady = gaps[np.maximum(before - 2, 0)] == pace
    resumes = (before + 1 >= len(gaps)) | (gaps[np.minimum(before + 1, len(gaps) - 1)] % pace == 0)
    is_due = is_steady & resumes & (since % pace == 0)
    is_nan = is_due & (np.bincount(before[is_due], minlength=len(steps))[before] >= MIN_BLANKS)

    recent = gaps[-_RECENT_GAPS:]
    is_overdue = since[-1] >= MIN_BLANKS * max(float(np.median(recent)), float(gaps[-1]))
    if is_overdue and np.count_nonzero(is_trailing) >= MIN_BLANKS:
        is_nan |= is_trailing & (since >= recent.min())
    return Blanks(blank[is_nan], blank[is_due & ~is_nan])


def with_nan(series: Series, steps: NDArray[np.int64]) -> Series:
    """Returns the series with a NaN at each of these steps, which it lacks."""
    places = np.searchsorted(series.steps, steps)
    return Series(series.name, np.insert(series.steps, places, steps), np.insert(series.values, places, np.nan))
