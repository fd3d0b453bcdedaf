"""One checkpoint of a run as it lies on disk: its files, and which of them hold the weights and the optimizer."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from tfdebug.loaders.checkpoints import folders
from tfdebug.loaders.checkpoints.configs import PIPELINE_INDEX
from tfdebug.loaders.checkpoints.file_kinds import (
    names_bookkeeping,
    names_optimizer_state,
)
from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE, step_within, trainer_step
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.registry import SUFFIXES, load_part
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import names_a_zero_folder, ranks_in
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.limits import MAX_FOLDER_DEPTH
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.learned import learned_tensors
from tfdebug.loaders.tensors.nested import Tree

_MODEL = re.compile(r"model|params|weights|state|default|unet|transformer|actor", re.IGNORECASE)
_LOSS_SCALER = re.compile(r"(grad_|loss_|amp_|native_amp_)?scal(er|ing)(_state(_dict)?)?|MixedPrecision(Plugin)?")


class FileIdentity(Struct, frozen=True, array_like=True, gc=False):
    """What shows that a file has changed."""

    name: str
    size: int
    modified_ns: int
    version: str


class SavedCheckpoint(Struct, frozen=True, kw_only=True):
    """One checkpoint of a run, located and not yet loaded."""

    name: str
    path: str
    ordinal: int | None = None
    """The number in its name that orders it. None for a name such as `last.ckpt`."""
    step: int | None = None
    """The step that its name states, if any. Likewise `epoch`."""
    epoch: int | None = None
    is_export: bool = False
    """Whether it is a final model beside the checkpoints. That may be the best of them, and not the last."""
    companions: tuple[str, ...] = ()
    """Files elsewhere that belong to it: an index's shards, or `optimizer_5.pt` and `ema_5.pt` for `model_5.pt`."""
    is_stray: bool = False
    """Whether it is no state of the run's model, but some other file of tensors in the run's folder."""

    def identity(self) -> list[FileIdentity]:
        """Returns the identities of all its files."""
        return identify(self.path, *self.companions)


def identify(*paths: str) -> list[FileIdentity]:
    """Returns the identities of the files at or below the paths. One that vanishes meanwhile is left out."""
    return [found for path in paths for found in _identify(path, os.path.basename(path), MAX_FOLDER_DEPTH, is_top=True)]


def _identify(path: str, name: str, depth: int, *, is_top: bool = False) -> Iterator[FileIdentity]:
    with suppress(OSError):
        if not fs.is_folder(path):
            yield FileIdentity(name, *fs.status(path))
        elif depth:
            for inner in fs.names(path):
                yield from _identify(os.path.join(path, inner), inner if is_top else f"{name}/{inner}", depth - 1)


def holds_weights(folder: str) -> bool:
    """Whether a folder itself holds a checkpoint that can be loaded. Loose `.npy` files do not count."""
    with suppress(TfdebugError):
        sets = folders.find_weight_sets(folder)
        if (format := folders.find_folder_format(folder, sets)) and not format.is_loose:
            return True
        return any(each.suffix != ".npy" for each in sets) or fs.is_file(os.path.join(folder, PIPELINE_INDEX))
    return False


def weights_of(path: str) -> str | None:
    """Returns the path of a checkpoint's weights, which Accelerate, diffusers and Orbax put in a subfolder."""
    if not fs.is_folder(path):
        return path
    sets = folders.find_weight_sets(path)
    is_held = holds_weights(path)
    if is_held and (not sets or any(each.stem in folders.KNOWN_STEMS for each in sets)):
        return path
    names = sorted(list_folder(path), key=lambda name: (not _MODEL.search(name), "ema" in name))
    inner = (os.path.join(path, name) for name in names if not names_optimizer_state(name))
    subfolder = next((each for each in inner if fs.is_folder(each) and holds_weights(each)), None)
    return path if is_held and (subfolder is None or not all(map(_is_bookkeeping, sets))) else subfolder


def _is_bookkeeping(found: folders.WeightSet) -> bool:
    """Whether a set of weights is not the model: by its name, or since it holds nothing that is learned."""
    if names_bookkeeping(found.label):
        return True
    part = load_part(found.paths[0])
    return not (found.sharded or part.is_damaged or learned_tensors(part))


def optimizer_of(checkpoint: SavedCheckpoint) -> str | None:
    """Returns the path of the optimizer's state, if it lies apart from the weights."""
    if not fs.is_folder(checkpoint.path):
        return next((path for path in checkpoint.companions if names_optimizer_state(os.path.basename(path))), None)
    if folder := _folder_of_optimizer_ranks(checkpoint.path):
        return folder
    for name in list_folder(checkpoint.path):
        path = os.path.join(checkpoint.path, name)
        is_stored = fs.is_folder(path) or name.endswith(SUFFIXES)
        if is_stored and (names_optimizer_state(name) or names_a_zero_folder(name)):
            return path
    return None


def _folder_of_optimizer_ranks(path: str) -> str | None:
    """Returns the folder of the weights, if it holds the optimizer's state too, as a file for each rank."""
    folder = weights_of(path)
    if folder is None or not any(map(ranks_in, list_folder(folder))):
        return None
    from tfdebug.loaders.formats.distributed.rank_groups import optimizer_group

    return folder if optimizer_group(folder) else None


def stated_step(checkpoint: SavedCheckpoint, model: Checkpoint) -> int | None:
    """Returns the step that the Trainer's state beside the weights gives, or else a counter among them."""
    if fs.is_file(state := os.path.join(checkpoint.path, TRAINER_STATE)):
        with suppress(TfdebugError):
            if (step := trainer_step(state)) is not None:
                return step
    return step_within(model)


def holds_a_loss_scaler(checkpoint: SavedCheckpoint, tree: Tree) -> bool:
    """Whether it has the state of a loss scaler, which only float16 needs. One that is switched off saves nothing."""
    states = tree.items() if isinstance(tree, dict) else ()
    is_within = any(_LOSS_SCALER.fullmatch(key) and isinstance(state, dict) and state for key, state in states)
    return is_within or fs.is_file(os.path.join(checkpoint.path, "scaler.pt"))
