"""Operations that kernels need and Numba lacks. These bodies define them; `intrinsic_lowering.py` compiles them.

LLVM vectorises a loop only if it can vectorise all of it, and counting into a histogram stays scalar. With vectors of
its own, one loop can do both, so the CPU's integer and floating-point units work at the same time.

Wherever a float is read, an unsigned integer stands for the bfloat16, float32 or float64 with that bit pattern.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.tensors.dtypes import Array

LANES = 4

Vector = NDArray[np.float64]
"""`LANES` float64 values in a register."""


def value_of(element: Any) -> Any:
    """Returns the float32 or float64 that an element stands for."""
    if element.itemsize == 2:
        element = np.uint32(element) << np.uint32(16)
    return element.view(f"f{element.itemsize}")


def pattern_of(element: Any) -> Any:
    """Returns an element's bit pattern, as an unsigned integer of its width."""
    return element.view(f"u{element.itemsize}")


def signed(pattern: Any) -> Any:
    """Returns a bit pattern as a signed integer of its width."""
    return pattern.view(f"i{pattern.itemsize}")


def load_word(array: Array, at: int) -> np.uint64:
    """Returns the eight bytes from element `at`, in one load."""
    word: np.uint64 = array[at : at + 8 // array.itemsize].view(np.uint64)[0]
    return word


def load_pair(array: Array, at: int) -> tuple[Any, Any]:
    """Returns the values of elements `at` and `at + 1`. Two of 16 bits take one load."""
    return value_of(array[at]), value_of(array[at + 1])


def load_vector(array: Array, at: int, scale: float) -> Vector:
    """Returns the values from element `at`, times `scale`."""
    return np.array([value_of(element) for element in array[at : at + LANES]], np.float64) * scale


def store_vector(array: Array, at: int, vector: Vector) -> None:
    array[at : at + LANES] = vector


def zero_vector() -> Vector:
    return np.zeros(LANES)


def add_products(total: Vector, x: Vector, y: Vector) -> Vector:
    """Returns `total + x * y`, in one instruction where the CPU has it."""
    return total + x * y


def sum_of(vector: Vector) -> float:
    return float((vector[0] + vector[2]) + (vector[1] + vector[3]))
