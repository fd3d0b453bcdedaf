"""Finds a trace's marked steps, and which of its spans lies within which."""

import re
from array import array

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.training.traces.trace import Kind, Trace

STEP = re.compile(r"ProfilerStep#([0-9]{1,18})")
DATA_WAIT = re.compile(r"enumerate\(DataLoader\)#.*")

_MAX_STUB_WORK = 10
"""The most operators and launches in a stub of a step: enough to read a few losses, and too few to train."""
_STUB_RATIO = 10
"""A real step also has over this many times a stub's work, so that the steps of a tiny program all count."""

Integers = NDArray[np.int64]
NO_PARENT = -1


def having_name(trace: Trace, spans: NDArray[np.void], pattern: re.Pattern[str]) -> NDArray[np.bool_]:
    """Returns a mask of the spans whose name matches."""
    matches = np.array([bool(pattern.fullmatch(label.name)) for label in trace.labels], np.bool_)
    chosen: NDArray[np.bool_] = matches[spans["label"]]
    return chosen


def marked_steps(trace: Trace) -> tuple[list[int], NDArray[np.void]]:
    """Returns the numbers and the spans of the profiler's steps, in order, and without stubs.

    The last `step()` opens one more step, which ends with the profiler. A loop that calls `step()` first leaves such a
    stub at the start.
    """
    is_step = having_name(trace, trace.host, STEP)
    spans = np.sort(trace.host[is_step], order="start")
    if len(spans) > 1 and not (~is_step & (trace.host["start"] >= spans["start"][-1])).any():
        spans = spans[:-1]
    if len(spans) > 1:
        work = _work_within(trace, spans)
        usual = work[1:-1].min() if len(spans) > 2 else work.max()
        spans = spans[(work > _MAX_STUB_WORK) | (work * _STUB_RATIO >= usual)]
    return [int(trace.labels[label].name.partition("#")[2]) for label in spans["label"].tolist()], spans


def _work_within(trace: Trace, steps: NDArray[np.void]) -> Integers:
    """Counts the operators and launches that start in each step.

    A DataLoader's are left out, since a loop fetches one more batch before it breaks.
    """
    host = trace.host
    is_operator = np.array([label.kind is Kind.OPERATOR for label in trace.labels], np.bool_)[host["label"]]
    is_operator &= ~having_name(trace, host, STEP)  # older versions of torch give annotations no category of their own
    is_launch = (host["correlation"] != 0) & np.isin(host["correlation"], trace.gpu["correlation"])
    starts = np.sort(host["start"][is_operator | is_launch])
    fetches = host[having_name(trace, host, DATA_WAIT) & np.isin(host["lane"], steps["lane"])]
    begun, ended = (np.searchsorted(np.sort(fetches[edge]), starts, side="right") for edge in ("start", "end"))
    starts = starts[begun == ended]
    return np.searchsorted(starts, steps["end"]) - np.searchsorted(starts, steps["start"])


def parents_of(spans: NDArray[np.void], slack: int) -> Integers:
    """Returns for each span the innermost one that holds it. As in torch, spans that only overlap are not related."""
    order = np.lexsort((-spans["end"], spans["start"], spans["lane"]))
    columns = (column.data for column in (order, spans["lane"][order], spans["start"][order], spans["end"][order]))
    parents = array("q", [NO_PARENT]) * len(spans)
    open_spans: list[tuple[int, int]] = []
    current_lane = None
    for index, lane, start, end in zip(*columns, strict=True):
        if lane != current_lane:
            current_lane, open_spans = lane, []
        while open_spans:
            parent, parent_end = open_spans[-1]
            if start < parent_end and end <= parent_end + slack:
                parents[index] = parent
                break
            open_spans.pop()
        open_spans.append((index, end))
    return np.frombuffer(parents, np.int64)
