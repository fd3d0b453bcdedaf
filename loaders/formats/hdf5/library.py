"""Every call of h5py. They run only in `isolation`'s worker, since libhdf5 crashes or hangs on some damaged files.

The library sees a file object and never a path, so it has no way to open another file.
"""

import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from math import prod
from operator import mul
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5s, h5t, h5z

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, RemoteError, TfdebugError, bytes_are_missing
from tfdebug.loaders.formats.hdf5.listing import Container, Dataset, Listing, as_text
from tfdebug.loaders.io.isolation import step
from tfdebug.loaders.io.source_stream import SourceIO
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.tensor import Shape, checked_shape

MAX_CHUNKS = 2**22
"""The limit on one file's chunks, whose addresses are held in memory. At h5py's chunk sizes, that is over 200 GB."""

_KERAS_ATTRIBUTE = re.compile(r"name|keras_version|backend|training_config|(layer|weight)_names[0-9]*")
_BFLOAT16_FIELDS = (15, 7, 8, 0, 7)  # the sign's position, then the exponent's and the mantissa's with their widths
_LIBRARY_ERRORS = (OSError, RuntimeError, LookupError, ValueError, TypeError, ArithmeticError, MemoryError, SystemError)


_remote_faults: list[RemoteError] = []


class _WatchedIO(SourceIO):
    """A stream that remembers a failed remote read.

    The library may turn one into an error of its own, which would pass for damage.
    """

    def readinto(self, buffer: Any) -> int:
        if _remote_faults:
            raise _remote_faults[0]
        try:
            return super().readinto(buffer)
        except RemoteError as error:
            _remote_faults.append(error)
            raise


def list_file(container: Container) -> Listing:
    _open.cache_clear()
    with _as_damage():
        return _Walk(container.source.path).run(_open(container))


def read_block(container: Container, key: bytes, origin: Shape, shape: Shape) -> bytes:
    """Reads a rectangle of a dataset, in the file's own type and byte order."""
    with _as_damage():
        dataset = _open_dataset(container, key)
        step()
        stored_type, selection = dataset.get_type(), dataset.get_space()
        out = np.zeros(shape, f"V{stored_type.get_size()}")
        if shape:
            selection.select_hyperslab(origin, shape)
        dataset.read(h5s.create_simple(shape) if shape else h5s.ALL, selection, out, stored_type)
        return out.tobytes()


@lru_cache(maxsize=1)
def _open(container: Container) -> Any:
    _open_dataset.cache_clear()
    file = _WatchedIO(container.source, container.start, container.size)
    file.read(1)  # a compressed member is unpacked here, before the clock starts
    step()
    return h5py.File(file, "r", rdcc_nbytes=0)


@lru_cache(maxsize=8)
def _open_dataset(container: Container, key: bytes) -> Any:
    return h5d.open(_open(container).id, key)


@contextmanager
def _as_damage() -> Iterator[None]:
    """Turns the library's errors into `DamagedFileError`, unless a remote read failed."""
    try:
        yield
    except UnreadableDataError as error:
        raise DamagedFileError(error.detail) from error
    except _LIBRARY_ERRORS as error:
        if cut := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", str(error)):
            detail = f"{bytes_are_missing(int(cut[2]) - int(cut[1]))}, as after an interrupted save or download"
            raise DamagedFileError(detail, DefectKind.TRUNCATED) from error
        raise DamagedFileError(f"the HDF5 library cannot read it ({_cause(error)})") from error
    finally:
        if _remote_faults:
            raise _remote_faults.pop()


def _cause(error: Exception) -> str:
    """Returns the cause of an error, which h5py puts in brackets after what it was trying to do."""
    text = as_text(str(error.args[-1])) if error.args else type(error).__name__
    bracketed = re.search(r"\((.*)\)$", text)
    return (bracketed[1] if bracketed else text)[:200]


class _Walk:
    """Lists a file.

    It follows hard links only, and enters each group once. What a soft link points to is found under its own name.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._listing = Listing()
        self._entered: set[int] = set()
        self._soft_links: list[tuple[Any, bytes, bytes]] = []
        self._link_count = self._chunk_count = 0

    def run(self, file: Any) -> Listing:
        root = h5g.open(file.id, b"/")
        self._entered.add(h5o.get_info(root).addr)
        pending = self._enter(root, b"")
        while pending:
            parent, name, key, address = pending.pop()
            step()
            try:
                found = h5o.open(parent, name)
                if isinstance(found, h5d.DatasetID):
                    self._listing.datasets.append(self._describe(found, key))
                elif isinstance(found, h5g.GroupID) and address not in self._entered:
                    self._entered.add(address)
                    pending += self._enter(found, key)
            except _LIBRARY_ERRORS as error:
                self._listing.damaged[as_text(key)] = _cause(error)
        for parent, name, key in self._soft_links:
            step()
            try:
                h5o.open(parent, name)
            except _LIBRARY_ERRORS:
                self._listing.dangling_links.append(as_text(key))
        return self._listing

    def _enter(self, group: Any, key: bytes) -> list[tuple[Any, bytes, bytes, int]]:
        """Lists a group, and returns its hard links, last first: the group, and each one's name, path and address."""
        children = []

        def add(name: bytes, link: Any) -> bool | None:
            step()
            child = key + b"/" + name if key else name
            self._link_count += 1
            if b"/" in name:  # opening it would walk a path, perhaps through an external link
                self._listing.damaged[as_text(child)] = "a slash within a name"
            elif link.type == h5l.TYPE_HARD:
                children.append((group, name, child, link.u))
            elif link.type == h5l.TYPE_SOFT:
                self._soft_links.append((group, name, child))
            else:
                self._listing.external_links.append(as_text(child))
            is_past_limit = self._link_count > limits.MAX_TENSORS or len(child) > limits.MAX_NAME_LENGTH
            return True if is_past_limit else None  # anything but None stops the iteration

        if group.links.iterate(add, info=True)[0]:
            limit = f"{limits.MAX_TENSORS:,} groups and datasets, or of {limits.MAX_NAME_LENGTH:,} characters per name"
            raise TfdebugError(f"{self._path}: past the limit of {limit}")
        self._listing.groups[as_text(key)] = labels = {}
        try:
            attributes = h5py.Group(group).attrs
            for name in attributes:
                if _KERAS_ATTRIBUTE.fullmatch(as_text(name)):
                    labels[name] = _texts(attributes, name)
        except _LIBRARY_ERRORS as error:
            self._listing.damaged[as_text(key)] = _cause(error)
        return children[::-1]

    def _describe(self, dataset: Any, key: bytes) -> Dataset:
        options = dataset.get_create_plist()
        layout = options.get_layout()
        found = Dataset(key, "external", _type_code(dataset))
        if layout == h5d.VIRTUAL:  # even its shape may depend on other files
            return found
        shape = dataset.shape
        found.shape = checked_shape((0,) if shape is None else shape, self._path)
        if options.get_external_count():
            return found
        if layout == h5d.COMPACT:
            found.layout = "compact"
        elif layout == h5d.CHUNKED:
            self._describe_chunks(dataset, options, found)
        elif dataset.get_space_status() == h5d.SPACE_STATUS_NOT_ALLOCATED or 0 in found.shape:
            found.layout = "unwritten"
        elif dataset.get_storage_size() < prod(found.shape) * dataset.get_type().get_size():
            found.layout, found.problem = "damaged", "its storage is too small for its shape"
        else:
            found.layout, found.address = "contiguous", dataset.get_offset() or 0
        return found

    def _describe_chunks(self, dataset: Any, options: Any, found: Dataset) -> None:
        table = array("Q")

        def add(origin: Shape, address: int = 0, size: int = 0, skipped: int = 0) -> None:
            step()
            table.extend((*origin, address, size, skipped))
            self._chunk_count += 1
            self._check_chunk_count(self._chunk_count)

        found.chunk_shape = checked_shape(options.get_chunk(), self._path)
        # libhdf5 (2.0 still) lists wrong origins if the one axis that can grow without limit is not the first.
        unlimited = [size == h5s.UNLIMITED for size in dataset.get_space().get_simple_extent_dims(True)]
        found.is_located = sum(unlimited) != 1 or unlimited[0]
        grid = [-(-size // max(length, 1)) for size, length in zip(found.shape, found.chunk_shape, strict=True)]
        if found.is_located:
            dataset.chunk_iter(lambda chunk: add(chunk.chunk_offset, chunk.byte_offset, chunk.size, chunk.filter_mask))
        elif dataset.get_storage_size():
            self._check_chunk_count(prod(grid))
            for place in np.ndindex(*grid):
                add(tuple(map(mul, place, found.chunk_shape)))
        found.layout = "chunked" if table else "unwritten"
        found.chunks = table.tobytes()
        found.filters = tuple(options.get_filter(index)[0] for index in range(options.get_nfilters()))
        if table and dataset.get_num_chunks() < prod(grid):
            found.problem = "some of its chunks were never written"
        if lacking := [number for number in found.filters if not h5z.filter_avail(number)]:
            found.problem = f"h5py lacks HDF5 filter {lacking[0]}; set HDF5_PLUGIN_PATH to a folder that has it"

    def _check_chunk_count(self, count: int) -> None:
        if count > MAX_CHUNKS:
            raise TfdebugError(f"{self._path}: past the limit of {MAX_CHUNKS:,} chunks")


def _texts(attributes: Any, name: str) -> list[str]:
    if attributes.get_id(name).get_type().get_class() != h5t.STRING:
        return []
    return [as_text(each) for each in np.ravel(attributes[name]).tolist() if isinstance(each, str | bytes)]


def _type_code(dataset: Any) -> str:
    """Returns the code of a dataset's type.

    It is a NumPy code only if the file's bytes are that type's: h5py also maps 12-bit integers and odd floats to one.
    """
    stored = dataset.get_type()
    kind, size = stored.get_class(), stored.get_size()
    if kind == h5t.STRING:
        return "S"
    if (kind, size) == (h5t.OPAQUE, 2):
        return "bfloat16" if _is_labelled_bfloat16(h5py.Dataset(dataset).attrs) else "V2"
    if (kind, size) == (h5t.FLOAT, 2) and (stored.get_fields(), stored.get_order()) == (_BFLOAT16_FIELDS, h5t.ORDER_LE):
        return "bfloat16"
    try:
        dtype = stored.dtype
    except (TypeError, ValueError):
        return "unknown"
    if dtype.kind not in "fiucb":
        return "record" if dtype.names else "unknown"
    is_plain = stored.get_precision() == 8 * size if kind == h5t.INTEGER else stored == h5t.py_create(dtype, True)
    return str(dtype.str) if is_plain and dtype.itemsize == size else f"nonstandard {dtype.name}"


def _is_labelled_bfloat16(attributes: Any) -> bool:
    return "dtype" in attributes and _texts(attributes, "dtype") == ["bfloat16"]
