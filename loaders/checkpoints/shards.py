"""Loads a model that is cut into shards: by an index that maps names to files, or by their numbering alone."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import structs

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats.json_files import read_json_object
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.formats.registry import load_part
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import leaves_folder
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect, StoredFile
from tfdebug.loaders.tensors.tensor import Tensor

SHARD_NUMBER = re.compile(r"-(?P<number>[0-9]{1,6})-of-(?P<total>[0-9]{1,6})(?![0-9])")
INDEX_NAME = re.compile(r"(?P<weights>.+)\.index(?:\.(?P<variant>[^.]+))?\.json")


def load_indexed(index_path: str, numbered: Sequence[str] = ()) -> Checkpoint:
    """Loads the shards that an index lists.

    `numbered` are the shards to fall back on if the index itself is damaged, or is that of another save.
    """
    index_file = StoredFile(fs.file(index_path), "shard index")
    try:
        weight_map = read_weight_map(index_path)
    except DamagedFileError as error:
        checkpoint = _load_numbered_instead(numbered, defect_from_error(index_path, error))
    else:
        checkpoint = _load_listed_shards(index_path, weight_map)
        if not checkpoint.files and _are_one_whole_set(numbered):
            checkpoint = _load_other_shards(index_path, weight_map, numbered) or checkpoint
        read = {stored.file.path for stored in checkpoint.files} | {p for d in checkpoint.defects for p in d.paths}
        checkpoint.passed_over += [path for path in numbered if path not in read]
    checkpoint.files.insert(0, index_file)
    return checkpoint


def _load_numbered_instead(paths: Sequence[str], defect: Defect) -> Checkpoint:
    """Loads shards by their numbering, in the place of an index that has this defect."""
    checkpoint = load_numbered(paths) if paths else Checkpoint()
    checkpoint.defects = [defect, *(each for each in checkpoint.defects if each.kind is not DefectKind.NO_INDEX)]
    return checkpoint


def _are_one_whole_set(paths: Sequence[str]) -> bool:
    totals = {int(found["total"]) for path in paths if (found := SHARD_NUMBER.search(os.path.basename(path)))}
    return totals == {len(paths)}


def _load_other_shards(index_path: str, weight_map: dict[str, str], paths: Sequence[str]) -> Checkpoint | None:
    """Loads the shards that lie beside an index, if it lists only others. That is how a copied index leaves them."""
    listed = set(weight_map.values())
    if any(map(leaves_folder, listed)) or not listed.isdisjoint(map(os.path.basename, paths)):
        return None
    detail = (
        f"{os.path.basename(index_path)} lists {min(listed)}, which is absent, and does not list any of the folder's "
        f"shards, such as {os.path.basename(paths[0])}"
    )
    checkpoint = _load_numbered_instead(paths, Defect(DefectKind.STALE_INDEX, (index_path,), detail))
    held = {tensor.name for tensor in checkpoint.tensors}
    lost = tuple(name for name in weight_map if name not in held)
    checkpoint.defects[0] = structs.replace(checkpoint.defects[0], tensors=lost)
    return checkpoint


def load_numbered(paths: Sequence[str]) -> Checkpoint:
    """Loads shards that have no index. All have the same total in their names."""
    present = [path for path in paths if fs.exists(path)]  # a link may lead nowhere
    checkpoint = _join(fs.for_each(load_part, present))
    folder, name = os.path.split(paths[0])
    numbers = {int(found["number"]) for path in present if (found := SHARD_NUMBER.search(os.path.basename(path)))}
    if (found := SHARD_NUMBER.search(name)) and (int(found["total"]) > 1 or not present):
        first = 0 if 0 in numbers else 1
        total = int(found["total"])
        last = total - 1 if first == 0 and total not in numbers else total
        head, tail, digits = name[: found.start("number")], name[found.end("number") :], len(found["number"])
        absent = [f"{head}{number:0{digits}}{tail}" for number in range(first, last + 1) if number not in numbers]
        if absent:
            checkpoint.defects.append(_missing(folder, absent, "judging by the other shards' numbers", ()))
        elif not is_gguf_name(name):  # which never has an index
            detail = f"{len(paths)} shards have no index; they were joined by their numbering"
            checkpoint.defects.append(Defect(DefectKind.NO_INDEX, tuple(paths), detail))
    return checkpoint


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def read_weight_map(index_path: str) -> dict[str, str]:
    """Returns the name of the shard for each tensor that an index lists."""
    weight_map = read_json_object(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise DamagedFileError("it has no weight_map from tensor names to file names")
    return weight_map


def _load_if_present(path: str) -> Checkpoint | None:
    return load_part(path) if fs.exists(path) else None


def _load_listed_shards(index_path: str, weight_map: dict[str, str]) -> Checkpoint:
    folder, index_name = os.path.split(index_path)
    listed: dict[str, list[str]] = defaultdict(list)
    for name, shard in weight_map.items():
        listed[shard].append(name)
    outside = [shard for shard in listed if leaves_folder(shard)]
    inside = sorted(listed.keys() - outside)
    found = fs.for_each(_load_if_present, (os.path.join(folder, shard) for shard in inside))
    shards = {shard: content for shard, content in zip(inside, found, strict=True) if content is not None}
    checkpoint = _join(shards.values(), {name: os.path.join(folder, shard) for name, shard in weight_map.items()})
    present = {tensor.name for tensor in checkpoint.tensors}

    if outside:
        detail = f"{index_name} names a shard outside its folder, {outside[0]!r}, which was not read"
        lost = tuple(name for shard in outside for name in listed[shard])
        checkpoint.defects.append(Defect(DefectKind.BAD_SHARD_NAME, (index_path,), detail, lost))
    if absent := [shard for shard in inside if shard not in shards]:
        if lost := tuple(name for shard in absent for name in listed[shard] if name not in present):
            checkpoint.defects.append(_missing(folder, absent, f"which {index_name} lists", lost))
        else:
            detail = f"{index_name} lists {absent[0]}, which is absent, but the other shards hold every tensor"
            checkpoint.defects.append(Defect(DefectKind.STALE_INDEX, (index_path,), detail))
    checkpoint.defects += _index_defects(index_path, weight_map, shards, checkpoint)
    return checkpoint


def _missing(folder: str, absent: Sequence[str], why: str, lost: tuple[str, ...]) -> Defect:
    shown = ", ".join(absent[:3]) + (f" and {len(absent) - 3:,} more shards" if len(absent) > 3 else "")
    detail = f"{shown}, {why}, {'is' if len(absent) == 1 else 'are'} missing"
    return Defect(DefectKind.MISSING_SHARD, tuple(os.path.join(folder, shard) for shard in absent), detail, lost)


def _join(shards: Iterable[Checkpoint], assigned: dict[str, str] | None = None) -> Checkpoint:
    """Joins shards into one checkpoint.

    Of a name that is stored twice, it keeps the copy in the file that `assigned` gives, or else the first.
    """
    whole = Checkpoint()
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        whole.absorb(shard)
        for tensor in shard.tensors:
            if (earlier := tensors.setdefault(tensor.name, tensor)) is not tensor:
                if assigned and assigned.get(tensor.name) == tensor.path:
                    tensors[tensor.name], tensor = tensor, earlier
                whole.shadowed.append(tensor)
        if len(tensors) > limits.MAX_TENSORS:
            raise TfdebugError(f"{shard.tensors[0].path}: past the limit of {limits.MAX_TENSORS:,} tensors per model")
    whole.tensors = list(tensors.values())
    return whole


def _index_defects(
    index_path: str, weight_map: dict[str, str], shards: dict[str, Checkpoint], whole: Checkpoint
) -> Iterator[Defect]:
    """Yields a defect for the tensors that are not where the index says, and one for those that it omits."""
    index_name = os.path.basename(index_path)
    stored_twice = {tensor.name for tensor in whole.shadowed}
    holder = {tensor.name: shard for shard, content in shards.items() for tensor in content.tensors}
    sound = {shard for shard, content in shards.items() if not content.defects}
    wrong = [
        name
        for name, shard in weight_map.items()
        if shard in sound and holder.get(name) != shard and name not in stored_twice
    ]
    if wrong:
        where = f"{holder[wrong[0]]} holds it" if wrong[0] in holder else "no shard holds it"
        detail = f"{index_name} places {wrong[0]} in {weight_map[wrong[0]]}, but {where}"
        yield Defect(DefectKind.STALE_INDEX, (index_path,), detail, tuple(wrong))
    if unlisted := [name for name in holder if name not in weight_map]:
        detail = f"{holder[unlisted[0]]} holds {unlisted[0]}, which {index_name} does not list"
        yield Defect(DefectKind.STALE_INDEX, (index_path,), detail, tuple(unlisted))
