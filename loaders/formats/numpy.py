"""Loads NumPy's .npy, its zip of them (.npz), and a folder of them.

The header is parsed here because NumPy's own parser rejects the `<f1` that NumPy writes for an 8-bit float.
"""

import os
import re
from collections.abc import Iterable
from math import prod

from msgspec import Struct, structs

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError, bytes_are_missing, bytes_are_unlisted
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.formats.registry import SUFFIXES, load_part
from tfdebug.loaders.io import fs, zip_archive
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.io.scratch import Seekable
from tfdebug.loaders.io.source_stream import SourceIO
from tfdebug.loaders.io.sources import File, Source, UnreadableDataError, read_bytes
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.nested import set_aside_training_state
from tfdebug.loaders.tensors.numpy_types import ElementType, element_type, is_label
from tfdebug.loaders.tensors.tensor import DAMAGED, Box, Shape, Tensor, c_strides, checked_shape, strides_unless_c_order

MAX_HEADER_BYTES = 2**20
"""The limit on an array's header.

NumPy itself stops at 10,000 unless told otherwise; only a record type with many fields needs more than 128.
"""

_MAGIC = b"\x93NUMPY"
_SUFFIX = ".npy"
_LONE_NAME = "tensor"  # not the file's name, so that two files compare
_ONE_READ_BYTES = 2**19  # a member this small is gathered in one read, whatever its order

_DESCR = re.compile(r"""["']descr["']\s*:\s*(?:["']([ -~]{1,32}?)["']|\[)""")
_ORDER = re.compile(r"""["']fortran_order["']\s*:\s*(True|False)""")
_SHAPE = re.compile(r"""["']shape["']\s*:\s*\(([0-9L, ]*)\)""")


class _Header(Struct, frozen=True):
    element: ElementType
    shape: Shape
    is_fortran: bool
    length: int

    @property
    def end(self) -> int:
        """Where the array's data ends, from the start of the header."""
        return self.length + prod(self.shape) * (self.element.itemsize or 0)


def load_npy(file: File) -> Checkpoint:
    """Loads every array of a .npy file.

    Several calls of `numpy.save` on one open file leave their arrays end to end.
    """
    checkpoint = Checkpoint()
    start = count = 0
    while not count or (start + len(_MAGIC) <= file.size and read_bytes(file, start, len(_MAGIC)) == _MAGIC):
        name = f"{_LONE_NAME}_{count}" if count else _LONE_NAME
        try:
            header = _read_header(file, start, file.size - start)
        except DamagedFileError as error:
            checkpoint.defects.append(defect_from_error(file.path, error))
            break
        if not count and header.element.dtype.name == "object":
            pickled = _load_pickle(file, header)
            if not pickled.is_empty:
                return pickled
        _add_array(checkpoint, name, header, file, start, file.size - start)
        start += header.end
        count += 1
        _check_count(count, file.path)
    if not checkpoint.defects and start < file.size and header.element.itemsize and header.element.is_known:
        checkpoint.defects.append(_unlisted(file, file.size - start, "its header"))
    if count == 1 and checkpoint.other_tensors:  # a lone array of text is all that there is to report on
        checkpoint.tensors, checkpoint.other_tensors = checkpoint.other_tensors, []
    return checkpoint


def _load_pickle(file: File, header: _Header) -> Checkpoint:
    """Loads a dict that `numpy.save` has wrapped in an array of objects and pickled."""
    from tfdebug.loaders.formats.torch import load

    return load.load(file, header.length)


def load_npz(file: File) -> Checkpoint:
    members = zip_archive.read_archive(file, 0, file.size)
    _check_count(len(members), file.path)
    checkpoint = Checkpoint(checksums=[member.checksum for member in members.values()])
    for member in members.values():
        if member.name.startswith("__MACOSX/") or not _is_array(member, checkpoint):
            continue
        if len(member.name) > limits.MAX_NAME_LENGTH:
            raise TfdebugError(f"{file.path}: a name is past the limit of {limits.MAX_NAME_LENGTH:,} characters")
        name = member.name.removesuffix(_SUFFIX)
        try:
            header = _read_header(member.source, member.offset, member.size)
        except (DamagedFileError, UnreadableDataError) as error:
            cause = error.detail if isinstance(error, UnreadableDataError) else error
            defect = defect_from_error(file.path, DamagedFileError(f"in {member.name}, {cause}"))
            checkpoint.defects.append(structs.replace(defect, tensors=(name,)))
        else:
            _add_array(checkpoint, name, header, member.source, member.offset, member.size)
            if header.end < member.size and header.element.itemsize and header.element.is_known:
                checkpoint.defects.append(_unlisted(file, member.size - header.end, f"the header of {name}"))
    return set_aside_training_state(checkpoint)


def _is_array(member: zip_archive.Member, checkpoint: Checkpoint) -> bool:
    """Whether a member is an array, which NumPy tells by its content. Any other file of tensors gets a defect."""
    if member.name.endswith(_SUFFIX):
        return True
    if member.name.endswith(SUFFIXES):
        detail = f"{os.path.basename(member.source.path)} also holds {member.name[:200]}; unzip it to check that"
        checkpoint.defects.append(Defect(DefectKind.UNREADABLE, (member.source.path,), detail))
        return False
    return read_bytes(member.source, member.offset, min(member.size, len(_MAGIC))) == _MAGIC


def _unlisted(file: File, count: int, listing: str) -> Defect:
    return defect_from_error(file.path, DamagedFileError(bytes_are_unlisted(count, listing)))


def load_folder(folder: str) -> Checkpoint:
    """Loads a folder of .npy files, and names each array for its file."""
    whole = Checkpoint()
    for name in list_folder(folder):
        path, stem = os.path.join(folder, name), name.removesuffix(_SUFFIX)
        if stem == name or name.startswith(".") or fs.is_folder(path):
            continue
        part = load_part(path)
        part.defects = [structs.replace(d, tensors=tuple(_within(stem, n) for n in d.tensors)) for d in part.defects]
        _add_tensors(whole, (structs.replace(t, name=_within(stem, t.name)) for t in part.tensors + part.other_tensors))
        whole.files += part.files
        whole.defects += part.defects
        whole.checksums += part.checksums
        _check_count(len(whole.tensors), folder)
    return set_aside_training_state(whole)


def _within(stem: str, name: str) -> str:
    return stem if name == _LONE_NAME else f"{stem}/{name}"


def _add_tensors(checkpoint: Checkpoint, tensors: Iterable[Tensor]) -> None:
    """Adds arrays of labels to `other_tensors`, and the rest to the model's tensors."""
    for tensor in tensors:
        (checkpoint.other_tensors if is_label(tensor.dtype) else checkpoint.tensors).append(tensor)


def _check_count(count: int, path: str) -> None:
    if count > limits.MAX_TENSORS:
        raise TfdebugError(f"{path}: past the limit of {limits.MAX_TENSORS:,} tensors per model")


def _read_header(source: Source, start: int, size: int) -> _Header:
    cut_short = DamagedFileError(f"it ends after {size:,} bytes, within its header", DefectKind.TRUNCATED)
    with SourceIO(source, start, size) as file:
        magic, version = file.read(len(_MAGIC)), file.read(2)
        if not _MAGIC.startswith(magic):
            raise DamagedFileError("it has no NumPy signature")
        if len(version) < 2:
            raise cut_short
        if version not in (b"\1\0", b"\2\0", b"\3\0"):
            raise DamagedFileError(
                f"it claims version {version[0]}.{version[1]} of the format, but only 1.0 to 3.0 exist"
            )
        width = 2 if version[0] == 1 else 4
        length = int.from_bytes(file.read(width), "little")
        if (end := len(magic) + len(version) + width + length) > size:
            raise cut_short
        if length > MAX_HEADER_BYTES:
            raise TfdebugError(f"{source.path}: an array's header is past the limit of {MAX_HEADER_BYTES:,} bytes")
        text = file.read(length).decode("latin-1")
    descr, order, sizes = _DESCR.search(text), _ORDER.search(text), _SHAPE.search(text)
    if not (descr and order and sizes and text.rstrip().endswith("}")):
        raise DamagedFileError("its header does not give a type, an order and a shape")
    try:  # Python 2 wrote 3 as 3L
        shape = checked_shape(map(int, sizes[1].replace("L", "").replace(",", " ").split()), source.path)
    except ValueError as error:
        raise DamagedFileError("its header gives an impossible shape") from error
    return _Header(element_type(descr[1] or "record"), shape, is_fortran=order[1] == "True", length=end)


def _add_array(checkpoint: Checkpoint, name: str, header: _Header, source: Source, start: int, size: int) -> None:
    element, shape, path = header.element, header.shape, source.path
    if header.end > size:
        error = DamagedFileError(f"{bytes_are_missing(header.end - size)} from the end of {name}", DefectKind.TRUNCATED)
        checkpoint.defects.append(structs.replace(defect_from_error(path, error), tensors=(name,)))
        tensor = Tensor(name, element.dtype, shape, (), path, DAMAGED)
    elif not element.is_known:
        tensor = element.undecoded(name, shape, path)
    else:
        strides = strides_unless_c_order(shape, c_strides(shape[::-1])[::-1]) if header.is_fortran else None
        if strides and source.sequential and size > _ONE_READ_BYTES:
            # Each block of rows takes a piece of every column, and would inflate the whole member again.
            source = Seekable(source, start + header.end, sequential=True)
        box = Box(source, start + header.length, shape, None, strides, element.byteswapped)
        tensor = Tensor(name, element.dtype, shape, (box,), path, encoding=element.guess)
    _add_tensors(checkpoint, [tensor])
