"""The JSON files that lie beside weights."""

import json
import os
from typing import Any

import msgspec

from tfdebug.loaders import fs, limits
from tfdebug.loaders.checkpoint import Checkpoint, Component, DamagedFileError, Defect, Flaw
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats import HEAD_BYTES, damage, refuse_stand_in
from tfdebug.loaders.sources import read_bytes

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
PIPELINE_INDEX = "model_index.json"
SIDECAR_NAMES = (MODEL_CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX, "tokenizer.json", "tokenizer_config.json", "vocab.json")


def read_sidecar(path: str) -> bytes:
    file = fs.file(path)
    if file.size > limits.MAX_JSON_BYTES:
        raise TfdebugError(f"{path}: {file.size:,} bytes, past the limit of {limits.MAX_JSON_BYTES:,}")
    return read_bytes(file, 0, file.size)


def read_json_object(path: str) -> dict[str, Any]:
    data = read_sidecar(path)
    try:
        try:
            value = msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError):  # Python writes NaN and Infinity, and Windows editors a BOM
            value = json.loads(data)
    except (ValueError, RecursionError) as error:
        refuse_stand_in(data[:HEAD_BYTES], expects_text=True)
        raise DamagedFileError(f"it is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise DamagedFileError("it is not a JSON object")
    return value


def describe_component(checkpoint: Checkpoint, folder: str | None, *, is_adapter: bool) -> None:
    """Attaches the config in `folder`, if there is one."""
    component = Component(folder=folder, is_adapter=is_adapter)
    checkpoint.components.append(component)
    name = ADAPTER_CONFIG if is_adapter else MODEL_CONFIG
    if folder is not None and fs.is_file(path := os.path.join(folder, name)):
        try:
            component.config = read_json_object(path)
        except DamagedFileError as error:
            checkpoint.defects.append(damage(path, error))
        except TfdebugError as error:
            checkpoint.defects.append(Defect(Flaw.UNREADABLE, (path,), str(error)))


def read_pointer(path: str) -> str:
    """The word in a small text file that says which save is the latest."""
    file = fs.file(path)
    return read_bytes(file, 0, min(file.size, limits.MAX_NAME_LENGTH)).decode(errors="replace").strip()
