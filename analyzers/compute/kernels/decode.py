"""Decodes bit patterns to floats, a tile at a time."""

import numpy as np

from tfdebug.analyzers.compute.jit.declarations import helper
from tfdebug.analyzers.compute.jit.intrinsics import value_of
from tfdebug.loaders.tensors.dtypes import Array

TABLE, BFLOAT16, FLOAT16, FLOAT32, FLOAT64 = range(5)
"""The encodings. Those below FLOAT32 are narrow: their bit patterns are their histogram keys."""


@helper
def is_native(encoding: int) -> bool:
    """Whether `value_of` and `load_vector` read this encoding's patterns, so that they need no decoding."""
    return encoding == BFLOAT16 or encoding >= FLOAT32


@helper
def scale_for(tile: Array, scale: float) -> float:
    """Returns the scale for a tile's values. Only float64 ever needs one, and a constant 1 leaves the loops."""
    return scale if tile.itemsize == 8 else 1.0


@helper
def decode(bits: Array, encoding: int, table: Array, out: Array) -> None:
    """Writes the value of each bit pattern to `out`."""
    if bits.itemsize > 2 or encoding == BFLOAT16:
        for i in range(len(bits)):
            out[i] = value_of(bits[i])
    elif encoding == FLOAT16:
        for i in range(len(bits)):
            out[i] = _float16_value(np.uint32(bits[i]))
    else:
        for i in range(len(bits)):
            out[i] = table[bits[i]]


@helper
def _float16_value(code: np.uint32) -> np.float32:
    """Moves the fields into a float32. Unlike a table look-up, this vectorises."""
    magnitude = np.uint32(code & np.uint32(0x7FFF))
    exponent_shift = np.uint32(0x70000000) if magnitude >= np.uint32(0x7C00) else np.uint32(0x38000000)
    normal = np.uint32(np.uint32(magnitude << np.uint32(13)) + exponent_shift).view(np.float32)
    subnormal = np.float32(np.int32(magnitude)) * np.float32(2.0**-24)
    value = np.float32(subnormal if magnitude < np.uint32(0x400) else normal)
    sign = np.uint32(np.uint32(code & np.uint32(0x8000)) << np.uint32(16))
    return np.uint32(value.view(np.uint32) | sign).view(np.float32)
