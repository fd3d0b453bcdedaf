"""What rounding a matrix to a few bits would cost. The values are float64, in whole rows."""

import numpy as np

from tfdebug.analyzers.compute.jit.declarations import helper, summing_helper
from tfdebug.analyzers.compute.jit.kernel import kernel
from tfdebug.analyzers.compute.kernels.records import Floats
from tfdebug.loaders.tensors.dtypes import Array

INT8_STEPS, INT4_STEPS = 127, 7
INT4_GROUP = 128
"""How many values share a scale, as in most GPTQ and AWQ files."""


@kernel()
def add_rounding_errors(values: Floats, width: int, squares: Floats) -> None:
    """Adds the squared errors of int8 with a scale for each row, and of int4 with one for each group within a row."""
    for index in range(len(values) // width):
        row, row_peak = values[index * width : (index + 1) * width], 0.0
        for first in range(0, width, INT4_GROUP):
            group = row[first : first + INT4_GROUP]
            peak = _peak(group)
            squares[1] += _squared_error(group, peak / INT4_STEPS)
            row_peak = max(row_peak, peak)
        squares[0] += _squared_error(row, row_peak / INT8_STEPS)


@helper
def _peak(values: Array) -> float:
    """Returns the largest magnitude. Magnitudes sort as their bit patterns do, and an integer maximum vectorises."""
    largest = np.int64(0)
    for i in range(len(values)):
        largest = max(largest, np.float64(abs(values[i])).view(np.int64))
    return float(np.int64(largest).view(np.float64))


@summing_helper
def _squared_error(values: Array, step: float) -> float:
    total, inverse = 0.0, 1 / step if step > 0 else 0.0
    for i in range(len(values)):
        error = values[i] - np.rint(values[i] * inverse) * step
        total += error * error
    return total
