"""Reads the header of a GGUF file: typed keys and values, then a name, shape, type and offset for each tensor.

The gguf package builds an array for every token of the vocabulary, which takes seconds. Here lists are stepped over.
"""

import struct

from msgspec import Struct

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.io.cursor import Cursor
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.tensors.tensor import Shape, checked_shape

MAX_KEYS = 10_000
"""The limit on metadata keys. Real files have under a hundred."""

MAX_STRINGS = 20_000_000
"""The limit on strings in all lists together. The largest vocabularies have under a million, with their merges."""

MAX_KEPT_ITEMS = 4_000_000
"""The limit on the items of all lists, where they are kept. The largest vocabularies have 1.5 million in all."""

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _LIST = 8, 9
_DEFAULT_ALIGNMENT = 32
_MAX_KEPT_VALUE_BYTES = 1024  # longer ones are chat templates and whole tokenizers
_STRINGS_WINDOW_BYTES = 2**18

Value = str | int | float
Metadata = dict[str, Value | list[Value]]


class Entry(Struct, frozen=True, gc=False):
    """One tensor, as the header lists it."""

    name: str
    shape: Shape
    """The shape in NumPy's order, the reverse of the file's."""
    type_id: int
    offset: int
    """Where its bytes begin, from the start of the data."""


class Header(Struct, frozen=True):
    metadata: dict[str, Value]
    """The keys and values, without lists and long texts."""
    entries: list[Entry]
    data_start: int
    alignment: int
    is_big_endian: bool


def read_header(file: File) -> Header:
    with Cursor(file) as cursor:
        return _Parser(cursor).header()


def read_metadata(file: File) -> Metadata:
    """Returns all keys and values, with the vocabulary and the chat template. Lists of lists are left out."""
    with Cursor(file) as cursor:
        return _Parser(cursor).metadata()


class _Parser:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._path = cursor.file.path
        self._order = "<"
        self._strings = 0
        self._kept_items = 0

    def header(self) -> Header:
        tensors, keys = self._counts()
        pairs = [(self._name(), self._value(self._number("I"))) for _ in range(keys)]
        metadata = {key: value for key, value in pairs if value is not None}
        entries = [self._entry() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
            raise DamagedFileError(f"its alignment is {alignment!r}, which is not a power of two")
        end = self._cursor.position
        padding = -end % alignment
        return Header(
            metadata, entries, data_start=end + padding, alignment=alignment, is_big_endian=self._order == ">"
        )

    def metadata(self) -> Metadata:
        _, keys = self._counts()
        pairs = [(self._name(), self._whole_value(self._number("I"))) for _ in range(keys)]
        return {key: value for key, value in pairs if value is not None}

    def _counts(self) -> tuple[int, int]:
        """Reads the start of the file, and returns its numbers of tensors and of keys."""
        self._read_version()
        tensors, keys = self._number("Q"), self._number("Q")
        if tensors > limits.MAX_TENSORS or keys > MAX_KEYS:
            if tensors + keys > self._cursor.file.size:
                raise DamagedFileError(f"its header claims {tensors:,} tensors and {keys:,} keys")
            raise TfdebugError(f"{self._path}: past the limit of {limits.MAX_TENSORS:,} tensors or {MAX_KEYS:,} keys")
        return tensors, keys

    def _read_version(self) -> None:
        if self._cursor.take(4) != b"GGUF":
            raise DamagedFileError("it does not start with GGUF")
        self._order = ">" if self._cursor.peek(2) == b"\0\0" else "<"
        version = self._number("I")
        if not 0 < version < 256:
            raise DamagedFileError(f"it claims version {version:,} of GGUF")
        if version not in (2, 3):
            raise TfdebugError(f"{self._path}: version {version} of GGUF, but tfdebug reads only versions 2 and 3")

    def _entry(self) -> Entry:
        name, rank = self._name(), self._number("I")
        if rank > limits.MAX_RANK:  # ggml itself allows 4
            raise DamagedFileError(f"in its header, {name} has {rank:,} dimensions")
        try:
            shape = checked_shape([self._number("Q") for _ in range(rank)][::-1], self._path)
        except ValueError as error:
            raise DamagedFileError(f"in its header, {name} has {error}") from error
        return Entry(name, shape, type_id=self._number("I"), offset=self._number("Q"))

    def _value(self, kind: int) -> Value | None:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            if (size := self._number("Q")) <= _MAX_KEPT_VALUE_BYTES:
                return self._cursor.name(size)
            self._cursor.skip(size)
        elif kind == _LIST:
            self._skip_list(depth=1)
        else:
            raise DamagedFileError(f"its header has a value of the unknown type {kind}")
        return None

    def _whole_value(self, kind: int) -> Value | list[Value] | None:
        if kind == _STRING:
            return self._text()
        if kind != _LIST:
            return self._value(kind)
        start = self._cursor.position
        kind, count = self._number("I"), self._number("Q")
        if kind != _STRING and kind not in _NUMBERS:
            self._cursor.position = start
            return self._value(_LIST)
        self._kept_items += count
        if self._kept_items > MAX_KEPT_ITEMS:
            raise TfdebugError(f"{self._path}: its lists are past the limit of {MAX_KEPT_ITEMS:,} items")
        if kind == _STRING:
            return [self._text() for _ in range(count)]
        code = f"{self._order}{count}{_NUMBERS[kind]}"
        return list(struct.unpack(code, self._cursor.take(struct.calcsize(code))))

    def _text(self) -> str:
        size = self._number("Q")
        if self._cursor.position + size > limits.MAX_HEADER_BYTES:
            raise TfdebugError(f"{self._path}: its metadata is past the limit of {limits.MAX_HEADER_BYTES:,} bytes")
        return self._cursor.take(size).decode(errors="replace")

    def _skip_list(self, depth: int) -> None:
        kind, count = self._number("I"), self._number("Q")
        if kind in _NUMBERS:
            self._cursor.skip(count * struct.calcsize(self._order + _NUMBERS[kind]))
            return
        if kind not in (_STRING, _LIST):
            raise DamagedFileError(f"its header has a list of the unknown type {kind}")
        self._cursor.position = self._cursor.skip(8 * count)  # each item takes at least this much
        self._strings += count
        if self._strings > MAX_STRINGS or depth > limits.MAX_DEPTH:
            raise TfdebugError(
                f"{self._path}: past the limit of {MAX_STRINGS:,} strings, or its lists are nested too deeply"
            )
        if kind == _STRING:
            self._skip_strings(count)
        else:
            for _ in range(count):
                self._skip_list(depth + 1)

    def _skip_strings(self, count: int) -> None:
        """Steps over a list of strings.

        Nearly all of a header's time goes here, so the inner loop leaves the bounds to `struct`.
        """
        length_at = struct.Struct(self._order + "Q").unpack_from
        while count:
            window, at, done = self._cursor.peek(_STRINGS_WINDOW_BYTES), 0, 0
            try:
                for done in range(count):  # noqa: B007
                    at += 8 + length_at(window, at)[0]
                count = 0
            except (struct.error, OverflowError):
                count -= done
            self._cursor.skip(at or 8)  # without progress, the file ends within a length

    def _name(self) -> str:
        return self._cursor.name(self._number("Q"))

    def _number(self, code: str) -> int:
        number: int = self._cursor.number(self._order + code)
        return number
