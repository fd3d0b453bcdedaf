"""Picks the kinds of printed line that are a run's log, and joins them by step into a table."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.log import PrintedLines
from tfdebug.loaders.training.logs.objective import judged_names
from tfdebug.loaders.training.logs.printed.counters import Floats, find_epochs, find_steps, usual_total
from tfdebug.loaders.training.logs.printed.fields import BATCH, BATCH_TOTAL, COUNTERS, EPOCH, STEP
from tfdebug.loaders.training.logs.printed.search import BAR, BAR_TOTAL, NEAR_STEP, Lines, Search
from tfdebug.loaders.training.logs.table import Column, Rows, Table

MIN_REPEATS = 3
"""How often a line without a counter must come, with other numbers, to be no printed setting or final score."""

_RANK_LAG = 4
"""By how many logged steps one rank's line may lag behind another's. A step that falls further is a resume."""
_MAX_NAME_WORDS = 3
"""The words in a loss's name, beyond which it is a sentence about the loss."""
_SUMMARY = "summary/"
"""The prefix of a metric that other lines print under the name that the training lines use."""


class Joined(Struct):
    """What `join` made of a printed log, besides its table."""

    used: list[PrintedLines]
    main_names: list[str]
    """The metrics of the training lines, among which the loss is."""


class _Part(Struct):
    """Some lines' metrics. Each line is the row of its place among all lines."""

    rows: Rows
    metrics: dict[str, Floats]

    def select(self, chosen: NDArray[np.bool_] | Rows) -> "_Part":
        return _Part(self.rows[chosen], {name: values[chosen] for name, values in self.metrics.items()})


def metric_names(lines: Lines) -> list[str]:
    return [name for name in lines.kind.names if name not in COUNTERS]


def find_training_lines(search: Search, wanted: str | None = None) -> tuple[Lines, str] | None:
    """Returns the kind of line that is the run's curve, with the name of its loss. That kind comes most often."""
    candidates = []
    for lines in filter(_repeats, search.lines.values()):
        names = metric_names(lines)
        named = [name for name in names if column_names.words(name) == column_names.words(wanted or "")]
        for rank, own in enumerate([named, *judged_names(names)]):
            if own:
                is_counted = any(name in lines.kind.names for name in (STEP, BATCH, EPOCH))
                is_a_curve = len(lines) >= MIN_REPEATS
                candidates.append(((is_a_curve, -rank, len(lines) * (1 + is_counted)), lines, own[0]))
                break
    return max(candidates, key=lambda each: each[0])[1:] if candidates else None


def _repeats(lines: Lines, times: int = MIN_REPEATS) -> bool:
    """Whether the lines come with other numbers, as those of a log do and those of a config or a script do not."""
    if lines.kind.is_open:
        return False
    if len(lines) == 1:
        return STEP in lines.kind.names or EPOCH in lines.kind.names
    is_counted = any(name in lines.kind.names for name in (STEP, BATCH, EPOCH))
    distinct = max(len(np.unique(lines.column(name)[:100_000])) for name in lines.kind.names)
    return distinct >= (1 if is_counted else times)


def join(search: Search, table: Table, wanted: str | None) -> Joined | None:
    """Fills the table from the lines that were found. Returns None if none of them is a log's."""
    if (found := find_training_lines(search, wanted)) is None:
        return None
    main, loss = found
    family = [lines for lines in search.lines.values() if _is_variant(lines, main, loss)]
    others = [lines for lines in search.lines.values() if lines not in family]
    joiner = _Joiner(table, search.count, family, loss)
    if search.cut_line and not main.kind.is_bar and not search.cut_line.rstrip().endswith(("}", "|")):
        joiner.drop_cut_line(search.count - 1, main)
    joiner.add_training_lines(main)
    used = [(sum(map(len, family)), main)]
    main_names = [name for lines in family for name in metric_names(lines)]
    for lines in sorted(others, key=len, reverse=True):
        if names := joiner.add_other_lines(lines):
            used.append((len(lines), lines))
            main_names += names if 2 * len(lines) > used[0][0] else []
        else:
            joiner.note_passed_over(lines, main)
    joiner.finish()
    examples = [PrintedLines.of(count, lines.example) for count, lines in used]
    return Joined(examples, [name for name in main_names if not name.startswith(_SUMMARY)])


def _is_variant(lines: Lines, main: Lines, loss: str) -> bool:
    """Whether these are training lines too, with a metric more or less."""
    own, usual = set(lines.kind.names), set(main.kind.names)
    has_same_counters = all((name in own) == (name in usual) for name in (STEP, BATCH, EPOCH))
    is_alike = own >= usual or 2 * len(own & usual) >= len(own | usual)
    return loss in own and has_same_counters and is_alike and not lines.kind.is_open


class _Joiner:
    """Gathers the columns of a table, first from the training lines and then from the others."""

    def __init__(self, table: Table, length: int, family: Sequence[Lines], loss: str) -> None:
        self._table, self._length, self._family, self._loss = table, length, family, loss
        self._columns: dict[str, list[Column]] = defaultdict(list)
        self._order = np.argsort(rows := np.concatenate([np.asarray(lines.order) for lines in family]), kind="stable")
        self._rows: Rows = rows[self._order]
        self._steps: Floats | None = None
        self._epochs: Floats | None = None
        self._bar_total = np.nan
        self._cut_row, self._cut_lines = -1, 0

    def _column(self, name: str) -> Floats:
        """Returns one number of each training line that is kept."""
        return np.concatenate([lines.column(name) for lines in self._family])[self._order]

    def _keep(self, chosen: NDArray[np.bool_]) -> None:
        self._order, self._rows = self._order[chosen], self._rows[chosen]

    def _add(self, name: str, rows: Rows, values: Floats) -> None:
        if len(rows):
            self._columns[name].append(Column(rows, values))

    def drop_cut_line(self, row: int, main: Lines) -> None:
        """Passes over a last line that lacks its line break, if it may have lost digits or metrics."""
        self._cut_row = row
        is_training = self._rows[-1] == row
        ends_on_loss = metric_names(main)[-1] == self._loss and np.isfinite(self._column(self._loss)[-1])
        if is_training and len(self._rows) > 1 and (main.order[-1] != row or ends_on_loss):
            self._keep(self._rows != row)
            self._table.note_cut_last_line()

    def add_training_lines(self, main: Lines) -> None:
        if main.kind.is_bar and BATCH in main.kind.names:
            self._drop_other_bars()
        self._bar_total = usual_total(self._column(BAR_TOTAL))
        epochs = self._epochs = find_epochs(self._column)
        steps = self._steps = find_steps(self._column, epochs, self._table.remarks)
        if steps is None and main.kind.is_bar and epochs is not None:
            steps = self._steps = epochs
        firsts, groups = self._group_by_step(steps, is_bar=main.kind.is_bar)
        rows = np.sort(self._rows[firsts])  # so that a line that lagged does not read as a resume
        for name, values in ((STEP, steps), (EPOCH, epochs)):
            if values is not None:
                self._add(name, rows, values[firsts])
        for name in dict.fromkeys(name for lines in self._family for name in metric_names(lines)):
            has_it = np.concatenate([np.full(len(lines), name in lines.names) for lines in self._family])[self._order]
            combine = _last_of_groups if main.kind.is_bar else _mean_of_groups
            own, values = combine(groups[has_it], self._column(name)[has_it])
            self._add(name, rows[own], values)

    def _drop_other_bars(self) -> None:
        """Drops what is left over from the last epoch as a bar starts, and the bars of other loops."""
        totals = self._column(BATCH_TOTAL)
        is_other = (np.abs(totals / usual_total(totals) - 1) > 0.5) & np.isfinite(self._column(self._loss))
        if (is_kept := ~is_other & (self._column(BATCH) != 0)).any():
            self._keep(is_kept)

    def _group_by_step(self, steps: Floats | None, *, is_bar: bool) -> tuple[Rows, Rows]:
        """Puts the lines that print one step in a group. Returns a line of each group, and each line's group."""
        each_alone = np.arange(len(self._rows)), np.arange(len(self._rows))
        if steps is None:  # then only lines with the same numbers can be told to be of one step
            loss = self._column(self._loss)
            is_new = np.append(True, loss[1:] != loss[:-1])
            starts = np.flatnonzero(is_new)
            is_echoed = len(starts) > MIN_REPEATS and np.median(np.diff(starts)) > 1
            return (starts, np.cumsum(is_new) - 1) if is_echoed and np.isfinite(loss).all() else each_alone
        distinct = np.unique(steps)
        if len(distinct) < 2 or not (is_bar or 3 * len(distinct) <= 2 * len(steps)):
            return each_alone
        attempts = np.cumsum(np.append(0, np.diff(steps) < -_RANK_LAG * np.median(np.diff(distinct))))
        by_step = np.lexsort((steps, attempts))
        is_new = np.append(True, (np.diff(steps[by_step]) != 0) | (np.diff(attempts[by_step]) != 0))
        groups = np.empty(len(steps), np.int64)
        groups[by_step] = np.cumsum(is_new) - 1
        if not is_bar and (repeats := len(steps) - int(is_new.sum())):
            self._table.remarks.append(f"Lines that print a step again, as ranks do, were averaged: {repeats:,}.")
        return by_step[is_new], groups

    def add_other_lines(self, lines: Lines) -> list[str]:
        """Adds lines such as an evaluation's, and returns their metrics. None are added if they are not of the log."""
        names = metric_names(lines)
        is_evaluation = any(map(column_names.is_held_out, names))
        if not _repeats(lines, 2 if is_evaluation else MIN_REPEATS):
            return []
        part = _Part(np.asarray(lines.order), {name: lines.column(name) for name in names})
        before = np.searchsorted(self._rows, part.rows) - 1
        own_steps = self._own_steps(lines, before)
        if own_steps is None:
            is_kept = before >= 0 if EPOCH not in lines.names else np.ones(len(lines), np.bool_)
            if _is_inner_loop(lines, before):  # only the means on its last line are of the whole loop
                counts = lines.column(BATCH if BATCH in lines.names else STEP)
                is_kept &= lines.kind.has_means & (counts == counts.max())
        else:
            is_kept = np.isfinite(own_steps) | (before >= 0)
        is_kept &= part.rows != self._cut_row
        if not is_kept.any() or (len(lines) == 1 and not is_evaluation):
            return []
        for name, of_training in ((STEP, self._steps), (EPOCH, self._epochs)):
            if of_training is not None:
                counts = np.where(before >= 0, of_training[before], min(of_training[0], 0))
                if name == STEP and own_steps is not None:
                    counts = np.where(np.isfinite(own_steps), own_steps, counts)
                self._add(name, part.rows[is_kept], counts[is_kept])
        part = part.select(is_kept)
        taken = {name for each in self._family for name in each.kind.names}
        renamed = []
        for name, values in part.metrics.items():
            is_other_curve = name in taken and (own_steps is None or column_names.is_loss(name))
            renamed.append(_SUMMARY + name if is_other_curve else name)
            self._add(renamed[-1], part.rows, values)
        return renamed

    def _own_steps(self, lines: Lines, before: Rows) -> Floats | None:
        """Returns the steps that other lines give themselves, if they are like those of the training lines nearby."""
        if self._steps is None:
            return None
        own = np.where(lines.column(BAR_TOTAL) == self._bar_total, lines.column(BAR), lines.column(STEP))
        if STEP not in lines.names and np.array_equal(self._column(NEAR_STEP), self._steps):
            own = lines.column(NEAR_STEP)
        if not (is_known := np.isfinite(own)).any():
            return None
        distinct = np.unique(self._steps)
        gap = np.median(np.diff(distinct)) if len(distinct) > 1 else np.inf
        distances = np.abs(own - self._steps[np.maximum(before, 0)])[is_known]
        return own if np.median(distances) <= 2 * gap else None

    def note_passed_over(self, lines: Lines, main: Lines) -> None:
        """Makes sure that lines which are no part of the log hide no lost row, and no NaN."""
        rows = np.asarray(lines.order)
        is_during = (rows > self._rows[0]) & (rows != self._cut_row)
        if lines.kind.is_open:
            if self._loss in lines.names and "{" in main.example:
                self._cut_lines += int(is_during.sum())
                if rows[-1] == self._cut_row:
                    self._table.note_cut_last_line()
            return
        for name in filter(column_names.is_loss, metric_names(lines)):
            is_nan = np.isnan(lines.column(name)) & is_during
            if is_nan.any() and len(column_names.words(name)) <= _MAX_NAME_WORDS and "#" not in lines.example:
                self._add_nan(name if column_names.is_held_out(name) else self._loss, rows[is_nan])

    def _add_nan(self, name: str, rows: Rows) -> None:
        """Adds the NaN of a message such as "Loss is nan, stopping", just after the last step that was printed."""
        self._add(name, rows, np.full(len(rows), np.nan))
        if self._steps is not None:
            before = np.searchsorted(self._rows, rows) - 1
            steps, following = self._steps[before], np.append(self._steps, np.inf)[before + 1]
            self._add(STEP, rows, steps + (following > steps + 1))

    def finish(self) -> None:
        self._table.length = self._length
        if self._cut_lines:
            self._table.note_dropped_lines(self._cut_lines)
        for name in list(self._columns):
            parts = self._columns.pop(name)
            rows, values = (
                np.concatenate([each.rows for each in parts]),
                np.concatenate([each.values for each in parts]),
            )
            self._table.set_column(name, rows, values)


def _is_inner_loop(lines: Lines, before: Rows) -> bool:
    """Whether lines count batches between two training lines, as an evaluation's loop does. Each is of one batch."""
    counts = lines.column(BATCH if BATCH in lines.names else STEP)
    return bool(len(lines) > 1 and np.mean((np.diff(before) == 0) & (np.abs(np.diff(counts)) > 0)) > 1 / 3)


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
