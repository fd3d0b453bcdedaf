"""Loads HDF5 files. The library lists the datasets in a process of its own, and their bytes are read in place."""

import os
from math import prod

import numpy as np
from msgspec import Struct, structs

from tfdebug.loaders.errors import DamagedFileError, DefectKind
from tfdebug.loaders.formats.hdf5.chunks import MAX_CHUNK_BYTES, Chunked
from tfdebug.loaders.formats.hdf5.keras_names import Contents, build_checkpoint
from tfdebug.loaders.formats.hdf5.listing import Container, Dataset, Listing, as_text
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.io.sources import Bytes, File, Source, Stream, UnreadableDataError, read_bytes
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.numpy_types import element_type
from tfdebug.loaders.tensors.tensor import DAMAGED, Box, Tensor

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MIN_USER_BLOCK_BYTES = 512
_MIN_FILE_BYTES = 96  # a superblock, which is what tells the library that a file is cut short
_MAX_COMPACT_BYTES = 2**16  # the format's own limit
_ELSEWHERE = "its data lies in another file"


class _Compact(Struct, frozen=True):
    """A small dataset that lies within its own header, where only the library can find it. It is its own stream."""

    container: Container
    key: bytes
    shape: tuple[int, ...]
    sequential: bool = False

    @property
    def path(self) -> str:
        return self.container.source.path

    def open(self) -> Stream:
        return self

    def read_into(self, offset: int, out: Bytes) -> None:
        try:
            data = self.container.ask("read_block", self.key, (0,) * len(self.shape), self.shape, returns=bytes)
        except DamagedFileError as error:
            raise UnreadableDataError(self.path, f"at {as_text(self.key)}, {error}") from error
        out[:] = np.frombuffer(data, np.uint8, len(out), offset)

    def close(self) -> None:
        pass


def load(file: File) -> Checkpoint:
    return build_checkpoint(read_contents(file, 0, file.size), file.path)


def read_contents(source: Source, start: int, size: int) -> Contents:
    """Describes the HDF5 file that fills this window of a source. Tensors are named for their paths."""
    path = source.path
    container = _find_container(source, start, size)
    listing = container.ask("list_file", returns=Listing)
    contents = Contents(groups=listing.groups)
    damaged = listing.damaged
    for dataset in listing.datasets:
        name = as_text(dataset.key)
        try:
            if name in contents.tensors:
                raise DamagedFileError("two datasets have this name")
            contents.tensors[name] = _describe(name, dataset, container)
        except DamagedFileError as error:
            damaged[name] = str(error)
            contents.tensors[name] = Tensor(
                name, element_type(dataset.type_code).dtype, dataset.shape, (), path, DAMAGED
            )
    if damaged:
        first, cause = next(iter(damaged.items()))
        detail = f"{first or 'its root group'}{_and_more(len(damaged))} cannot be read ({cause})"
        defect = defect_from_error(path, DamagedFileError(detail))
        contents.defects.append(structs.replace(defect, tensors=tuple(filter(None, damaged))))
    external_data = [name for name, tensor in contents.tensors.items() if tensor.unreadable == _ELSEWHERE]
    if outside := listing.external_links + external_data:
        names = f"{outside[0]}{_and_more(len(outside))}"
        detail = f"{os.path.basename(path)} points to other files for {names}, and those were not opened"
        contents.defects.append(Defect(DefectKind.EXTERNAL_LINK, (path,), detail, tuple(outside)))
    if dangling := listing.dangling_links:
        detail = f"in {os.path.basename(path)}, the link {dangling[0]}{_and_more(len(dangling))} leads to nothing"
        contents.defects.append(Defect(DefectKind.UNREADABLE, (path,), detail, tuple(dangling)))
    return contents


def _and_more(count: int) -> str:
    return f" and {count - 1:,} more" if count > 1 else ""


def _find_container(source: Source, start: int, size: int) -> Container:
    """Finds the signature after any user block, which only some versions of the library count in addresses."""
    skipped = 0
    while skipped + len(_SIGNATURE) <= size:
        if read_bytes(source, start + skipped, len(_SIGNATURE)) == _SIGNATURE:
            if size - skipped < _MIN_FILE_BYTES:
                raise DamagedFileError(f"it ends after {size:,} bytes, within its header", DefectKind.TRUNCATED)
            return Container(source, start + skipped, size - skipped)
        skipped = 2 * skipped or _MIN_USER_BLOCK_BYTES
    raise DamagedFileError("it has no HDF5 signature")


def _describe(name: str, dataset: Dataset, container: Container) -> Tensor:
    element, shape, path = element_type(dataset.type_code), dataset.shape, container.source.path
    nbytes = prod(shape) * element.dtype.itemsize

    def unreadable(reason: str) -> Tensor:
        return Tensor(name, element.dtype, shape, (), path, reason)

    if dataset.layout == "external":
        return unreadable(_ELSEWHERE)
    if not element.is_known:
        return element.undecoded(name, shape, path)
    if dataset.layout == "damaged":
        raise DamagedFileError(str(dataset.problem))
    if dataset.layout == "unwritten" and nbytes:
        return unreadable("it was never written, and holds no values")
    source, offset = container.source, 0
    if not nbytes:
        return Tensor(name, element.dtype, shape, (Box(source, offset, shape),), path)
    if dataset.layout == "contiguous":
        if not 0 < dataset.address <= container.size - nbytes:
            raise DamagedFileError("its data lies outside the file")
        offset = container.start + dataset.address
    elif dataset.layout == "compact":
        if nbytes > _MAX_COMPACT_BYTES:
            raise DamagedFileError("its storage is too small for its shape")
        source = _Compact(container, dataset.key, shape)
    else:
        source = Chunked(container, dataset, element.dtype)
        if not source.is_sound():
            raise DamagedFileError("a chunk lies outside the file or the dataset")
        if dataset.problem or source.is_past_limit:
            return unreadable(dataset.problem or f"its chunks are past the limit of {MAX_CHUNK_BYTES:,} bytes")
    box = Box(source, offset, shape, byteswapped=element.byteswapped)
    return Tensor(name, element.dtype, shape, (box,), path, encoding=element.guess)
