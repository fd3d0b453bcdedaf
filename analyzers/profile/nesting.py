"""Which span of a thread lies within which."""

from array import array

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
NO_PARENT = -1


def parents_of(spans: NDArray[np.void], slack: int) -> Integers:
    """For each span, the innermost one that holds it. As in torch, spans that only overlap are not related."""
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
