"""Loads safetensors, and writes their headers: an 8-byte length, a JSON header, then raw little-endian data.

The safetensors package gives no offsets, cannot return 8-bit floats through NumPy, and refuses a whole file for one bad
entry. So the header is checked here, and every tensor that is still whole stays readable.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Annotated

import msgspec
from msgspec import Raw, Struct, structs

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError, bytes_are_missing
from tfdebug.loaders.io.sources import File, Unpacked, read_bytes
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.dtypes import DTYPES, unknown_dtype
from tfdebug.loaders.tensors.tensor import DAMAGED, Box, Shape, Tensor

RANK_FILE = r"shard-[0-9]{1,6}-model-(?P<number>[0-9]{1,6})-of-(?P<total>[0-9]{1,6})\.safetensors"
"""The name that torch's `HuggingFaceStorageWriter` gives one rank's file."""

_CHUNKS_KEY = "DCP_SHARDING_INFO"
_LENGTH_BYTES = 8
_METADATA_KEY = "__metadata__"
_DTYPES = {
    code: DTYPES[name]
    for code, name in {
        "BOOL": "bool",
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": "bfloat16",
        "C64": "complex64",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E5M2": "float8_e5m2",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "F6_E2M3": "float6_e2m3fn",
        "F6_E3M2": "float6_e3m2fn",
        "F4": "float4_e2m1fn",
    }.items()
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_MAX_ENTRY_BYTES = 2**16  # checked before decoding, so that a shape of millions of numbers takes no memory
_MAX_OTHER_KEYS = 500_000
_MAX_INVALID_ENTRIES = 1000


class _Entry(Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Chunk(Struct, gc=False):
    saved_offsets: tuple[Annotated[int, msgspec.Meta(ge=0, le=limits.MAX_ELEMENTS)], ...]


class _BadEntryError(Exception):
    pass


_Span = tuple[int, int, str]
"""Where a tensor's bytes begin and end within the data, and its name."""

_decode_entry = msgspec.json.Decoder(_Entry).decode


def load(file: File, start: int = 0) -> Checkpoint:
    entries, data_start = _read_header(file, start)
    checkpoint = Checkpoint(metadata=_read_metadata(entries.pop(_METADATA_KEY, None)))
    if _CHUNKS_KEY in checkpoint.metadata:  # which a whole model has too, if one process saved it
        is_of_a_rank = bool(re.fullmatch(RANK_FILE, os.path.basename(file.path)))
        checkpoint.is_partition = is_of_a_rank or any(map(any, chunk_origins(checkpoint.metadata).values()))
    spans: list[_Span] = []
    invalid: dict[str, str] = {}
    for name, raw in entries.items():
        try:
            tensor, span = _describe(name, raw, file, data_start)
            spans.append(span)
            checkpoint.tensors.append(tensor)
        except _BadEntryError as error:
            invalid[name] = str(error)
            if len(invalid) > _MAX_INVALID_ENTRIES:
                raise DamagedFileError(
                    f"in its header, {name} {error}, like {_MAX_INVALID_ENTRIES:,} before it"
                ) from error

    spans.sort()
    unreadable: dict[str, str] = {}
    for flaw, detail, names in _damage(spans, invalid, file.size - data_start):
        state = "truncated" if flaw is DefectKind.TRUNCATED else "damaged"
        sentence = f"{os.path.basename(file.path)} is {state}: {detail}"
        checkpoint.defects.append(Defect(flaw, (file.path,), sentence, tuple(names)))
        unreadable |= dict.fromkeys(names, DAMAGED)
    if unreadable:
        checkpoint.tensors = [
            structs.replace(tensor, boxes=(), unreadable=unreadable[tensor.name])
            if tensor.name in unreadable
            else tensor
            for tensor in checkpoint.tensors
        ]
    return checkpoint


def chunk_origins(metadata: Mapping[str, str]) -> dict[str, Shape]:
    """Returns where each tensor starts in a larger one, if torch.distributed.checkpoint wrote the file and says so."""
    try:
        chunks = msgspec.json.decode(metadata.get(_CHUNKS_KEY, "{}"), type=dict[str, _Chunk])
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return {}
    return {name: chunk.saved_offsets for name, chunk in chunks.items()}


def why_not_storable(tensor: Tensor) -> str | None:
    """Returns what keeps a tensor out of a safetensors file, as words that follow its name."""
    if tensor.dtype not in _CODES:
        return f"is {tensor.dtype.name}, which safetensors lacks"
    if tensor.count * tensor.dtype.bits % 8:
        return "does not fill a whole number of bytes"
    if tensor.name == _METADATA_KEY or tensor.name != tensor.name.encode(errors="replace").decode():
        return "has a name that safetensors does not allow"
    return None


def header_for(tensors: Sequence[Tensor], metadata: Mapping[str, str]) -> bytes:
    """Returns all that precedes the data in a file of these tensors, in this order. The data is then aligned to 8."""
    entries: dict[str, object] = {_METADATA_KEY: {key: text for key, text in metadata.items() if key != _CHUNKS_KEY}}
    offset = 0
    for tensor in tensors:
        entries[tensor.name] = _Entry(_CODES[tensor.dtype], tensor.shape, (offset, offset + tensor.nbytes))
        offset += tensor.nbytes
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header


def _read_header(file: File, start: int) -> tuple[dict[str, Raw], int]:
    """Returns the header's entries, not yet decoded, and the offset at which the data starts."""
    if file.size - start < _LENGTH_BYTES:
        raise DamagedFileError(f"its {file.size} bytes are too few for a header", DefectKind.TRUNCATED)
    length = int.from_bytes(read_bytes(file, start, _LENGTH_BYTES), "little")
    if length > limits.MAX_HEADER_BYTES:
        raise DamagedFileError(
            f"it claims a header of {length:,} bytes, but the format allows {limits.MAX_HEADER_BYTES:,}"
        )
    if length > file.size - start - _LENGTH_BYTES:
        raise DamagedFileError(
            f"it ends after {file.size:,} bytes, within a header of {length:,}; all of its data is missing",
            DefectKind.TRUNCATED,
        )
    header = read_bytes(file, start + _LENGTH_BYTES, length)
    # Counting keys first bounds the memory that decoding them takes. Escaped ones lie within the metadata's strings.
    entries = header.count(b'"data_offsets"')
    keys = header.count(b":") - header.count(b'\\":')
    if entries > limits.MAX_TENSORS:
        raise TfdebugError(f"{file.path}: {entries:,} tensors, past the limit of {limits.MAX_TENSORS:,}")
    if keys > 6 * entries + _MAX_OTHER_KEYS:
        raise DamagedFileError(f"its header has about {keys:,} keys, but describes {entries:,} tensors")
    try:
        return msgspec.json.decode(header, type=dict[str, Raw]), start + _LENGTH_BYTES + length
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise DamagedFileError(f"its header is not a JSON object ({error})") from error


def _read_metadata(raw: Raw | None) -> dict[str, str]:
    if raw is None:
        return {}
    try:
        return msgspec.json.decode(raw, type=dict[str, str] | None) or {}
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise DamagedFileError(f"its {_METADATA_KEY} does not map strings to strings ({error})") from error


def _describe(name: str, raw: Raw, file: File, data_start: int) -> tuple[Tensor, _Span]:
    if len(name) > limits.MAX_NAME_LENGTH:
        raise TfdebugError(f"{file.path}: a tensor's name is past the limit of {limits.MAX_NAME_LENGTH:,} characters")
    if len(raw) > _MAX_ENTRY_BYTES:
        raise _BadEntryError(f"takes {len(raw):,} bytes of the header")
    try:
        entry = _decode_entry(raw)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise _BadEntryError(f"is not a valid entry ({error})") from error
    shape, (begin, end) = entry.shape, entry.data_offsets
    if len(shape) > limits.MAX_RANK:
        raise TfdebugError(f"{file.path}: {name} has {len(shape)} dimensions, past the limit of {limits.MAX_RANK}")
    count = prod(shape)
    if shape and (min(shape) < 0 or max(count, *shape) > limits.MAX_ELEMENTS):
        raise _BadEntryError(f"has the impossible shape {list(shape)}")
    if not 0 <= begin <= end:
        raise _BadEntryError(f"has the impossible offsets {[begin, end]}")
    span = (begin, end, name)
    if (dtype := _DTYPES.get(entry.dtype)) is None:
        return Tensor(name, unknown_dtype(entry.dtype), shape, (), file.path, f"unknown dtype {entry.dtype}"), span
    if count * dtype.bits != (end - begin) * 8:
        needed = f"{count * dtype.bits / 8:,.10g}"
        raise _BadEntryError(
            f"is {entry.dtype} {list(shape)}, which takes {needed} bytes, but is given {end - begin:,}"
        )
    if dtype.bits < 8:
        box = Box(Unpacked(file, data_start + begin, dtype.bits), 0, shape)
    else:
        box = Box(file, data_start + begin, shape)
    return Tensor(name, dtype, shape, (box,), file.path), span


def _damage(spans: list[_Span], invalid: dict[str, str], data_size: int) -> Iterator[tuple[DefectKind, str, list[str]]]:
    """Yields each way in which the spans fail to tile the data exactly, with the tensors that it affects."""
    if invalid:
        name, problem = next(iter(invalid.items()))
        others = f"; {len(invalid) - 1:,} more entries are invalid" if len(invalid) > 1 else ""
        yield DefectKind.MALFORMED, f"in its header, {name} {problem}{others}", list(invalid)
    overlapping: dict[str, None] = {}
    unclaimed = covered = 0
    last = ""
    for begin, end, name in spans:
        if begin < min(covered, end):
            overlapping |= {last: None, name: None}
        unclaimed += max(begin - covered, 0)
        if end > covered:
            covered, last = end, name
    if overlapping:
        first, second, *_ = overlapping
        yield DefectKind.MALFORMED, f"the bytes of {first} and {second} overlap", list(overlapping)
    if covered > data_size:
        cut = [name for begin, end, name in spans if end > max(data_size, begin)]
        missing = bytes_are_missing(covered - data_size)
        yield DefectKind.TRUNCATED, f"{missing}, which cuts off {len(cut):,} of {len(spans):,} tensors", cut
    elif not invalid and not overlapping and (spare := unclaimed + data_size - covered):
        place = "between its tensors" if unclaimed else "after its last tensor"
        yield DefectKind.MALFORMED, f"{spare:,} bytes {place} belong to no tensor, so loaders refuse the file", []
