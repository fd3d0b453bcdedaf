"""Finds the files and folders of a save that hold its optimizers, and tells from their names what goes with each."""

import os
import re
from collections.abc import Sequence

from tfdebug.loaders.checkpoints.optimizers.state import Tag
from tfdebug.loaders.formats.distributed import verl
from tfdebug.loaders.formats.registry import SUFFIXES
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import names_a_zero_folder, ranks_in
from tfdebug.loaders.io.fs import list_folder

_FIRST = re.compile(r"optim(izer)?(_state|_0)?")
_NEVER_STATE = re.compile(r"model|config|arg|hparam|setting|[^a-z_.-]", re.IGNORECASE)
"""With a number in it, a name may be that of another step's."""
_WORD = re.compile(r"[0-9]+|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_COMMON_WORD = re.compile(r"0|opt(im(izer)?)?s?|(lr|scheduler|state|dict|model|net|network|weight|pytorch|fsdp)s?")


def tag_of(name: str) -> Tag:
    """Returns the words of a key, or of a file's name, that say which of several it is."""
    words = (word.lower() for word in _WORD.findall(_stem(name)))
    return frozenset(word for word in words if not _COMMON_WORD.fullmatch(word))


def _stem(name: str) -> str:
    return name.removesuffix(next((suffix for suffix in SUFFIXES if name.endswith(suffix)), ""))


def names_the_first_optimizer(name: str) -> bool:
    return bool(_FIRST.fullmatch(os.path.splitext(name)[0]))


def optimizer_paths(folder: str) -> list[str]:
    """Returns where a save's optimizers lie apart from its weights: files, folders, and folders of rank files."""
    names = list_folder(folder)
    if apart := state_names(folder, names):
        return [os.path.join(folder, name) for name in apart]
    if len(deepspeed := [name for name in names if names_a_zero_folder(name)]) == 1:
        return [os.path.join(folder, deepspeed[0])]
    return _rank_folders(folder, names)


def state_names(folder: str, names: Sequence[str]) -> list[str]:
    """Returns the names of the files and folders that hold one optimizer each, the main one first."""
    stored = [name for name in names if name.endswith(SUFFIXES) or "." not in name]
    found = [name for name in stored if names_the_first_optimizer(name)][:1]
    if suffix := next((each for each in (".bin", "_0") if found == [f"optimizer{each}"]), None):
        while (name := f"optimizer_{len(found)}{suffix.removeprefix('_0')}") in names:  # accelerate counts on
            found.append(name)
    named = {tag_of(name): name for name in reversed(stored) if _names_an_optimizer(name)}
    return found + [name for tag, name in reversed(named.items()) if tag and fs.is_file(os.path.join(folder, name))]


def _names_an_optimizer(name: str) -> bool:
    """Whether a file is named as `optimizerD.pt` or `critic.optim.bin` are. `opt` also marks optimized exports."""
    stem = _stem(name)
    words = ("optim", "optimizer", "opt") if name.endswith((".pt", ".pth")) else ("optim", "optimizer")
    return "." in name and not _NEVER_STATE.search(stem) and any(each.lower() in words for each in _WORD.findall(stem))


def _rank_folders(folder: str, names: Sequence[str]) -> list[str]:
    """Returns the folder if it holds an optimizer's rank files, or else verl's `actor/` and `critic/` within it."""
    if holds_optimizer_ranks(folder, names):
        return [folder]
    if not ("actor" in names or any(name.startswith("global_step_") for name in names)):
        return []
    if not isinstance(model := verl.model_folder(folder), str):
        return []
    has_roles = os.path.basename(model) in verl.ROLES  # supervised training saves none
    roles = [os.path.join(os.path.dirname(model), role) for role in verl.ROLES] if has_roles else [model]
    return [each for each in roles if fs.is_folder(each) and holds_optimizer_ranks(each, list_folder(each))]


def holds_optimizer_ranks(folder: str, names: Sequence[str]) -> bool:
    if not any(map(ranks_in, names)):
        return False
    from tfdebug.loaders.formats.distributed.rank_groups import optimizer_group

    return optimizer_group(folder) is not None
