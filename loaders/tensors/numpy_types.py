"""NumPy's type codes, such as `<f4`, in which both .npy headers and h5py name their element types."""

import re

from msgspec import Struct

from tfdebug.loaders.tensors.dtypes import DTYPES, DType, unknown_dtype
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_CODE = re.compile(r"([<>|=]?)([A-Za-z])([0-9]{0,9})(\[\w+\])?")
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_NOT_NUMBERS = {"S": "text", "U": "text", "M": "datetime", "m": "timedelta"}

_GUESSES = {"V2": "bfloat16", "f1": "float8_e5m2"}
"""The codes that ml_dtypes' types are saved as. Its other small floats all become `V1`, and cannot be told apart."""


class ElementType(Struct, frozen=True):
    """What a type code says of the elements in a file."""

    dtype: DType
    itemsize: int | None = None
    """The bytes of one element in the file, where the code says."""
    byteswapped: bool = False
    guess: str | None = None
    """The text for `Tensor.encoding`, if the file does not name the type and it was guessed."""

    @property
    def is_known(self) -> bool:
        return self.dtype.kind != "unknown"

    def undecoded(self, name: str, shape: Shape, path: str) -> Tensor:
        """Returns a tensor of this type that is marked unreadable, with the reason."""
        if is_label(self.dtype):
            reason = "it holds no numbers"
        elif self.dtype.name == "object":
            reason = "an object array is a pickle, which is never run"
        else:
            reason = f"unknown dtype {self.dtype.name}"
        return Tensor(name, self.dtype, shape, (), path, unreadable=reason)


def element_type(code: str) -> ElementType:
    """Parses a type code, or the name of a type that has no code."""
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
    guess = f"{name} (guessed from {kind}{size})" if guessed else None
    return ElementType(DTYPES[name], size, byteswapped=order == ">" and size > 1, guess=guess)


def is_label(dtype: DType) -> bool:
    """Whether a type holds text or dates.

    These cannot be weights, so leaving them unread leaves no gap in a verdict.
    """
    return dtype.name in _NOT_NUMBERS.values()
