"""Loads whatever the user names as a `Checkpoint`: a file, a folder, an archive, a URL or arrays in memory."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice

from msgspec import structs

from tfdebug.loaders import limits
from tfdebug.loaders.checkpoints import file_kinds, folders
from tfdebug.loaders.checkpoints.configs import ADAPTER_CONFIG, MODEL_CONFIG, PIPELINE_INDEX, attach_config
from tfdebug.loaders.checkpoints.folders import WeightSet
from tfdebug.loaders.checkpoints.shards import (
    INDEX_NAME,
    SHARD_NUMBER,
    is_gguf_name,
    load_indexed,
    load_numbered,
    read_weight_map,
)
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats.json_files import read_json_object
from tfdebug.loaders.formats.probe import Probe, defect_from_error
from tfdebug.loaders.formats.quantized.config import may_be_quantized
from tfdebug.loaders.formats.registry import (
    ARCHIVE_SUFFIXES,
    archive_kind,
    load_file,
    load_part,
    load_probed,
    loader_named,
)
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.in_memory import load_arrays
from tfdebug.loaders.tensors.nested import apply_key, top_keys
from tfdebug.loaders.types import Weights, label_of

_MODEL_ARCHIVE = re.compile(r"[^.].*\.(nemo|(pt|pth|ckpt|safetensors)\.gz)|(best_)?model\.(tar|tar\.gz|tgz|zip)")
"""The archives whose names say that they hold a model. One is opened unasked, if its folder holds no other weights."""

_MODELS_BY_MARKER = {"pytorch_variables.pth": "policy.pth", "model_config.yaml": "model_weights.ckpt"}
"""The file that is the model among several, by a file that its library saves too: Stable-Baselines3's, and NeMo's."""

_NEMO_FOLDER = "model_weights"


def load_checkpoint(
    source: Weights, variant: str | None = None, key: str | None = None, *, headers_only: bool = False
) -> Checkpoint:
    """Describes the tensors of a source, with quantized weights in the place of their stored parts.

    `variant` picks among a folder's sets of weights, and `key` among a file's nested dicts. With `headers_only`,
    quantization scales are not checked.
    """
    return finish_loading(load_stored(source, variant, key), label_of(source), headers_only=headers_only)


def load_stored(source: Weights, variant: str | None = None, key: str | None = None) -> Checkpoint:
    """Describes the tensors as the files store them, before `finish_loading`."""
    checkpoint = load_arrays(source) if isinstance(source, Mapping) else _load_path(os.fspath(source), variant)
    if key is not None and not apply_key(checkpoint, key) and not checkpoint.is_damaged:
        raise TfdebugError(
            f"{label_of(source)}: no tensor lies under the key {key!r}; it has {', '.join(top_keys(checkpoint)[:12])}"
        )
    return checkpoint


def finish_loading(checkpoint: Checkpoint, label: str, *, headers_only: bool = False) -> Checkpoint:
    """Checks the limit on expansion, and puts quantized weights in the place of their parts."""
    _check_expansion(checkpoint, label)
    for component in checkpoint.components:
        component.follows_config &= not checkpoint.wrapper
    if may_be_quantized(checkpoint):
        from tfdebug.loaders.formats.quantized.replace import replace_quantized

        replace_quantized(checkpoint, check_scales=not headers_only)
    return checkpoint


def reject_optimizer_state(checkpoint: Checkpoint, label: str, wanted: str) -> None:
    """Raises if a file holds only an optimizer's state, whose tensors would pass for whatever is `wanted`."""
    if isinstance(checkpoint.tree, dict) and checkpoint.tree.keys() == {"state", "param_groups"}:
        raise TfdebugError(f"{label}: holds an optimizer's state, not {wanted}; try `tfdebug optimizer`")


def _check_expansion(checkpoint: Checkpoint, label: str) -> None:
    stored = sum(each.file.size for each in checkpoint.files)
    claimed = sum(tensor.nbytes for tensor in checkpoint.tensors + checkpoint.other_tensors if not tensor.unreadable)
    if checkpoint.files and claimed > limits.MAX_EXPANSION * stored + limits.EXPANSION_ALLOWANCE:
        raise TfdebugError(f"{label}: its {stored:,} bytes stand for {claimed:,}, past the limit on expansion")


def _load_path(path: str, variant: str | None, within: str = "") -> Checkpoint:
    """Loads a file, a folder or an archive. `within` is the archive on the way to it that is open already."""
    if probe := _archive_on(path, within):
        return _load_archive(probe, path, variant)
    if fs.is_folder(path):
        return _load_folder(path, variant)
    if variant is not None and fs.exists(path):
        raise _variant_of_file_error(path)
    folder, name = os.path.split(path)
    if INDEX_NAME.fullmatch(name):
        checkpoint = load_indexed(path)
    elif splits := _gguf_splits(path):
        checkpoint = load_numbered(splits)
    else:
        checkpoint = load_file(path)
        checkpoint.part_of = (folder or ".") if _is_shard(folder, name) else None
    return _with_config(checkpoint, folder, name)


def _variant_of_file_error(path: str) -> TfdebugError:
    return TfdebugError(f"{path}: --variant chooses among the weights of a folder, and this is a file")


def _with_config(checkpoint: Checkpoint, folder: str, name: str) -> Checkpoint:
    """Attaches the folder's config, which describes only the files that a framework would load with it."""
    found = folders.split_name(name)
    known = found is not None and found.stem in folders.KNOWN_STEMS
    is_adapter = found is not None and found.is_adapter
    attach_config(checkpoint, folder if known else None, is_adapter=is_adapter)
    return checkpoint


@contextmanager
def archive_as_folder(source: Weights) -> Iterator[None]:
    """Makes the archive that a source names a folder within the block, for code that looks before it loads."""
    if not isinstance(source, Mapping) and (probe := _archive_on(os.fspath(source))):
        from tfdebug.loaders.checkpoints import archives

        archive = archives.open_archive(probe)
        fs.mount(probe.file.path, archive)
    yield


def _archive_on(path: str, within: str = "") -> Probe | None:
    """Returns the first archive after `within` that a path names, or leads into as `model.tar/critic` does."""
    places = [path[: found.start()] for found in re.finditer(r"[/\\]", path)]
    places = [place for place in places if place.lower().endswith(ARCHIVE_SUFFIXES)]
    for place in (place for place in (*places, path) if len(place) > len(within)):
        with suppress(TfdebugError):  # loading it as a file gives the same error, or a finding
            if fs.holder_of(place).is_file(place) and archive_kind(probe := Probe(fs.file(place))):
                return probe
        fs.unmount(place)  # it was an archive when it was last opened, if ever
    return None


def _load_archive(probe: Probe, path: str, variant: str | None, *, is_named: bool = True) -> Checkpoint:
    """Loads `path`, which is the probed archive or lies in it."""
    from tfdebug.loaders.checkpoints import archives

    archive, root = archives.open_archive(probe), probe.file.path
    is_one_file = fs.normal(path) == fs.normal(root) and archive.listing.is_one_file and archive.listing.members
    if not (is_one_file and is_named):  # as a folder, it would have the files beside it scanned too
        fs.mount(root, archive)
    if not is_one_file:
        return archives.load_from(archive, lambda: _load_path(path, variant, within=root))
    if variant is not None:
        raise _variant_of_file_error(path)
    (name,) = archive.listing.members
    checkpoint = archives.load_from(archive, lambda: load_probed(Probe(archive.file(os.path.join(root, name)))))
    return _with_config(checkpoint, os.path.dirname(root), name)


def _gguf_splits(path: str) -> list[str]:
    """Returns all splits of a GGUF model if `path` is its first.

    llama.cpp is given the first split too, and finds the others by their names.
    """
    folder, name = os.path.split(path)
    found = SHARD_NUMBER.search(name)
    is_first_of_several = found and int(found["number"]) == 1 and int(found["total"]) > 1
    if not is_first_of_several or not is_gguf_name(name):
        return []
    sets = (each.files for each in folders.find_weight_sets(folder))
    return next((files for files in sets if os.path.join(folder, name) in files), [])


def _is_shard(folder: str, name: str) -> bool:
    if numbered := SHARD_NUMBER.search(name):
        return int(numbered["total"]) > 1
    with suppress(TfdebugError, DamagedFileError):
        for sibling in filter(INDEX_NAME.fullmatch, list_folder(folder)):
            shards = set(read_weight_map(os.path.join(folder, sibling)).values())
            if name in shards and len(shards) > 1:
                return True
    return False


def _load_folder(folder: str, variant: str | None) -> Checkpoint:
    if fs.is_file(os.path.join(folder, PIPELINE_INDEX)):
        return _load_pipeline(folder, variant)
    sets = folders.find_weight_sets(folder)
    if variant is None and (format := folders.find_folder_format(folder, sets)):
        if format.needs_real_files and fs.mount_of(folder):
            raise TfdebugError(f"{folder}: this kind of checkpoint is not read within an archive; unpack it")
        try:
            checkpoint = loader_named(format.loader)(folder)
        except DamagedFileError as error:
            checkpoint = Checkpoint(defects=[defect_from_error(fs.normal(folder), error)])
        attach_config(checkpoint, None if checkpoint.is_partition else folder, is_adapter=False)
        return checkpoint
    is_bookkeeping = variant is None and all(file_kinds.names_bookkeeping(found.label) for found in sets)
    if (is_bookkeeping or not sets) and (probe := _model_archive_in(folder)):
        return _load_archive(probe, probe.file.path, variant, is_named=False)
    if sets and not (is_bookkeeping and _hint_at_subfolders(folder)):
        chosen = _marked_model(folder, sets) if variant is None else None
        return _load_set(folder, sets, chosen or folders.choose_weight_set(folder, sets, variant))
    if snapshot := _current_snapshot(folder):
        return _load_folder(snapshot, variant)
    inner = list(islice(_subfolders_with_weights(folder), 2))
    if len(inner) == 1 and (fs.mount_of(folder) or os.path.basename(inner[0]) == _NEMO_FOLDER):
        return _load_folder(inner[0], variant)
    raise TfdebugError(f"{folder}: holds no weights{_hint_at_subfolders(folder) or _hint_at_files(folder)}")


def _model_archive_in(folder: str) -> Probe | None:
    """Returns the folder's archive of a model, if it has just one."""
    names = [name for name in list_folder(folder) if _MODEL_ARCHIVE.fullmatch(name)]
    names = [name for name in names if not file_kinds.names_bookkeeping(name)]
    return _archive_on(os.path.join(folder, names[0]), within=folder) if len(names) == 1 else None


def _marked_model(folder: str, sets: list[WeightSet]) -> WeightSet | None:
    """Returns the set that the library which wrote the folder takes for the model, if it has no well-known name."""
    if any(found.stem in folders.KNOWN_STEMS for found in sets):
        return None
    labels = {_MODELS_BY_MARKER.get(name) for name in list_folder(folder)}
    return next((found for found in sets if found.label in labels), None)


def load_weight_set(found: WeightSet) -> Checkpoint:
    """Loads one file or one set of shards, without the config beside it."""
    if found.index and fs.exists(found.index):
        return load_indexed(found.index, found.files)
    if found.sharded and not found.index:
        return load_numbered(found.files)
    return load_file(found.paths[0]) if fs.exists(found.paths[0]) else load_part(found.paths[0])


def _load_set(folder: str, sets: list[WeightSet], chosen: WeightSet) -> Checkpoint:
    if not chosen.sharded and (probe := _archive_on(chosen.paths[0], within=folder)):  # a `.pth.tar` may be a real tar
        return _load_archive(probe, probe.file.path, None, is_named=False)
    checkpoint = load_weight_set(chosen)
    checkpoint.passed_over += [found.paths[0] for found in sets if found is not chosen]
    only_adapter_config = {MODEL_CONFIG, ADAPTER_CONFIG} & set(list_folder(folder)) == {ADAPTER_CONFIG}
    is_adapter = chosen.is_adapter or (only_adapter_config and len(sets) == 1)
    attach_config(checkpoint, folder, is_adapter=is_adapter)
    return checkpoint


def _load_pipeline(folder: str, variant: str | None) -> Checkpoint:
    """Loads a diffusers pipeline. Each component's tensors are named `component/tensor`."""
    pipeline = Checkpoint()
    index_path = os.path.join(folder, PIPELINE_INDEX)
    try:
        # An entry is a library and a class; both are null for a component that is left out.
        names = [name for name, entry in read_json_object(index_path).items() if isinstance(entry, list) and any(entry)]
    except DamagedFileError as error:
        pipeline.defects.append(defect_from_error(index_path, error))
        names = list_folder(folder)
    subfolders = {name for name in list_folder(folder) if fs.is_folder(os.path.join(folder, name))}
    parts = {name: folders.find_weight_sets(os.path.join(folder, name)) for name in sorted(subfolders & set(names))}
    if not any(parts.values()):
        raise TfdebugError(f"{folder}: no component of the pipeline holds weights")
    if variant is not None and not any(found.answers_to(variant) for sets in parts.values() for found in sets):
        raise TfdebugError(f"{folder}: no component has the variant {variant!r}")
    for name, sets in parts.items():
        subfolder = os.path.join(folder, name)
        if sets:
            has_variant = variant is not None and any(found.answers_to(variant) for found in sets)
            chosen = folders.choose_weight_set(subfolder, sets, variant if has_variant else None)
            _add_component(pipeline, _load_set(subfolder, sets, chosen), f"{name}/")
        elif fs.is_file(os.path.join(subfolder, MODEL_CONFIG)):
            detail = f"the pipeline's component {name} has a config and no weights that tfdebug reads"
            pipeline.defects.append(Defect(DefectKind.MISSING_SHARD, (subfolder,), detail))
    pipeline.passed_over += [found.paths[0] for found in folders.find_weight_sets(folder)]
    return pipeline


def _add_component(pipeline: Checkpoint, part: Checkpoint, prefix: str) -> None:
    pipeline.tensors += [structs.replace(tensor, name=prefix + tensor.name) for tensor in part.tensors]
    for others in (part.shadowed, part.other_tensors, part.other_weights):
        others[:] = [structs.replace(tensor, name=prefix + tensor.name) for tensor in others]
    part.defects = [
        structs.replace(
            defect, detail=f"in {prefix}, {defect.detail}", tensors=tuple(prefix + n for n in defect.tensors)
        )
        for defect in part.defects
    ]
    part.components[0].prefix = prefix
    pipeline.absorb(part)


def _current_snapshot(folder: str) -> str | None:
    """Returns the snapshot of the main branch, if the folder is a repository in the Hugging Face cache."""
    with suppress(OSError, UnicodeError), fs.open_binary(os.path.join(folder, "refs", "main")) as ref:
        commit = ref.read(100).decode("ascii").strip()
        if commit.isalnum() and fs.is_folder(snapshot := os.path.join(folder, "snapshots", commit)):
            return snapshot
    return None


def _hint_at_subfolders(folder: str) -> str:
    subfolder = next(_subfolders_with_weights(folder), None)
    return f"; name a folder that does, such as {subfolder}" if subfolder else ""


def _subfolders_with_weights(folder: str) -> Iterator[str]:
    for name in list_folder(folder)[:100]:
        with suppress(TfdebugError):  # as for a file, which cannot be listed
            subfolder = os.path.join(folder, name)
            if folders.find_weight_sets(subfolder) or folders.find_folder_format(subfolder, ()):
                yield subfolder


def _hint_at_files(folder: str) -> str:
    """Suggests a file that may hold weights. Too much else has these suffixes for it to be picked unasked."""
    endings = (".pkl", ".pickle", ".pt2", ".ptl", ".gz", ".nemo", ".zip", ".tar", ".tgz", ".tflite", "latest")
    names = [name for name in list_folder(folder) if name.endswith(endings)]
    return f" under a usual name; name the file, such as {os.path.join(folder, names[0])}" if names else ""
