"""Parses the files that hold a run's settings: JSON, YAML, TOML and pickles. Nothing in them is executed."""

import json
import os
import re
from typing import Any

from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.registry import load_part
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import read_bytes
from tfdebug.loaders.io.text import decode_text
from tfdebug.loaders.limits import MAX_CONFIG_BYTES
from tfdebug.loaders.tensors.nested import Tree

MAX_YAML_BYTES = 2**18
"""The size of a YAML file, of which PyYAML parses about 100 kB a second. Hydra's and W&B's take under 50 kB."""
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pth.tar")

_STATE_PEEK_BYTES = 2**16
_STATE_SETTING = re.compile(
    r'"(max_steps|num_train_epochs|train_batch_size|logging_steps|eval_steps|save_steps)"\s*:\s*([0-9.]{1,15})'
)


def read_config(path: str) -> Tree:
    """Returns what a file holds, or None if it is absent, damaged or past a limit."""
    name = os.path.basename(path).lower()
    try:
        if not fs.is_file(path):
            return None
        if name.endswith(PICKLE_SUFFIXES):
            return load_part(path).tree
        if name == TRAINER_STATE:
            return _trainer_state(path)
        is_yaml = name.endswith((".yaml", ".yml"))
        file = fs.file(path)
        if file.size > (MAX_YAML_BYTES if is_yaml else MAX_CONFIG_BYTES):
            return None
        text = _text(read_bytes(file, 0, file.size))
        return _yaml(text) if is_yaml else _toml(text) if name.endswith(".toml") else json.loads(text)
    except (TfdebugError, OSError, ValueError, RecursionError):
        return None


def _text(data: bytes) -> str:
    return data.decode() if data.isascii() and b"\0" not in data else decode_text(data)


def _trainer_state(path: str) -> dict[str, str]:
    """Returns the settings in the Trainer's state. They lie around the whole log, so only its two ends are read."""
    file = fs.file(path)
    size = min(file.size, _STATE_PEEK_BYTES)
    ends = read_bytes(file, 0, size) + read_bytes(file, file.size - size, size)
    return dict(_STATE_SETTING.findall(ends.replace(b"\0", b"").decode(errors="replace")))


def _toml(text: str) -> Tree:
    import tomllib

    return tomllib.loads(text)


def _yaml(text: str) -> Tree:
    """Parses YAML to text, lists and dicts. The base loader takes Python tags, which Lightning writes, as data."""
    import yaml

    class Loader(yaml.BaseLoader):
        pass

    def name_of_class(_loader: Loader, name: str, _node: Any) -> str:
        return name

    Loader.add_multi_constructor("tag:yaml.org,2002:python/name:", name_of_class)
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error
