"""Loads GGUF, the format of llama.cpp. Only its quantized types need the gguf package, which knows their blocks."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError, bytes_are_missing, bytes_are_unlisted
from tfdebug.loaders.extras import require
from tfdebug.loaders.formats.gguf import ARCHITECTURE, scales
from tfdebug.loaders.formats.gguf.header import Entry, Header, read_header
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import File, UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.decoded import Decode, decoded_tensor
from tfdebug.loaders.tensors.dtypes import DTYPES, unknown_dtype
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import DAMAGED, Box, Tensor

_PLAIN_TYPES = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
    43: "float8_e4m3fn",
}
_BIG_ENDIAN_SCALES = {"Q4_0": (0,), "Q8_0": (0,), "Q4_K": (0, 2), "Q6_K": (208,), "MXFP4": (), "NVFP4": ()}
"""The block types that llama.cpp's converter of byte order handles, and where their 16-bit scales lie."""

_ROTARY_TABLE = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight")
"""Matches the rotary tables, which the converter computes from the config."""

_SPLIT_NAME = re.compile(r"(?P<stem>.*)-[0-9]{5}(?P<ending>-of-[0-9]{5}\.gguf)", re.IGNORECASE)


class _BlockType(Struct, frozen=True):
    name: str
    values: int
    nbytes: int
    is_decodable: bool


class _Stored(Struct, frozen=True, gc=False):
    """A tensor, with the range of the file that it takes."""

    tensor: Tensor
    start: int
    end: int


class _Blocks(Struct, frozen=True):
    """Decodes a quantized tensor, a whole number of blocks at a time."""

    stored: Tensor
    """The blocks, as bytes."""
    type: _BlockType
    swapped_scales: tuple[int, ...]

    @property
    def unit(self) -> int:
        return self.type.values

    def open(self, reader: Reader) -> Decode:
        gguf = require("gguf", extra="gguf", path=self.stored.path)
        size = self.type.nbytes
        ggml_type = gguf.GGMLQuantizationType[self.type.name]

        def decode(first: int, stop: int) -> NDArray[Any]:
            blocks = reader.read(self.stored, first * size, stop * size).reshape(-1, size)
            for at in self.swapped_scales:
                blocks[:, [at, at + 1]] = blocks[:, [at + 1, at]]
            # As one row, since the library works through rows sixteen at a time.
            return np.asarray(gguf.dequantize(blocks.reshape(-1), ggml_type))

        return decode


def load(file: File) -> Checkpoint:
    checkpoint = _load_stored(file)
    if any(scales.needs_scale(tensor) or tensor.name.endswith(".scale") for tensor in checkpoint.tensors):
        _apply_scales(checkpoint, _other_splits(file) if checkpoint.part_of else [])
    return checkpoint


def _apply_scales(checkpoint: Checkpoint, others: Sequence[Checkpoint]) -> None:
    """Multiplies weights by their scales, which then go to `other_tensors`. The two may lie in different splits."""
    splits = [checkpoint, *others]
    tensors = {tensor.name: tensor for split in reversed(splits) for tensor in split.tensors}
    architecture = next(filter(None, (split.metadata.get(ARCHITECTURE) for split in splits)), "")
    found = {name: scale for name, each in tensors.items() if (scale := scales.scale_of(each, tensors, architecture))}
    is_whole = checkpoint.part_of is None or checkpoint.metadata["split.count"] == str(len(splits))
    for index, tensor in enumerate(checkpoint.tensors):
        if tensor.name in found:
            checkpoint.tensors[index] = scales.scaled(tensor, found[tensor.name])
        elif scales.needs_scale(tensor) and not is_whole:
            checkpoint.tensors[index] = scales.without_values(tensor, "its scale may be in a split that was not read")
    applied = {scale.name for scale in found.values()}
    checkpoint.move_to_other_tensors([tensor for tensor in checkpoint.tensors if tensor.name in applied])


def _other_splits(file: File) -> list[Checkpoint]:
    """Returns those of the model's other splits that can be read. Loading the whole model reports the rest."""
    folder, own_name = os.path.split(file.path)
    splits = []
    own = _SPLIT_NAME.fullmatch(own_name)
    with suppress(TfdebugError):  # a web server may list no folder
        for name in fs.list_folder(folder) if own else ():
            if own and name != own_name and (other := _SPLIT_NAME.fullmatch(name)) and other.groups() == own.groups():
                with suppress(TfdebugError, DamagedFileError, UnreadableDataError):
                    splits.append(_load_stored(fs.file(os.path.join(folder, name))))
    return splits


def _load_stored(file: File) -> Checkpoint:
    header = read_header(file)
    for name, count in Counter(entry.name for entry in header.entries).most_common(1):
        if count > 1:
            raise DamagedFileError(f"its header lists {name} {count} times")
    stored = [_describe(entry, header, file) for entry in header.entries]
    checkpoint = Checkpoint(metadata={key: str(value) for key, value in header.metadata.items()})
    if header.metadata.get("split.count", 1) not in (0, 1):
        checkpoint.part_of = os.path.dirname(file.path) or "."
    for error, names in _damage(stored, file.size):
        checkpoint.defects.append(structs.replace(defect_from_error(file.path, error), tensors=names))
    if not checkpoint.defects and (unlisted := _unlisted_bytes(stored, header, file.size)):
        checkpoint.defects.append(
            defect_from_error(file.path, DamagedFileError(bytes_are_unlisted(unlisted, "its header")))
        )
    for tensor in _without_lost_values([each.tensor for each in stored], checkpoint.defects):
        if _ROTARY_TABLE.fullmatch(tensor.name) or scales.ACTIVATION_SCALE.fullmatch(tensor.name):
            checkpoint.other_tensors.append(tensor)
            checkpoint.other_weights.append(tensor)
        else:
            checkpoint.tensors.append(tensor)
    return checkpoint


def _describe(entry: Entry, header: Header, file: File) -> _Stored:
    name, shape, start = entry.name, entry.shape, header.data_start + entry.offset

    def unreadable(type_name: str, reason: str, size: int) -> _Stored:
        return _Stored(Tensor(name, unknown_dtype(type_name), shape, (), file.path, reason), start, start + size)

    if entry.type_id in _PLAIN_TYPES:
        dtype = DTYPES[_PLAIN_TYPES[entry.type_id]]
        box = Box(file, start, shape, byteswapped=header.is_big_endian and dtype.itemsize > 1)
        tensor = Tensor(name, dtype, shape, (box,), file.path)
        return _Stored(tensor, start, start + tensor.nbytes)
    block = _block_type(require("gguf", extra="gguf", path=file.path), entry.type_id)
    if block is None:
        return unreadable(f"type {entry.type_id}", f"the gguf package does not know type {entry.type_id}", 0)
    if not shape or shape[-1] % block.values:
        raise DamagedFileError(f"{name} is {block.name} {list(shape)}, whose rows are not whole blocks")
    size = prod(shape) // block.values * block.nbytes
    if not block.is_decodable:
        return unreadable(block.name, f"the gguf package does not decode {block.name}", size)
    if header.is_big_endian and block.name not in _BIG_ENDIAN_SCALES:
        return unreadable(block.name, f"big-endian {block.name} is not decoded", size)
    blocks = Tensor(name, DTYPES["uint8"], (size,), (Box(file, start, (size,)),), file.path)
    decoder = _Blocks(blocks, block, _BIG_ENDIAN_SCALES[block.name] if header.is_big_endian else ())
    return _Stored(decoded_tensor(name, shape, decoder, file.path, block.name), start, start + size)


@cache
def _block_type(gguf: Any, type_id: int) -> _BlockType | None:
    """Looks a quantized type up in the installed library, so that a newer one brings its new types along."""
    if type_id not in gguf.GGML_QUANT_SIZES:
        return None
    ggml_type = gguf.GGMLQuantizationType(type_id)
    values, nbytes = gguf.GGML_QUANT_SIZES[ggml_type]
    try:
        gguf.dequantize(np.zeros(nbytes, np.uint8), ggml_type)
    except NotImplementedError:
        return _BlockType(ggml_type.name, values, nbytes, is_decodable=False)
    return _BlockType(ggml_type.name, values, nbytes, is_decodable=True)


def _damage(stored: Sequence[_Stored], file_size: int) -> Iterator[tuple[DamagedFileError, tuple[str, ...]]]:
    """Yields an error for overlapping or truncated data, with the tensors that cannot be trusted for it."""
    overlapping: dict[str, None] = {}
    covered, last = 0, ""
    for each in sorted(stored, key=lambda each: each.start):
        if each.start < min(covered, each.end):
            overlapping |= {last: None, each.tensor.name: None}
        if each.end > covered:
            covered, last = each.end, each.tensor.name
    if overlapping:
        first, second, *_ = overlapping
        yield DamagedFileError(f"the bytes of {first} and {second} overlap"), tuple(overlapping)
    if cut := tuple(each.tensor.name for each in stored if each.end > file_size and each.tensor.count):
        detail = f"{bytes_are_missing(covered - file_size)}, which cuts off {len(cut):,} of {len(stored):,} tensors"
        yield DamagedFileError(detail, DefectKind.TRUNCATED), cut


def _unlisted_bytes(stored: Sequence[_Stored], header: Header, file_size: int) -> int:
    """Counts the bytes of data that are neither a tensor's nor padding. 0 if some tensor's size is not known."""
    if any(each.start == each.end and each.tensor.count for each in stored):
        return 0
    extents = [(0, header.data_start), *sorted((each.start, each.end) for each in stored), (file_size, file_size)]
    gaps = (start - end for (_, end), (start, _) in pairwise(extents))
    return sum(gap for gap in gaps if gap >= header.alignment)


def _without_lost_values(tensors: Sequence[Tensor], defects: Sequence[Defect]) -> list[Tensor]:
    lost = {name for defect in defects for name in defect.tensors}
    return [structs.replace(t, boxes=(), unreadable=DAMAGED) if t.name in lost else t for t in tensors]
