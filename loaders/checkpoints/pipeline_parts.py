"""The parts that a diffusers pipeline's index names, with or without weights."""

import os
from typing import Any

from msgspec import Struct

from tfdebug.loaders.checkpoints.configs import MODEL_CONFIG, PIPELINE_INDEX
from tfdebug.loaders.formats.json_files import read_json_object
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import Checkpoint

SCHEDULER_CONFIG = "scheduler_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_CONFIG_BY_WORD = {
    "Scheduler": SCHEDULER_CONFIG,
    "Tokenizer": TOKENIZER_CONFIG,
    "Processor": "preprocessor_config.json",
    "FeatureExtractor": "preprocessor_config.json",
}


class Part(Struct):
    """One entry of the index."""

    module: str
    class_name: str
    folder: str
    """Where diffusers looks for it: in the folder of its name or, if there is none, in the pipeline's own."""
    has_own_folder: bool

    @property
    def config_name(self) -> str:
        return next((name for word, name in _CONFIG_BY_WORD.items() if word in self.class_name), MODEL_CONFIG)

    @property
    def is_absent(self) -> bool:
        """Whether diffusers would find nothing to build it from. A tokenizer or a processor can do without a config."""
        if self.has_own_folder and self.config_name != SCHEDULER_CONFIG:
            return not fs.list_folder(self.folder)
        return not fs.is_file(os.path.join(self.folder, self.config_name))


class Pipeline(Struct):
    """What `model_index.json` holds."""

    parts: dict[str, Part] = {}
    """By name. Those that are null are left out."""
    settings: dict[str, Any] = {}
    """The entries that are no parts, such as `force_zeros_for_empty_prompt`."""


def read_pipeline(checkpoint: Checkpoint) -> Pipeline | None:
    """Reads the index of the pipeline that the checkpoint was loaded from; None if it is no pipeline."""
    root = next((os.path.dirname(each.folder) for each in checkpoint.components if each.prefix and each.folder), None)
    if root is None:
        return None
    pipeline = Pipeline()
    for name, entry in read_json_object(os.path.join(root, PIPELINE_INDEX)).items():
        match entry:
            case [str(module), str(class_name)] if name.isidentifier() and not name.startswith("_"):
                is_there = fs.is_folder(folder := os.path.join(root, name))
                pipeline.parts[name] = Part(module, class_name, folder if is_there else root, is_there)
            case [None, _]:
                pass
            case _:
                pipeline.settings[name] = entry
    return pipeline
