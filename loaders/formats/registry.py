"""Recognises a file by its content, and hands it to its format's module."""

import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from msgspec import Struct

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError, bytes_are_unlisted
from tfdebug.loaders.formats.probe import Probe, defect_from_error, reject_dangling_link, reject_placeholder_file
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.archives import is_tar
from tfdebug.loaders.io.file_names import ranks_in
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect, StoredFile


class Format(Struct, frozen=True):
    """A file format: how to recognise it, and what loads it."""

    name: str
    loader: str
    """The loader, as `module:function` within this package. It is imported on first use, and takes a `File`."""
    suffixes: tuple[str, ...]
    """Its usual suffixes. If no format recognises such a file it is damaged, where any other is just not ours."""
    recognises: Callable[[Probe], object]


def _is_safetensors(probe: Probe) -> bool:
    """Looks for a plausible length and then the start of a JSON object, since there is no magic number."""
    length = int.from_bytes(probe.head[:8], "little")
    return 2 <= length <= limits.MAX_HEADER_BYTES and bool(re.match(rb'\s*\{\s*["}]', probe.head[8:]))


def _is_torch(probe: Probe) -> bool:
    is_pickle = re.match(rb"\x80[\x02-\x05]", probe.head) and not probe.name.endswith(".msgpack")
    return probe.zip_holds("data.pkl") or bool(is_pickle) or probe.head.startswith(b"L119547037146038801333356L")


def _is_hdf5(probe: Probe) -> bool:
    """Looks for the signature at the start, or after a user block."""
    return any(probe.holds_at(offset, b"\x89HDF\r\n\x1a\n") for offset in (0, *(512 << step for step in range(12))))


def _is_onnx(probe: Probe) -> bool:
    """Looks for a protobuf that starts with a small IR version, and then one of a model's other fields."""
    return bool(re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", probe.head))


def _is_flax(probe: Probe) -> bool:
    """Looks for a small msgpack map whose first key is a word."""
    return bool(re.match(rb"([\x81-\x8f]|\xde..)([\xa1-\xbf]|\xd9.)[\w.]", probe.head, re.DOTALL))


def _is_tf_bundle(probe: Probe) -> bool:
    is_data = re.search(r"\.data-[0-9]{5}-of-[0-9]{5}$", probe.name)
    return bool(is_data) or probe.holds_at(probe.file.size - 8, bytes.fromhex("57fb808b247547db"))


def _is_part_of_dcp(probe: Probe) -> bool:
    """Goes by the name, since nothing else tells such a file from one of `torch.save`."""
    return bool(re.search(r"\.distcp$|^(__[0-9]+)?\.metadata$", probe.name))


def _is_zip_of_files(probe: Probe) -> bool:
    """Looks for a zip around files of weights, which may also hold what would make it pass for another format."""
    own_members = ("/data.pkl", "model.weights.h5", "archive_format", "exported_program.json")
    if probe.name.endswith(".npz") or probe.zip_holds(*own_members):
        return False
    return probe.zip_holds(".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".distcp", ".onnx")


def _is_otherwise_compressed(probe: Probe) -> bool:
    """Looks for bzip2, xz, Zstandard and 7-Zip."""
    return bool(re.match(rb"BZh[1-9]1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf\x27\x1c", probe.head))


FORMATS = (
    Format("torch distributed", "unsupported:reject_dcp_part", (), _is_part_of_dcp),
    Format("tar", "unsupported:reject_archive", (), lambda probe: is_tar(probe.head)),
    Format("zip", "unsupported:reject_archive", (), _is_zip_of_files),
    Format("safetensors", "safetensors:load", (".safetensors", ".sft"), _is_safetensors),
    Format("torch", "torch.load:load", (".bin", ".pt", ".pth", ".ckpt", ".pth.tar"), _is_torch),
    Format(
        "keras", "keras.load:load_archive", (".keras",), lambda p: p.zip_holds("model.weights.h5", "model.weights.npz")
    ),
    Format("keras", "keras.load:load_sharded", (".weights.json",), lambda p: p.name.endswith(".weights.json")),
    Format("hdf5", "hdf5.load:load", (".weights.h5", ".h5", ".hdf5"), _is_hdf5),
    Format("npz", "numpy:load_npz", (".npz",), lambda probe: probe.zip_holds(".npy")),
    Format("npy", "numpy:load_npy", (".npy",), lambda probe: probe.head.startswith(b"\x93NUMPY")),
    Format("gguf", "gguf.load:load", (".gguf",), lambda probe: probe.head.startswith(b"GGUF")),
    Format("gzip", "unsupported:reject_archive", (), lambda probe: probe.head.startswith(b"\x1f\x8b\x08")),
    Format("compressed", "unsupported:reject_compressed", (), _is_otherwise_compressed),
    Format("tflite", "unsupported:reject_tflite", (), lambda probe: probe.head[4:8] == b"TFL3"),
    Format(
        "torch.export",
        "unsupported:reject_torch_export",
        (),
        lambda p: p.zip_holds("archive_format", "exported_program.json"),
    ),
    Format("tensorflow", "unsupported:reject_tensorflow", (), _is_tf_bundle),
    Format("flax", "flax:load", (".msgpack",), _is_flax),
    Format("onnx", "onnx.load:load", (".onnx",), _is_onnx),
)
"""The file formats, in the order in which frameworks prefer them, which also puts the weakest signatures last."""

SUFFIXES: tuple[str, ...] = tuple(suffix for format in FORMATS for suffix in format.suffixes)
ARCHIVE_SUFFIXES = (".nemo", ".zip", ".tar", ".tar.gz", ".tgz", *(f"{suffix}.gz" for suffix in SUFFIXES))


def loader_named(name: str) -> Callable[..., Checkpoint]:
    """Imports the loader that a format names."""
    module, _, function = name.partition(":")
    loader: Callable[..., Checkpoint] = getattr(import_module(f"tfdebug.loaders.formats.{module}"), function)
    return loader


def recognise(probe: Probe) -> Format | None:
    """Returns the format that a file's content shows, if any."""
    return next((format for format in FORMATS if format.recognises(probe)), None)


def archive_kind(probe: Probe) -> str | None:
    """Returns `tar`, `gzip` or `zip` if a file is an archive, and `damaged` if only its name says that it is one."""
    if format := recognise(probe):
        return format.name if format.name in ("tar", "gzip", "zip") else None
    if probe.head.startswith(b"PK\x03\x04") and not probe.name.endswith(SUFFIXES):
        return "zip"
    return "damaged" if probe.name.endswith(ARCHIVE_SUFFIXES) and not probe.name.endswith(SUFFIXES) else None


def load_file(path: str) -> Checkpoint:
    """Loads one file by its format. Damage becomes a defect of the result, and an unknown format raises."""
    file = fs.file(path)
    try:
        return load_probed(Probe(file))
    except UnreadableDataError as error:  # a compressed member of an archive
        defect = defect_from_error(path, DamagedFileError(error.detail))
        return Checkpoint(defects=[defect], files=[StoredFile(file, "unknown")])


def load_probed(probe: Probe) -> Checkpoint:
    """Does the same for a file that is already open."""
    file, path = probe.file, probe.file.path
    recognised = recognise(probe)
    format = recognised or next((format for format in FORMATS if probe.name.endswith(format.suffixes)), None)
    if format is None:
        raise TfdebugError(f"{path}: not a tensor format that tfdebug reads")
    try:
        if not recognised:
            reject_placeholder_file(probe.head)
        checkpoint = loader_named(format.loader)(file)
    except DamagedFileError as error:
        checkpoint = Checkpoint(defects=[defect_from_error(path, error)])
    except UnreadableDataError as error:
        checkpoint = Checkpoint(defects=[defect_from_error(path, DamagedFileError(error.detail))])
    if not checkpoint.is_damaged and (unlisted := probe.unlisted_zip_bytes()):
        hidden = DamagedFileError(f"{bytes_are_unlisted(unlisted, 'its zip directory')}, so a member may be hidden")
        checkpoint.defects.append(defect_from_error(path, hidden))
    probe.forget()
    checkpoint.is_partition |= bool(ranks_in("/".join(Path(path).parts[-2:])))
    checkpoint.files.insert(0, StoredFile(file, format.name))
    return checkpoint


def load_part(path: str, load: Callable[[str], Checkpoint] = load_file) -> Checkpoint:
    """Loads a shard or one rank's file. Any failure becomes a defect, so that the others are still checked."""
    try:
        reject_dangling_link(path)
        return load(path)
    except DamagedFileError as error:
        return Checkpoint(defects=[defect_from_error(path, error)])
    except TfdebugError as error:
        return Checkpoint(defects=[Defect(DefectKind.UNREADABLE, (path,), str(error))])


class FolderFormat(Struct, frozen=True):
    """A format whose unit is a folder, known by the names in it."""

    loader: str
    """The loader, named as in `Format`. It takes the folder's path, and lists in `Checkpoint.files` all it read."""
    marker: str
    """A regular expression that one of the names matches."""
    owns_every_file: bool = False
    """Whether all that lies below the folder is the format's, so that there are no side files to look for."""
    is_loose: bool = False
    """Whether its files are each whole, and may as well be unrelated ones that lie in any folder."""
    needs_real_files: bool = False
    """Whether a library reads it by its paths, so that it cannot lie in an archive."""


FOLDER_FORMATS = (
    FolderFormat("distributed.dcp:load", r"(__[0-9]+)?\.metadata|.*\.distcp"),
    FolderFormat("distributed.deepspeed:load", r"latest|.*_(optim|model)_states\.pt"),
    FolderFormat("distributed.megatron:load", r"latest_checkpointed_iteration\.txt|mp_rank_[0-9_]+"),
    FolderFormat(
        "distributed.rank_files:load",
        r"consolidated\.(?!00)[0-9]{2}\.pth|model_world_size_[0-9]{1,6}_rank_[0-9]{1,6}\.pt",
    ),
    FolderFormat(
        "orbax.load:load",
        r"_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt",
        owns_every_file=True,
        needs_real_files=True,
    ),
    FolderFormat("distributed.deepspeed:load", r"latest_universal"),
    FolderFormat("distributed.accelerate:load", r"pytorch_model_fsdp_0"),
    FolderFormat(
        "distributed.safetensors_chunks:load", r"shard-[0-9]{1,6}-model-[0-9]{1,6}-of-[0-9]{1,6}\.safetensors"
    ),
    FolderFormat("numpy:load_folder", r".*\.npy", is_loose=True),
    FolderFormat("unsupported:reject_tensorflow_folder", r"saved_model\.pb|.*\.data-[0-9]{5}-of-[0-9]{5}"),
)
"""The folder formats, which are tried in order in a folder without a set of weights under a well-known name."""
