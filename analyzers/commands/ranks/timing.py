"""Reads the ranks' logs, and compares how long each rank takes for a step."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

import numpy as np
from msgspec import Struct

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.load import load_log
from tfdebug.loaders.training.logs.log import Log, LogChoice

_MIN_STEPS = 5
_JITTER = 0.1
"""How much more a rank must lag in a whole step's time than in a part's, for the whole step to be chosen."""
_WHOLE_STEP = re.compile(r"(.*[/_ ])?(step|iter|iteration|batch)[_ ](time|duration|seconds)(_m?s)?", re.IGNORECASE)
_OWN_WORK = re.compile(r"(.*[/_ ])?(forward|fwd|compute|data)(_load(ing)?)?[_ ](time|seconds)(_m?s)?", re.IGNORECASE)
"""Matches the columns that time a part of a step in which a rank does not wait for the others."""


class RankTiming(Struct):
    """How one rank's times compare with the others'. Each value is a median over the steps."""

    time: float
    ratio: float
    """Its time divided by the other ranks' median."""
    excess: float
    """Its time beyond the others', as a share of a whole step."""
    has_step_time: bool
    """Whether a whole step's time is known. If not, `excess` is a share of its own time."""


def is_whole_step(column: str) -> bool:
    """Returns whether a column's name says that it times a whole step."""
    return bool(_WHOLE_STEP.fullmatch(column))


def read_log(path: str, time_column: str | None) -> Log:
    """Loads a rank's log.

    One that has only times is loaded with a time in place of the loss, which is then dropped.
    """
    try:
        return load_log(path)
    except TfdebugError:
        with suppress(TfdebugError):
            log = load_log(path, LogChoice(time_column or "step_time"))
            log.loss = None
            return log
        raise


def compare_step_times(logs: Sequence[Log], wanted: str | None) -> tuple[str | None, list[RankTiming]]:
    """Returns the column of times in which a rank lags most, and each rank's timing in it.

    Ranks wait for each other, so a whole step's time seldom shows which one lags. `wanted` fixes the column.
    """
    columns_by_log = [{series.name for series in log.metrics} for log in logs]
    shared = [series.name for series in logs[0].metrics if all(series.name in each for each in columns_by_log)]
    step_columns = [name for name in shared if is_whole_step(name)]
    if wanted:
        candidates = [name for name in shared if name == wanted]
    else:
        candidates = [name for name in shared if _OWN_WORK.fullmatch(name) or name in step_columns]
    step_timings = _time_ranks(logs, step_columns[0], 0) if step_columns else []
    step_time = max((each.time for each in step_timings), default=0)
    by_column = {name: _time_ranks(logs, name, step_time) for name in candidates}
    lags = {name: max(each.excess for each in timings) for name, timings in by_column.items() if timings}
    column = max(lags, key=lambda name: lags[name] - (_JITTER if name in step_columns else 0), default=None)
    return column, by_column[column] if column else []


def _time_ranks(logs: Sequence[Log], name: str, step_time: float) -> list[RankTiming]:
    """Returns each rank's timing in one column, or nothing if the logs share too few steps."""
    series = [next(each for each in log.metrics if each.name == name) for log in logs]
    steps = reduce(np.intersect1d, (each.steps for each in series))
    times = np.array([each.values[np.searchsorted(each.steps, steps)] for each in series])
    times = times[:, ((times > 0) & np.isfinite(times)).all(axis=0)]
    if times.shape[1] < _MIN_STEPS:
        return []
    # The lower median of the other ranks is one of two neighbours in the sorted times.
    middle = (len(logs) - 2) // 2
    ordered = np.sort(times, axis=0)
    others = np.where(times <= ordered[middle], ordered[middle + 1], ordered[middle])
    medians, ratios, lags = (np.median(each, axis=1).tolist() for each in (times, times / others, times - others))
    return [
        RankTiming(time, ratio, excess=lag / max(step_time, time), has_step_time=step_time > 0)
        for time, ratio, lag in zip(medians, ratios, lags, strict=True)
    ]
