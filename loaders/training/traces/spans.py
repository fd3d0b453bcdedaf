"""Finds a trace's marked steps, and which of its spans lies within which."""

import re
from array import array

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.training.traces.trace import Trace

STEP = re.compile(r"ProfilerStep#([0-9]{1,18})")

Integers = NDArray[np.int64]
NO_PARENT = -1


def having_name(trace: Trace, spans: NDArray[np.void], pattern: re.Pattern[str]) -> NDArray[np.bool_]:
    """Returns a mask of the spans whose name matches."""
    matches = np.array([bool(pattern.fullmatch(label.name)) for label in trace.labels], np.bool_)
    chosen: NDArray[np.bool_] = matches[spans["label"]]
    return chosen


def marked_steps(trace: Trace) -> tuple[list[int], NDArray[np.void]]:
    """Returns the numbers and the spans of the profiler's steps, in order.

    The last `step()` opens one more, which is left out if nothing ran in it.
    """
    is_step = having_name(trace, trace.host, STEP)
    spans = np.sort(trace.host[is_step], order="start")
    if len(spans) > 1 and not (~is_step & (trace.host["start"] >= spans["start"][-1])).any():
        spans = spans[:-1]
    return [int(trace.labels[label].name.partition("#")[2]) for label in spans["label"].tolist()], spans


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
