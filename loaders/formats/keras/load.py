"""Loads Keras 3's wrappings of HDF5: the .keras zip, and shards with a .weights.json."""

import json
import os
import re
from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats.hdf5.keras_names import Contents, build_checkpoint, optimizer_config
from tfdebug.loaders.formats.hdf5.load import read_contents
from tfdebug.loaders.formats.json_files import read_json_object
from tfdebug.loaders.formats.probe import Probe, defect_from_error, reject_placeholder_file
from tfdebug.loaders.io import fs, zip_archive
from tfdebug.loaders.io.scratch import Seekable
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect, StoredFile

_WEIGHTS = "model.weights.h5"


class _Config(Struct):
    name: str = ""
    layers: list["_Layer"] = []


class _Layer(Struct):
    """As much of config.json as names the layers."""

    class_name: str = ""
    config: _Config = msgspec.field(default_factory=_Config)


def load_archive(file: File) -> Checkpoint:
    members = zip_archive.read_archive(file, 0, file.size)
    found = sorted((name for name in members if os.path.basename(name) == _WEIGHTS), key=len)
    if not found:
        if any(name.endswith("model.weights.npz") for name in members):
            raise TfdebugError(f"{file.path}: its weights are pickles within an npz; save it with weights_format='h5'")
        raise DamagedFileError(f"it is a zip without a {_WEIGHTS}")
    weights = members[found[0]]
    source = Seekable(weights.source, weights.size) if weights.source.sequential else weights.source
    contents = read_contents(source, weights.offset, weights.size)
    model = None
    if config := members.get(weights.name.removesuffix(_WEIGHTS) + "config.json"):
        try:
            model = json.loads(zip_archive.read_member(config, limits.MAX_CONFIG_BYTES))
            _name_layers(contents, msgspec.convert(model, _Layer), prefix="")
        except msgspec.ValidationError:
            pass  # a model of the user's own class has whatever config it likes
        except (ValueError, RecursionError) as error:
            contents.defects.append(
                defect_from_error(file.path, DamagedFileError(f"its config.json is not valid JSON ({error})"))
            )
    checkpoint = build_checkpoint(contents, file.path)
    checkpoint.optimizer_config = optimizer_config(model) or checkpoint.optimizer_config
    checkpoint.checksums = [member.checksum for member in members.values()]
    return checkpoint


def _name_layers(contents: Contents, model: _Layer, prefix: str) -> None:
    """Supplies the names that early versions of Keras leave out of the weights."""
    seen = Counter[str]()
    for layer in model.config.layers:
        kind = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer.class_name).lower()
        path = f"{prefix}layers/{kind}" + (f"_{seen[kind]}" if seen[kind] else "")
        seen[kind] += 1
        if (attributes := contents.groups.get(f"{path}/vars")) is not None:
            attributes.setdefault("name", [layer.config.name])
        _name_layers(contents, layer, f"{path}/")


def load_sharded(index: File) -> Checkpoint:
    folder, index_name = os.path.split(index.path)
    shards_of = _read_weight_map(index.path)
    whole = Contents()
    files = []
    for shard in sorted({shard for shards in shards_of.values() for shard in shards}):
        path = os.path.join(folder, shard)
        if not shard.isprintable() or shard in ("", ".", "..") or re.search(r"[/\\]", shard):
            detail = f"{index_name} names a shard outside its folder, {shard!r}, which was not read"
            whole.defects.append(Defect(DefectKind.BAD_SHARD_NAME, (index.path,), detail))
        elif not fs.exists(path):
            whole.defects.append(
                Defect(DefectKind.MISSING_SHARD, (path,), f"{shard}, which {index_name} lists, is missing")
            )
        else:
            try:
                file = fs.file(path)
                files.append(StoredFile(file, "hdf5"))
                _add_shard(whole, file)
            except DamagedFileError as error:
                whole.defects.append(defect_from_error(path, error))
            except TfdebugError as error:
                whole.defects.append(Defect(DefectKind.UNREADABLE, (path,), str(error)))
    if not whole.defects:
        held = {(key.rpartition("/")[0], os.path.basename(tensor.path)) for key, tensor in whole.tensors.items()}
        if lacking := sorted({(group, shard) for group, shards in shards_of.items() for shard in shards} - held):
            group, shard = lacking[0]
            detail = f"{index_name} places {group} in {shard}, which does not hold it"
            whole.defects.append(Defect(DefectKind.STALE_INDEX, (index.path,), detail))
    checkpoint = build_checkpoint(whole, index.path)
    checkpoint.files = files
    return checkpoint


def _read_weight_map(path: str) -> dict[str, list[str]]:
    """Returns, for each group of variables, the shards that hold them."""
    weight_map: Any = read_json_object(path).get("weight_map")
    try:
        listed = msgspec.convert(weight_map, dict[str, str | list[str]])
    except (msgspec.ValidationError, UnicodeError):
        listed = {}
    if not any(listed.values()):
        raise DamagedFileError("it has no weight_map from layers to file names")
    return {group.strip("/"): [shards] if isinstance(shards, str) else shards for group, shards in listed.items()}


def _add_shard(whole: Contents, file: File) -> None:
    try:
        shard = read_contents(file, 0, file.size)
    except DamagedFileError:
        reject_placeholder_file(Probe(file).head)
        raise
    if twice := sorted(whole.tensors.keys() & shard.tensors.keys()):
        files = (whole.tensors[twice[0]].path, file.path)
        detail = f"{twice[0]} is in both {' and '.join(map(os.path.basename, files))}"
        whole.defects.append(Defect(DefectKind.STALE_INDEX, files, detail, tuple(twice)))
    whole.tensors |= {key: tensor for key, tensor in shard.tensors.items() if key not in whole.tensors}
    whole.defects += shard.defects
    for group, attributes in shard.groups.items():
        whole.groups.setdefault(group, {}).update(attributes)
