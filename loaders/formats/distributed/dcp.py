"""Loads torch.distributed.checkpoint, which FSDP and Megatron write. Each tensor is joined from its chunks."""

import os
import re
from typing import Any

from msgspec import structs

from tfdebug.loaders.errors import DamagedFileError, DefectKind
from tfdebug.loaders.formats.distributed import ranks
from tfdebug.loaders.formats.distributed.dcp_data import FORMAT, DataFiles, NotReadError
from tfdebug.loaders.formats.distributed.dcp_metadata import Chunk, Entry, Keys, coverage_error, read_metadata
from tfdebug.loaders.formats.pickles.machine import Machine
from tfdebug.loaders.formats.pickles.safety import pickle_defects
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect, StoredFile
from tfdebug.loaders.tensors.dtypes import DType
from tfdebug.loaders.tensors.nested import Tree, select_model
from tfdebug.loaders.tensors.tensor import DAMAGED, Tensor

METADATA = ".metadata"
_RANK_FILE = re.compile(r"__([0-9]{1,6})(\.metadata|_[0-9]+\.distcp)")
_MEGATRON_STATE = re.compile(r"^(chained_[0-9]+\.)?optimizer\.|/shard_[0-9]")
"""Matches Megatron's optimizer and RNG state, which lie among the model's tensors since its names are flat."""


def load(folder: str) -> Checkpoint:
    reader = _FolderReader(folder)
    checkpoint = select_model(_nested(reader.values()), folder)
    checkpoint.absorb(reader.found)
    state = [t for t in checkpoint.tensors if _MEGATRON_STATE.search(t.name) or ranks.EXTRA_STATE.search(t.name)]
    if len(state) < len(checkpoint.tensors):
        checkpoint.move_to_other_tensors(state)
        checkpoint.other_weights += [t for t in checkpoint.other_tensors if ranks.MASTER_WEIGHTS.search(t.name)]

    shown = {checkpoint.wrapper + tensor.name: tensor.name for tensor in checkpoint.tensors}
    weights = {*shown, *(tensor.name for tensor in checkpoint.other_weights)}
    for name, copy in reader.copies:
        checkpoint.other_tensors.append(copy)
        if name in weights and copy.dtype.kind == "float":
            checkpoint.other_weights.append(copy)
    checkpoint.defects = [
        structs.replace(defect, tensors=tuple(shown.get(name, name) for name in defect.tensors))
        for defect in ranks.without_repeated_notes(checkpoint.defects)
    ]
    return checkpoint


class _FolderReader:
    """Reads the metadata and the chunks of one checkpoint's folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._entries: dict[str, Entry] = {}
        self._repeated: list[tuple[str, str, DType, Chunk]] = []
        self._faults: dict[str, str] = {}
        self._path = ""
        self._data = DataFiles(folder)
        self.found = Checkpoint()
        """The files that were read, and their defects."""
        self.copies: list[tuple[str, Tensor]] = []
        """Chunks that a later rank saved again, each with its tensor's name. They need not equal the first."""

    def values(self) -> list[tuple[Keys, Tree]]:
        """Returns each saved value, with the keys that lead to it in the nested state."""
        for name in self._metadata_names():
            self._add_metadata(name)
        values = [(entry.keys, self._value(name, entry)) for name, entry in self._entries.items()]
        for rank, name, dtype, chunk in self._repeated:
            whole = Entry((), dtype, chunk.shape, [structs.replace(chunk, origin=(0,) * len(chunk.shape))])
            self.copies.append((name, self._value(f"{rank}/{name}", whole)))
        self._report_faults()
        self._data.report_to(self.found)
        return values

    def _metadata_names(self) -> list[str]:
        """Returns the names of the metadata files. A checkpoint saved without collectives has one for each rank."""
        names = list_folder(self._folder)
        if METADATA in names:
            return [METADATA]
        numbers = {(int(found[1]),) for name in names if (found := _RANK_FILE.fullmatch(name))}
        expected = [f"__{rank}{METADATA}" for (rank,) in sorted([*numbers, *ranks.absent_ranks(numbers)])]
        absent = set(expected).difference(names)
        present = [name for name in expected if name not in absent]
        if absent or not present:
            lacking = sorted(absent) if present else [METADATA]
            self.found.defects.append(ranks.missing_files_defect(self._folder, lacking, "so saving did not finish"))
        return present

    def _add_metadata(self, file_name: str) -> None:
        file = fs.file(os.path.join(self._folder, file_name))
        machine = Machine(file.path)
        entries = {}
        try:
            entries = read_metadata(file, machine)
        except DamagedFileError as error:
            self.found.defects.append(defect_from_error(file.path, error))
        self._path = self._path or file.path
        self.found.files.append(StoredFile(file, FORMAT))
        self.found.defects += pickle_defects(machine)
        rank = file_name.removesuffix(METADATA).replace("__", "rank_")
        for name, entry in entries.items():
            first = self._entries.setdefault(name, entry)
            if first is entry:
                continue
            if entry.dtype is None or (entry.dtype, entry.shape) != (first.dtype, first.shape):
                self._entries[f"{rank}/{name}"] = structs.replace(entry, keys=(f"{rank}/{name}",))
                continue
            known = {(chunk.origin, chunk.shape) for chunk in first.chunks}
            for chunk in entry.chunks:
                if (chunk.origin, chunk.shape) in known:
                    self._repeated.append((rank, name, entry.dtype, chunk))
                else:
                    first.chunks.append(chunk)

    def _value(self, name: str, entry: Entry) -> Tree:
        if entry.dtype and entry.dtype.kind == "unknown":
            return Tensor(name, entry.dtype, entry.shape, (), self._path, f"unknown dtype {entry.dtype.name}")
        parts, reasons = [], []
        if fault := coverage_error(entry.shape, entry.chunks, self._path):
            self._faults[name] = fault
            reasons.append(DAMAGED)
        else:
            for chunk in entry.chunks:
                try:
                    parts.append(self._data.read(name, chunk, entry.dtype))
                except NotReadError as error:  # the other chunks are still read, to find every damaged file
                    reasons.append(str(error))
        if entry.dtype is None:
            return parts[0] if parts else None
        if reasons or not parts:
            return Tensor(name, entry.dtype, entry.shape, (), self._path, reasons[0] if reasons else None)
        if len(parts) == 1:
            return structs.replace(parts[0], name=name)
        boxes = (structs.replace(p.boxes[0], origin=c.origin) for p, c in zip(parts, entry.chunks, strict=True))
        return Tensor(name, entry.dtype, entry.shape, tuple(boxes), self._path)

    def _report_faults(self) -> None:
        """Adds one defect for all tensors whose chunks do not fit, unless a rank's lost metadata explains them."""
        if self._faults and not self.found.is_damaged:
            name, fault = next(iter(self._faults.items()))
            detail = f"{os.path.basename(self._path)} is damaged: the chunks of {name} {fault}"
            self.found.defects.append(Defect(DefectKind.MALFORMED, (self._path,), detail, tuple(self._faults)))


class _Branch(dict[str | int, Any]):
    """A level of nesting, as opposed to a saved value that is a dict."""


def _nested(values: list[tuple[Keys, Tree]]) -> Tree:
    """Builds the tree from each value's keys. A key that is already taken gets a prime."""
    root = _Branch()
    for keys, value in values:
        node = root
        for key in keys[:-1]:
            while not isinstance(node.setdefault(key, _Branch()), _Branch):
                key = f"{key}'"
            node = node[key]
        last = keys[-1]
        while last in node:
            last = f"{last}'"
        node[last] = value
    return _plain(root)


def _plain(node: Tree) -> Tree:
    """Turns branches into dicts, or into lists where their keys are 0, 1, 2 and so on."""
    if not isinstance(node, _Branch):
        return node
    if node and node.keys() == set(range(len(node))):
        return [_plain(node[index]) for index in range(len(node))]
    return _regrouped({str(key): _plain(child) for key, child in node.items()})


def _regrouped(node: dict[str, Tree]) -> dict[str, Tree]:
    """Undoes `flatten_optimizer_state_dict`, whose keys are `state.NAME.exp_avg` and `param_groups.NAME.lr`."""
    if not node or not all(re.fullmatch(r"(state|param_groups)\..+\.\w+", key) for key in node):
        return node
    parts: dict[str, dict[str, dict[str, Tree]]] = {"state": {}, "param_groups": {}}
    for key, value in node.items():
        part, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        parts[part].setdefault(name, {})[field] = value
    groups = [settings | {"params": [name]} for name, settings in parts["param_groups"].items()]
    return {"state": parts["state"], "param_groups": groups} if groups else node
