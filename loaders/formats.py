"""Recognises a file by its content, and hands it to its format's module."""

import os
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from msgspec import Struct

from tfdebug.loaders import fs, limits
from tfdebug.loaders.checkpoint import Checkpoint, DamagedFileError, Defect, Flaw, StoredFile
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.sources import File, UnreadableDataError, read_bytes

HEAD_BYTES = 1024
_RANK_IN_NAME = re.compile(r"(?<!lora[_-])(?<![a-z])rank[_-]?[0-9]+")


class Probe:
    """What a file shows of its format."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.name = os.path.basename(file.path).lower()
        self.head = read_bytes(file, 0, min(file.size, HEAD_BYTES))

    def holds_at(self, offset: int, magic: bytes) -> bool:
        return 0 <= offset <= self.file.size - len(magic) and read_bytes(self.file, offset, len(magic)) == magic

    def zip_holds(self, *endings: str) -> bool:
        """If the directory is lost, the first member's name has to do."""
        if not self.head.startswith(b"PK"):
            return False
        from tfdebug.loaders.zips import read_archive

        try:
            return any(name.endswith(endings) for name in read_archive(self.file, 0, self.file.size))
        except DamagedFileError:
            first_name = self.head[30:][: int.from_bytes(self.head[26:28], "little")]
            return first_name.decode("latin-1").endswith(endings)


class Format(Struct, frozen=True):
    name: str
    loader: str
    """`module:function` within this package, imported on first use. It takes a `File`."""
    suffixes: tuple[str, ...]
    """A file with one of these that no format recognises is damaged, where any other is just not ours."""
    recognises: Callable[[Probe], object]


def _is_safetensors(probe: Probe) -> bool:
    """It has no magic number: only a plausible length, followed by the start of a JSON object."""
    length = int.from_bytes(probe.head[:8], "little")
    return 2 <= length <= limits.MAX_HEADER_BYTES and bool(re.match(rb'\s*\{\s*["}]', probe.head[8:]))


def _is_torch(probe: Probe) -> bool:
    is_pickle = re.match(rb"\x80[\x02-\x05]", probe.head) and not probe.name.endswith(".msgpack")
    return probe.zip_holds("data.pkl") or bool(is_pickle) or probe.head.startswith(b"L119547037146038801333356L")


def _is_hdf5(probe: Probe) -> bool:
    """The signature follows a user block, if there is one."""
    return any(probe.holds_at(offset, b"\x89HDF\r\n\x1a\n") for offset in (0, *(512 << step for step in range(12))))


def _is_onnx(probe: Probe) -> bool:
    """A protobuf that starts with a small IR version, and then one of a model's other fields."""
    return bool(re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", probe.head))


def _is_flax(probe: Probe) -> bool:
    """A small msgpack map whose first key is a word."""
    return bool(re.match(rb"([\x81-\x8f]|\xde..)([\xa1-\xbf]|\xd9.)[\w.]", probe.head, re.DOTALL))


def _is_tf_bundle(probe: Probe) -> bool:
    is_data = re.search(r"\.data-[0-9]{5}-of-[0-9]{5}$", probe.name)
    return bool(is_data) or probe.holds_at(probe.file.size - 8, bytes.fromhex("57fb808b247547db"))


def _is_part_of_dcp(probe: Probe) -> bool:
    """Only the name tells it from a torch save."""
    return bool(re.search(r"\.distcp$|^(__[0-9]+)?\.metadata$", probe.name))


FORMATS = (
    Format("torch distributed", "distributed.dcp:decline_part", (), _is_part_of_dcp),
    Format("safetensors", "safetensors:load", (".safetensors", ".sft"), _is_safetensors),
    Format("torch", "torch.containers:load", (".bin", ".pt", ".pth", ".ckpt", ".pth.tar"), _is_torch),
    Format("keras", "keras:load_archive", (".keras",), lambda p: p.zip_holds("model.weights.h5", "model.weights.npz")),
    Format("keras", "keras:load_sharded", (".weights.json",), lambda p: p.name.endswith(".weights.json")),
    Format("hdf5", "hdf5:load", (".weights.h5", ".h5", ".hdf5"), _is_hdf5),
    Format("npz", "numpy:load_npz", (".npz",), lambda probe: probe.zip_holds(".npy")),
    Format("npy", "numpy:load_npy", (".npy",), lambda probe: probe.head.startswith(b"\x93NUMPY")),
    Format("gguf", "gguf:load", (".gguf",), lambda probe: probe.head.startswith(b"GGUF")),
    Format("tar", "torch.containers:decline_tar", (), lambda probe: probe.head[257:262] == b"ustar"),
    Format("gzip", "declined:gzip", (), lambda probe: probe.head.startswith(b"\x1f\x8b\x08")),
    Format("torch.export", "declined:export", (), lambda p: p.zip_holds("archive_format", "exported_program.json")),
    Format("zip", "declined:archive", (), lambda probe: probe.zip_holds(*SUFFIXES)),
    Format("tensorflow", "tensorflow:decline", (), _is_tf_bundle),
    Format("flax", "flax:load", (".msgpack",), _is_flax),
    Format("onnx", "onnx:load", (".onnx",), _is_onnx),
)
"""In the order in which frameworks prefer them, which also puts the weakest signatures last."""

SUFFIXES: tuple[str, ...] = tuple(suffix for format in FORMATS for suffix in format.suffixes)


def loader_named(name: str) -> Callable[..., Checkpoint]:
    module, _, function = name.partition(":")
    loader: Callable[..., Checkpoint] = getattr(import_module(f"tfdebug.loaders.{module}"), function)
    return loader


def load_file(path: str) -> Checkpoint:
    probe = Probe(file := fs.file(path))
    recognised = next((format for format in FORMATS if format.recognises(probe)), None)
    format = recognised or next((format for format in FORMATS if probe.name.endswith(format.suffixes)), None)
    if format is None:
        raise TfdebugError(f"{path}: not a format of tensors that tfdebug reads")
    try:
        if not recognised:
            refuse_stand_in(probe.head)
        checkpoint = loader_named(format.loader)(file)
    except DamagedFileError as error:
        checkpoint = Checkpoint(defects=[damage(path, error)])
    except UnreadableDataError as error:
        checkpoint = Checkpoint(defects=[damage(path, DamagedFileError(error.detail))])
    checkpoint.is_partition |= bool(_RANK_IN_NAME.search("/".join(Path(path).parts[-2:])))
    checkpoint.files.insert(0, StoredFile(file, format.name))
    return checkpoint


def load_part(path: str, load: Callable[[str], Checkpoint] = load_file) -> Checkpoint:
    """A shard or a rank's save, whose failure leaves the others to be checked."""
    try:
        return load(path)
    except TfdebugError as error:
        return Checkpoint(defects=[Defect(Flaw.UNREADABLE, (path,), str(error))])


def damage(path: str, error: DamagedFileError) -> Defect:
    state = {Flaw.TRUNCATED: "is truncated", Flaw.MALFORMED: "is damaged"}.get(error.flaw, "is a stand-in")
    return Defect(error.flaw, (path,), f"{os.path.basename(path)} {state}: {error}")


def refuse_stand_in(head: bytes, *, expects_text: bool = False) -> None:
    """Names what a failed download or save commonly leaves in a checkpoint's place."""
    if not head:
        raise DamagedFileError("it is empty (0 bytes)", Flaw.TRUNCATED)
    if head.startswith(b"version https://git-lfs"):
        size = re.search(rb"^size (\d{1,18})", head, re.MULTILINE)
        raise DamagedFileError(
            f"it is a Git LFS pointer{f' to {int(size[1]):,} bytes' if size else ''}", Flaw.LFS_POINTER
        )
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|error)", head, re.IGNORECASE):
        raise DamagedFileError("it is an HTML or XML page, as a server sends with an error", Flaw.WEB_PAGE)
    if not expects_text and re.match(rb"[\t\n\r -~]{9,}\Z", head):
        raise DamagedFileError(f"it is text, starting {head[:60].decode()!r}", Flaw.WEB_PAGE)
    if not any(head):
        raise DamagedFileError("it starts with zeros, like a file that was allocated and never written")
