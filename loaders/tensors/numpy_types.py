"""NumPy's type codes, such as `<f4`, in which both .npy headers and h5py name their element types."""

import re

from msgspec import Struct

from tfdebug.loaders.tensors.dtypes import DTYPES, DType, unknown_dtype
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_CODE = re.compile(r"([<>|=]?)([A-Za-z])([0-9]{0,9})(\[\w+\])?")
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_NOT_NUMBERS = {"S": "text", "U": "text", "M": "datetime", "m": "timedelta"}

_GUESSES = {"V2": "bfloat16", "f1": "float8_e5m2"}
"""What ml_dtypes' types are saved as. Its other small floats all become `V1`, and cannot be told apart."""


class ElementType(Struct, frozen=True):
    dtype: DType
    itemsize: int | None = None
    """Bytes an element in the file, where the code says."""
    byteswapped: bool = False
    guess: str | None = None
    """For `Tensor.encoding`, where the file does not name the type."""

    @property
    def is_known(self) -> bool:
        return self.dtype.kind != "unknown"

    def undecoded(self, name: str, shape: Shape, path: str) -> Tensor:
        is_pickled = self.dtype.name == "object"
        reason = "an object array is a pickle, which is never run" if is_pickled else f"unknown dtype {self.dtype.name}"
        return Tensor(name, self.dtype, shape, (), path, "it holds no numbers" if is_label(self.dtype) else reason)


def element_type(code: str) -> ElementType:
    """Also takes the name of a type that has no code."""
    if code in DTYPES:
        return ElementType(DTYPES[code], DTYPES[code].itemsize)
    if not (found := _CODE.fullmatch(code)):
        return ElementType(unknown_dtype(code))
    order, kind, digits, _ = found.groups()
    if kind == "O":
        return ElementType(unknown_dtype("object"))
    size = int(digits or 0) * (4 if kind == "U" else 1)
    guessed = _GUESSES.get(kind + digits)
    name = guessed or ("bool" if (kind, size) == ("b", 1) else f"{_KINDS.get(kind)}{8 * size}")
    if name not in DTYPES:
        return ElementType(unknown_dtype(_NOT_NUMBERS.get(kind, kind + digits)), size)
    return ElementType(DTYPES[name], size, order == ">" and size > 1, guessed and f"{name} (guessed from {kind}{size})")


def is_label(dtype: DType) -> bool:
    """Text and dates cannot be weights, so leaving them unread leaves no gap in a verdict."""
    return dtype.name in _NOT_NUMBERS.values()
