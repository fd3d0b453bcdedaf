"""Robust statistics of a series, each in time linear in its length."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.tensors.dtypes import Floats

Steps = NDArray[np.int64]

MAD_TO_DEVIATION = 1.4826
"""The standard deviation of normal noise, over its median absolute deviation."""
_MAX_AUTOCORRELATION = 0.98


def robust_std(values: Floats) -> float:
    """Estimates the standard deviation from the median absolute deviation."""
    return MAD_TO_DEVIATION * median(np.abs(values - median(values))) if len(values) else 0.0


def jitter(values: Floats) -> float:
    """Estimates the noise from one point to the next, which a steady trend does not raise."""
    return robust_std(np.diff(values)) / math.sqrt(2)


def autocorrelation(values: Floats) -> float:
    """Returns the autocorrelation at a lag of one point; 0 for a constant."""
    centred = values - values.mean()
    power = float(np.square(centred).sum())
    return float((centred[1:] * centred[:-1]).sum()) / power if power else 0.0


def redundancy(residuals: Floats) -> float:
    """Returns how many points are worth one independent point, if each is correlated with the one before it."""
    memory = min(max(autocorrelation(residuals), 0), _MAX_AUTOCORRELATION)
    return (1 + memory) / (1 - memory)


def window_medians(values: Floats, width: int, offset: int, hop: int = 1) -> Floats:
    """Returns, for each point, the median of the `width` values that start `offset` points from it.

    A window that would pass an end of the series is moved inside. Only every `hop`-th window is evaluated. An even
    window gives the higher of its two middle values.
    """
    width = min(width, len(values))
    medians = np.sort(sliding_window_view(values, width)[::hop], axis=1)[:, width // 2]
    return medians[np.clip((np.arange(len(values)) + offset) // hop, 0, len(medians) - 1)]


def block_medians(values: Floats, width: int) -> Floats:
    """Returns the median of each run of `width` points.

    The runs end with the series, so a few first points may be left out.
    """
    medians: Floats = np.median(values[len(values) % width :].reshape(-1, width), axis=1)
    return medians


def true_runs(mask: NDArray[np.bool_]) -> tuple[Steps, Steps]:
    """Returns where each run of true values starts, and where it stops."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]


def count_trailing(mask: NDArray[np.bool_]) -> int:
    """Counts the true values that the mask ends with."""
    return len(mask) if mask.all() else int(np.argmin(mask[::-1]))
