"""Recognises a file by its content, and hands it to its format's module."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from tfdebug.loaders import safetensors
from tfdebug.loaders.checkpoint import Checkpoint, DamagedFileError, Defect, Flaw, StoredFile
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.sources import LocalFile, read_bytes

HEAD_BYTES = 1024
_RANK_IN_NAME = re.compile(r"(?<!lora[_-])(?<![a-z])rank[_-]?[0-9]+")


class Format(Struct, frozen=True):
    name: str
    suffixes: tuple[str, ...]
    """A file with one of these that no format recognises is damaged, where any other is just not ours."""
    recognises: Callable[[bytes], bool]
    load: Callable[[LocalFile], Checkpoint]


FORMATS = (Format("safetensors", (".safetensors", ".sft"), safetensors.recognises, safetensors.load),)
"""In the order in which frameworks prefer them."""

SUFFIXES = tuple(suffix for format in FORMATS for suffix in format.suffixes)


def load_file(path: str) -> Checkpoint:
    file = LocalFile.at(path)
    head = read_bytes(file, 0, min(file.size, HEAD_BYTES))
    recognised = next((format for format in FORMATS if format.recognises(head)), None)
    format = recognised or next((format for format in FORMATS if path.lower().endswith(format.suffixes)), None)
    if format is None:
        raise TfdebugError(f"{path}: not a format that tfdebug reads ({', '.join(f.name for f in FORMATS)})")
    try:
        if not recognised:
            refuse_stand_in(head)
        checkpoint = format.load(file)
    except DamagedFileError as error:
        checkpoint = Checkpoint(defects=[damage(path, error)])
    checkpoint.is_partition |= bool(_RANK_IN_NAME.search("/".join(Path(path).parts[-2:])))
    checkpoint.files.insert(0, StoredFile(file, format.name))
    return checkpoint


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
