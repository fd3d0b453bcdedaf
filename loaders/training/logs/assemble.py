"""Builds a `Log` from metrics in the order in which they were logged."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.blank_losses import find_blanks, rows_due, with_nan
from tfdebug.loaders.training.logs.clock import clock_of_columns, dated_clock
from tfdebug.loaders.training.logs.log import Clock, EmptyLogError, Log, Series
from tfdebug.loaders.training.logs.objective import Objective, ambiguous_loss, choose_objective
from tfdebug.loaders.training.logs.padding import without_padding
from tfdebug.loaders.training.logs.roles import evaluation_losses, total_rewards
from tfdebug.loaders.training.logs.steps import NO_STEP, steps_of_rows
from tfdebug.loaders.training.logs.table import Column, Table

_SUMMARY = ("train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos")
_MAX_BLANK_LOSSES = 12
"""How many training and how many evaluation losses are searched for blanks, since each search takes the table."""
_MAX_NAMED_TERMS = 3


class Track(Struct):
    """A metric as it was logged, so steps may repeat and go back."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    times: NDArray[np.float64]
    """When each point was logged, by any clock that the log's tracks share."""

    def select(self, index: NDArray[np.bool_] | NDArray[np.intp]) -> "Track":
        return Track(self.steps[index], self.values[index], self.times[index])


def log_of_table(table: Table, wanted: str | None, origin: str, main: Sequence[str] = ()) -> Log:
    """Builds a log from a table. `origin` names the input in messages; `choose_objective` explains the others."""
    columns = table.take_columns(origin, wanted)
    if table.may_be_padded:
        columns = without_padding(columns, table)
    metrics = _metric_names({name: len(column.rows) for name, column in columns.items()}, origin)
    objective = choose_objective({name: len(columns[name].rows) for name in metrics}, wanted, origin, main)
    loss = objective.names[0]
    steps = steps_of_rows(columns, loss, table)
    clock = clock_of_columns(columns, steps)
    _note_text_losses(table, loss, columns)
    blanks = {}
    for name in (*objective.names[:_MAX_BLANK_LOSSES], *column_names.eval_losses(metrics, loss)[:_MAX_BLANK_LOSSES]):
        rows = rows_due(name, columns, table)
        blanks[name] = Track(steps[rows], np.full(len(rows), np.nan), rows.astype(np.float64))
    tracks = {}
    for name in metrics:
        column = columns.pop(name)
        track = Track(steps[column.rows], column.values, column.rows.astype(np.float64))
        tracks[name] = track.select(track.steps != NO_STEP)
    log = _assemble(tracks, objective, origin, clock, table.remarks, blanks)
    judged = tracks[loss]
    firsts = np.searchsorted(judged.times, table.resumed_rows)
    log.note_resumes(judged.steps[firsts[firsts < len(judged.steps)]].tolist())
    log.run = table.run
    log.unread = [f"in {os.path.basename(origin)}, {reason}" for reason in table.unread + log.unread]
    return log


def _note_text_losses(table: Table, loss: str, columns: Mapping[str, Column]) -> None:
    """Notes the rows that have text for a loss. One without any number is a title, or a row of units."""
    if len(rows := table.text_rows(loss)):
        has_numbers = np.logical_or.reduce([np.isin(rows, column.rows) for column in columns.values()])
        if count := int(has_numbers.sum()):
            table.unread.append(f"{loss!r} is not a number in {count:,} {'row' if count == 1 else 'rows'}")


def log_of_tracks(tracks: Mapping[str, Track], wanted: str | None, origin: str, remarks: list[str]) -> Log:
    """Builds a log from metrics that have their own steps, as TensorBoard's do."""
    metrics = _metric_names({name: len(track.steps) for name, track in tracks.items()}, origin)
    objective = choose_objective({name: len(tracks[name].steps) for name in metrics}, wanted, origin)
    judged = tracks[objective.names[0]]
    clock = dated_clock("wall time", judged.steps, judged.times)
    return _assemble({name: tracks[name] for name in metrics}, objective, origin, clock, remarks, {})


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
    metrics = [name for name in metrics if not column_names.is_on_another_axis(name)] or metrics
    if has_summary and means and all(map(column_names.is_epoch, metrics)):
        raise EmptyLogError(f"{origin}: holds only the Trainer's closing summary; lower logging_steps to get a curve")
    if not metrics:
        raise EmptyLogError(f"{origin}: holds no logged metrics")
    return metrics


def _assemble(
    tracks: dict[str, Track],
    objective: Objective,
    origin: str,
    clock: Clock | None,
    remarks: list[str],
    blanks: Mapping[str, Track],
) -> Log:
    """Builds the log. `blanks` are the rows in which a loss is empty, though they are like those that hold it."""
    loss = objective.names[0]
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
        bad = np.count_nonzero(~np.isfinite(logged.values)) - np.count_nonzero(~np.isfinite(series[loss].values))
        of_them = f", of which {bad:,} NaN or Inf" if bad else ""
        remarks.append(f"Losses that were replaced by a later value for the same step: {replaced:,}{of_them}.")
    unread: list[str] = []
    for name in filter(series.__contains__, blanks):
        blank_steps = _drop_abandoned(blanks[name], resumes).steps
        series[name] = _read_blanks(series[name], blank_steps, remarks, unread, is_training=name in objective.names)
    same_run = [
        name for name in series if column_names.run_of(name) in ("", column_names.run_of(loss)) and name != loss
    ]

    def pick(pattern: re.Pattern[str]) -> Series | None:
        name = column_names.best_match(pattern, same_run)
        return None if name is None else series[name]

    log = Log(
        metrics=list(series.values()),
        objective=objective.kind,
        loss=series[loss],
        reward=next((series[name] for name in total_rewards(same_run, or_scores=False)), None),
        eval_losses=[series[name] for name in evaluation_losses(same_run, loss)],
        learning_rate=pick(column_names.LEARNING_RATE),
        grad_norm=pick(column_names.GRAD_NORM),
        batch_size=pick(column_names.BATCH_SIZE),
        loss_scale=pick(column_names.LOSS_SCALE),
        clock=clock,
        resumed_at=resumes.steps.tolist(),
        unread=unread,
        remarks=remarks,
    )
    _stand_in_for_loss(log, objective, series, origin)
    return log


def _stand_in_for_loss(log: Log, objective: Objective, series: Mapping[str, Series], origin: str) -> None:
    """Sets what is judged in a log that has no single training loss."""
    judged = series[objective.names[0]]
    log.loss_terms = [series[name] for name in objective.names[1:] if name in series]
    if objective.kind == "reward":
        log.loss, log.reward = None, judged
        losses = filter(column_names.is_loss, series)
        log.loss_terms = [series[name] for name in losses if not column_names.is_held_out(name)]
    elif objective.kind == "evaluation":
        log.remarks.append(f"There is no training loss, so {judged.name!r} is judged.")
    elif objective.kind == "parts":
        log.loss_terms.insert(0, judged)
        log.loss = _sum_of(log.loss_terms)
        if log.loss is None:
            raise ambiguous_loss(objective.names, origin)
        log.remarks.append(f"The loss is logged in {len(log.loss_terms)} parts, and their sum is judged.")
        if len(log.eval_losses) == len(log.loss_terms) and (total := _sum_of(log.eval_losses)):
            log.eval_losses = [total]


def _sum_of(terms: Sequence[Series]) -> Series | None:
    """Adds up the terms of a loss. None if most of their points are not at the same steps."""
    steps = reduce(np.intersect1d, (term.steps for term in terms))
    if 2 * len(steps) <= len(terms[0].steps):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.sum([term.values[np.searchsorted(term.steps, steps)] for term in terms], axis=0)
    names = [term.name for term in terms]
    return Series(" + ".join(names if len(names) <= _MAX_NAMED_TERMS else [*names[:2], "..."]), steps, values)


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
            f"Blank cells of {series.name!r} were read as NaN, which is how pandas and JSON store NaN: "
            f"{len(found.nan):,}."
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
