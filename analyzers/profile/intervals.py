"""The time that spans cover, where those that overlap count once."""

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.profile.nesting import Integers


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
