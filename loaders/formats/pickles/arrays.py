"""Reads the NumPy values within a pickle, whose bytes lie in the pickle itself."""

import re
from math import prod
from typing import Any

import numpy as np

from tfdebug.loaders.formats.pickles.machine import Record
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.in_memory import describe_array
from tfdebug.loaders.tensors.tensor import Tensor, checked_shape

_CORE = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_reconstruct|scalar|_frombuffer)")
_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]|c(8|16)")


def as_bytes(value: Any) -> bytes:
    """Returns pickled bytes. Protocol 2 has none, and writes them as a call that encodes a string."""
    if isinstance(value, Record) and value.kind in ("_codecs.encode", "builtins.bytes", "builtins.bytearray"):
        value = value.args[0] if value.args else b""
    if not isinstance(value, str | bytes | bytearray):
        raise TypeError("not bytes")
    return value.encode("latin-1") if isinstance(value, str) else bytes(value)


def numpy_value(record: Record, path: str) -> Tensor | float | None:
    """Returns a record's array or number, or None if it is neither, or holds objects or text."""
    if not (found := _CORE.fullmatch(record.kind)):
        return None
    if found[1] == "scalar":
        dtype = _dtype(record.args[0])
        if dtype is None or dtype.kind == "c":
            return None
        number: float = np.frombuffer(as_bytes(record.args[1]), dtype)[0].item()
        return number
    if found[1] == "_frombuffer":
        data, stored_type, shape, order = record.args[:4]
        is_fortran = order == "F"
    else:
        shape, stored_type, is_fortran, data = record.state[-4:]
    dtype = _dtype(stored_type)
    if dtype is None:
        return None
    shape = checked_shape(shape, path)
    array = np.frombuffer(as_bytes(data), dtype, prod(shape)).reshape(shape, order="F" if is_fortran else "C")
    return describe_array("", array, DTYPES[dtype.name], path)


def objects_in(record: Record) -> Any:
    """Returns what an array of objects holds: a list, or the lone object of an array without axes.

    Returns None for other records.
    """
    found = _CORE.fullmatch(record.kind)
    if not found or found[1] != "_reconstruct" or not isinstance(objects := record.state[-1], list):
        return None
    return objects if record.state[-4] else objects[0]


def _dtype(record: Any) -> np.dtype[Any] | None:
    code, order = record.args[0], record.state[1]
    if isinstance(code, str) and _NUMERIC.fullmatch(code):
        return np.dtype(code).newbyteorder(">" if order == ">" else "<")
    return None
