"""The hottest loops: they sum the squares of rows and columns, and count into the histogram as they go."""

import numpy as np

from tfdebug.analyzers.compute.jit.declarations import helper
from tfdebug.analyzers.compute.jit.intrinsics import (
    LANES,
    Vector,
    add_products,
    load_vector,
    store_vector,
    sum_of,
    value_of,
    zero_vector,
)
from tfdebug.analyzers.compute.kernels.histogram import count_eight, count_keys, count_one, count_sixteen
from tfdebug.loaders.tensors.dtypes import Array


@helper
def count_and_add_norms(
    bits: Array, values: Array, position: int, scale: float, counts: Array, rows: Array, columns: Array
) -> None:
    """Counts bit patterns, and adds the squares of their finite `values` from `position`, if there are columns."""
    width, done = len(columns), 0
    if width == 0:
        count_keys(bits, counts)
        return
    row, column = position // width, position % width
    while done < len(bits):
        if column == 0 and len(bits) - done >= 4 * width:
            _add_four_rows(bits[done:], values[done:], scale, counts, rows[row:], columns)
            row, done = row + 4, done + 4 * width
        else:
            part = bits[done : done + width - column]
            rows[row] += _add_part_of_row(part, values[done:], scale, counts, columns[column:])
            row, column, done = row + 1, 0, done + len(part)


@helper
def _add_four_rows(bits: Array, values: Array, scale: float, counts: Array, rows: Array, columns: Array) -> None:
    """Adds rows side by side, since the CPU's stores set the pace and the rows then share those to the columns."""
    width = len(columns)
    whole = width & -LANES
    first = second = third = fourth = zero_vector()
    for i in range(0, whole, LANES):
        first = _add_squares(first, values, i, scale)
        second = _add_squares(second, values, i + width, scale)
        third = _add_squares(third, values, i + 2 * width, scale)
        fourth = _add_squares(fourth, values, i + 3 * width, scale)
        sums = _add_squares(load_vector(columns, i, 1.0), values, i, scale)
        sums = _add_squares(sums, values, i + width, scale)
        sums = _add_squares(sums, values, i + 2 * width, scale)
        sums = _add_squares(sums, values, i + 3 * width, scale)
        count_sixteen(bits, i, width, counts)
        store_vector(columns, i, sums)
    rows[0] += sum_of(first)
    rows[1] += sum_of(second)
    rows[2] += sum_of(third)
    rows[3] += sum_of(fourth)
    for i in range(whole, width):
        for row in range(4):
            rows[row] += _add_one(bits, values, row * width + i, scale, counts, columns, i)


@helper
def _add_part_of_row(bits: Array, values: Array, scale: float, counts: Array, columns: Array) -> float:
    """Adds elements of one row, and returns the sum of their squares."""
    whole = len(bits) & -2 * LANES
    even = odd = zero_vector()
    for i in range(0, whole, 2 * LANES):
        even, odd = _add_squares(even, values, i, scale), _add_squares(odd, values, i + LANES, scale)
        low = _add_squares(load_vector(columns, i, 1.0), values, i, scale)
        high = _add_squares(load_vector(columns, i + LANES, 1.0), values, i + LANES, scale)
        count_eight(bits, i, LANES, counts)
        store_vector(columns, i, low)
        store_vector(columns, i + LANES, high)
    total = sum_of(even) + sum_of(odd)
    for i in range(whole, len(bits)):
        total += _add_one(bits, values, i, scale, counts, columns, i)
    return total


@helper
def _add_squares(total: Vector, values: Array, at: int, scale: float) -> Vector:
    vector = load_vector(values, at, scale)
    return add_products(total, vector, vector)


@helper
def _add_one(bits: Array, values: Array, at: int, scale: float, counts: Array, columns: Array, column: int) -> float:
    value = np.float64(value_of(values[at])) * scale
    count_one(bits, at, counts)
    columns[column] += value * value
    return float(value * value)
