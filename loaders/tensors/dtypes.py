"""Element types, and the value of every bit pattern of those that have at most 16 bits."""

from functools import cache
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Array = np.ndarray[Any, np.dtype[Any]]
Floats = NDArray[np.float64]
Record = Any
"""One element of a structured array."""

Kind = Literal["float", "int", "bool", "complex", "unknown"]


class Minifloat(Struct, frozen=True):
    """The bit layout of a float that NumPy lacks."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["ieee", "nan-at-top", "nan-at-negative-zero", "none"]


class DType(Struct, frozen=True, cache_hash=True):
    """An element type."""

    name: str
    bits: int
    kind: Kind
    storage: str
    """The NumPy type that a read returns: the values where NumPy has the type, else one bit pattern an element."""
    minifloat: Minifloat | None = None

    @property
    def itemsize(self) -> int:
        """The bytes of one element once read; 4- and 6-bit elements are unpacked to a byte each."""
        return (self.bits + 7) // 8

    @property
    def is_narrow(self) -> bool:
        """Whether it has few enough bit patterns to count each one."""
        return self.bits <= 16


DTYPES: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 8, "bool", "u1"),
        *(DType(f"int{bits}", bits, "int", f"i{bits // 8}") for bits in (8, 16, 32, 64)),
        *(DType(f"uint{bits}", bits, "int", f"u{bits // 8}") for bits in (8, 16, 32, 64)),
        *(DType(f"float{bits}", bits, "float", f"f{bits // 8}") for bits in (16, 32, 64)),
        *(DType(f"complex{bits}", bits, "complex", f"c{bits // 8}") for bits in (64, 128)),
        DType("bfloat16", 16, "float", "u2", Minifloat(8, 7, 127, "ieee")),
        DType("float8_e4m3fn", 8, "float", "u1", Minifloat(4, 3, 7, "nan-at-top")),
        DType("float8_e5m2", 8, "float", "u1", Minifloat(5, 2, 15, "ieee")),
        DType("float8_e4m3fnuz", 8, "float", "u1", Minifloat(4, 3, 8, "nan-at-negative-zero")),
        DType("float8_e5m2fnuz", 8, "float", "u1", Minifloat(5, 2, 16, "nan-at-negative-zero")),
        DType("float8_e8m0fnu", 8, "float", "u1", Minifloat(8, 0, 127, "nan-at-top")),
        DType("float6_e2m3fn", 6, "float", "u1", Minifloat(2, 3, 1, "none")),
        DType("float6_e3m2fn", 6, "float", "u1", Minifloat(3, 2, 3, "none")),
        DType("float4_e2m1fn", 4, "float", "u1", Minifloat(2, 1, 1, "none")),
    )
}


def unknown_dtype(name: str) -> DType:
    """Returns a placeholder for a type that a file names and tfdebug cannot decode."""
    return DType(name, 0, "unknown", "u1")


@cache
def value_table(dtype: DType) -> NDArray[np.float64]:
    """Returns the value of each bit pattern of a narrow type."""
    codes = np.arange(2**dtype.bits, dtype=f"u{dtype.itemsize}")
    if dtype.minifloat:
        return _decode_minifloat(codes.astype(np.int32), dtype.minifloat)
    with np.errstate(invalid="ignore"):  # signalling NaN
        return (codes != 0 if dtype.kind == "bool" else codes.view(dtype.storage)).astype(np.float64)


def to_float64(stored: NDArray[Any], dtype: DType) -> NDArray[np.float64]:
    """Returns the values that `stored` stands for; of complex numbers, their magnitudes."""
    if dtype.is_narrow:
        return value_table(dtype).take(stored.view(f"u{dtype.itemsize}"))
    with np.errstate(invalid="ignore", over="ignore"):
        if dtype.kind == "complex":
            return np.where(np.isnan(stored), np.nan, np.abs(stored.astype(np.complex128)))
        return stored.astype(np.float64)


def _decode_minifloat(codes: NDArray[np.int32], layout: Minifloat) -> NDArray[np.float64]:
    top_exponent, top_mantissa = 2**layout.exponent_bits - 1, 2**layout.mantissa_bits - 1
    sign_bit = 1 << (layout.exponent_bits + layout.mantissa_bits)
    exponent, mantissa = (codes >> layout.mantissa_bits) & top_exponent, codes & top_mantissa
    subnormal = (exponent == 0) & (layout.mantissa_bits > 0)
    significand = mantissa / 2**layout.mantissa_bits + ~subnormal
    values: NDArray[np.float64] = np.ldexp(significand, exponent + subnormal - layout.bias)
    match layout.specials:
        case "ieee":
            at_top = exponent == top_exponent
            values[at_top] = np.where(mantissa[at_top] == 0, np.inf, np.nan)
        case "nan-at-top":
            values[(exponent == top_exponent) & (mantissa == top_mantissa)] = np.nan
        case "nan-at-negative-zero":
            values[sign_bit] = np.nan
    values[sign_bit:] *= -1
    return values
