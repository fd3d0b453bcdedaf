"""Joins a printed log's training lines and its other lines by step, into a table."""

from collections import defaultdict

import numpy as np
from msgspec import Struct

from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.log import PrintedLines
from tfdebug.loaders.training.logs.objective import judged_names
from tfdebug.loaders.training.logs.printed import kinds
from tfdebug.loaders.training.logs.printed.counters import Floats
from tfdebug.loaders.training.logs.printed.fields import BATCH, EPOCH, STEP
from tfdebug.loaders.training.logs.printed.kinds import MIN_REPEATS
from tfdebug.loaders.training.logs.printed.last_words import says_not_finite
from tfdebug.loaders.training.logs.printed.search import BAR, BAR_TOTAL, NEAR_STEP, Lines, Search
from tfdebug.loaders.training.logs.printed.training_lines import TrainingLines
from tfdebug.loaders.training.logs.roles import tells_progress
from tfdebug.loaders.training.logs.table import Column, Rows, Table

_SUMMARY = "summary/"
"""The prefix of a metric that other lines print under the name that the training lines use."""
_CLIMB = 1.5
"""How far the loss of a later loop must rise, over its own start and over the training's end, to need judging."""


class Joined(Struct):
    """What `join` made of a printed log, besides its table."""

    used: list[PrintedLines]
    main_names: list[str]
    """The metrics of the training lines, among which the loss is."""


def join(search: Search, table: Table, wanted: str | None) -> Joined | None:
    """Fills the table from the lines that were found. Returns None if none of them is a log's."""
    if (found := kinds.find_training_lines(search, wanted)) is None:
        return None
    main, loss = found
    variants = [each for each in search.lines.values() if each is not main and kinds.is_variant(each, main, loss)]
    others = [each for each in search.lines.values() if each is not main and each not in variants]
    is_cut = search.cut_line and not main.kind.is_bar and not search.cut_line.rstrip().endswith(("}", "|"))
    cut_row = search.count - 1 if is_cut else None
    training = TrainingLines(main, variants, loss, cut_row)
    joiner = _Joiner(table, training, cut_row)
    count = len(main) + sum(map(len, variants))
    joined = Joined([PrintedLines.of(count, main.example)], list(training.metrics))
    for lines in sorted(others, key=len, reverse=True):
        if names := joiner.add_other_lines(lines):
            joined.used.append(PrintedLines.of(len(lines), lines.example))
            joined.main_names += (name for name in names if 2 * len(lines) > count and not name.startswith(_SUMMARY))
        joiner.check_for_lost_losses(lines, is_used=bool(names))
    joiner.finish(search)
    return joined


class _Joiner:
    """Gathers the columns of a table, and makes sure that the lines which are left out hide no failure."""

    def __init__(self, table: Table, training: TrainingLines, cut_row: int | None) -> None:
        self._table, self._training, self._cut_row = table, training, cut_row
        self._columns: dict[str, list[Column]] = defaultdict(list)
        for name, column in training.columns():
            self._add(name, column.rows, column.values)
        table.remarks += training.remarks
        if training.is_cut:
            table.note_cut_last_line()
        self._cut_lines = self._lines_without_loss = 0
        self._check_later_loop(training.other_bars, "another progress bar")

    def _add(self, name: str, rows: Rows, values: Floats) -> None:
        if len(rows):
            self._columns[name].append(Column(rows, values))

    def _add_counters(self, rows: Rows, own_steps: Floats | None = None) -> None:
        """Gives rows the step and the epoch of the training line before them, unless they have a step of their own."""
        before = np.searchsorted(self._training.rows, rows) - 1
        for name, of_training in ((STEP, self._training.steps), (EPOCH, self._training.epochs)):
            if of_training is not None:
                counts = np.where(before >= 0, of_training[before], min(of_training[0], 0))
                if name == STEP and own_steps is not None:
                    counts = np.where(np.isfinite(own_steps), own_steps, counts)
                self._add(name, rows, counts)

    def add_other_lines(self, lines: Lines) -> list[str]:
        """Adds lines such as an evaluation's, and returns their metrics. None are added if they are not of the log."""
        training, names, rows = self._training, lines.kind.metrics, np.asarray(lines.order)
        is_evaluation = any(map(column_names.is_held_out, names))
        is_training = kinds.lacks_only_the_loss(lines, training.main, training.loss)
        is_of_log = is_training or any(map(tells_progress, names))
        if not is_of_log or not kinds.repeats(lines, 2 if is_evaluation else MIN_REPEATS):
            return []
        before = np.searchsorted(training.rows, rows) - 1
        own_steps = self._own_steps(lines, before, may_run_on=is_training)
        is_kept = (before >= 0) | (EPOCH in lines.names if own_steps is None else np.isfinite(own_steps))
        if own_steps is None and _is_inner_loop(lines, before):  # only the means on its last line are of the whole
            counts = lines.column(BATCH if BATCH in lines.names else STEP)
            is_kept &= lines.kind.has_means & (counts == counts.max())
        is_kept &= rows != self._cut_row
        if not is_kept.any() or (len(lines) == 1 and not is_evaluation):
            return []
        self._add_counters(rows[is_kept], None if own_steps is None else own_steps[is_kept])
        renamed = []
        for name in names:
            is_other_curve = name in training.metrics and (own_steps is None or column_names.is_loss(name))
            renamed.append(_SUMMARY + name if is_other_curve else name)
            self._add(renamed[-1], rows[is_kept], lines.column(name)[is_kept])
        return renamed

    def _own_steps(self, lines: Lines, before: Rows, *, may_run_on: bool) -> Floats | None:
        """Returns the steps that other lines give themselves, if they are like those of the training lines nearby."""
        training = self._training
        if training.steps is None:
            return None
        is_main_bar = lines.column(BAR_TOTAL) == training.bar_total
        own = np.where(is_main_bar, lines.column(BAR), lines.column(STEP))
        if STEP not in lines.names and training.has_steps_from_above:
            own = lines.column(NEAR_STEP)
        if not (is_known := np.isfinite(own)).any():
            return None
        distances = (own - training.steps[np.maximum(before, 0)])[is_known]
        return own if np.median(-distances if may_run_on else np.abs(distances)) <= 2 * training.gap else None

    def check_for_lost_losses(self, lines: Lines, *, is_used: bool) -> None:
        """Notes the lines that should have been on the curve, or that go on with another after it."""
        training, rows = self._training, np.asarray(lines.order)
        is_during = (rows > training.rows[0]) & (rows != self._cut_row)
        is_after = is_during & (rows > training.rows[-1])
        if kinds.is_cut(lines, training.main, training.loss):
            self._cut_lines += int(is_during.sum())
            if rows[-1] == self._cut_row:
                self._table.note_cut_last_line()
        elif kinds.lacks_only_the_loss(lines, training.main, training.loss):
            self._lines_without_loss += len(np.unique(lines.column(lines.kind.counters[0])[is_after]))
        elif kinds.repeats(lines):
            losses, _, evaluations = judged_names(lines.kind.metrics)
            for name in losses[:1]:
                self._check_later_loop(Column(rows[is_after], lines.column(name)[is_after]), repr(name))
            for name in () if is_used else evaluations:  # a NaN in one batch is one in the whole evaluation
                is_nan = np.isnan(lines.column(name)) & is_during
                self._add_counters(rows[is_nan])
                self._add(name, rows[is_nan], lines.column(name)[is_nan])

    def _check_later_loop(self, losses: Column, name: str) -> None:
        """Notes losses that follow the training's last: as unread if they go wrong, and else in a remark."""
        values = losses.values[losses.rows > self._training.rows[-1]]
        if (third := len(values) // MIN_REPEATS) == 0:
            return
        level = max(np.median(values[:third]), np.median(self._training.column(self._training.loss)[-third:]))
        phrase = f"{len(values):,} later losses ({name}) are printed in a different format"
        if not np.isfinite(values).all() or np.median(values[-third:]) > level + (_CLIMB - 1) * abs(level):
            self._table.unread.append(f"{phrase}, and rise or become NaN or Inf; use --pattern to read them")
        else:
            self._table.remarks.append(f"{phrase}, and were not judged.")

    def finish(self, search: Search) -> None:
        table, training = self._table, self._training
        table.length = search.count
        table.resumed_rows = sorted(search.resumed_rows)
        last_lines = (line for count, line in search.last_lines if count > training.rows[-1])
        if any(map(says_not_finite, last_lines)):  # a job that gives up says so, and prints no more steps
            row = np.array([table.length])
            self._add_counters(row, None if training.steps is None else training.steps[-1:] + 1)
            self._add(training.loss, row, np.array([np.nan]))
            table.length += 1
            table.remarks.append("The last NaN is from a message after the last step.")
        if self._cut_lines:
            table.note_dropped_lines(self._cut_lines)
        if self._lines_without_loss >= MIN_REPEATS:
            count = self._lines_without_loss
            table.unread.append(f"the last {count:,} steps print no number for {training.loss!r}, which may be NaN")
        for name in list(self._columns):
            parts = self._columns.pop(name)
            rows = np.concatenate([each.rows for each in parts])
            table.set_column(name, rows, np.concatenate([each.values for each in parts]))


def _is_inner_loop(lines: Lines, before: Rows) -> bool:
    """Whether lines count batches between two training lines, as an evaluation's loop does. Each is of one batch."""
    counts = lines.column(BATCH if BATCH in lines.names else STEP)
    return bool(len(lines) > 1 and np.mean((np.diff(before) == 0) & (np.abs(np.diff(counts)) > 0)) > 1 / 3)
