"""Reads the zarr arrays of an Orbax checkpoint, through tensorstore."""

import os
import re
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.errors import DamagedFileError
from tfdebug.loaders.extras import require
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.decoded import Decode, Decoded
from tfdebug.loaders.tensors.dtypes import DTYPES, unknown_dtype
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Box, Shape, Tensor, checked_shape

MAX_CHUNK_BYTES = 2**32
"""The limit on a chunk, which is decompressed whole, in memory. Orbax aims at 2 GiB or less."""

MAX_CHUNKS = 1_000_000
"""The limit on one array's chunks. Orbax writes about one for each device."""

_SLAB_BYTES = 2**25
_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}


class Store(Struct, frozen=True):
    """The folder of one item: an OCDBT database, or a folder for each array."""

    folder: str
    is_ocdbt: bool
    has_every_chunk: bool
    """Whether chunks of zeros were stored too. Older checkpoints omit them, so a lost chunk reads as zeros."""
    location: str | None = None
    """Where a process with another working directory finds the folder."""

    def list_arrays(self) -> dict[str, str]:
        """Returns tensorstore's driver for each array's name."""
        try:
            keys = self._tensorstore().KvStore.open(self._spec()).result().list().result()
        except ValueError as error:
            raise DamagedFileError(f"its list of arrays cannot be read ({_cause(error)})") from error
        paths = (key.decode(errors="replace").rpartition("/") for key in sorted(keys))
        return {name: _DRIVERS[leaf] for name, _, leaf in paths if leaf in _DRIVERS}

    def open_array(self, name: str, driver: str) -> Any:
        spec = {
            "driver": driver,
            "kvstore": self._spec(),
            "path": name,
            "fill_missing_data_reads": not self.has_every_chunk,
        }
        return self._tensorstore().open(spec, open=True, read=True).result()

    def _spec(self) -> dict[str, Any]:
        files = {"driver": "file", "path": os.path.join(os.path.abspath(self.location or self.folder), "")}
        return {"driver": "ocdbt", "base": files} if self.is_ocdbt else files

    def _tensorstore(self) -> Any:
        return require("tensorstore", extra="orbax", path=self.folder)


class _Array(Struct, frozen=True):
    store: Store
    name: str
    driver: str
    shape: Shape
    slab_count: int
    """How many elements to decompress at a time."""
    unit: int = 1

    def open(self, reader: Reader) -> Decode:
        return _Slabs(self).read


class _Slabs:
    """Reads an array and keeps the last slab, since tensorstore decompresses a whole chunk for any read within it."""

    def __init__(self, array: _Array) -> None:
        self._array = array
        self._start, self._values = 0, np.empty(0)

    def read(self, first: int, stop: int) -> NDArray[Any]:
        parts = []
        while first < stop:
            if not self._start <= first < self._start + len(self._values):
                self._fetch(first)
            parts.append(self._values[first - self._start : stop - self._start])
            first += len(parts[-1])
        if stop == prod(self._array.shape):  # a reader keeps its streams open long after their last read
            self._values = np.empty(0)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _fetch(self, index: int) -> None:
        array = self._array
        self._values = np.empty(0)  # frees the last slab before the next is read
        self._start, region = _slab_around(index, array.shape, array.slab_count)
        try:
            values = array.store.open_array(array.name, array.driver)[region].read(order="C").result()
        except (ValueError, IndexError) as error:
            raise UnreadableDataError(array.store.folder, f"a chunk cannot be read ({_cause(error)})") from error
        self._values = values.reshape(-1).view(DTYPES[values.dtype.name].storage)


def describe(store: Store, name: str, driver: str) -> Tensor:
    """Describes one array as a tensor, without reading its values."""
    try:
        array = store.open_array(name, driver)
        shape = checked_shape(array.shape, store.folder)
        chunk = tuple(size or 1 for size in array.chunk_layout.read_chunk.shape or ())
    except ValueError as error:
        raise DamagedFileError(f"{name} cannot be opened ({_cause(error)})") from error
    if (dtype := DTYPES.get(array.dtype.name)) is None:
        return Tensor(
            name, unknown_dtype(array.dtype.name), shape, (), store.folder, f"unknown dtype {array.dtype.name}"
        )
    if prod(chunk) * dtype.itemsize > MAX_CHUNK_BYTES or prod(shape) > MAX_CHUNKS * prod(chunk):
        return Tensor(name, dtype, shape, (), store.folder, "its chunks are past the limit on their size or number")
    chunks_per_slab = max(_SLAB_BYTES // dtype.itemsize // prod(chunk), 1)
    decoder = _Array(store, name, driver, shape, slab_count=prod(chunk) * chunks_per_slab)
    source = Decoded(decoder, dtype, store.folder, sequential=True)
    return Tensor(name, dtype, shape, (Box(source, 0, shape),), store.folder)


def _slab_around(index: int, shape: Shape, max_count: int) -> tuple[int, tuple[int | slice, ...]]:
    """Finds a run of at most `max_count` elements around a flat index that is also a rectangle.

    Returns its first flat index, and its subscript.
    """
    if not shape:
        return 0, ()
    inner = prod(shape[1:])
    row, within = divmod(index, inner)
    if rows := max_count // inner:
        first = row - row % rows
        return first * inner, (slice(first, min(first + rows, shape[0])),)
    start, region = _slab_around(within, shape[1:], max_count)
    return row * inner + start, (row, *region)


def _cause(error: Exception) -> str:
    """Returns an error's message, without the specs and source locations that tensorstore appends."""
    return re.split(r" \[[a-z_ ]+=", str(error), maxsplit=1)[0]
