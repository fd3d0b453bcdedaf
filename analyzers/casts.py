"""Rounding to a narrower float, as torch and ml_dtypes do it: to nearest, ties to even."""

import math
from functools import cache
from typing import Literal

import numpy as np
from msgspec import Struct

from tfdebug.loaders.dtypes import DType, value_table

CastTarget = Literal["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


class FloatRange(Struct, frozen=True):
    largest: float
    overflow_above: float
    """The last magnitude that still rounds to `largest`."""
    flush_up_to: float
    """The last magnitude that rounds to zero."""


@cache
def float_range(dtype: DType) -> FloatRange:
    """Of a narrow float."""
    table = value_table(dtype)
    codes = np.flatnonzero(np.isfinite(table) & (table > 0))
    largest, below = float(table[codes[-1]]), float(table[codes[-2]])
    halfway = largest + (largest - below) / 2
    tie_rounds_down = codes[-1] % 2 == 0
    return FloatRange(largest, halfway if tie_rounds_down else math.nextafter(halfway, 0), float(table[codes[0]]) / 2)
