"""Reads the `.metadata` of a torch.distributed.checkpoint: what it holds, and where each chunk lies."""

import io
from collections import Counter
from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

from msgspec import Struct

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.pickles.machine import Machine
from tfdebug.loaders.formats.probe import HEAD_BYTES, reject_placeholder_file
from tfdebug.loaders.formats.torch.tensors import named_dtype
from tfdebug.loaders.io.sources import File, read_bytes
from tfdebug.loaders.tensors.dtypes import DType
from tfdebug.loaders.tensors.placement import Piece
from tfdebug.loaders.tensors.tensor import Shape, checked_shape

MAX_CHUNKS = 1_000_000
"""The limit on a checkpoint's chunks, each of which is a zip to open.

The limit on a pickle's opcodes comes first, unless lists of chunks are shared.
"""

MAX_CUT_AXES = 6
"""The limit on the axes along which a tensor is cut.

Checking how chunks fit together doubles in cost with each. Real checkpoints cut up to three.
"""

Keys = tuple[str | int, ...]


class Extent(Struct, frozen=True, gc=False):
    """A range of a data file that holds one whole `torch.save`."""

    file: str
    offset: int
    size: int
    encoding: str = ""


class Chunk(Struct, frozen=True, gc=False):
    """A box of a tensor, and where its values are stored."""

    origin: Shape
    shape: Shape
    extent: Extent


class Entry(Struct):
    """One saved value: a tensor, or else any other value, which has no dtype and one chunk."""

    keys: Keys
    """Where it lies in the nested state."""
    dtype: DType | None
    shape: Shape
    chunks: list[Chunk]


def read_metadata(file: File, machine: Machine) -> dict[str, Entry]:
    """Returns the entries by their flat names."""
    if file.size > limits.MAX_PICKLE_BYTES:
        raise TfdebugError(f"{file.path}: past the limit of {limits.MAX_PICKLE_BYTES:,} bytes")
    data = read_bytes(file, 0, file.size)
    if not data.startswith(b"\x80"):
        reject_placeholder_file(data[:HEAD_BYTES])
    machine.check_length(io.BytesIO(data), len(data))
    saved = machine.load(io.BytesIO(data))
    try:
        return _entries(saved.state, file.path)
    except (TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
        raise DamagedFileError("it does not describe a distributed checkpoint") from error


def _entries(fields: dict[str, Any], path: str) -> dict[str, Entry]:
    extents = {}
    for key, stored in fields["storage_data"].items():
        index = key.value.state
        origin = _size(index["offset"], path) if index.get("offset") is not None else ()
        extents[_text(index["fqn"]), origin] = _extent(stored.state)

    nesting = fields.get("planner_data")
    entries, chunk_count = {}, 0
    for name, record in fields["state_dict_metadata"].items():
        keys = _keys(nesting.get(name) if isinstance(nesting, dict) else None) or (_text(name),)
        if record.kind.endswith("BytesStorageMetadata"):
            entries[_text(name)] = Entry(keys, None, (), [Chunk((), (), extents[name, ()])])
            continue
        chunk_count += len(record.state["chunks"])
        if chunk_count > MAX_CHUNKS:
            raise TfdebugError(f"{path}: past the limit of {MAX_CHUNKS:,} chunks")
        places = [(_size(c.state["offsets"], path), _size(c.state["sizes"], path)) for c in record.state["chunks"]]
        # A chunk that is given no place in a file shows as a gap.
        chunks = [Chunk(at, size, extents[name, at]) for at, size in places if 0 not in size and (name, at) in extents]
        properties = record.state["properties"].state
        dtype = named_dtype(properties["dtype"] if isinstance(properties, dict) else properties[0])
        entries[_text(name)] = Entry(keys, dtype, _size(record.state["size"], path), chunks)
    return entries


def _size(value: Any, path: str) -> Shape:
    return checked_shape(value if isinstance(value, tuple | list) else value.args[0], path)


def _text(value: Any) -> str:
    if not isinstance(value, str) or len(value) > limits.MAX_NAME_LENGTH:
        raise TypeError("not a name")
    return value


def _keys(value: Any) -> Keys:
    """Returns the path of keys, or nothing for any other value, since a custom planner may keep anything there."""
    is_path = isinstance(value, tuple) and len(value) <= limits.MAX_DEPTH and all(type(k) in (str, int) for k in value)
    return value if is_path else ()


def _extent(fields: dict[str, Any]) -> Extent:
    offset, size = fields["offset"], fields["length"]
    if not all(type(number) is int and number >= 0 for number in (offset, size)):
        raise ValueError("not a range")
    encoding = ", ".join(_text(each)[:40] for each in (fields.get("transform_descriptors") or ())[:4])
    return Extent(_text(fields["relative_path"]), offset, size, encoding)


def coverage_error(shape: Shape, chunks: Sequence[Chunk | Piece], path: str) -> str | None:
    """Says how the chunks fail to cover each element exactly once, or returns None if they do cover it."""
    for chunk in chunks:
        if not len(chunk.origin) == len(chunk.shape) == len(shape):
            return "have the wrong number of dimensions"
        if any(start + size > whole for start, size, whole in zip(chunk.origin, chunk.shape, shape, strict=True)):
            return "reach outside it"
    if (covered := sum(prod(chunk.shape) for chunk in chunks)) < prod(shape):
        return f"leave a gap: they hold {covered:,} of its {prod(shape):,} values"
    if sum(any(chunk.shape[axis] < size for chunk in chunks) for axis, size in enumerate(shape)) > MAX_CUT_AXES:
        raise TfdebugError(f"{path}: a tensor is cut along more than the limit of {MAX_CUT_AXES} axes")

    # Differencing a box along every axis leaves only ±1 at its corners. So boxes tile the whole exactly when their
    # corners cancel, but for the first, which spares comparing each pair.
    corners = Counter({(0,) * len(shape): -1} if chunks else {})
    for chunk in chunks:
        ends = (
            ((start, 1), (start + size, -1)) if start + size < whole else ((start, 1),)
            for start, size, whole in zip(chunk.origin, chunk.shape, shape, strict=True)
        )
        for corner in product(*ends):
            corners[tuple(at for at, _ in corner)] += prod(sign for _, sign in corner)
    return "overlap" if any(corners.values()) else None
