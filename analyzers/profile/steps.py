"""The steps that `profiler.step()` marked, and how long each waited for data."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.profile.intervals import Cover
from tfdebug.analyzers.profile.records import StepPercentiles, StepTimes
from tfdebug.loaders.traces.trace import Trace

STEP = re.compile(r"ProfilerStep#([0-9]{1,18})")
NO_STEPS = "no step is marked: give the profiler a schedule, and call its step()"
NANOSECONDS = 1e9
_DATA_WAIT = re.compile(r"enumerate\(DataLoader\)#.*")


def having_name(trace: Trace, spans: NDArray[np.void], pattern: re.Pattern[str]) -> NDArray[np.bool_]:
    matches = np.array([bool(pattern.fullmatch(label.name)) for label in trace.labels], np.bool_)
    chosen: NDArray[np.bool_] = matches[spans["label"]]
    return chosen


def marked_steps(trace: Trace) -> tuple[list[int], NDArray[np.void]]:
    """Their numbers and spans, in order. The last `step()` opens one more, which is left out if nothing ran in it."""
    is_step = having_name(trace, trace.host, STEP)
    spans = np.sort(trace.host[is_step], order="start")
    if len(spans) > 1 and not (~is_step & (trace.host["start"] >= spans["start"][-1])).any():
        spans = spans[:-1]
    return [int(trace.labels[label].name.partition("#")[2]) for label in spans["label"].tolist()], spans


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
