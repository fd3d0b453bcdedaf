"""Finds the config, the tokenizer and the other files that must go along when a model's weights are written anew."""

import os
import re
from collections.abc import Collection
from contextlib import suppress

from msgspec import Struct, field

from tfdebug.loaders import limits
from tfdebug.loaders.checkpoints import file_kinds, folders
from tfdebug.loaders.checkpoints.configs import ADAPTER_CONFIG, MODEL_CONFIG, PIPELINE_INDEX, attach_config
from tfdebug.loaders.checkpoints.shards import INDEX_NAME
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats import gguf
from tfdebug.loaders.formats.json_files import read_json_object
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import names_a_zero_folder
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component

_MODEL_KEYS = {"model_type", "architectures", "_class_name", "peft_type"}
"""A config of transformers, diffusers or PEFT has one of these. A training script's own config.json has none."""
_PART_OF_A_SAVE = re.compile(r"pytorch_model(_fsdp)?(_[0-9]+)?|model|weights|dcp")
"""The subfolders in which trainers keep sharded weights, below the folder that has the config."""
_STEP_FOLDER = re.compile(r"checkpoint-[0-9]+")
"""A save of the Trainer. Under FSDP it may have no config, and scripts put that and the tokenizer in its parent."""
_OF_THE_TOKENIZER = re.compile(
    r"(tokenizer|vocab|merges|spiece|sentencepiece|special_tokens_map|added_tokens|chat_template|(pre)?processor_config)"
    r".*"
)
_PORTABLE = re.compile(
    r".*\.(json|txt|model(\.v[0-9]+)?|py|md|jinja|tiktoken|ya?ml|spm|vocab|codes|bpe|png|jpe?g|gif|svg|webp)"
    r"|(licen[cs]e|notice|copying|use_policy|readme).*",
    re.IGNORECASE,
)
_OF_THE_RUN = re.compile(
    r"(trainer_state|fsdp_config|metadata|(all|train|eval|test|predict)_results)\.json|zero_to_fp32\.py"
    r"|latest_checkpointed_iteration\.txt|.*\.weights\.json"
)
_PORTABLE_FOLDERS = ("additional_chat_templates", "chat_templates", "tokenizer", "processor")


class PortableFiles(Struct):
    """What a folder holds beside its weights, by path within it."""

    copied: dict[str, File] = field(default_factory=dict)
    left_behind: list[str] = field(default_factory=list)


def attach_trainers_config(checkpoint: Checkpoint, source: str) -> None:
    """Gives a lone model the config that its trainer saved near it, and takes away one that does not describe it."""
    if len(checkpoint.components) != 1 or (own := checkpoint.components[0]).prefix or not checkpoint.files:
        return
    if gguf.ARCHITECTURE in own.config:  # the files beside a GGUF file are for other names than it has
        checkpoint.components = [Component()]
    elif not own.config and (folder := _config_folder(checkpoint, source)):
        checkpoint.components = []
        attach_config(checkpoint, folder, is_adapter=own.is_adapter or not _declares_a_model(folder, MODEL_CONFIG))
    elif not own.config and not fs.is_folder(source):  # a file among unrelated ones, as in a folder of downloads
        own.folder = None


def _config_folder(checkpoint: Checkpoint, source: str) -> str | None:
    home = os.path.dirname(checkpoint.files[0].file.path) or os.curdir
    if not fs.is_folder(source) and not checkpoint.wrapper and _holds_another_model(home, checkpoint):
        return None
    places = [home, os.path.join(home, "huggingface")]
    name = os.path.basename(fs.absolute(home))
    if names_a_zero_folder(name) or _PART_OF_A_SAVE.fullmatch(name):
        places.append(home := os.path.dirname(fs.absolute(home)))
    if run := _run_folder(home):
        places.append(run)
    names = (MODEL_CONFIG, ADAPTER_CONFIG)
    return next((place for place in places if any(_declares_a_model(place, each) for each in names)), None)


def _run_folder(folder: str) -> str | None:
    """Returns the Trainer's output folder, if this is one of its saves."""
    parent, name = os.path.split(fs.absolute(folder))
    return parent if _STEP_FOLDER.fullmatch(name) else None


def _holds_another_model(folder: str, checkpoint: Checkpoint) -> bool:
    """Whether the folder's config is for other weights, as when the source is a value head beside its model."""
    own = {os.path.basename(each.file.path) for each in checkpoint.files}
    with suppress(TfdebugError):
        return any(
            each.stem in folders.KNOWN_STEMS and each.label not in own for each in folders.find_weight_sets(folder)
        )
    return False


def _declares_a_model(folder: str, name: str) -> bool:
    with suppress(DamagedFileError, TfdebugError):
        return not _MODEL_KEYS.isdisjoint(read_json_object(os.path.join(folder, name)))
    return False


def find_portable_files(checkpoint: Checkpoint) -> PortableFiles:
    """Sorts the files beside a checkpoint's weights into those that a loader may need, and the rest."""
    found = PortableFiles()
    first = next(iter(checkpoint.components), Component())
    if first.folder is not None:
        root = os.path.dirname(first.folder) if first.prefix else first.folder
        read = {fs.absolute(each.file.path) for each in checkpoint.files}
        _Walk(root or os.curdir, found, read, {each.prefix for each in checkpoint.components}).add("")
        if (run := _run_folder(root)) and not any(map(_OF_THE_TOKENIZER.fullmatch, found.copied)):
            found.copied |= _tokenizer_in(run)
    return found


def _tokenizer_in(folder: str) -> dict[str, File]:
    found = PortableFiles()
    with suppress(TfdebugError):  # as for a folder that cannot be listed
        _Walk(folder, found, (), ()).add("")
    return {path: file for path, file in found.copied.items() if _OF_THE_TOKENIZER.fullmatch(path)}


class _Walk:
    def __init__(self, root: str, found: PortableFiles, read: Collection[str], models: Collection[str]) -> None:
        """`read` are the model's own files, and `models` the subfolders whose weights are written anew."""
        self._root, self._found, self._read, self._models = root, found, read, models
        self._parts = set(_PORTABLE_FOLDERS)
        with suppress(DamagedFileError, TfdebugError):
            self._parts |= read_json_object(os.path.join(root, PIPELINE_INDEX)).keys()

    def add(self, within: str) -> None:
        for name in fs.list_folder(os.path.join(self._root, within)):
            path = os.path.join(self._root, within + name)
            if name.startswith(".") or fs.absolute(path) in self._read or fs.leaves_folder(name):
                continue
            if not fs.is_folder(path):
                self._add_file(within, name, path)
            elif self._is_part(within, name, path):
                self.add(f"{within}{name}/")
            elif not any(each.startswith(fs.absolute(path) + "/") for each in self._read):
                self._found.left_behind.append(f"{within}{name}/")

    def _is_part(self, within: str, name: str, path: str) -> bool:
        if within:
            return (
                within not in self._models and within.count("/") < limits.MAX_FOLDER_DEPTH and not os.path.islink(path)
            )
        return name in self._parts or file_kinds.names_a_module_folder(name)

    def _add_file(self, within: str, name: str, path: str) -> None:
        is_layer = bool(within) and within not in self._models and file_kinds.has_tensor_suffix(name)
        is_portable = _PORTABLE.fullmatch(name) and not (INDEX_NAME.fullmatch(name) or _OF_THE_RUN.fullmatch(name))
        if (is_layer or is_portable) and fs.is_file(path) and not self._is_stray_link(name, path):
            self._found.copied[within + name] = fs.file(path)
        else:
            self._found.left_behind.append(within + name)

    def _is_stray_link(self, name: str, path: str) -> bool:
        """Whether following a link could put some other file of this machine into a folder that will be published.

        The Hugging Face cache links to its blobs, and people link to a base model's files under their own names.
        """
        real = fs.real(path)
        is_usual = os.path.basename(os.path.dirname(real)) == "blobs" or os.path.basename(real) == name
        return os.path.islink(path) and not is_usual and not real.startswith(fs.real(self._root) + os.sep)
