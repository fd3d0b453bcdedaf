"""Casts a tensor to another float type as it is read, with torch's rounding: to nearest, ties to even."""

from functools import cache

import numpy as np
from msgspec import Struct

from tfdebug.loaders.tensors.decoded import Decode, decoded_tensor
from tfdebug.loaders.tensors.dtypes import DTYPES, Array, DType, to_float64, value_table
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_BFLOAT16, _FLOAT16 = DTYPES["bfloat16"], DTYPES["float16"]
_BFLOAT16_NAN = 0x7FC0
_INFINITY = {_BFLOAT16: 0x7F80, _FLOAT16: 0x7C00}
"""The bits of Inf without the sign. Those of a NaN are larger."""


class CastOverflowError(Exception):
    """A finite value would become Inf."""

    def __init__(self, tensor: Tensor, dtype: DType, index: int, value: float) -> None:
        super().__init__(tensor, dtype, index, value)
        self.tensor, self.dtype, self.index, self.value = tensor, dtype, index, value


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    """Returns a view of a float tensor in a float type of 16 bits or more. A read may raise `CastOverflowError`."""
    if tensor.dtype == dtype:
        return tensor
    return decoded_tensor(tensor.name, tensor.shape, Cast(tensor, dtype), tensor.path, None, dtype)


class Cast(Struct, frozen=True):
    """The decoder behind `cast`."""

    tensor: Tensor
    dtype: DType
    unit: int = 1

    def open(self, reader: Reader) -> Decode:
        source = self.tensor.dtype

        def decode(start: int, stop: int) -> Array:
            stored = reader.read(self.tensor, start, stop)
            if source.is_narrow:
                rounded = _table(source, self.dtype).take(stored.view(f"u{source.itemsize}"))
            else:
                rounded = _rounded(stored, self.dtype)
            if len(special := np.flatnonzero(_is_not_finite(rounded, self.dtype))):
                values = to_float64(stored[special], source)
                if len(lost := np.flatnonzero(np.isfinite(values))):
                    raise CastOverflowError(self.tensor, self.dtype, start + int(special[lost[0]]), values[lost[0]])
            return rounded

        return decode


@cache
def _table(source: DType, target: DType) -> Array:
    return _rounded(value_table(source), target)


def _rounded(values: Array, dtype: DType) -> Array:
    """Returns float32 or float64 values as `dtype` stores them. Like torch, it narrows float64 by way of float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype.bits > 16:
            return values.astype(dtype.storage)
        single = values.astype(np.float32, copy=False)
        if dtype == _FLOAT16:
            return single.astype(np.float16)
    bits = single.view(np.uint32)
    carried = bits >> 16
    carried &= 1
    carried += 0x7FFF
    carried += bits
    carried >>= 16
    rounded = carried.astype(np.uint16)
    rounded[np.isnan(single)] = _BFLOAT16_NAN
    return rounded


def _is_not_finite(stored: Array, dtype: DType) -> Array:
    result: Array = stored.view(np.uint16) & 0x7FFF >= _INFINITY[dtype] if dtype.is_narrow else ~np.isfinite(stored)
    return result
