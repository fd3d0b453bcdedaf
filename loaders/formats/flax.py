"""Loads Flax's msgpack: nested maps, with each array in an extension type that holds its shape, dtype and bytes.

The msgpack package would load every array. Walking the file gives their offsets instead, and needs no library.
"""

from math import prod
from typing import Any

from msgspec import structs

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.io.cursor import Cursor
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.dtypes import DTYPES, unknown_dtype
from tfdebug.loaders.tensors.nested import Tree, select_model
from tfdebug.loaders.tensors.tensor import Box, Shape, Tensor, checked_shape

_ARRAY, _SCALAR = 1, 3
_CHUNKED = "__msgpack_chunked_array__"

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_SIZE_IN_MARKER = {
    **{0x80 + size: ("map", size) for size in range(16)},
    **{0x90 + size: ("list", size) for size in range(16)},
    **{0xA0 + size: ("text", size) for size in range(32)},
    **{0xD4 + power: ("extension", 2**power) for power in range(5)},
}
_SIZE_AFTER_MARKER = {
    first + place: (kind, code)
    for first, kind, codes in [
        (0xC4, "bytes", "BHI"),
        (0xC7, "extension", "BHI"),
        (0xD9, "text", "BHI"),
        (0xDC, "list", "HI"),
        (0xDE, "map", "HI"),
    ]
    for place, code in enumerate(codes)
}


def load(file: File) -> Checkpoint:
    with Cursor(file) as cursor:
        tree = _Parser(cursor).value(depth=0)
        if spare := file.size - cursor.position:
            raise DamagedFileError(f"{spare:,} bytes follow its last value, so Flax refuses the file")
    return select_model(tree, file.path)


class _Parser:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._file = cursor.file
        self._value_count = 0

    def value(self, depth: int) -> Tree:
        self._value_count += 1
        if depth > limits.MAX_DEPTH or self._value_count > limits.MAX_NODES:
            raise TfdebugError(
                f"{self._file.path}: past the limit of {limits.MAX_NODES:,} values or {limits.MAX_DEPTH} levels"
            )
        match self._head():
            case "map", size:
                mapping = {self._key(depth): self.value(depth + 1) for _ in range(size)}
                return self._join_chunks(mapping) if _CHUNKED in mapping else mapping
            case "list", size:
                return [self.value(depth + 1) for _ in range(size)]
            case "text", size if size <= limits.MAX_NAME_LENGTH:
                return self._cursor.name(size)
            case "extension", size:
                return self._extension(size, depth)
            case "plain", value:
                return value
            case _, size:
                self._cursor.skip(size)
        return None

    def _head(self) -> tuple[str, Any]:
        """Reads the kind of the next value, with its size or, for a plain one, the value itself."""
        marker = self._cursor.take(1)[0]
        if marker in _SIZE_IN_MARKER:
            return _SIZE_IN_MARKER[marker]
        if marker in _SIZE_AFTER_MARKER:
            kind, code = _SIZE_AFTER_MARKER[marker]
            return kind, self._cursor.number(f">{code}")
        if marker in _NUMBERS:
            return "plain", self._cursor.number(f">{_NUMBERS[marker]}")
        if marker in _CONSTANTS:
            return "plain", _CONSTANTS[marker]
        if 0x80 <= marker < 0xE0:
            raise DamagedFileError(f"there is no msgpack value at byte {self._cursor.position - 1:,}")
        return "plain", marker if marker < 0x80 else marker - 256

    def _key(self, depth: int) -> str:
        if not isinstance(key := self.value(depth + 1), str | int):
            raise DamagedFileError(f"the key before byte {self._cursor.position:,} is not a name")
        return str(key)

    def _extension(self, size: int, depth: int) -> Tensor | None:
        kind = self._cursor.take(1)[0]
        start = self._cursor.skip(size)
        if kind not in (_ARRAY, _SCALAR):
            return None
        self._cursor.position = start
        invalid = DamagedFileError(f"the array at byte {start:,} does not hold a shape, a dtype and bytes to match")
        if self._head() != ("list", 3):
            raise invalid
        shape = self._shape(self.value(depth + 1))
        name = self.value(depth + 1)
        content, nbytes = self._head()
        if content != "bytes" or not isinstance(name, str) or self._cursor.position + nbytes != start + size:
            raise invalid
        box = Box(self._file, self._cursor.skip(nbytes), shape)
        if (dtype := DTYPES.get(name)) is None:
            return Tensor("", unknown_dtype(name), shape, (), self._file.path, f"unknown dtype {name}")
        if nbytes != prod(shape) * dtype.itemsize:
            raise invalid
        return Tensor("", dtype, shape, (box,), self._file.path)

    def _join_chunks(self, mapping: dict[str, Tree]) -> Tensor:
        """Joins the chunks of a large array.

        msgpack holds at most 4 GiB in a value, so Flax cuts an array of over 1 GiB into flat chunks.
        """
        shape = self._shape(_numbered(mapping.get("shape")))
        chunks = _numbered(mapping.get("chunks"))
        if not (
            chunks
            and all(isinstance(chunk, Tensor) and chunk.dtype == chunks[0].dtype for chunk in chunks)
            and all(len(chunk.shape) == 1 and len(chunk.boxes) <= 1 for chunk in chunks)
            and sum(chunk.count for chunk in chunks) == prod(shape)
        ):
            raise DamagedFileError(f"the chunks before byte {self._cursor.position:,} do not make up their array")
        boxes, start = [], 0
        for chunk in chunks:
            boxes += [structs.replace(box, origin=(start,)) for box in chunk.boxes]
            start += chunk.count
        whole: Tensor = structs.replace(chunks[0], shape=shape, boxes=tuple(boxes))
        return whole

    def _shape(self, sizes: Tree) -> Shape:
        try:
            return checked_shape(sizes, self._file.path)
        except (TypeError, ValueError) as error:
            raise DamagedFileError(f"the array before byte {self._cursor.position:,} has no valid shape") from error


def _numbered(mapping: Tree) -> list[Tree] | None:
    """Returns the items of a tuple, which Flax writes as a map from "0", "1" and so on."""
    return [mapping.get(str(index)) for index in range(len(mapping))] if isinstance(mapping, dict) else None
