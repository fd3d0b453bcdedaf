"""Reads the `.distcp` files of a checkpoint.

Each chunk is a whole `torch.save` of its own, or else a file's tensors lie together at its end, as safetensors.
"""

import os
import re

from msgspec import Struct, field

from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats import safetensors
from tfdebug.loaders.formats.distributed import ranks
from tfdebug.loaders.formats.distributed.dcp_metadata import Chunk
from tfdebug.loaders.formats.pickles.safety import pickle_defects
from tfdebug.loaders.formats.probe import HEAD_BYTES, defect_from_error, reject_placeholder_file
from tfdebug.loaders.formats.torch.load import TorchReader
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import leaves_folder
from tfdebug.loaders.io.sources import File, UnreadableDataError, read_bytes
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect, StoredFile
from tfdebug.loaders.tensors.dtypes import DType
from tfdebug.loaders.tensors.nested import Tree
from tfdebug.loaders.tensors.tensor import DAMAGED, Shape, Tensor

FORMAT = "torch distributed"
_SAFETENSORS_START = re.compile(rb'.{4}\0{4}\{"', re.DOTALL)
_START_BYTES = 10


class NotReadError(Exception):
    """A chunk could not be read. The argument is a reason for `Tensor.unreadable`."""


class _DataFile(Struct):
    reader: TorchReader
    file: File | None = None
    is_torch: bool = False
    """Whether a tensor of it was found to be a `torch.save`, as all then are."""
    safetensors: dict[tuple[str, Shape | None], Tensor] | None = None
    """Its chunks by name and origin, if they are stored as safetensors."""
    defect: Defect | None = None
    """The first defect that was met."""
    lost: dict[str, None] = field(default_factory=dict)
    """The names of the tensors that could not be read, in order."""
    bytes_listed: int = 0


class DataFiles:
    """Opens each file when it is first needed, and keeps what went wrong with it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: dict[str, _DataFile] = {}

    def read(self, name: str, chunk: Chunk, dtype: DType | None) -> Tree:
        """Returns what a chunk holds. If a dtype is given, that must be a tensor of the chunk's shape."""
        file_name = chunk.extent.file
        if file_name not in self._files:
            self._files[file_name] = self._open(file_name)
        data = self._files[file_name]
        try:
            if data.file:
                return self._read(name, data, data.file, chunk, dtype)
        except DamagedFileError as error:
            data.defect = data.defect or defect_from_error(data.reader.machine.path, error)
        except TfdebugError as error:
            data.defect = data.defect or Defect(DefectKind.UNREADABLE, (data.reader.machine.path,), str(error))
        data.lost[name] = None
        raise NotReadError(DAMAGED)

    def _open(self, name: str) -> _DataFile:
        path = os.path.join(self._folder, name)
        data = _DataFile(TorchReader(path))
        if leaves_folder(name):
            detail = f"the metadata names a file outside its folder, {name!r}, which was not read"
            data.defect = Defect(DefectKind.BAD_SHARD_NAME, (self._folder,), detail)
        elif fs.exists(path):
            try:
                file = fs.file(path)
                head = read_bytes(file, 0, min(file.size, HEAD_BYTES))
                reject_placeholder_file(head)
                data.file = file
            except DamagedFileError as error:
                data.defect = defect_from_error(path, error)
            except TfdebugError as error:
                data.defect = Defect(DefectKind.UNREADABLE, (path,), str(error))
        return data

    def _read(self, name: str, data: _DataFile, file: File, chunk: Chunk, dtype: DType | None) -> Tree:
        extent = chunk.extent
        if extent.offset + extent.size > file.size:
            raise DamagedFileError(f"it ends at byte {file.size:,}, before the end of {name}", DefectKind.TRUNCATED)
        if extent.encoding:
            raise NotReadError(f"its chunks are encoded ({extent.encoding})")
        data.bytes_listed += extent.size
        if data.bytes_listed > file.size:
            raise DamagedFileError("the metadata assigns the same bytes to several chunks")
        if dtype and data.safetensors is None and not data.is_torch:
            _find_safetensors(data, file, extent.offset)
        if dtype and data.safetensors is not None:
            value = data.safetensors.get((name, chunk.origin))
        else:
            try:
                value = data.reader.read(file, extent.offset, extent.size)
            except (DamagedFileError, UnreadableDataError) as error:
                raise DamagedFileError(
                    f"the chunk of {name} at byte {extent.offset:,} is not in torch.save's format"
                ) from error
        if dtype is None:
            return value
        if isinstance(value, Tensor) and value.unreadable not in (None, DAMAGED):
            raise NotReadError(value.unreadable)
        if not isinstance(value, Tensor) or value.unreadable or (value.dtype, value.shape) != (dtype, chunk.shape):
            raise DamagedFileError(f"the chunk of {name} at byte {extent.offset:,} is not what the metadata lists")
        return value

    def report_to(self, checkpoint: Checkpoint) -> None:
        """Adds the files, their checksums and their defects to a checkpoint. Defects name tensors by flat name."""
        absent = {}
        for name, data in sorted(self._files.items()):
            checkpoint.checksums += data.reader.checksums
            checkpoint.defects += pickle_defects(data.reader.machine)
            if data.file:
                checkpoint.files.append(StoredFile(data.file, FORMAT))
            if defect := data.defect:
                checkpoint.defects.append(Defect(defect.kind, defect.paths, defect.detail, tuple(data.lost)))
            elif not data.file:
                absent[name] = data.lost
        if absent:
            lost = dict.fromkeys(name for names in absent.values() for name in names)
            checkpoint.defects.append(
                ranks.missing_files_defect(self._folder, list(absent), "according to the metadata", lost)
            )


def _find_safetensors(data: _DataFile, file: File, offset: int) -> None:
    """Notes how a file stores its tensors. The metadata gives all of them the offset at which the safetensors start."""
    data.is_torch = not _SAFETENSORS_START.match(read_bytes(file, offset, min(_START_BYTES, file.size - offset)))
    if not data.is_torch:
        data.safetensors = {}  # so that a damaged header is parsed only once
        stored = safetensors.load(file, offset)
        origins = safetensors.chunk_origins(stored.metadata)
        data.safetensors = {(tensor.name, origins.get(tensor.name)): tensor for tensor in stored.tensors}
        data.defect = data.defect or next(iter(stored.defects), None)
