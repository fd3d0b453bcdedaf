"""Kernels for the detailed view of one tensor. They take float64 values."""

import math

import numpy as np

from tfdebug.analyzers.compute.jit.kernel import kernel
from tfdebug.analyzers.compute.kernels.accumulate import count_equal_bins
from tfdebug.analyzers.compute.kernels.records import Floats, Integers, Patterns


@kernel()
def add_to_equal_bins(values: Floats, low: float, high: float, scale: float, bins: Floats) -> None:
    count_equal_bins(values, low, high, scale, bins)


@kernel()
def add_to_grid(
    values: Floats, start: int, width: int, cell_height: int, cell_width: int, scale: float, squares: Floats
) -> None:
    """Adds each scaled square to the cell that holds it."""
    across, done = (width + cell_width - 1) // cell_width, 0
    while done < len(values):
        row, column = (start + done) // width, (start + done) % width
        part = values[done : done + min(cell_width - column % cell_width, width - column)]
        total = 0.0
        for i in range(len(part)):
            total += (part[i] * scale) * (part[i] * scale)
        squares[row // cell_height * across + column // cell_width] += total
        done += len(part)


@kernel()
def count_next_digit(values: Floats, prefixes: Patterns, shift: int, digit_bits: int, counts: Integers) -> None:
    """Makes one pass of a radix selection, over bit patterns that sort as the finite values do.

    For each prefix, counts the digit at `shift` of the patterns that have that prefix above it.
    """
    sign, digit_mask = np.uint64(1) << np.uint64(63), np.uint64((1 << digit_bits) - 1)
    for i in range(len(values)):
        if math.isfinite(values[i]):
            pattern = np.float64(values[i]).view(np.uint64)
            key = (pattern ^ (np.uint64(np.int64(pattern) >> 63) | sign)) >> np.uint64(shift)
            for place in range(len(prefixes)):
                if key >> np.uint64(digit_bits) == prefixes[place]:
                    counts[(place << digit_bits) + np.int64(key & digit_mask)] += 1
