"""Tells how coarsely a logged column was rounded, so that no rule takes the rounding for an event."""

import numpy as np

from tfdebug.loaders.tensors.dtypes import Floats

_MAX_DECIMALS = 8
_MIN_LEVELS = 3
"""The distinct values that show a rounding. With fewer, a setting such as 0.001 is simply a round number."""
_SAMPLE = 4096
_ROUNDS_TO_ZERO = 5
"""The units from which a value rounds to 0 after a step schedule's usual drop, to a tenth."""
_MAX_ZEROS_PER_STAIR = 3
"""How much longer than the last stair above it a rounded 0 may last. A cosine's lasts 1.4 times as long."""


def rounding_unit(values: Floats) -> float:
    """Returns the last decimal place that finite values use, such as 0.001. 0 if they show no rounding."""
    sample = values[:: max(len(values) // _SAMPLE, 1)]
    if len(levels := np.unique(sample)) >= _MIN_LEVELS and np.abs(levels).max() < 10.0**_MAX_DECIMALS:
        for decimals in range(1, _MAX_DECIMALS + 1):
            if np.allclose(np.round(levels, decimals), levels, rtol=1e-7, atol=0):  # which allows for float32
                return 10.0**-decimals
    return 0.0


def are_rounded_zeros(values: Floats, start: int, stop: int) -> bool:
    """Whether the zeros from `start` to `stop` may be small values, which the column came down to stair by stair."""
    if start == 0 or not 0 < values[start - 1] <= _ROUNDS_TO_ZERO * rounding_unit(values):
        return False
    higher = np.flatnonzero(values[:start] > values[start - 1])
    stair = start - (higher[-1] + 1 if len(higher) else 0)
    return bool(stair > 1 and stop - start <= _MAX_ZEROS_PER_STAIR * stair)
