"""Loads the safetensors files that `HuggingFaceStorageWriter` writes for each rank, and joins their chunks.

Nothing records a tensor's whole shape or the number of ranks. As in torch's own reader, a tensor reaches as far as its
chunks do.
"""

import os
import re

from tfdebug.loaders.errors import DamagedFileError
from tfdebug.loaders.formats import safetensors
from tfdebug.loaders.formats.distributed import ranks
from tfdebug.loaders.formats.distributed.shard_join import join_ranks
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.formats.registry import load_part
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.placement import LocalShard, Piece, Placement
from tfdebug.loaders.tensors.tensor import Shape

_NAME = re.compile(safetensors.RANK_FILE)


def load(folder: str) -> Checkpoint:
    names = list(filter(_NAME.fullmatch, list_folder(folder)))
    parts = dict(zip(names, fs.for_each(load_part, (os.path.join(folder, name) for name in names)), strict=True))
    origins = {name: _origins(part, os.path.join(folder, name)) for name, part in parts.items()}
    shapes: dict[str, Shape] = {}
    for name, part in parts.items():
        for tensor in (each for each in part.tensors if each.name in origins[name]):
            end = tuple(map(sum, zip(origins[name][tensor.name], tensor.shape, strict=True)))
            shapes[tensor.name] = tuple(map(max, end, shapes.get(tensor.name, end)))
    for place, (name, part) in enumerate(parts.items()):
        part.tree = {}
        for tensor in (each for each in part.tensors if each.name in origins[name]):
            pieces = (Piece(origins[name][tensor.name], tensor.shape, (0,) * len(tensor.shape)),)
            placement = Placement(shapes[tensor.name], pieces if tensor.count else (), (len(parts),), (place,))
            part.tree[tensor.name] = LocalShard.of(tensor, placement)
    return join_ranks(parts, folder, _absence(folder, names))


def _origins(part: Checkpoint, path: str) -> dict[str, Shape]:
    """Returns where each tensor of a file starts in the whole. If the file does not say, it gets a defect."""
    origins = safetensors.chunk_origins(part.metadata)
    placed = {
        t.name: origins[t.name] for t in part.tensors if t.name in origins and len(origins[t.name]) == len(t.shape)
    }
    if unplaced := [tensor.name for tensor in part.tensors if tensor.name not in placed]:
        error = DamagedFileError(f"its metadata does not say where its chunk of {unplaced[0]} belongs")
        part.defects.append(defect_from_error(path, error))
    return placed


def _absence(folder: str, names: list[str]) -> Defect | None:
    """Returns a defect for the numbered files that no rank has. A rank with nothing to save writes no file."""
    found = list(filter(None, map(_NAME.fullmatch, names)))
    total = found[0]["total"]
    holes = ranks.absent_ranks({(int(each["number"]) - 1,) for each in found}, [int(total)])
    absent = [f"shard-*-model-{number + 1:05}-of-{total}.safetensors" for (number,) in holes]
    return ranks.missing_files_defect(folder, absent, "judging by the other shards' numbers") if absent else None
