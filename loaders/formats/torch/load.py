"""Loads the three ways in which torch wraps a pickle: a zip, the legacy stream, and none."""

import io
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError, bytes_are_missing, bytes_are_unlisted
from tfdebug.loaders.formats.pickles.joblib import JoblibMachine
from tfdebug.loaders.formats.pickles.safety import pickle_defects
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.formats.torch.tensors import Storage, storage_type
from tfdebug.loaders.formats.torch.tree import Resolver
from tfdebug.loaders.io import zip_archive
from tfdebug.loaders.io.source_stream import SourceIO
from tfdebug.loaders.io.sources import Checksum, File, Memory, Source, read_bytes
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.nested import Tree, select_model
from tfdebug.loaders.tensors.tensor import DAMAGED

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8


class TorchReader:
    """Reads each `torch.save` within one file, and gathers what their pickles named and their checksums."""

    def __init__(self, path: str) -> None:
        self.machine = JoblibMachine(path)
        self.checksums: list[Checksum] = []
        self.missing_bytes = 0
        self.spare_bytes = 0
        """The bytes after the end of the last save that was read."""
        self.unused_storages: list[str] = []
        self.has_local_shards = False
        self._is_nested = False

    def read(self, source: Source, start: int, size: int) -> Tree:
        """Returns the tree of the `torch.save` that fills this window of a source."""
        is_zip = read_bytes(source, start, min(size, len(zip_archive.MAGIC))) == zip_archive.MAGIC
        return (self._read_zip if is_zip else self._read_stream)(source, start, size)

    def _read_zip(self, source: Source, start: int, size: int) -> Tree:
        members = zip_archive.read_archive(source, start, size)
        pickles = sorted((name for name in members if os.path.basename(name) == "data.pkl"), key=len)
        if not pickles:
            raise DamagedFileError("it is a zip without a data.pkl")
        folder = pickles[0].removesuffix("data.pkl")
        order = members.get(f"{folder}byteorder")
        is_big_endian = order is not None and order.size == len("big") and zip_archive.read_member(order) == b"big"
        self.checksums += [member.checksum for member in members.values() if member.crc32]

        def read_part(part: str) -> Tree:
            stored = {name.rpartition("/")[2]: m for name, m in members.items() if name.startswith(f"{folder}{part}/")}
            # With skip_data, torch leaves room for the storages and writes neither them nor their CRCs.
            is_hollow = members[pickles[0]].crc32 and not any(member.crc32 for member in stored.values())
            reason = "it was saved without its data (skip_data)" if is_hollow else None
            storages = {
                key: Storage(m.source, m.offset, m.size, is_big_endian, reason if m.size else None)
                for key, m in stored.items()
            }
            member = members[f"{folder}{part}.pkl"]
            if member.size > limits.MAX_OPCODES:  # checked before it is all in memory
                with io.BufferedReader(SourceIO(member.source, member.offset, member.size)) as file:
                    self.machine.check_length(file, member.size)
            pickled = zip_archive.read_member(member, limits.MAX_PICKLE_BYTES)
            known = len(self.machine.persistent)
            saved = self.machine.load(io.BytesIO(pickled))
            ids = (each.id for each in self.machine.persistent[known:] if isinstance(each.id, tuple))
            used = {str(id[2]) for id in ids if len(id) > 2 and isinstance(id[2], str | int)}
            self.unused_storages += [m.name for key, m in stored.items() if key.isdecimal() and key not in used]
            return self._resolve(saved, storages.get)

        tree = read_part("data")
        if f"{folder}constants.pkl" in members:  # where a frozen TorchScript module keeps its weights
            constants = read_part("constants")
            if constants and isinstance(tree, dict):
                tree["constants"] = constants
        return tree

    def _read_stream(self, source: Source, start: int, size: int) -> Tree:
        """Reads the legacy format, which is five pickles and then the storages, or else one plain pickle."""
        with _PickleIO(SourceIO(source, start, min(size, limits.MAX_PICKLE_BYTES))) as file:
            try:
                first = self._load_next(file, size)
                if type(first) is not int or first != _LEGACY_MAGIC:
                    tree = self._resolve(first, lambda _: None)
                    self.spare_bytes = size - file.tell()
                    return tree
                known = len(self.machine.persistent)
                _version, _system, saved, keys = (self._load_next(file, size) for _ in range(4))
            except DamagedFileError as error:
                if error.kind is DefectKind.TRUNCATED and size > limits.MAX_PICKLE_BYTES:
                    limit = f"the limit of {limits.MAX_PICKLE_BYTES:,} bytes"
                    raise TfdebugError(f"{source.path}: its pickle is past {limit}") from error
                raise
            offset = file.tell()
        storages: dict[str, Storage] = {}
        try:
            references = [each.id for each in self.machine.persistent[known:] if each.id[0] == "storage"]
            sizes = {
                str(key): storage_type(kind).itemsize * count
                for _, kind, key, _, count, *_ in references
                if type(count) is int and isinstance(key, str | int)
            }
            for key in keys:
                nbytes = max(sizes[key], 0) if isinstance(key, str) else sizes[""]
                is_cut = offset + _COUNT_BYTES + nbytes > size
                reason = DAMAGED if is_cut else None
                storages[key] = Storage(source, start + offset + _COUNT_BYTES, nbytes, unreadable=reason)
                offset += _COUNT_BYTES + nbytes
        except (TypeError, ValueError, KeyError, IndexError) as error:
            raise DamagedFileError("its list of storages does not agree with its tensors") from error
        self.missing_bytes += max(offset - size, 0)
        tree = self._resolve(saved, storages.get)
        self.spare_bytes = max(size - offset, 0)
        return tree

    def _load_next(self, file: IO[bytes], size: int) -> Any:
        self.machine.check_length(file, size)
        return self.machine.load(file)

    def _read_nested(self, data: bytes) -> Tree:
        """Reads the storage of a tensor in a plain pickle, which is a whole file of the legacy format."""
        if self._is_nested:
            raise DamagedFileError("a storage holds another saved storage")
        self._is_nested = True
        try:
            return self._read_stream(Memory.of(data, self.machine.path), 0, len(data))
        finally:
            self._is_nested = False

    def _resolve(self, saved: Any, storages: Callable[[str], Storage | None]) -> Tree:
        resolver = Resolver(self.machine.path, storages, self._read_nested)
        tree = resolver.resolve(saved)
        self.has_local_shards |= resolver.has_local_shards
        return tree


class _PickleIO(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        """Reads no more than the file has.

        A length in a pickle is only a claim, and the standard reader allocates it before reading.
        """
        if size is None or size <= io.DEFAULT_BUFFER_SIZE:
            return super().read(size)
        position = self.tell()
        left = self.seek(0, os.SEEK_END) - position
        self.seek(position)
        return super().read(min(size, left))


def load(file: File, start: int = 0) -> Checkpoint:
    reader = TorchReader(file.path)
    try:
        checkpoint = select_model(reader.read(file, start, file.size - start), file.path)
    except DamagedFileError as error:  # a call early in a pickle runs before the damage is met
        return Checkpoint(defects=[*pickle_defects(reader.machine), defect_from_error(file.path, error)])
    checkpoint.defects += pickle_defects(reader.machine)
    checkpoint.checksums = reader.checksums
    checkpoint.is_partition = reader.has_local_shards
    name = os.path.basename(file.path)
    everything = checkpoint.tensors + checkpoint.other_tensors
    lost = tuple(tensor.name for tensor in everything if tensor.unreadable == DAMAGED)
    if reader.missing_bytes:
        detail = f"{name} is truncated: {bytes_are_missing(reader.missing_bytes)}, as after an interrupted save"
        checkpoint.defects.append(Defect(DefectKind.TRUNCATED, (file.path,), detail, lost))
    elif lost:
        detail = f"{name} is damaged: the storage of {lost[0]} is absent, or too small for it"
        checkpoint.defects.append(Defect(DefectKind.MALFORMED, (file.path,), detail, lost))
    else:
        checkpoint.defects += _unlisted_data(file, reader)
    return checkpoint


def _unlisted_data(file: File, reader: TorchReader) -> Iterator[Defect]:
    """Yields a defect for what the file holds and its pickle does not account for."""
    if reader.unused_storages:
        yield defect_from_error(
            file.path, DamagedFileError(f"its pickle does not list {reader.unused_storages[0][:200]}")
        )
    if spare := reader.spare_bytes:
        if read_bytes(file, file.size - spare, 1) == b"\x80":  # several calls of `dump` on one open file
            detail = f"{os.path.basename(file.path)} holds more than one pickle, and only the first was read"
            yield Defect(DefectKind.UNREADABLE, (file.path,), detail)
        else:
            yield defect_from_error(file.path, DamagedFileError(bytes_are_unlisted(spare, "its pickle")))
