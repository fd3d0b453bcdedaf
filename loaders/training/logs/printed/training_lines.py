"""Puts a printed log's training lines on their steps, with one value of each metric for each step."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.training.logs.printed.counters import Floats, find_epochs, find_steps, usual_total
from tfdebug.loaders.training.logs.printed.fields import BATCH, BATCH_TOTAL, EPOCH, RANK, STEP
from tfdebug.loaders.training.logs.printed.kinds import MIN_REPEATS
from tfdebug.loaders.training.logs.printed.search import BAR_TOTAL, NEAR_STEP, Lines
from tfdebug.loaders.training.logs.table import Column, Rows

_LAG = 4
"""By how many logged steps the line of an unnamed rank may lag behind another's. A longer fall is a resume."""


class TrainingLines:
    """The lines of the main kind and of its variants, in order. Each is the row of its place among all lines."""

    def __init__(self, main: Lines, variants: Sequence[Lines], loss: str, cut_row: int | None) -> None:
        """`cut_row` is a last line without its line break."""
        self.main, self.loss, self._kinds = main, loss, [main, *variants]
        self.remarks: list[str] = []
        rows = np.concatenate([np.asarray(lines.order) for lines in self._kinds])
        self._order = np.argsort(rows, kind="stable")
        self.rows: Rows = rows[self._order]
        self.is_cut = self._drop_cut_line(cut_row)
        self.other_bars = self._drop_other_bars()
        """The losses in bars of this kind that are of another loop."""
        self.epochs = find_epochs(self.column)
        self.steps = find_steps(self.column, self.epochs, self.remarks)
        if self.steps is None and main.kind.is_bar:
            self.steps = self.epochs

    @cached_property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for lines in self._kinds for name in lines.kind.metrics))

    @cached_property
    def gap(self) -> float:
        """The usual number of steps from one logged step to the next. Infinite for fewer than two."""
        distinct = np.unique(() if self.steps is None else self.steps)
        return float(np.median(np.diff(distinct))) if len(distinct) > 1 else np.inf

    @cached_property
    def bar_total(self) -> float:
        """The total of the progress bar that is drawn after these lines, or NaN."""
        return usual_total(self.column(BAR_TOTAL))

    @cached_property
    def has_steps_from_above(self) -> bool:
        """Whether the steps are those that lines above these name."""
        return self.steps is not None and np.array_equal(self.column(NEAR_STEP), self.steps)

    def column(self, name: str) -> Floats:
        """Returns one number of each line."""
        return np.concatenate([lines.column(name) for lines in self._kinds])[self._order]

    def _keep(self, chosen: NDArray[np.bool_]) -> None:
        self._order, self.rows = self._order[chosen], self.rows[chosen]

    def _drop_cut_line(self, row: int | None) -> bool:
        """Drops a last line that may have lost digits or metrics, and returns whether it did. A NaN is whole."""
        if self.rows[-1] != row or len(self.rows) == 1 or not np.isfinite(self.column(self.loss)[-1]):
            return False
        if self.main.order[-1] == row and self.main.kind.metrics[-1] != self.loss:
            return False
        self._keep(self.rows != row)
        return True

    def _drop_other_bars(self) -> Column:
        """Drops the finite losses that are left over as a bar starts, and those in the bars of other loops."""
        if not (self.main.kind.is_bar and BATCH in self.main.names):
            return Column(self.rows[:0], np.empty(0))
        totals, losses = self.column(BATCH_TOTAL), self.column(self.loss)
        is_other = np.abs(totals / usual_total(totals) - 1) > 0.5
        others = Column(self.rows[is_other], losses[is_other])
        is_failure = ~np.isfinite(losses) & np.logical_or.accumulate(np.isfinite(losses))  # a bar may start at NaN
        if (is_kept := (~is_other & (self.column(BATCH) != 0)) | is_failure).any():
            self._keep(is_kept)
        return others

    def columns(self) -> Iterator[tuple[str, Column]]:
        """Yields the step, the epoch and the metrics, with one row for the lines that print the same step."""
        firsts, groups = self._group_by_step()
        rows = np.sort(self.rows[firsts])  # so that a line that lagged does not read as a resume
        for name, counts in ((STEP, self.steps), (EPOCH, self.epochs)):
            if counts is not None:
                yield name, Column(rows, counts[firsts])
        combine = _last_of_groups if self.main.kind.is_bar else _mean_of_groups
        for name in self.metrics:
            has_it = np.concatenate([np.full(len(lines), name in lines.names) for lines in self._kinds])[self._order]
            own, values = combine(groups[has_it], self.column(name)[has_it])
            yield name, Column(rows[own], values)

    def _group_by_step(self) -> tuple[Rows, Rows]:
        """Returns a line of each group of lines with one step, and each line's group."""
        each_alone = np.arange(len(self.rows)), np.arange(len(self.rows))
        if (steps := self.steps) is None:  # then only lines with the same numbers can be told to be of one step
            loss = self.column(self.loss)
            is_new = np.append(True, loss[1:] != loss[:-1])
            starts = np.flatnonzero(is_new)
            is_echoed = len(starts) > MIN_REPEATS and np.median(np.diff(starts)) > 1
            return (starts, np.cumsum(is_new) - 1) if is_echoed and np.isfinite(loss).all() else each_alone
        distinct, ranks = np.unique(steps), np.nan_to_num(self.column(RANK))
        has_repeats = self.main.kind.is_bar or np.ptp(ranks) > 0 or 3 * len(distinct) <= 2 * len(steps)
        if len(distinct) < 2 or not has_repeats:
            return each_alone
        attempts = _attempts(steps, ranks, _LAG * self.gap)
        by_step = np.lexsort((steps, attempts))
        is_new = np.append(True, (np.diff(steps[by_step]) != 0) | (np.diff(attempts[by_step]) != 0))
        groups = np.empty(len(steps), np.int64)
        groups[by_step] = np.cumsum(is_new) - 1
        if not self.main.kind.is_bar and (repeats := len(steps) - int(is_new.sum())):
            self.remarks.append(f"Lines that repeat a step, as several ranks do, were averaged: {repeats:,}.")
        return by_step[is_new], groups


def _attempts(steps: Floats, ranks: Floats, lag: float) -> Rows:
    """Counts the resumes before each line. Ranks write in blocks, so only a fall within one rank's lines is one."""
    by_rank = np.argsort(ranks, kind="stable")
    starts_rank = np.append(True, np.diff(ranks[by_rank]) != 0)
    falls = np.cumsum(np.append(False, np.diff(steps[by_rank]) < -lag) & ~starts_rank)
    attempts = np.empty(len(steps), np.int64)
    attempts[by_rank] = falls - np.maximum.accumulate(np.where(starts_rank, falls, 0))
    return attempts


def _last_of_groups(groups: Rows, values: Floats) -> tuple[Rows, Floats]:
    distinct, from_end = np.unique(groups[::-1], return_index=True)
    return distinct, values[::-1][from_end]


def _mean_of_groups(groups: Rows, values: Floats) -> tuple[Rows, Floats]:
    """Returns the groups with their means. That of equal values is exactly their value."""
    distinct, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
    if len(distinct) == len(groups):
        return distinct, values[firsts]
    base = np.nan_to_num(values[firsts], posinf=0, neginf=0)
    with np.errstate(over="ignore", invalid="ignore"):
        return distinct, base + np.bincount(places, values - base[places]) / np.bincount(places)
