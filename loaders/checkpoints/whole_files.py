"""Checks that a config, a tokenizer or another file without tensors is whole."""

import os
import re

from tfdebug.loaders.checkpoints.file_kinds import names_loaded_json
from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE
from tfdebug.loaders.errors import DamagedFileError, DefectKind
from tfdebug.loaders.formats.json_files import check_json, read_small_file
from tfdebug.loaders.formats.probe import Probe, reject_placeholder_file
from tfdebug.loaders.io.sources import File, read_bytes

_MAX_PARSED_STATE_BYTES = 2**20
"""The size up to which the Trainer's state is parsed. Each repeats the whole log, so all would take quadratic time."""

_SENTENCEPIECE = re.compile(rb"\n.\n.", re.DOTALL)
_NORMALIZER_FIELD = 3


def check_whole(file: File) -> None:
    """Raises `DamagedFileError` if the file is a stand-in, or is cut short. A cut list of words cannot be told."""
    probe = Probe(file)
    if probe.head or probe.name != "merges.txt":  # a tokenizer of single bytes has no merges
        reject_placeholder_file(probe.head, expects_text=True)
    if os.path.basename(file.path) == TRAINER_STATE and file.size > _MAX_PARSED_STATE_BYTES:
        _check_last_brace(file)
    elif probe.name.endswith(".json"):
        data = read_small_file(file.path)
        if names_loaded_json(probe.name) or not _has_balanced_brackets(data):
            check_json(data)
    elif probe.name.endswith(".model") and _SENTENCEPIECE.match(probe.head):
        _check_sentencepiece(read_small_file(file.path))


def _has_balanced_brackets(data: bytes) -> bool:
    """Whether a text closes all that it opens, and has no zeroed block. That shows a dialect of JSON to be whole."""
    counts = [data.count(byte) for byte in b"{}[]\0"]
    is_closed = data.rstrip().endswith((b"}", b"]", b")"))
    return is_closed and counts[0] == counts[1] and counts[2] == counts[3] and not counts[4]


def _check_last_brace(file: File) -> None:
    tail = read_bytes(file, file.size - 64, 64).replace(b"\0", b"").rstrip()
    if not tail.endswith(b"}") or tail.endswith(b" }"):  # an indented brace closes one of the log's rows
        raise DamagedFileError("it ends before its last brace", DefectKind.TRUNCATED)


def _check_sentencepiece(data: bytes) -> None:
    """Steps over the protobuf's fields, which all have a length. The normalizer's settings follow the pieces."""
    position = field = 0
    while position + 1 < len(data):
        field, length, shift = data[position] >> 3, 0, 0
        position += 1
        while data[position] & 0x80 and position + 1 < len(data):
            length, shift, position = length | (data[position] & 0x7F) << shift, shift + 7, position + 1
        position += 1 + (length | data[position] << shift)
    if position != len(data) or field < _NORMALIZER_FIELD:
        raise DamagedFileError("its SentencePiece model is cut off", DefectKind.TRUNCATED)
