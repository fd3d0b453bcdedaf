"""Finds the models of a save that its optimizers may train: in files beside the state, or under other keys."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import structs

from tfdebug.loaders.checkpoints import folders
from tfdebug.loaders.checkpoints.file_kinds import names_bookkeeping
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.checkpoints.optimizers.files import state_names, tag_of
from tfdebug.loaders.checkpoints.optimizers.state import StoredModel, Tag
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.learned import names_an_optimizer_tensor
from tfdebug.loaders.tensors.nested import names_an_average
from tfdebug.loaders.tensors.tensor import Tensor

_ACCELERATE_STATE = ("optimizer.bin", "optimizer_0")
_ACCELERATE_MODEL = re.compile(r"(pytorch_)?model(_fsdp)?(_[0-9]{1,2})?")
_MAX_MODELS = 16
"""How many further models are opened, or split off. Past that, they are layers or a series of saves."""


def are_alike(tag: Tag, other: Tag) -> bool:
    """Whether two tags name the same model, as `d`, `disc` and `discriminator` do."""
    return tag == other or any(
        a == b or (a.isalpha() and (a.startswith(b) or b.startswith(a))) for a in tag for b in other
    )


def has_first_model(folder: str) -> bool:
    """Whether a folder holds weights under a name that a library would load."""
    return any(found.stem in folders.KNOWN_STEMS for found in folders.find_weight_sets(folder))


def models_beside(folder: str, tags: Sequence[Tag]) -> Iterator[StoredModel]:
    """Yields the folder's other models: those that accelerate saved, and those that are named like an optimizer."""
    names = list_folder(folder)
    is_accelerate = any(name in names for name in _ACCELERATE_STATE)

    def is_wanted(name: str) -> bool:
        is_named = any(tag and are_alike(tag, tag_of(name)) for tag in tags) and not re.search(r"[0-9]", name)
        return is_named or (is_accelerate and bool(_ACCELERATE_MODEL.fullmatch(name)))

    sets = (found for found in folders.find_weight_sets(folder) if found.stem not in folders.KNOWN_STEMS)
    found = {each.stem: each.label for each in reversed(list(sets)) if is_wanted(each.stem)}
    for name in (name for name in names if fs.is_folder(os.path.join(folder, name))):
        # diffusers' scripts have accelerate put each model in a folder, such as `unet/`.
        if is_wanted(name) or (is_accelerate and not re.search(r"[0-9]{2}", name)):
            found[name] = name
    states = state_names(folder, names)
    others = {stem: label for stem, label in found.items() if not (label in states or names_bookkeeping(label))}
    labels = [others[stem] for stem in sorted(others) if not names_an_average(stem)]
    for label in labels[:_MAX_MODELS]:
        with suppress(TfdebugError):  # it holds no weights
            yield StoredModel(tag_of(label), load_checkpoint(os.path.join(folder, label)), f"{label}/")


def models_within(checkpoint: Checkpoint) -> list[StoredModel]:
    """Returns the models under other keys than the checkpoint's own, and then each top module of that one."""
    others = [
        t for t in checkpoint.other_weights if not (names_an_average(t.name) or names_an_optimizer_tensor(t.name))
    ]
    models = []
    for tensors, is_part in ((others, False), (checkpoint.tensors, True)):
        by_key: dict[str, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            by_key[tensor.name.partition(".")[0]].append(tensor)
        for key, own in by_key.items() if len(by_key) <= _MAX_MODELS else ():
            if tag := tag_of(key):
                part = structs.replace(checkpoint, tensors=own, other_weights=[], components=[])
                models.append(StoredModel(tag, part, is_part=is_part))
    return models
