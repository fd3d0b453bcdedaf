"""Reads the small JSON and text files that formats keep beside their tensors."""

import json
from typing import Any

import msgspec

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.probe import HEAD_BYTES, reject_placeholder_file
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import read_bytes
from tfdebug.loaders.io.text import decode_text


def read_small_file(path: str) -> bytes:
    """Returns a file's bytes, if it is within the size limit for JSON."""
    file = fs.file(path)
    if file.size > limits.MAX_JSON_BYTES:
        raise TfdebugError(f"{path}: {file.size:,} bytes, past the limit of {limits.MAX_JSON_BYTES:,}")
    return read_bytes(file, 0, file.size)


def read_json_object(path: str) -> dict[str, Any]:
    """Returns the object in a JSON file. Raises `DamagedFileError` if it holds anything else."""
    data = read_small_file(path)
    try:
        try:
            value = msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError):  # Python writes NaN and Infinity, and not all editors UTF-8
            value = json.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        reject_placeholder_file(data[:HEAD_BYTES], expects_text=True)
        raise DamagedFileError(f"it is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise DamagedFileError("it is not a JSON object")
    return value


def read_pointer(path: str) -> str:
    """Returns the word in a small text file that names the latest checkpoint."""
    file = fs.file(path)
    return read_bytes(file, 0, min(file.size, limits.MAX_NAME_LENGTH)).decode(errors="replace").strip()
