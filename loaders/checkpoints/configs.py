"""Reads the JSON files that lie beside weights."""

import os
import re
from collections.abc import Mapping
from typing import Any

from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats import gguf
from tfdebug.loaders.formats.json_files import read_json_object
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import ranks_in
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component, Defect

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
PIPELINE_INDEX = "model_index.json"
SIDECAR_NAMES = (
    *(MODEL_CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, PIPELINE_INDEX),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "chat_template.jinja"),
)

_NATIVE_FILE = re.compile(r"(diffusion_pytorch_|adapter_)?model\b.*\.safetensors|(.*pytorch|adapter)_model\b.*\.bin")
_GGUF_TOKEN_KEYS = {
    "bos_token_id": "tokenizer.ggml.bos_token_id",
    "eos_token_id": "tokenizer.ggml.eos_token_id",
    "pad_token_id": "tokenizer.ggml.padding_token_id",
}
_VERL_CRITIC = re.compile(r"/critic/huggingface$")
_SIZE = re.compile(r"[0-9]{1,9}")


def attach_config(checkpoint: Checkpoint, folder: str | None, *, is_adapter: bool) -> None:
    """Adds a component to the checkpoint, with its GGUF metadata or else the config in `folder` if there is one."""
    folder = folder and _config_folder(checkpoint, folder)
    component = Component(folder=folder, is_adapter=is_adapter)
    checkpoint.components.append(component)
    if architecture := checkpoint.metadata.get(gguf.ARCHITECTURE):
        component.config = _gguf_config(checkpoint.metadata, architecture)
        component.follows_config = checkpoint.metadata.get("general.type", "model") == "model"
        return
    component.follows_config = _is_native(checkpoint)
    component.is_embedder = folder is not None and fs.is_file(os.path.join(folder, "modules.json"))
    name = ADAPTER_CONFIG if is_adapter else MODEL_CONFIG
    if folder is not None and fs.is_file(path := os.path.join(folder, name)):
        try:
            component.config = read_json_object(path)
            if _VERL_CRITIC.search(fs.absolute(folder)):  # which keeps the class of the model that it was made from
                component.config.pop("architectures", None)
        except DamagedFileError as error:
            checkpoint.defects.append(defect_from_error(path, error))
        except TfdebugError as error:
            checkpoint.defects.append(Defect(DefectKind.UNREADABLE, (path,), str(error)))


def _config_folder(checkpoint: Checkpoint, folder: str) -> str:
    """Returns the folder of the config and the tokenizer. verl keeps them in `huggingface/`, beside its rank files."""
    path = checkpoint.files[0].file.path if checkpoint.files else ""
    beside = os.path.join(os.path.dirname(path), "huggingface")
    return beside if ranks_in(os.path.basename(path)) and fs.is_file(os.path.join(beside, MODEL_CONFIG)) else folder


def _is_native(checkpoint: Checkpoint) -> bool:
    """Whether the files are those that `from_pretrained` reads."""
    names = [os.path.basename(each.file.path) for each in checkpoint.files]
    return any(map(_NATIVE_FILE.fullmatch, names)) and is_in_torch_layout(checkpoint)


def is_in_torch_layout(checkpoint: Checkpoint) -> bool:
    """Whether nothing says otherwise. MLX and others write safetensors too, with their own names and shapes."""
    return checkpoint.metadata.get("format") not in ("mlx", "tf", "flax")


def _gguf_config(metadata: Mapping[str, str], architecture: str) -> dict[str, Any]:
    """Returns the architecture's name, and its whole numbers under keys such as `attention.head_count`."""
    own = {key.removeprefix(f"{architecture}."): text for key, text in metadata.items() if key.startswith(architecture)}
    own |= {key: metadata[theirs] for key, theirs in _GGUF_TOKEN_KEYS.items() if theirs in metadata}
    return {gguf.ARCHITECTURE: architecture} | {key: int(text) for key, text in own.items() if _SIZE.fullmatch(text)}


def read_generation_config(component: Component) -> dict[str, Any] | None:
    """Returns the generation config beside a model, or None. `load_side_files` reports one that is damaged."""
    if component.folder is None or not fs.is_file(path := os.path.join(component.folder, GENERATION_CONFIG)):
        return None
    try:
        return read_json_object(path)
    except (DamagedFileError, TfdebugError):
        return None
