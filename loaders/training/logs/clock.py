"""When each step was logged, for the logs that say."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.log import Clock
from tfdebug.loaders.training.logs.steps import NO_STEP
from tfdebug.loaders.training.logs.table import Column

UNIX_SECONDS = (1e9, 4e9)
"""The range of numbers that are taken for Unix time: from 2001 to 2096."""

_DATED = ("timestamp", "walltime", "time")
_ELAPSED = ("runtime", "elapsed", "elapsedtime", "relativetime", "trainruntime")
"""Names of elapsed time. `time` is not one: it is as often the length of one step, in seconds or milliseconds."""
_MIN_RISING_SHARE = 0.9
"""The share of its changes in which a clock goes forward. It starts again at each resume."""


def dated_clock(name: str, steps: NDArray[np.int64], seconds: NDArray[np.float64]) -> Clock | None:
    """Returns a clock if the seconds are Unix time, and else None."""
    is_dated = len(steps) > 1 and bool(np.all((seconds >= UNIX_SECONDS[0]) & (seconds <= UNIX_SECONDS[1])))
    return Clock(name, steps, seconds, is_dated=True) if is_dated else None


def clock_of_columns(columns: Mapping[str, Column], steps_of_rows: NDArray[np.int64]) -> Clock | None:
    """Returns the clock in the best column of times, or None if there is none."""
    by_word = {"".join(column_names.words(name)): name for name in columns}
    for word in filter(by_word.__contains__, (*_DATED, *_ELAPSED, "steptime")):
        name = by_word[word]
        steps, seconds = steps_of_rows[columns[name].rows], columns[name].values
        is_usable = (steps != NO_STEP) & (seconds >= 0) & (seconds <= UNIX_SECONDS[1])
        steps, seconds = steps[is_usable], seconds[is_usable]
        if clock := dated_clock(name, steps, seconds):
            return clock
        if word == "steptime" and "forwardtime" in by_word:  # the recorder's, which has each step's
            seconds = np.cumsum(seconds)
        elif word not in _ELAPSED:
            continue
        if len(steps) and np.mean(np.diff(seconds, prepend=0) >= 0) >= _MIN_RISING_SHARE:
            return Clock(name, np.append(min(steps[0] - 1, 0), steps), np.append(0, seconds), is_dated=False)
    return None
