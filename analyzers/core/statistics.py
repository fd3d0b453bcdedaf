"""Medians, which a few faulty values cannot move.

The three kinds differ only for an even count, as in Python's `statistics`. They take arrays as well as other
iterables, and integers stay integers. `numpy.median` would import `numpy.ma`, which costs more than it saves.
"""

import math
from collections.abc import Iterable

import numpy as np

from tfdebug.loaders.tensors.dtypes import Array

MIN_PEERS = 3
"""The smallest group that a tensor is judged against. With fewer, one faulty tensor would be the median."""


def median(values: Iterable[float]) -> float:
    """Returns the middle value, or the mean of the two middle ones; NaN for an array that is empty or holds a NaN."""
    values = _sized(values)
    count = len(values)
    if isinstance(values, np.ndarray) and (not count or np.isnan(values).any()):
        return math.nan
    if count % 2:
        return median_low(values)
    low, high = _sorted_at(values, count // 2 - 1, count // 2)
    return (low + high) / 2


def median_low(values: Iterable[float]) -> float:
    """Returns the middle value, or the lower of the two middle ones."""
    values = _sized(values)
    return _sorted_at(values, (len(values) - 1) // 2)[0]


def median_high(values: Iterable[float]) -> float:
    """Returns the middle value, or the higher of the two middle ones."""
    values = _sized(values)
    return _sorted_at(values, len(values) // 2)[0]


def _sized(values: Iterable[float]) -> Array | list[float]:
    return values if isinstance(values, np.ndarray) else list(values)


def _sorted_at(values: Array | list[float], *places: int) -> list[float]:
    """Returns the values that a sort would put at these places. An array takes linear time."""
    if isinstance(values, np.ndarray):
        partitioned = np.partition(values, places)
        return [partitioned.item(place) for place in places]
    ordered = sorted(values)
    return [ordered[place] for place in places]
