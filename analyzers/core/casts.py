"""Rounding to a narrower float, as torch and ml_dtypes do it: to nearest, ties to even."""

import math
from functools import cache

import numpy as np
from msgspec import Struct

from tfdebug.loaders.tensors.dtypes import DType, value_table


class FloatRange(Struct, frozen=True):
    """The precision and the limits of a float dtype."""

    mantissa_bits: int
    smallest_normal: float
    largest: float
    overflow_above: float
    """The last magnitude that still rounds to `largest`."""
    flush_up_to: float
    """The last magnitude that rounds to zero."""


@cache
def float_range(dtype: DType) -> FloatRange:
    if dtype.minifloat is None:
        limits = np.finfo(dtype.storage)
        bits, smallest, largest = limits.nmant, float(limits.smallest_normal), float(limits.max)
    else:
        table = value_table(dtype)
        bits, smallest = dtype.minifloat.mantissa_bits, 2.0 ** (1 - dtype.minifloat.bias)
        largest = float(table[np.isfinite(table)].max())
    last_place = math.ldexp(1, math.frexp(largest)[1] - 1 - bits)
    halfway = largest + last_place / 2
    tie_rounds_down = largest / last_place % 2 == 0
    overflow_above = halfway if tie_rounds_down else math.nextafter(halfway, 0)
    return FloatRange(
        mantissa_bits=bits,
        smallest_normal=smallest,
        largest=largest,
        overflow_above=overflow_above,
        flush_up_to=math.ldexp(smallest, -bits - 1),
    )


def precision_of(dtype: DType) -> float:
    """Returns the largest relative error of rounding to this dtype; 0 for one that is not a float."""
    return 2.0 ** -(float_range(dtype).mantissa_bits + 1) if dtype.kind == "float" else 0.0
