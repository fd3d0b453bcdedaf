"""Gives each row of a table its step."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.table import Column

Steps = NDArray[np.int64]

NO_STEP = np.iinfo(np.int64).min
MAX_STEP = 2**53
"""Steps pass through a float64, which counts exactly up to here."""


def steps_of_rows(columns: dict[str, Column], loss: str, length: int, remarks: list[str]) -> Steps:
    """A row with no step of its own takes the one before it, unless it holds a loss: then it has NO_STEP."""
    loss_rows = columns[loss].rows
    own = [name for name in columns if column_names.run_of(name) in ("", column_names.run_of(loss)) and name != loss]
    epoch_names = list(filter(column_names.is_epoch, own))
    epochs = _spread(columns[epoch_names[0]], length) if epoch_names else np.full(length, np.nan)
    for name in (*column_names.step_columns(own), *filter(column_names.is_batch_index, own), *epoch_names):
        steps = _spread(columns[name], length)
        steps[~(np.abs(steps) <= MAX_STEP)] = np.nan
        at_loss = steps[loss_rows]
        known = at_loss[~np.isnan(at_loss)]
        if 2 * len(known) <= len(at_loss) or (known % 1).any():
            continue
        if name in epoch_names:
            if _repeats_often(known):
                continue
            remarks.append(f"There is no step column, so {name!r} stands for the step.")
        elif _number_through_epochs(steps, _filled(epochs), loss_rows[~np.isnan(at_loss)]):
            remarks.append(f"{name!r} starts again in each epoch, so steps were numbered through.")
        result = np.nan_to_num(_filled(steps)).astype(np.int64)
        if stepless := len(at_loss) - len(known):
            result[loss_rows[np.isnan(at_loss)]] = NO_STEP
            remarks.append(f"Rows with a loss and no step were passed over: {stepless:,}.")
        return result
    remarks.append("There is no step column, so steps count the logged losses from 1.")
    counted = np.full(length, np.nan)
    counted[loss_rows] = _count(epochs[loss_rows])
    return np.nan_to_num(_filled(counted)).astype(np.int64)


def _repeats_often(epochs: NDArray[np.float64]) -> bool:
    return 10 * int(np.count_nonzero(np.diff(epochs) == 0)) > len(epochs)


def _spread(column: Column, length: int) -> NDArray[np.float64]:
    dense = np.full(length, np.nan)
    dense[column.rows] = column.values
    return dense


def _filled(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each NaN replaced by the last number before it."""
    return values[np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))))]


def _number_through_epochs(steps: NDArray[np.float64], epochs: NDArray[np.float64], rows: Steps) -> bool:
    """A step that falls as the epoch rises counts within its epoch, and is no resume. Changes `steps` in place."""
    before, after = rows[:-1], rows[1:]
    new_epoch = epochs[after] > epochs[before]
    if not new_epoch.any() or (steps[after] >= steps[before])[new_epoch].any():
        return False
    epoch_length = steps[rows].max() + (steps[rows].min() == 0)
    distinct = np.unique(epochs[rows])
    if epoch_length * len(distinct) > MAX_STEP:
        return False
    steps += epoch_length * np.searchsorted(distinct, np.nan_to_num(epochs, nan=-np.inf))
    return True


def _count(epochs: NDArray[np.float64]) -> Steps:
    """Counts from 1. Where the epoch falls the run was resumed, and the count goes back with it."""
    counts, standing, held = np.empty(len(epochs), np.int64), np.empty(len(epochs)), 0
    for start, end in pairwise([0, *(np.flatnonzero(epochs[1:] < epochs[:-1]) + 1).tolist(), len(epochs)]):
        held = int(np.searchsorted(standing[:held], epochs[start]))
        standing[held : held + end - start] = epochs[start:end]
        counts[start:end] = np.arange(held, held + end - start) + 1
        held += end - start
    return counts
