"""How each dtype reaches the kernels."""

from functools import cache

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.compute.kernels import decode
from tfdebug.analyzers.compute.kernels.records import KEY_BITS, TILE
from tfdebug.loaders.tensors.dtypes import DTYPES, Array, DType, to_float64, value_table

_NATIVE_ENCODINGS = {"bfloat16": decode.BFLOAT16, "float16": decode.FLOAT16, "float32": decode.FLOAT32}


class KernelDtype(Struct, frozen=True):
    """A dtype, with the encoding by which the kernels decode it.

    Kernels are compiled for three widths of bit pattern: 16, 32 and 64. Other types are widened to one of them.
    """

    dtype: DType
    encoding: int

    @property
    def table(self) -> Array:
        """The value of each histogram key; for a wide type, the end of its bin that is nearer to zero."""
        if self.encoding == decode.FLOAT64:
            return _float64_key_values()
        return value_table(self.dtype if self.dtype.is_narrow else DTYPES["bfloat16"])

    @property
    def is_taken_as_stored(self) -> bool:
        """Whether `bits` makes no copy."""
        return self.dtype.bits == 16 or (self.dtype.kind == "float" and not self.dtype.is_narrow)

    def new_tile(self) -> Array:
        """Returns room for a decoded tile and a spare one."""
        return np.empty(2 * TILE, np.float64 if self.encoding == decode.FLOAT64 else np.float32)

    def bits(self, stored: Array) -> Array:
        """Returns stored values as the unsigned bit patterns that the kernels take."""
        if self.dtype.is_narrow:
            return stored.view(np.uint16) if self.dtype.bits == 16 else stored.view(np.uint8).astype(np.uint16)
        if self.encoding == decode.FLOAT32:
            return stored.view(np.uint32)
        return (stored if self.dtype.kind == "float" else to_float64(stored, self.dtype)).view(np.uint64)


@cache
def kernel_dtype(dtype: DType) -> KernelDtype:
    return KernelDtype(dtype, _NATIVE_ENCODINGS.get(dtype.name, decode.TABLE if dtype.is_narrow else decode.FLOAT64))


@cache
def _float64_key_values() -> Array:
    return (np.arange(2**KEY_BITS, dtype=np.uint64) << np.uint64(64 - KEY_BITS)).view(np.float64)
