"""Times the steps that `profiler.step()` marked, and how long each waited for data.

A step's time is as the host saw it, and each percentile is the time of a real step.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.commands.profile.report import StepPercentiles, StepTimes
from tfdebug.loaders.training.traces.spans import DATA_WAIT, Integers, having_name, marked_steps
from tfdebug.loaders.training.traces.trace import Trace

NO_STEPS = "no step is marked: give the profiler a schedule, and call its step()"
NANOSECONDS_PER_SECOND = 1e9


class IntervalUnion:
    """The time that a set of spans covers, in nanoseconds, with overlaps counted once."""

    def __init__(self, spans: NDArray[np.void]) -> None:
        order = np.argsort(spans["start"])
        starts = spans["start"][order]
        reach = np.maximum.accumulate(spans["end"][order])
        is_first = np.ones(len(starts), np.bool_)
        is_first[1:] = starts[1:] > reach[:-1]
        self._starts = starts[is_first]
        self._ends = reach[np.roll(is_first, -1)]
        self._sums = np.concatenate(([0], np.cumsum(self._ends - self._starts)))

    @property
    def total(self) -> int:
        return int(self._sums[-1])

    def within(self, spans: NDArray[np.void]) -> Integers:
        """Returns how much of each of these spans the union covers."""
        return self._before(spans["end"]) - self._before(spans["start"])

    def _before(self, times: Integers) -> Integers:
        """Returns how much the union covers before each of these times."""
        if not len(self._starts):
            return np.zeros(len(times), np.int64)
        begun = np.searchsorted(self._starts, times, side="right")
        still_to_come = np.maximum(self._ends[begun - 1] - times, 0)
        return np.where(begun > 0, self._sums[begun] - still_to_come, 0)


def step_times(trace: Trace, file: str) -> Iterator[StepTimes]:
    """Returns the duration and the wait for data of each marked step."""
    numbers, spans = marked_steps(trace)
    # A thread that fetches in the background holds nothing up.
    waits = trace.host[having_name(trace, trace.host, DATA_WAIT) & np.isin(trace.host["lane"], spans["lane"])]
    waited = stalled = [None] * len(spans)
    if len(waits):
        waited = (IntervalUnion(waits).within(spans) / NANOSECONDS_PER_SECOND).tolist()
    if len(waits) and trace.shows_all_gpu_work:
        waiting_or_busy = IntervalUnion(np.concatenate((waits, trace.gpu))).within(spans)
        beyond_gpu_work = waiting_or_busy - IntervalUnion(trace.gpu).within(spans)
        stalled = (beyond_gpu_work / NANOSECONDS_PER_SECOND).tolist()
    seconds = ((spans["end"] - spans["start"]) / NANOSECONDS_PER_SECOND).tolist()
    return map(StepTimes, numbers, [file] * len(spans), seconds, waited, stalled)


def percentiles(steps: Sequence[StepTimes]) -> StepPercentiles | None:
    """Returns the percentiles of the steps' durations, or None if there are no steps."""
    if not steps:
        return None
    seconds = sorted(step.seconds for step in steps)

    def at(percent: int) -> float:
        return seconds[math.ceil(percent * len(seconds) / 100) - 1]

    return StepPercentiles(
        count=len(seconds), min=seconds[0], p25=at(25), p50=at(50), p75=at(75), p90=at(90), p99=at(99), max=seconds[-1]
    )
