"""What a kernel declares: the types of its arguments, and the helpers that it may call."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")

Signature = tuple[np.dtype[Any] | type, ...]
"""For each argument: an array's dtype, or int or float."""

Variant = Mapping[str, type]
"""The dtypes of those arrays of a kernel whose annotations leave them open, by parameter."""

SUMS_MAY_BE_REORDERED = frozenset({"reassoc", "contract"})
"""Enough to vectorise a sum. Full fastmath would let LLVM delete the tests for NaN."""

unregistered: list[tuple[Callable[..., Any], frozenset[str]]] = []
"""The functions that Numba has not been told of, each with its fastmath flags."""


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Lets kernels call this function."""
    unregistered.append((function, frozenset()))
    return function


def summing_helper(function: Callable[P, R]) -> Callable[P, R]:
    """Lets kernels call this function, and lets its sums be reordered so that they vectorise."""
    unregistered.append((function, SUMS_MAY_BE_REORDERED))
    return function


class Specialization(NamedTuple):
    """A kernel for one combination of argument types: the unit that is compiled."""

    name: str
    function: Callable[..., Any]
    signature: Signature

    @property
    def returns_int(self) -> bool:
        return self.function.__annotations__["return"] is int

    @property
    def symbol(self) -> str:
        """The name of its C function."""
        return f"tfdebug_{self.name.replace('-', '_')}"

    @property
    def c_function(self) -> Any:
        """The ctypes type of its C function, which takes an address and a length for each array, and frees the GIL."""
        parameters: list[Any] = []
        for kind in self.signature:
            if isinstance(kind, np.dtype):
                parameters += (ctypes.c_void_p, ctypes.c_int64)
            else:
                parameters.append(ctypes.c_double if kind is float else ctypes.c_int64)
        return ctypes.CFUNCTYPE(ctypes.c_int64 if self.returns_int else None, *parameters)


def specialize(function: Callable[..., Any], variant: Variant) -> Specialization:
    """Reads a kernel's signature from its annotations, such as `Annotated[Array, np.float64]`, and from the variant."""
    signature = tuple(
        annotation if annotation in (int, float) else np.dtype(variant.get(name) or annotation.__metadata__[0])
        for name, annotation in function.__annotations__.items()
        if name != "return"
    )
    name = "-".join([function.__name__, *(dtype.__name__ for dtype in variant.values())])
    return Specialization(name, function, signature)
