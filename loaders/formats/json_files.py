"""Reads the small JSON and text files that formats keep beside their tensors."""

import json
from typing import Any, TypeVar

import msgspec

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats.probe import HEAD_BYTES, reject_placeholder_file
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import read_bytes
from tfdebug.loaders.io.text import decode_text

Decoded = TypeVar("Decoded")

_SYNTAX = msgspec.json.Decoder(msgspec.Raw)


def read_small_file(path: str) -> bytes:
    """Returns a file's bytes, if it is within the size limit for a config, or else for any JSON."""
    file = fs.file(path)
    limit = limits.MAX_CONFIG_BYTES if path.endswith(("config.json", "model_index.json")) else limits.MAX_JSON_BYTES
    if file.size > limit:
        raise TfdebugError(f"{path}: {file.size:,} bytes, past the limit of {limit:,}")
    return read_bytes(file, 0, file.size)


def decode_json(data: bytes, kind: type[Decoded]) -> Decoded:
    """Decodes JSON as a type. msgspec is the fast way, and Python's parser also takes the NaN that Python writes."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError):
        return msgspec.convert(json.loads(decode_text(data)), kind)


def read_json_object(path: str) -> dict[str, Any]:
    """Returns the object in a JSON file. Raises `DamagedFileError` if it holds anything else."""
    data = read_small_file(path)
    try:
        value = decode_json(data, object)
    except (ValueError, RecursionError) as error:
        reject_placeholder_file(data[:HEAD_BYTES], expects_text=True)
        raise DamagedFileError(f"it is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise DamagedFileError("it is not a JSON object")
    return value


def check_json(data: bytes) -> None:
    """Checks the syntax of one document, or of one a line, without building its values."""
    reject_placeholder_file(data[:HEAD_BYTES], expects_text=True)
    try:
        _SYNTAX.decode(data)
    except (ValueError, RecursionError):
        try:  # Python writes NaN and Infinity, which strict JSON lacks
            _SYNTAX.decode_lines(decode_text(data).replace("NaN", "0").replace("Infinity", "1"))
        except (ValueError, RecursionError) as error:
            kind = DefectKind.TRUNCATED if "truncated" in str(error) else DefectKind.MALFORMED
            raise DamagedFileError(f"it is not valid JSON ({error})", kind) from error


def read_pointer(path: str) -> str:
    """Returns the word in a small text file that names the latest checkpoint."""
    file = fs.file(path)
    return read_bytes(file, 0, min(file.size, limits.MAX_NAME_LENGTH)).decode(errors="replace").strip()
