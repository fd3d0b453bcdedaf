"""Reads the JSON files that lie beside weights."""

import os
from typing import Any

from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats.json_files import read_json_object
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component, Defect

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
PIPELINE_INDEX = "model_index.json"
SIDECAR_NAMES = (MODEL_CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX, "tokenizer.json", "tokenizer_config.json", "vocab.json")


def attach_config(checkpoint: Checkpoint, folder: str | None, *, is_adapter: bool) -> None:
    """Adds a component to the checkpoint, with the config in `folder` if there is one."""
    component = Component(folder=folder, is_adapter=is_adapter)
    checkpoint.components.append(component)
    name = ADAPTER_CONFIG if is_adapter else MODEL_CONFIG
    if folder is not None and fs.is_file(path := os.path.join(folder, name)):
        try:
            component.config = read_json_object(path)
        except DamagedFileError as error:
            checkpoint.defects.append(defect_from_error(path, error))
        except TfdebugError as error:
            checkpoint.defects.append(Defect(DefectKind.UNREADABLE, (path,), str(error)))


def read_generation_config(component: Component) -> dict[str, Any] | None:
    """Returns the generation config beside a model, or None. `load_side_files` reports one that is damaged."""
    if component.folder is None or not fs.is_file(path := os.path.join(component.folder, GENERATION_CONFIG)):
        return None
    try:
        return read_json_object(path)
    except (DamagedFileError, TfdebugError):
        return None
