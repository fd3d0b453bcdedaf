"""The published models of published.toml, and their download."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

_WEIGHTS = "model.safetensors"
_FILES = [_WEIGHTS, "*.json", "*.jinja", "merges.txt", "vocab.txt"]
_OTHER_FORMATS = ["onnx/*", "coreml/*", "openvino/*"]


@dataclass(frozen=True)
class PublishedModel:
    name: str
    revision: str
    gets_faults: bool = False

    def download(self) -> Path:
        """Returns its folder in the Hugging Face cache, after fetching whatever the cache lacks."""
        folder = Path(
            snapshot_download(self.name, revision=self.revision, allow_patterns=_FILES, ignore_patterns=_OTHER_FORMATS)
        )
        if not (folder / _WEIGHTS).exists():
            raise FileNotFoundError(f"{folder} has no {_WEIGHTS}")
        return folder


def published_models() -> list[PublishedModel]:
    entries = tomllib.loads(Path(__file__).with_name("published.toml").read_text())
    return [PublishedModel(name, **entry) for name, entry in entries.items()]
