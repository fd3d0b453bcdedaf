"""Tells a NaN that was logged from one that only pads a column, as a data frame's do.

There is one rule, for each column: a NaN was logged if a value was due there. A value is due in a row of the same kind
as those that hold the column's values, at the pace of those values. In a frame with a loss, only losses and gradient
norms are ever due. A file needs none of this, since it spells NaN out.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.blank_losses import MIN_BLANKS
from tfdebug.loaders.training.logs.steps import forward_filled
from tfdebug.loaders.training.logs.table import Column, Rows, Table

_MAX_DENSE_GAP = 1.5
"""The median gap up to which a column is logged in every row of its kind. It is halfway to every second row."""

Mask = NDArray[np.bool_]


def without_padding(columns: Mapping[str, Column], table: Table) -> dict[str, Column]:
    """Returns the columns without the NaN that stand where nothing was logged."""
    if not any(np.isnan(column.values).any() for column in columns.values()):
        return dict(columns)
    frame = _Frame(columns, table)
    kept = {}
    for name, column in columns.items():
        is_kept = ~np.isnan(column.values)
        if not is_kept.all():
            is_kept |= np.isin(column.rows, frame.logged_nan(name, column.rows[~is_kept]))
        if is_kept.any():
            kept[name] = Column(column.rows[is_kept], column.values[is_kept])
    return kept


class _Frame:
    """Where each column of a table holds something other than NaN."""

    def __init__(self, columns: Mapping[str, Column], table: Table) -> None:
        self._table = table
        self._filled = {name: np.sort(table.text_rows(name)) for name in table.text_columns()}
        self._filled |= {name: column.rows[~np.isnan(column.values)] for name, column in columns.items()}
        self._steps = np.arange(table.length, dtype=np.float64)
        counters = [*column_names.step_columns(list(columns)), *filter(column_names.is_epoch, columns)]
        if counter := next((columns[name] for name in counters if len(self._filled[name])), None):
            steps = np.full(table.length, np.nan)
            steps[counter.rows] = np.where(np.isfinite(counter.values), counter.values, np.nan)
            self._steps = np.nan_to_num(forward_filled(steps))
        # Dicts can leave a key out, so their NaN gets less benefit of the doubt than a column's.
        self._metrics_come_and_go = table.came_as_columns and any(map(column_names.is_loss, columns))
        self._is_evaluation = self._rows_with(list(filter(column_names.is_held_out, self._filled)))
        # A wide table has few kinds of row, so columns that fill the same rows are compared only once.
        telling = (rows for name, rows in self._filled.items() if not self._is_closing_validation(name))
        self._patterns = list({rows.tobytes(): rows for rows in telling}.values())

    def logged_nan(self, name: str, nan_rows: Rows) -> Rows:
        """Returns those of a column's NaN rows in which a value was due."""
        if _is_counter(name):
            return nan_rows[:0]
        if len(self._table.blank_rows(name)):  # it has None for what was not logged
            return nan_rows
        if self._metrics_come_and_go and not (column_names.is_loss(name) or column_names.is_about_gradients(name)):
            return nan_rows[:0]  # a failure shows in those
        if not len(filled := self._filled[name]):
            return self._due_in_empty_column(name, nan_rows)
        is_alike = ~self._rows_of_another_kind(name)
        if not column_names.is_held_out(name):  # an evaluation may come before the first step
            is_alike[: filled[0]] &= ~self._is_evaluation[: filled[0]]
        if self._metrics_come_and_go and self._rows_with_another_loss(name)[: filled[0]].all():
            is_alike[: filled[0]] = False  # it starts late, as a rolling mean does
        rows = self._at_new_steps(filled, nan_rows[is_alike[nan_rows]])
        order = np.sort(np.concatenate([filled, rows]))
        places, nan_places = np.searchsorted(order, filled), np.searchsorted(order, rows)
        if len(filled) > 1:
            return rows[_is_on_pace(places, nan_places) & ~self._is_too_soon(filled, rows)]
        # One value sets no pace, unless it is a loss and the later rows would otherwise have none.
        is_due = (rows > filled[0]) & ((nan_places + 1) % (places[0] + 1) == 0) & column_names.is_loss(name)
        if places[0] or column_names.is_held_out(name):
            is_due &= ~self._rows_with_another_loss(name)[rows]
        return np.compress(is_due, rows)

    def _rows_with(self, names: list[str]) -> Mask:
        mask = np.zeros(self._table.length, np.bool_)
        for name in names:
            mask[self._filled[name]] = True
        return mask

    def _rows_with_another_loss(self, name: str) -> Mask:
        return self._rows_with([other for other in self._filled if other != name and column_names.is_loss(other)])

    def _rows_of_another_kind(self, name: str) -> Mask:
        """Returns the rows that hold something which is seldom or never logged together with this column."""
        filled, has_value = self._filled[name], self._rows_with([name])
        mask = np.zeros(self._table.length, np.bool_)
        for rows in self._patterns:
            shared = np.count_nonzero(has_value[rows])
            meanwhile = int(np.searchsorted(rows, filled[-1], side="right") - np.searchsorted(rows, filled[0]))
            if not shared or 2 * shared < min(meanwhile, len(filled)):
                mask[rows] = True
        return mask

    def _is_closing_validation(self, name: str) -> bool:
        """Whether a validation metric is only in the last row, and so may belong to the last training step."""
        rows = self._filled[name]
        is_validation = column_names.is_held_out(name) and "test" not in column_names.words(name)
        return is_validation and len(rows) == 1 and rows[0] == self._table.length - 1

    def _at_new_steps(self, filled: Rows, rows: Rows) -> Rows:
        """Returns one row for each step that has no value. Returns all if the values share steps, as in an epoch."""
        gaps = np.diff(self._steps[filled])
        if len(gaps) and 2 * np.count_nonzero(gaps) <= len(gaps):
            return rows
        visits = np.cumsum(np.append(0, np.diff(self._steps) != 0))  # a resumed job comes to a step again
        rows = rows[np.unique(visits[rows], return_index=True)[1]]
        return rows[~np.isin(visits[rows], visits[filled])]

    def _is_too_soon(self, filled: Rows, rows: Rows) -> Mask:
        """Returns which rows are fewer steps from the last value than any two values are from each other."""
        gaps = np.abs(np.diff(self._steps[filled]))
        shortest = gaps[1:].min(initial=gaps[-1])  # the first step is often logged out of turn
        last = filled[np.maximum(np.searchsorted(filled, rows) - 1, 0)]
        return np.asarray(np.abs(self._steps[rows] - self._steps[last]) < shortest)

    def _due_in_empty_column(self, name: str, rows: Rows) -> Rows:
        """Returns the due rows of a column that holds only NaN.

        Something logged it, or it would not exist. But its values may be in another phase, or in rows filtered out.
        """
        is_loss, lacks_a_loss = column_names.is_loss(name), ~self._rows_with_another_loss(name)[rows]
        is_one_phase = any(other.endswith(f"/{name}") or name.endswith(f"/{other}") for other in self._filled)
        is_filtered = any(not len(filled) and _is_never_nan(other) for other, filled in self._filled.items())
        if is_filtered or (is_one_phase and len(rows) < self._table.length):
            return rows[lacks_a_loss & is_loss]
        is_own = self._is_evaluation[rows] == column_names.is_held_out(name)
        return rows[is_own] if is_own.any() else rows


def _is_counter(name: str) -> bool:
    return column_names.is_bookkeeping(name) or column_names.is_epoch(name) or column_names.is_batch_index(name)


def _is_never_nan(name: str) -> bool:
    """Whether a column is a duration or a learning rate, which a failing run still logs as a number."""
    return "runtime" in column_names.words(name) or bool(column_names.best_match(column_names.LEARNING_RATE, [name]))


def _is_on_pace(places: Rows, nan_places: Rows) -> Mask:
    """Returns which NaN stand where the next value was expected. Places count the rows of the column's own kind."""
    gaps = np.diff(places)
    has_slowed = len(gaps) > MIN_BLANKS and gaps[-2] == gaps[-3] > 1  # as when only the first steps are all logged
    if np.median(gaps) <= _MAX_DENSE_GAP and not has_slowed:
        return np.ones(len(nan_places), np.bool_)
    before = np.searchsorted(places, nan_places) - 1
    since = nan_places - places[before]

    # The pace is steady if the two gaps on either side, of which at least two must exist, are all equal.
    around = np.pad(gaps, 3)[before[:, None] + 3 + np.array([-2, -1, 1, 2])]
    pace = np.maximum(around.max(axis=1), 1)
    is_steady = ((around == pace[:, None]) | (around == 0)).all(axis=1) & (np.count_nonzero(around, axis=1) >= 2)
    is_whole = np.append(gaps, 0)[before] % pace == 0  # a gap that is only a little longer hides no value
    is_due: Mask = (before >= 0) & is_steady & is_whole & (since % pace == 0)

    # Without a steady pace, the column must have stopped for much longer than it ever paused.
    is_trailing = before == len(gaps)
    if not is_due[is_trailing].any() and since[is_trailing].max(initial=0) >= MIN_BLANKS * gaps.max():
        is_due |= is_trailing & (since % int(np.median(gaps)) == 0)
    return is_due
