"""Times the steps that `profiler.step()` marked, and how long each waited for data."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.commands.profile.report import StepPercentiles, StepTimes
from tfdebug.loaders.training.traces.spans import Integers, having_name, marked_steps
from tfdebug.loaders.training.traces.trace import Trace

NO_STEPS = "no step is marked: give the profiler a schedule, and call its step()"
NANOSECONDS = 1e9
_DATA_WAIT = re.compile(r"enumerate\(DataLoader\)#.*")


class Cover:
    def __init__(self, spans: NDArray[np.void]) -> None:
        order = np.argsort(spans["start"])
        starts, reach = spans["start"][order], np.maximum.accumulate(spans["end"][order])
        is_first = np.ones(len(starts), np.bool_)
        is_first[1:] = starts[1:] > reach[:-1]
        self._starts, self._ends = starts[is_first], reach[np.roll(is_first, -1)]
        self._sums = np.concatenate(([0], np.cumsum(self._ends - self._starts)))

    @property
    def total(self) -> int:
        return int(self._sums[-1])

    def within(self, spans: NDArray[np.void]) -> Integers:
        """How much of each span it covers."""
        return self._before(spans["end"]) - self._before(spans["start"])

    def _before(self, times: Integers) -> Integers:
        if not len(self._starts):
            return np.zeros(len(times), np.int64)
        begun = np.searchsorted(self._starts, times, side="right")
        still_to_come = np.maximum(self._ends[begun - 1] - times, 0)
        return np.where(begun > 0, self._sums[begun] - still_to_come, 0)


def step_times(trace: Trace, file: str) -> Iterator[StepTimes]:
    numbers, spans = marked_steps(trace)
    # A thread that fetches in the background holds nothing up.
    waits = trace.host[having_name(trace, trace.host, _DATA_WAIT) & np.isin(trace.host["lane"], spans["lane"])]
    waited = stalled = [None] * len(spans)
    if len(waits):
        waited = (Cover(waits).within(spans) / NANOSECONDS).tolist()
        beyond_gpu_work = Cover(np.concatenate((waits, trace.gpu))).within(spans) - Cover(trace.gpu).within(spans)
        stalled = (beyond_gpu_work / NANOSECONDS).tolist()
    seconds = ((spans["end"] - spans["start"]) / NANOSECONDS).tolist()
    return map(StepTimes, numbers, [file] * len(spans), seconds, waited, stalled)


def percentiles(steps: Sequence[StepTimes]) -> StepPercentiles | None:
    if not steps:
        return None
    seconds = sorted(step.seconds for step in steps)
    places = (max(-(-percent * len(seconds) // 100) - 1, 0) for percent in (0, 25, 50, 75, 90, 99, 100))
    return StepPercentiles(len(seconds), *(seconds[place] for place in places))
