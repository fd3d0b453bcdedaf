"""Loads Orbax: a folder for each item of a step, with a tree in `_METADATA` and a zarr array for each leaf."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct, field, structs

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats import flax
from tfdebug.loaders.formats.json_files import check_json, read_json_object, read_small_file
from tfdebug.loaders.formats.orbax.zarr import Store, describe
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.io.urls import is_url
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect, StoredFile
from tfdebug.loaders.tensors.nested import Tree, select_model
from tfdebug.loaders.tensors.tensor import Tensor

_STEP_METADATA, _ITEM_METADATA, _MANIFEST = "_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"
_AGGREGATE = "checkpoint"
"""The msgpack file in which older versions keep the tree, with the arrays that were saved with `aggregate`."""
_UNFINISHED = ".orbax-checkpoint-tmp"
_NOTE = re.compile(rf"/({_STEP_METADATA}|_sharding|metadata|array_metadatas/process_[0-9]+)$")
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")


class _Key(Struct):
    key: str | int


class _Value(Struct):
    value_type: str = ""
    skip_deserialize: bool = False


class _Leaf(Struct):
    key_metadata: list[_Key]
    value_metadata: _Value = field(default_factory=_Value)


class _Metadata(Struct):
    tree_metadata: dict[str, _Leaf] = field(default_factory=dict)
    use_ocdbt: bool = False
    store_array_data_equal_to_fill_value: bool = False


def load(folder: str) -> Checkpoint:
    if is_url(folder):  # tensorstore raises the same error for a fault of the network as for a damaged chunk
        raise TfdebugError(f"{folder}: an Orbax checkpoint is not read from a URL; copy or mount the folder")
    paths = sorted(os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    # This comes first, since it refuses a FIFO, on which tensorstore would wait.
    files = [StoredFile(fs.file(path), "orbax") for path in paths if fs.exists(path)]
    defects: list[Defect] = []
    if _is_item(folder):
        tree = _read_item(folder, defects)
    else:
        items = {name: path for name in list_folder(folder) if _is_item(path := os.path.join(folder, name))}
        defects += _missing_items(folder, items)
        trees = {name: _read_item(path, defects) for name, path in items.items()}
        tree = next(iter(trees.values())) if len(trees) == 1 else trees
    if _UNFINISHED in os.path.basename(fs.absolute(folder)):
        defects.append(
            _damage(folder, DamagedFileError("its name shows that saving never finished", DefectKind.TRUNCATED))
        )
    checkpoint = select_model(tree, folder)
    reported = {path for defect in defects for path in defect.paths}
    checkpoint.defects += [
        *defects,
        *_damaged_notes(each.file.path for each in files if each.file.path not in reported),
    ]
    checkpoint.files += files
    return checkpoint


def _damaged_notes(paths: Iterable[str]) -> Iterator[Defect]:
    """Yields a defect for each of Orbax's JSON files that is not whole, since a restore reads them."""
    for path in filter(_NOTE.search, paths):
        try:
            check_json(read_small_file(path))
        except DamagedFileError as error:
            yield defect_from_error(path, error)


def _is_item(folder: str) -> bool:
    if not fs.is_folder(folder):
        return False
    names = list_folder(folder)
    markers = (os.path.join(folder, name, marker) for name in names for marker in (".zarray", "zarr.json"))
    return _ITEM_METADATA in names or _MANIFEST in names or any(map(fs.is_file, markers))


def _missing_items(folder: str, present: dict[str, str]) -> list[Defect]:
    path = os.path.join(folder, _STEP_METADATA)
    try:
        handlers = read_json_object(path).get("item_handlers")
    except DamagedFileError as error:
        return [defect_from_error(path, error)]
    return [
        Defect(
            DefectKind.MISSING_SHARD,
            (os.path.join(folder, name),),
            f"the item {name}, which the step lists, is missing",
        )
        for name, handler in (handlers.items() if isinstance(handlers, dict) else ())
        if name not in present and any(word in str(handler) for word in ("PyTree", "Standard"))
    ]


def _read_item(folder: str, defects: list[Defect]) -> Tree:
    metadata = _read_metadata(folder, defects)
    is_ocdbt = metadata.use_ocdbt or fs.exists(os.path.join(folder, _MANIFEST))
    store = Store(folder, is_ocdbt, has_every_chunk=metadata.store_array_data_equal_to_fill_value)
    try:
        drivers = store.list_arrays()
    except DamagedFileError as error:
        defects.append(_damage(folder, error))
        return {}
    if len(drivers) > limits.MAX_TENSORS:
        raise TfdebugError(f"{folder}: {len(drivers):,} arrays, past the limit of {limits.MAX_TENSORS:,}")
    tree = _read_aggregate(folder, metadata, defects)
    listed = {}
    for leaf in metadata.tree_metadata.values():
        if leaf.value_metadata.value_type in _ARRAY_TYPES and not leaf.value_metadata.skip_deserialize:
            keys = [str(each.key) for each in leaf.key_metadata]
            listed[".".join(keys)] = keys
    if absent := tuple(name for name in listed if name not in drivers):
        detail = (
            f"{_name(folder)} lacks {len(absent):,} of the {len(listed):,} arrays that it lists, such as {absent[0]}"
        )
        defects.append(Defect(DefectKind.MISSING_SHARD, (folder,), detail, absent))
    broken: dict[str, DamagedFileError] = {}
    for name, driver in drivers.items():
        try:
            _insert(tree, listed.get(name) or name.split("."), describe(store, name, driver))
        except DamagedFileError as error:
            broken[name] = error
    if broken:
        defects.append(structs.replace(_damage(folder, next(iter(broken.values()))), tensors=tuple(broken)))
    return _unwrap_variables(tree)


def _read_aggregate(folder: str, metadata: _Metadata, defects: list[Defect]) -> dict[str, Tree]:
    """Returns the values that an item keeps in msgpack and not in zarr."""
    path = os.path.join(folder, _AGGREGATE)
    if fs.is_file(path):
        try:
            return _without_placeholders(flax.load(fs.file(path)).tree)
        except DamagedFileError as error:
            defects.append(defect_from_error(path, error))
            return {}
    values = (leaf.value_metadata for leaf in metadata.tree_metadata.values())
    if any(value.skip_deserialize and value.value_type in _ARRAY_TYPES for value in values):
        detail = f"{_name(folder)} lacks the file {_AGGREGATE}, which holds some of the arrays that it lists"
        defects.append(Defect(DefectKind.MISSING_SHARD, (path,), detail))
    return {}


def _without_placeholders(tree: Tree) -> dict[str, Tree]:
    """Keeps a tree's arrays and numbers. A text stands in for each array that lies in zarr."""
    nodes = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    kept = {
        str(key): node if isinstance(node, Tensor | int | float) else _without_placeholders(node) for key, node in nodes
    }
    return {key: node for key, node in kept.items() if node != {}}


def _read_metadata(folder: str, defects: list[Defect]) -> _Metadata:
    """Reads an item's metadata. If that is absent or damaged it is empty, since arrays can be found without it."""
    path = os.path.join(folder, _ITEM_METADATA)
    try:
        return msgspec.convert(read_json_object(path), _Metadata) if fs.exists(path) else _Metadata()
    except DamagedFileError as error:
        defects.append(defect_from_error(path, error))
    except msgspec.ValidationError as error:
        defects.append(defect_from_error(path, DamagedFileError(f"it does not describe a tree ({error})")))
    return _Metadata()


def _insert(tree: dict[str, Any], keys: list[str], tensor: Tensor) -> None:
    if len(keys) > limits.MAX_DEPTH:
        raise TfdebugError(f"{tensor.path}: past the limit of {limits.MAX_DEPTH} levels of nesting")
    for key in keys[:-1]:
        tree = tree.setdefault(key, {})
        if not isinstance(tree, dict):
            break
    if not isinstance(tree, dict) or tree.setdefault(keys[-1], tensor) is not tensor:
        raise DamagedFileError(f"{tensor.name} has the same place in the tree as another array")


def _unwrap_variables(tree: dict[str, Tree]) -> dict[str, Tree]:
    """Drops the variable in which Flax NNX wraps each array, so that `kernel.value` becomes `kernel`."""
    inner = {key: _unwrap_variables(node) if isinstance(node, dict) else node for key, node in tree.items()}
    return {key: node["value"] if _is_variable(node) else node for key, node in inner.items()}


def _is_variable(node: Tree) -> bool:
    return isinstance(node, dict) and len(node) == 1 and isinstance(node.get("value"), Tensor)


def _name(folder: str) -> str:
    return os.path.basename(fs.absolute(folder))


def _damage(folder: str, error: DamagedFileError) -> Defect:
    return structs.replace(defect_from_error(fs.absolute(folder), error), paths=(folder,))
