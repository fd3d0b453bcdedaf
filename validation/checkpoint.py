"""A model folder that is held in memory, so that it can be changed and written again."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"


@dataclass
class Checkpoint:
    tensors: dict[str, torch.Tensor]
    config: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text()))

    def copy(self) -> "Checkpoint":
        """The copy shares its tensors, so replace a tensor instead of editing it in place."""
        return Checkpoint(dict(self.tensors), copy.deepcopy(self.config))

    def cast(self, dtype: torch.dtype) -> "Checkpoint":
        tensors = {name: each.to(dtype) if each.is_floating_point() else each for name, each in self.tensors.items()}
        return Checkpoint(tensors, self.config)

    def write(self, folder: Path, shards: int = 1) -> list[Path]:
        """Writes the config and the weights, and returns the files of weights."""
        (folder / "config.json").write_text(json.dumps(self.config))
        files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
        files = files if shards > 1 else ["model.safetensors"]
        places = {name: files[number * shards // len(self.tensors)] for number, name in enumerate(self.tensors)}
        for file in files:
            part = {name: each for name, each in self.tensors.items() if places[name] == file}
            save_file(part, folder / file, {"format": "pt"})
        if shards > 1:
            (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
        return [folder / file for file in files]


def loading_problems(class_name: str, folder: Path) -> set[str]:
    """Returns what transformers finds missing, unexpected or wrong in a folder: nothing, if it loads whole."""
    try:
        _, info = getattr(transformers, class_name).from_pretrained(folder, output_loading_info=True)
    except Exception as error:  # each architecture refuses in its own way
        return {f"refused: {type(error).__name__}"}
    return {f"{kind}: {item}" for kind, items in info.items() for item in items}
