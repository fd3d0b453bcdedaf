"""Gives each row of a table its step."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.blank_losses import rows_due, rows_with_a_loss
from tfdebug.loaders.training.logs.table import Column, Table

Steps = NDArray[np.int64]

NO_STEP = np.iinfo(np.int64).min
MAX_STEP = 2**53
"""The highest step. Steps pass through a float64, which counts exactly up to here."""


def steps_of_rows(columns: dict[str, Column], loss: str, table: Table) -> Steps:
    """Returns each row's step.

    A row with none of its own takes the one before it, unless it holds a loss: then it has NO_STEP.
    """
    loss_rows, length, remarks = columns[loss].rows, table.length, table.remarks
    same_run = [
        name for name in columns if column_names.run_of(name) in ("", column_names.run_of(loss)) and name != loss
    ]
    epoch_names = list(filter(column_names.is_epoch, same_run))
    epochs = _dense(columns[epoch_names[0]], length) if epoch_names else np.full(length, np.nan)
    for name in (*column_names.step_columns(same_run), *filter(column_names.is_batch_index, same_run), *epoch_names):
        steps = _dense(columns[name], length)
        steps[~(np.abs(steps) <= MAX_STEP)] = np.nan
        at_loss = steps[loss_rows]
        known = at_loss[~np.isnan(at_loss)]
        if 2 * len(known) <= len(at_loss) or (known % 1).any():
            continue
        if name in epoch_names:
            if _repeats_often(known):
                continue
            remarks.append(f"There is no step column, so {name!r} is used as the step.")
        elif _number_through_epochs(steps, forward_filled(epochs), loss_rows[~np.isnan(at_loss)]):
            remarks.append(f"{name!r} starts again in each epoch, so steps were counted across epochs.")
        result = np.nan_to_num(forward_filled(steps)).astype(np.int64)
        if len(known) < len(at_loss):
            result[loss_rows[np.isnan(at_loss)]] = NO_STEP
            _note_stepless(np.isnan(at_loss), columns[loss].values, table)
        return result
    remarks.append("There is no step column, so the logged losses are numbered from 1.")
    counted = np.full(length, np.nan)
    loss_rows = rows_with_a_loss(columns[loss], rows_due(loss, columns, table))
    counted[loss_rows] = _count_steps(epochs[loss_rows])
    return np.nan_to_num(forward_filled(counted)).astype(np.int64)


def _note_stepless(is_stepless: NDArray[np.bool_], losses: NDArray[np.float64], table: Table) -> None:
    """Notes the losses without a step. One here and there is an epoch's mean, but a stretch of them is the curve."""
    count = int(is_stepless.sum())
    is_a_stretch = (is_stepless[2:] & is_stepless[1:-1] & is_stepless[:-2]).any()
    if is_a_stretch or not np.isfinite(losses[is_stepless]).all():
        table.unread.append(f"{count:,} {'row has' if count == 1 else 'rows have'} a loss and no step")
    else:
        table.remarks.append(f"Rows with a loss and no step were skipped: {count:,}.")


def _repeats_often(epochs: NDArray[np.float64]) -> bool:
    return 10 * int(np.count_nonzero(np.diff(epochs) == 0)) > len(epochs)


def _dense(column: Column, length: int) -> NDArray[np.float64]:
    """Returns a column with a value for every row: NaN where it has none."""
    dense = np.full(length, np.nan)
    dense[column.rows] = column.values
    return dense


def forward_filled(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the values with each NaN replaced by the last number before it."""
    return values[np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))))]


def _number_through_epochs(steps: NDArray[np.float64], epochs: NDArray[np.float64], rows: Steps) -> bool:
    """Renumbers, in place, steps that start again in each epoch.

    Returns whether it did. A step that falls as the epoch rises counts within its epoch, and is no resume.
    """
    before, after = rows[:-1], rows[1:]
    new_epoch = epochs[after] > epochs[before]
    if not new_epoch.any() or (steps[after] >= steps[before])[new_epoch].any():
        return False
    counts_from_zero = steps[rows].min() == 0
    epoch_length = steps[rows].max() + (1 if counts_from_zero else 0)
    distinct = np.unique(epochs[rows])
    if epoch_length * len(distinct) > MAX_STEP:
        return False
    steps += epoch_length * np.searchsorted(distinct, np.nan_to_num(epochs, nan=-np.inf))
    return True


def _count_steps(epochs: NDArray[np.float64]) -> Steps:
    """Numbers the rows from 1. Where the epoch falls the run was resumed, and the count goes back with it."""
    counts = np.empty(len(epochs), np.int64)
    kept_epochs = np.empty(len(epochs))  # of the rows that no resume has gone back over
    kept = 0
    resumes = np.flatnonzero(epochs[1:] < epochs[:-1]) + 1
    for start, end in pairwise([0, *resumes.tolist(), len(epochs)]):
        kept = int(np.searchsorted(kept_epochs[:kept], epochs[start]))
        kept_epochs[kept : kept + end - start] = epochs[start:end]
        counts[start:end] = np.arange(kept, kept + end - start) + 1
        kept += end - start
    return counts
