"""Finds the values of an ONNX tensor: in `raw_data`, in the field for its type, or in another file."""

import os
import re
from pathlib import Path

from msgspec import Struct, structs

from tfdebug.loaders.errors import DefectKind, TfdebugError
from tfdebug.loaders.formats.onnx import graph
from tfdebug.loaders.formats.onnx.graph import Constant
from tfdebug.loaders.formats.onnx.protobuf import Span, Varints
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import leaves_folder
from tfdebug.loaders.io.sources import File, Memory, Source, Unpacked
from tfdebug.loaders.io.urls import is_url
from tfdebug.loaders.tensors.decoded import Decode, Decoded
from tfdebug.loaders.tensors.dtypes import DTYPES, DType, unknown_dtype
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Box, Shape, Tensor

_TYPES = dict(
    enumerate(
        """undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64
        complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn
        float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn""".split()  # noqa: SIM905
    )
)
_SMALL_INTEGERS = {"uint4": ("uint8", 4), "int4": ("int8", 4), "uint2": ("uint8", 2), "int2": ("int8", 2)}
"""For each integer type under a byte, the type that it is widened to, and its bits."""

_TYPED_FIELDS = {
    "float32": graph.FLOAT_DATA,
    "complex64": graph.FLOAT_DATA,
    "float64": graph.DOUBLE_DATA,
    "complex128": graph.DOUBLE_DATA,
    "int64": graph.INT64_DATA,
    "uint32": graph.UINT64_DATA,
    "uint64": graph.UINT64_DATA,
}
"""The field for each type's values. Every other type lies in `int32_data`, the floats as their bit patterns."""


class MissingData(Struct, frozen=True):
    """Why a tensor's values cannot be read. Tensors with the same cause share a defect."""

    kind: DefectKind
    path: str
    detail: str = ""


class MissingDataError(Exception):
    """A tensor's values cannot be read."""

    def __init__(self, cause: MissingData, missing_bytes: int = 0) -> None:
        self.cause, self.missing_bytes = cause, missing_bytes


class _LowBits(Struct, frozen=True):
    """Decodes the lowest bits of each byte, with their sign if `codes` is of a signed type."""

    codes: Tensor
    bits: int
    unit: int = 1

    def open(self, reader: Reader) -> Decode:
        spare = 8 - self.bits
        return lambda first, stop: reader.read(self.codes, first, stop) << spare >> spare


def declare(constant: Constant, shape: Shape, path: str) -> Tensor:
    """Describes a constant as a tensor, as yet without its box."""
    type_name = _TYPES.get(constant.data_type, f"type {constant.data_type}")
    if type_name in _SMALL_INTEGERS:
        widened = DTYPES[_SMALL_INTEGERS[type_name][0]]
        return Tensor(constant.name, widened, shape, (), path, constant.unreadable, encoding=type_name)
    if type_name in DTYPES:
        return Tensor(constant.name, DTYPES[type_name], shape, (), path, constant.unreadable)
    return Tensor(constant.name, unknown_dtype(type_name), shape, (), path, f"unknown dtype {type_name}")


class Locator:
    """Finds where the values of a model's tensors lie, and opens each external file once."""

    def __init__(self, model: File) -> None:
        self._model = model
        self._by_location: dict[str, File | MissingData] = {}

    @property
    def data_files(self) -> list[File]:
        return list(dict.fromkeys(file for file in self._by_location.values() if not isinstance(file, MissingData)))

    def locate(self, tensor: Tensor, constant: Constant) -> Tensor:
        """Gives a declared tensor its box, or raises `MissingDataError`."""
        bits = _SMALL_INTEGERS[tensor.encoding][1] if tensor.encoding else tensor.dtype.bits
        size = -(-tensor.count * bits // 8)
        field = _TYPED_FIELDS.get(tensor.dtype.name, graph.INT32_DATA)
        span = constant.data.get(graph.RAW_DATA) or constant.data.get(field) or Span(0, 0)
        is_raw = graph.RAW_DATA in constant.data or field in (graph.FLOAT_DATA, graph.DOUBLE_DATA)
        source: Source = self._model
        if constant.listed is not None:
            source, span = Memory.of(constant.listed, tensor.path), Span(0, size)
        elif constant.is_external:
            source, span = self._external(tensor, constant.external, size)
        elif not is_raw and span.size:
            return structs.replace(tensor, boxes=(self._varint_box(tensor, span, bits),))
        if span.size != size:
            needs = f"{tensor.encoding or tensor.dtype.name} {list(tensor.shape)}, which takes {size:,} bytes"
            raise self._malformed(f"{tensor.name} is {needs}, but is given {span.size:,}")
        return structs.replace(tensor, boxes=(_box(tensor, source, span.start, bits),))

    def _varint_box(self, tensor: Tensor, span: Span, bits: int) -> Box:
        """Returns a box over a list of varints. Each holds one element, or one byte of packed 2- or 4-bit ones."""
        count = -(-tensor.count * bits // 8) if bits <= 4 else tensor.count
        if count > span.size:
            raise self._malformed(f"{tensor.name} has too few values for its shape {list(tensor.shape)}")
        entry = DTYPES[f"uint{8 * tensor.dtype.itemsize}"]
        source = Decoded(Varints(_flat(tensor, DTYPES["uint8"], self._model, span), count), entry, tensor.path)
        return _narrowed(tensor, source, bits) if bits == 6 else _box(tensor, source, 0, bits)

    def _external(self, tensor: Tensor, entries: dict[str, str], size: int) -> tuple[File, Span]:
        location = entries.get("location")
        offset = entries.get("offset") or "0"
        length = entries.get("length") or "0"
        if not location or not all(re.fullmatch(r"[0-9]{1,19}", number) for number in (offset, length)):
            raise self._malformed(f"{tensor.name} has no valid location, offset and length for its external data")
        if location not in self._by_location:
            self._by_location[location] = self._find(location)
        if isinstance(file := self._by_location[location], MissingData):
            raise MissingDataError(file)
        if (missing := int(offset) + size - file.size) > 0:
            raise MissingDataError(MissingData(DefectKind.TRUNCATED, file.path), missing)
        return file, Span(int(offset), int(length) or size)

    def _find(self, location: str) -> File | MissingData:
        folder, name = os.path.split(self._model.path)
        path = os.path.join(folder, location)
        if leaves_folder(location) or not _stays_with_model(path, self._model.path):
            detail = f"{name} keeps data outside its folder, in {location!r}, which was not read"
            return MissingData(DefectKind.EXTERNAL_LINK, self._model.path, detail)
        if not fs.exists(path):
            return MissingData(DefectKind.MISSING_SHARD, path, f"{location}, which holds data of {name}, is missing")
        try:
            return fs.file(path)
        except TfdebugError as error:
            return MissingData(DefectKind.UNREADABLE, path, str(error))

    def _malformed(self, detail: str) -> MissingDataError:
        path = self._model.path
        return MissingDataError(
            MissingData(DefectKind.MALFORMED, path, f"{os.path.basename(path)} is damaged: {detail}")
        )


def _box(tensor: Tensor, source: Source, offset: int, bits: int) -> Box:
    if bits >= 8:
        return Box(source, offset, tensor.shape)
    codes = Unpacked(source, offset, bits)
    return _narrowed(tensor, codes, bits) if tensor.dtype.name == "int8" else Box(codes, 0, tensor.shape)


def _narrowed(tensor: Tensor, codes: Source, bits: int) -> Box:
    decoder = _LowBits(_flat(tensor, tensor.dtype, codes, Span(0, tensor.count)), bits)
    return Box(Decoded(decoder, tensor.dtype, tensor.path), 0, tensor.shape)


def _flat(tensor: Tensor, dtype: DType, source: Source, span: Span) -> Tensor:
    return Tensor(tensor.name, dtype, (span.size,), (Box(source, span.start, (span.size,)),), tensor.path)


def _stays_with_model(path: str, model_path: str) -> bool:
    """Whether a path, with its symbolic links resolved, lies within the model's folder.

    It may also lead to the blobs of the Hugging Face cache that holds the folder.
    """
    if is_url(path):  # a store has no links
        return True
    folder = Path(os.path.realpath(os.path.dirname(model_path)))
    repositories = [above.parent for above in folder.parents if above.name == "snapshots"]
    blobs = [owner / "blobs" for each in repositories for owner in (each, each.parent)]
    return any(map(Path(os.path.realpath(path)).is_relative_to, [folder, *blobs]))
