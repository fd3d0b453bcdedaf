"""Builds a `Log` from metrics in the order in which they were logged."""

import os
import re
from collections.abc import Mapping

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.blank_losses import find_blanks, rows_due, with_nan
from tfdebug.loaders.training.logs.clock import clock_of_columns, dated_clock
from tfdebug.loaders.training.logs.log import Clock, EmptyLogError, Log, Series
from tfdebug.loaders.training.logs.steps import NO_STEP, steps_of_rows
from tfdebug.loaders.training.logs.table import Column, Table

_SUMMARY = ("train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos")
_MAX_BLANK_EVALUATIONS = 12
"""How many evaluation losses are searched for blanks, since each search goes through the whole table."""


class Track(Struct):
    """A metric as it was logged, so steps may repeat and go back."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    times: NDArray[np.float64]
    """When each point was logged, by any clock that the log's tracks share."""

    def select(self, index: NDArray[np.bool_] | NDArray[np.intp]) -> "Track":
        return Track(self.steps[index], self.values[index], self.times[index])


def log_of_table(table: Table, wanted: str | None, origin: str) -> Log:
    """Builds a log from a table. `wanted` names the loss, and `origin` the input in messages."""
    columns = table.take_columns()
    metrics = _metric_names({name: len(column.rows) for name, column in columns.items()}, origin)
    loss = column_names.choose_loss(metrics, wanted, origin)
    steps = steps_of_rows(columns, loss, table)
    clock = clock_of_columns(columns, steps)
    _note_text_losses(table, loss, columns)
    blanks = {}
    for name in (loss, *column_names.eval_losses(metrics, loss)[:_MAX_BLANK_EVALUATIONS]):
        rows = rows_due(name, columns, table)
        blanks[name] = Track(steps[rows], np.full(len(rows), np.nan), rows.astype(np.float64))
    tracks = {}
    for name in metrics:
        column = columns.pop(name)
        track = Track(steps[column.rows], column.values, column.rows.astype(np.float64))
        tracks[name] = track.select(track.steps != NO_STEP)
    log = _assemble(tracks, loss, clock, table.remarks, blanks)
    log.unread = [f"in {os.path.basename(origin)}, {reason}" for reason in table.unread + log.unread]
    return log


def _note_text_losses(table: Table, loss: str, columns: Mapping[str, Column]) -> None:
    """Notes the rows that have text for a loss. One without any number is a title, or a row of units."""
    if len(rows := table.text_rows(loss)):
        has_numbers = np.logical_or.reduce([np.isin(rows, column.rows) for column in columns.values()])
        if count := int(has_numbers.sum()):
            table.unread.append(f"{loss!r} is no number in {count:,} {'row' if count == 1 else 'rows'}")


def log_of_tracks(tracks: Mapping[str, Track], wanted: str | None, origin: str, remarks: list[str]) -> Log:
    """Builds a log from metrics that have their own steps, as TensorBoard's do."""
    metrics = _metric_names({name: len(track.steps) for name, track in tracks.items()}, origin)
    loss = column_names.choose_loss(metrics, wanted, origin)
    clock = dated_clock("wall time", tracks[loss].steps, tracks[loss].times)
    return _assemble({name: tracks[name] for name in metrics}, loss, clock, remarks, {})


def _metric_names(counts: Mapping[str, int], origin: str) -> list[str]:
    """Returns the names that are metrics.

    It leaves out steps, clocks and the Trainer's closing summary, whose `train_loss` is the mean of the whole run.
    """
    leaves = {name: "_".join(column_names.words(name.rpartition("/")[2])) for name in counts}
    summary = {name for name, leaf in leaves.items() if leaf in _SUMMARY}
    means = [counts[name] for name in summary if leaves[name] == "train_loss"]
    has_summary = len(summary) > len(means) and ("loss" in leaves.values() or means == [1])
    metrics = [
        name for name in counts if not column_names.is_bookkeeping(name) and not (has_summary and name in summary)
    ]
    if has_summary and means and all(map(column_names.is_epoch, metrics)):
        raise EmptyLogError(f"{origin}: holds only the Trainer's closing summary; lower logging_steps to get a curve")
    if not metrics:
        raise EmptyLogError(f"{origin}: holds no logged metrics")
    return metrics


def _assemble(
    tracks: dict[str, Track], loss: str, clock: Clock | None, remarks: list[str], blanks: Mapping[str, Track]
) -> Log:
    """Builds the log. `blanks` are the rows in which a loss is empty, though they are like those that hold it."""
    if _is_out_of_order(tracks[loss].steps):
        remarks.append("The rows are not in the order of their steps, and were sorted.")
        tracks = {name: track.select(np.argsort(track.steps, kind="stable")) for name, track in tracks.items()}
    logged = tracks[loss]
    resumes = logged.select(np.flatnonzero(logged.steps[1:] < logged.steps[:-1]) + 1)
    last_step = int(logged.steps.max())
    series = {}
    for name, track in tracks.items():
        # A TensorBoard tag may count tokens or samples, and then the loss's resumes say nothing of its points.
        if name != loss and len(resumes.steps) and (track.steps <= 2 * last_step).all():
            track = _drop_abandoned(track, resumes)
        if len(track.steps):
            series[name] = _last_point_per_step(name, track, keep_first=column_names.is_held_out(name) and name != loss)
    if replaced := len(logged.steps) - len(series[loss].steps):
        remarks.append(f"Losses that were replaced because their step came again: {replaced:,}.")
    unread: list[str] = []
    for name in filter(series.__contains__, blanks):
        blank_steps = _drop_abandoned(blanks[name], resumes).steps
        series[name] = _read_blanks(series[name], blank_steps, remarks, unread, is_training=name == loss)
    same_run = [
        name for name in series if column_names.run_of(name) in ("", column_names.run_of(loss)) and name != loss
    ]

    def pick(pattern: re.Pattern[str]) -> Series | None:
        name = column_names.best_match(pattern, same_run)
        return None if name is None else series[name]

    return Log(
        metrics=list(series.values()),
        loss=series[loss],
        eval_losses=[series[name] for name in column_names.eval_losses(same_run, loss)],
        learning_rate=pick(column_names.LEARNING_RATE),
        grad_norm=pick(column_names.GRAD_NORM),
        batch_size=pick(column_names.BATCH_SIZE),
        loss_scale=pick(column_names.LOSS_SCALE),
        clock=clock,
        resumed_at=resumes.steps.tolist(),
        unread=unread,
        remarks=remarks,
    )


def _read_blanks(
    series: Series, blank_steps: NDArray[np.int64], remarks: list[str], unread: list[str], *, is_training: bool
) -> Series:
    """Returns a loss with NaN where it went blank. An evaluation may be left out, unless it never was before."""
    found = find_blanks(series, blank_steps)
    skipped = blank_steps[(blank_steps > series.steps[0]) & (blank_steps < series.steps[-1])]
    if not is_training and not np.isin(skipped, series.steps).all():
        return series
    if is_training and len(found.doubtful):
        more = f" and at {len(found.doubtful) - 1:,} more" if len(found.doubtful) > 1 else ""
        unread.append(f"{series.name!r} is blank at step {found.doubtful[0]:,}{more}, which may stand for NaN")
    if len(found.nan):
        remarks.append(
            f"Blank cells of {series.name!r} were read as NaN, as pandas and JSON save it: {len(found.nan):,}."
        )
    return with_nan(series, found.nan)


def _is_out_of_order(steps: NDArray[np.int64]) -> bool:
    """Whether rows were reversed, or sorted by another column.

    Their steps then go back often and, unlike those of resumes, never repeat.
    """
    falls = np.count_nonzero(steps[1:] < steps[:-1])
    return bool(falls and 5 * falls >= len(steps) and len(np.unique(steps)) == len(steps))


def _lowest_from_here(steps: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns the lowest step from each position on, and then one more entry that lies above every step."""
    return np.minimum.accumulate(np.append(steps, np.iinfo(np.int64).max)[::-1])[::-1]


def _drop_abandoned(track: Track, resumes: Track) -> Track:
    """Drops what a resume went back over, even if this metric was not logged there again."""
    next_resume = np.searchsorted(resumes.times, track.times, side="right")
    return track.select(track.steps < _lowest_from_here(resumes.steps)[next_resume])


def _last_point_per_step(name: str, track: Track, *, keep_first: bool) -> Series:
    """Returns a series in which later points replace earlier ones.

    `keep_first` keeps an evaluation from being replaced by the closing one of the best model.
    """
    if keep_first:
        track = track.select(np.append(True, track.steps[1:] != track.steps[:-1]))
    is_kept = track.steps < _lowest_from_here(track.steps)[1:]
    is_kept[-1] = True
    return Series(name, track.steps[is_kept], track.values[is_kept])
