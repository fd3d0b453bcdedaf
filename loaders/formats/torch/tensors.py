"""Descriptors for what torch's `_rebuild_*` functions would build."""

from typing import Any

import numpy as np
from msgspec import Struct, structs

from tfdebug.loaders import limits
from tfdebug.loaders.formats.pickles.machine import Global
from tfdebug.loaders.io.sources import Source, Unpacked, UnreadableDataError
from tfdebug.loaders.tensors.decoded import Decode, decoded_tensor
from tfdebug.loaders.tensors.dtypes import DTYPES, DType, unknown_dtype
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import DAMAGED, Box, Shape, Tensor, c_strides, checked_shape, strides_unless_c_order

_STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
}
_PACKED_FLOAT4 = "float4_e2m1fn_x2"


class Storage(Struct, frozen=True):
    """The bytes of one torch storage, which tensors view."""

    source: Source
    offset: int
    nbytes: int
    byteswapped: bool = False
    unreadable: str | None = None
    dtype: DType = DTYPES["uint8"]


def storage_type(kind: Any) -> DType:
    """Returns the dtype of a storage class, such as `torch.FloatStorage`."""
    name = kind.name.rpartition(".")[2].removesuffix("Storage") if isinstance(kind, Global) else "?"
    return DTYPES[_STORAGE_TYPES[name]] if name in _STORAGE_TYPES else structs.replace(unknown_dtype(name), bits=8)


def named_dtype(dtype: Global) -> DType:
    """Returns the dtype for a name such as `torch.float32`."""
    name = dtype.name.removeprefix("torch.")
    return DTYPES.get(name) or unknown_dtype(name)


def without_values(dtype: DType, size: Any, path: str, reason: str) -> Tensor:
    """Describes a tensor whose values cannot be read, for this reason."""
    return Tensor("", dtype, checked_shape(size, path), (), path, reason)


def strided(storage: Storage, offset: Any, size: Any, stride: Any, dtype: DType, path: str) -> Tensor:
    """Describes a view of a storage. Raises ValueError for an impossible one."""
    shape, strides = checked_shape(size, path), checked_shape(stride, path, is_strides=True)
    if type(offset) is not int or offset < 0 or len(shape) != len(strides):
        raise ValueError("an impossible offset or strides")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if dtype.kind == "unknown" and not (dtype.name == _PACKED_FLOAT4 and strides[-1:] == (1,)):
        return without_values(dtype, shape, path, f"unknown dtype {dtype.name}")
    itemsize = max(dtype.itemsize, 1)
    source, start = storage.source, storage.offset
    if 0 not in shape:
        if storage.unreadable or (last + 1) * itemsize > storage.nbytes:
            return without_values(dtype, shape, path, storage.unreadable or DAMAGED)
        start += offset * itemsize
    if dtype.name == _PACKED_FLOAT4:
        dtype = DTYPES["float4_e2m1fn"]
        source, start = Unpacked(source, start, 4), 0
        shape = (*shape[:-1], 2 * shape[-1])
        strides = (*(2 * stride for stride in strides[:-1]), 1)
    box = Box(source, start, shape, None, strides_unless_c_order(shape, strides), storage.byteswapped and itemsize > 1)
    return Tensor("", dtype, shape, (box,), path)


class _Affine(Struct, frozen=True):
    """Decodes (code − zero point) × scale, with one pair for the tensor or one for each index along an axis."""

    codes: Tensor
    scales: Tensor | float
    zero_points: Tensor | float
    axis: int = 0
    unit: int = 1

    def open(self, reader: Reader) -> Decode:
        scales, zero_points = (
            reader.values(each, 0, each.count) if isinstance(each, Tensor) else np.array([each], np.float64)
            for each in (self.scales, self.zero_points)
        )
        inner = c_strides(self.codes.shape)[self.axis] if len(scales) > 1 else 1

        def decode(start: int, stop: int) -> Any:
            channels = np.arange(start, stop) // inner % len(scales) if len(scales) > 1 else 0
            unscaled = reader.values(self.codes, start, stop) - zero_points[channels]
            return unscaled * scales[channels].astype(np.float32)

        return decode


def quantized(codes: Tensor, scales: Any, zero_points: Any, axis: int = 0) -> Tensor:
    """Describes one of torch's quantized tensors, which decodes to floats."""
    parts = [part for part in (codes, scales, zero_points) if isinstance(part, Tensor)]
    if reason := next((part.unreadable for part in parts if part.unreadable), None):
        return structs.replace(codes, boxes=(), unreadable=reason)
    if len(parts) == 1:
        scales, zero_points = float(scales), float(zero_points)
    elif (
        len(parts) != 3
        or type(axis) is not int
        or not scales.count == zero_points.count == codes.shape[axis] <= limits.MAX_SPARSE_VALUES
    ):
        raise ValueError("scales that do not fit their tensor")
    return decoded_tensor(
        "", codes.shape, _Affine(codes, scales, zero_points, axis), codes.path, f"torch-q{codes.dtype.name}"
    )


class _Sparse(Struct, frozen=True):
    """Scatters the stored values into zeros. `pointers` is None for COO; else `indices` are of the other axis."""

    shape: Shape
    values: Tensor
    indices: Tensor
    pointers: Tensor | None = None
    by_column: bool = False
    unit: int = 1

    def open(self, reader: Reader) -> Decode:
        stored = self.values.shape[0]
        places = self._places(reader)
        dense = self.values.count // max(stored, 1)  # a hybrid tensor stores a dense block for each index
        places = (places[:, None] + np.arange(dense)).reshape(-1)
        order = np.argsort(places, kind="stable")
        places, values = places[order], reader.values(self.values, 0, self.values.count)[order]

        def decode(start: int, stop: int) -> Any:
            first, last = np.searchsorted(places, (start, stop))
            return np.bincount(places[first:last] - start, values[first:last], stop - start)  # duplicates add up

        return decode

    def _places(self, reader: Reader) -> Any:
        """Returns the flat index of each stored value."""
        stored = self.values.shape[0]
        if not stored:
            return np.zeros(0, np.int64)
        try:
            axes = list(reader.read(self.indices, 0, self.indices.count).astype(np.int64).reshape(-1, stored))
            if self.pointers is not None:
                ends = reader.read(self.pointers, 0, self.pointers.count).astype(np.int64)
                compressed_axis = 1 if self.by_column else 0
                axes.insert(compressed_axis, np.searchsorted(ends, np.arange(stored), "right") - 1)
            dense_axes = [0] * (len(self.shape) - len(axes))
            return np.ravel_multi_index((*axes, *dense_axes), self.shape)
        except ValueError as error:
            raise UnreadableDataError(self.values.path, "a sparse tensor's indices lie outside it") from error


def sparse(layout: str, parts: list[Any], path: str) -> Tensor:
    """Describes a sparse tensor as the dense one that it stands for."""
    *indices, values, size = parts[: 3 if layout.endswith("coo") else 4]
    shape = checked_shape(size, path)
    reason = next((part.unreadable for part in (*indices, values) if part.unreadable), None)
    index_dimensions = 2 if len(indices) == 1 else 1  # COO, or else compressed; more would be a batch
    if (
        not layout.endswith(("coo", "csr", "csc"))
        or values.dtype.kind == "complex"
        or len(indices[0].shape) != index_dimensions
    ):
        reason = f"this kind of {layout} is not decoded"
    elif max(part.count for part in (*indices, values)) > limits.MAX_SPARSE_VALUES:
        reason = f"a sparse tensor past the limit of {limits.MAX_SPARSE_VALUES:,} stored values"
    elif shape[len(shape) - len(values.shape) + 1 :] != values.shape[1:] or not values.shape:
        raise ValueError("sparse values that do not fit their tensor")
    if reason:
        return without_values(values.dtype, shape, path, reason)
    pointers = indices[0] if len(indices) == 2 else None
    decoder = _Sparse(shape, values, indices[-1], pointers, by_column=layout.endswith("csc"))
    return decoded_tensor("", shape, decoder, path, None, DTYPES["float32"] if values.dtype.minifloat else values.dtype)
